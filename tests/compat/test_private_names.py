"""A private torch name that is gone breaks only its own feature."""

import ast
import json
import subprocess
import sys

import pytest

from tests.compat.features import CALLS
from tests.platforms import needs_fork
from tests.snippets import ROOT

SOURCES = {
    path.relative_to(ROOT / "src/torchferry"): ast.parse(path.read_text(encoding="utf-8"))
    for path in sorted((ROOT / "src/torchferry").rglob("*.py"))
}


def declared_names():
    """Each name that the package looks up, with its feature. An optional name has None."""
    for tree in SOURCES.values():
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            if ast.unparse(call.func) == "PrivateNames":
                yield from ((keyword.value.value, call.args[0].value) for keyword in call.keywords)
            elif ast.unparse(call.func) == "optional":
                yield call.args[0].value, None


def test_each_feature_has_a_call():
    assert {feature for _, feature in declared_names()} - {None} == set(CALLS)


@needs_fork
@pytest.mark.parametrize("part", range(2))
def test_a_missing_name_breaks_only_its_feature(part):
    pytest.importorskip("pytensor")
    names = json.dumps(list(declared_names())[part::2])
    command = [sys.executable, "-m", "tests.compat.remove_each", names]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not done.stdout, done.stdout


def private_torch_names(tree):
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Attribute):
            names = [ast.unparse(node).partition("(")[0]]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for name in names:
            root, *parts = name.split(".")
            if root in ("torch", "tensor") and any(p[:1] == "_" and p[-2:] != "__" for p in parts):
                yield name
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("PrivateNames", "optional"):
            yield ast.unparse(node)


def test_private_torch_names_live_in_one_package():
    users = {path.parts[0] for path, tree in SOURCES.items() if any(private_torch_names(tree))}
    assert users == {"_compat"}

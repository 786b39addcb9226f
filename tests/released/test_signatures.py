"""Every call that a released signature accepts still binds in the same way."""

import inspect
import pkgutil
from pathlib import Path

import pytest
import torch

LINES = Path(__file__).with_name("signatures.txt").read_text(encoding="utf-8").splitlines()
RELEASED = dict(line.split("(", 1) for line in LINES)


def describe(parameter):
    return parameter.name, parameter.kind, parameter.default


@pytest.mark.filterwarnings("ignore")  # PyTensor remarks on its installation
@pytest.mark.parametrize("name", RELEASED)
def test_a_signature_gains_only_optional_keywords(name):
    if "pytensor" in name:
        pytest.importorskip("pytensor")
    if name.startswith("torchferry.ray"):
        pytest.importorskip("ray")
    stub = eval(f"lambda {RELEASED[name].removesuffix(')')}: None", {"torch": torch})
    before = inspect.signature(stub).parameters
    now = inspect.signature(pkgutil.resolve_name(name)).parameters
    kept = [describe(p) for p in now.values() if p.name in before]
    assert kept == [describe(p) for p in before.values()]
    for added in (p for p in now.values() if p.name not in before):
        assert added.kind == added.KEYWORD_ONLY and added.default is not added.empty

"""The default version follows what a function means, on every Python."""

import json
import runpy
import subprocess
import sys
import textwrap
import types

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from torchferry import numpy_op

SOURCE = """
import numpy as np

TABLE = np.arange(3.0)


def helper(x):
    return x + 1


def f(x, gain=2):
    total = x * gain
    for value in [v for v in TABLE if v > 0]:
        total = total + value
        total = helper(total)
    assert f"{gain!r:>3}"
    try:
        return np.sin(total) if gain else -total
    except ValueError:
        return total
"""
# Saved programs hold this. It must not be edited.
VERSION = "98606fe877733dcd"


def version_of(op):
    graph = make_fx(lambda x: op(x), tracing_mode="fake")(torch.ones(())).graph
    (node,) = (node for node in graph.nodes if "torchferry" in str(node.target))
    return json.loads(node.args[1])["version"]


def version_of_file(path, source):
    path.write_text(source)
    return version_of(numpy_op(runpy.run_path(path)["f"]))


def version_without_file(path, source):
    namespace = {}
    exec(compile(source, "<typed>", "exec"), namespace)
    return version_of(numpy_op(namespace["f"]))


@pytest.mark.parametrize("version", [version_of_file, version_without_file])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("        total = helper", "    total = helper"),
        ("x + 1", "x + 2"),
        ("x + 1", "x + 1.0"),
        ("v > 0", "v > 1"),
        ("gain=2", "gain=3"),
        ("arange(3.0)", "arange(4.0)"),
        ("ValueError", "TypeError"),
        ("import numpy as np", "import math, numpy; np = numpy.ma"),
    ],
)
def test_a_change_of_meaning_gives_a_new_version(tmp_path, version, old, new):
    edited = SOURCE.replace(old, new)
    assert version(tmp_path / "a.py", SOURCE) != version(tmp_path / "b.py", edited)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("total", "result"),
        ("x * gain", "(\n x*gain  # a comment\n)"),
        ("def f(x, gain=2):", 'def f(x: float, gain: int = 2) -> float:\n    """Words."""'),
        ("import numpy", "UNUSED = 1\nimport numpy"),
    ],
)
def test_a_change_of_form_keeps_the_version(tmp_path, old, new):
    assert version_of_file(tmp_path / "a.py", SOURCE.replace(old, new)) == VERSION


@pytest.mark.slow
def test_optimised_python_gives_the_same_version(tmp_path):
    (tmp_path / "a.py").write_text(SOURCE)
    script = f"""
        import runpy, torchferry
        from tests.op.version.test_version import version_of
        print(version_of(torchferry.numpy_op(runpy.run_path({str(tmp_path / "a.py")!r})["f"])))
    """
    command = [sys.executable, "-OO", "-c", textwrap.dedent(script)]
    assert subprocess.check_output(command, text=True).strip() == VERSION


def test_a_cache_that_the_function_fills_keeps_the_version():
    cache = {}
    op = numpy_op(lambda x: cache.setdefault(x.item(), np.sin(x)))
    before = version_of(op)
    op(torch.ones(()))
    assert cache and version_of(op) == before


def test_every_element_of_a_large_array_counts():
    def reading(table):
        return numpy_op(lambda x: x * table[0])

    table = np.zeros(500_000)
    other = table.copy()
    other[333_333] = 1
    assert version_of(reading(table)) == version_of(reading(table.copy()))
    assert version_of(reading(table)) != version_of(reading(other))


CACHES = """
import numpy as np
from torchferry import numpy_op
import helpers

def fill():
    global LAZY
    LAZY = np.ones(())

class Holder:
    table = None

@numpy_op
def f(x):
    {}
    return x

LATER, LAZY = {{}}, None
"""


@pytest.mark.parametrize(
    "statement",
    [
        "helpers.CACHE[x.item()] = 1",
        "helpers.remember(x.item())",
        "helpers.TABLE = np.ones(2) if helpers.TABLE is None else helpers.TABLE",
        "LATER[x.item()] = 1",
        "LAZY or fill()",
        "Holder.table = Holder.table or 2",
    ],
)
def test_a_cache_in_a_module_keeps_the_version(tmp_path, monkeypatch, statement):
    def load():
        helpers = types.ModuleType("helpers")
        exec("CACHE, TABLE = {}, None\ndef remember(x): CACHE[x] = 1", vars(helpers))
        monkeypatch.setitem(sys.modules, "helpers", helpers)
        scope = {"__name__": "user"}
        exec(compile(path.read_text(), path, "exec"), scope)
        return scope["f"]

    path = tmp_path / "a.py"
    path.write_text(CACHES.format(statement))
    used = load()
    used(torch.ones(()))
    assert version_of(used) == version_of(load())


@pytest.mark.parametrize(
    ("dtype", "size", "version"),
    [
        # Release 0.2 gave these. They must not be edited.
        ("bfloat16", 3, "fe821c8c8b0cc53e"),
        ("bfloat16", 600_000, "42a2ee4f60534ab8"),
        ("float8_e4m3fn", 3, "074c459446afd961"),
    ],
)
def test_narrow_floats_count_by_their_bits(dtype, size, version):
    table = torch.full((size,), 1.5).to(getattr(torch, dtype))
    assert version_of(numpy_op(lambda x: x * table[0].item())) == version

"""A variable that is changed between the passes: the gradient follows the value, or raises."""

import argparse
import dataclasses
import enum
import functools
import importlib
import logging
import sys
import types

import numpy as np
import pandas as pd
import pytest
import scipy.interpolate
import scipy.sparse
import scipy.sparse.linalg
import torch

from tests.platforms import needs_compiler
from torchferry import numpy_op, to_numpy

GAIN = 1.0


def gain():
    return GAIN


def set_global(value):
    global GAIN
    GAIN = value


def scaling(function, rule, **options):
    op = numpy_op(lambda x: function() * x, signature="()->()", vectorized=True)
    op.register_vjp(lambda x, y, g: g * rule(), **options)
    return op


def in_a_closure():
    k = 1.0

    def rebind(value):
        nonlocal k
        k = value

    return scaling(lambda: k, lambda: k), rebind


def in_an_attribute():
    box = types.SimpleNamespace(k=1.0)
    return scaling(lambda: box.k, lambda: box.k), lambda value: setattr(box, "k", value)


def in_a_dict():
    box = {"k": np.array(1.0)}
    op = scaling(lambda: box["k"], lambda: box["k"], numpy=True)
    return op, lambda value: box.update(k=np.array(value))


class Model:
    k = 1.0

    @numpy_op
    def scale(self, x):
        return self.k * x

    @scale.register_vjp
    def _(self, inputs, output, grad_output):
        return self.k * grad_output


def in_an_instance():
    model = Model()
    return lambda x: model.scale(x), lambda value: setattr(model, "k", value)


def through_the_op():
    op = numpy_op(lambda x: GAIN * x)
    op.register_vjp(lambda x, y, g: op(g))
    return op, set_global


def written(make, read, write):
    """A box that `read` gets whole, and that `write` changes in place."""
    box = make()
    return scaling(lambda: read(box), lambda: read(box)), lambda value: write(box, value)


def replaced(make, read):
    box = make(1.0)

    def rebind(value):
        nonlocal box
        if value != read(box):
            box = make(value)

    return scaling(lambda: read(box), lambda: read(box)), rebind


@dataclasses.dataclass
class Settings:
    k: float


class Gain:
    __slots__ = ("_k",)

    def __init__(self, k):
        self._k = k

    @property
    def k(self):
        return self._k


class Level(enum.Enum):
    ONE, TWO, FOUR = 1, 2, 4


def set_last(array, value):
    array[-1] = value


def in_a_buffer():
    module = torch.nn.Module()
    module.register_buffer("k", torch.ones(()))
    return scaling(lambda: float(module.k), lambda: module.k), module.k.data.fill_


def in_two_views():
    array = np.ones((2, 2))
    transposed = array.T
    return scaling(lambda: array[0, 1], lambda: transposed[1, 0]), array.fill


def in_a_default():
    array = np.ones(1)
    op = numpy_op(lambda x, k=array: k[0] * x)
    op.register_vjp(lambda x, y, g, k: g * k[0])
    return op, array.fill


def in_a_partial():
    array = np.ones(())
    return numpy_op(functools.partial(np.multiply, array), finite_differences=True), array.fill


def in_a_keyword():
    array = np.ones(())
    op = numpy_op(lambda x, k: k * x)
    op.register_vjp(lambda x, y, g, k: g * k, numpy=True)
    return lambda x: op(x, k=array), array.fill


def behind_a_read_only_view():
    weight = torch.ones(1, requires_grad=True)
    array = to_numpy(weight)
    return scaling(lambda: array[0], lambda: float(array[0])), weight.data.fill_


def in_a_compiled_object():
    def factors(value):
        return scipy.sparse.linalg.splu(scipy.sparse.csc_array([[1 / value]]))

    def rebind(value):
        nonlocal lu
        if not np.isclose(lu.solve(one)[0], value):
            lu = factors(value)

    lu, one = factors(1.0), np.ones(1)
    return scaling(lambda: lu.solve(one)[0], lambda: lu.solve(one, "T")[0]), rebind


HOLDERS = {
    "array": lambda: written(lambda: np.ones(5001), lambda a: a[-1], set_last),
    "strided array": lambda: written(lambda: np.ones((9, 9)).T[::2], lambda a: a[-1, 0], set_last),
    "list": lambda: written(lambda: [0.0, 1.0], sum, set_last),
    "array in a dict": lambda: written(
        lambda: {"k": [np.ones(2)]}, lambda d: d["k"][0][1], lambda d, v: d["k"][0].fill(v)
    ),
    "new key": lambda: written(
        dict, lambda d: d.get("k", 1.0), lambda d, v: v == 1 or d.update(k=v)
    ),
    "attribute over its class's": lambda: written(
        Model, lambda m: m.k, lambda m, v: v == 1 or setattr(m, "k", v)
    ),
    "sparse matrix": lambda: written(
        lambda: scipy.sparse.csr_array([[1.0]]), lambda a: a.sum(), lambda a, v: a.data.fill(v)
    ),
    "frame": lambda: written(
        lambda: pd.DataFrame({"k": [1.0]}), lambda f: f["k"][0], lambda f, v: set_last(f.iloc, v)
    ),
    "whole dict": lambda: replaced(lambda k: {"k": k}, lambda d: d["k"]),
    "whole dataclass": lambda: replaced(Settings, lambda s: s.k),
    "namespace": lambda: written(
        lambda: argparse.Namespace(k=1.0), lambda n: n.k, lambda n, v: setattr(n, "k", v)
    ),
    "enum": lambda: replaced(Level, lambda m: m.value),
    "whole object": lambda: replaced(Gain, lambda g: g.k),
    "interpolator": lambda: replaced(
        lambda k: scipy.interpolate.CubicSpline([0, 1], [k, k]), lambda f: float(f(0))
    ),
    **{f.__name__: f for f in (in_a_buffer, in_two_views, in_a_default, in_a_partial)},
    **{f.__name__: f for f in (in_a_keyword, behind_a_read_only_view, in_a_compiled_object)},
}

SHARED = {
    "global": lambda: (scaling(gain, lambda: GAIN), set_global),
    "differences": lambda: (numpy_op(lambda x: GAIN * x, finite_differences=True), set_global),
    **{f.__name__: f for f in (in_a_closure, in_an_attribute, in_a_dict, in_an_instance)},
    "op": through_the_op,
}


def gradient(op, rebind, values, is_compiled=False):
    torch.compiler.reset()
    f = torch.compile(lambda x: op(x), backend="aot_eager", fullgraph=True) if is_compiled else op
    x, loss = torch.tensor(1.0, requires_grad=True), 0
    for value in values:
        rebind(value)
        loss = loss + f(x)
    return torch.autograd.grad(loss, x)[0].item()


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", SHARED)
def test_a_variable_that_the_derivative_reads_too_may_not_be_rebound(name, is_compiled):
    op, rebind = SHARED[name]()
    assert gradient(op, rebind, np.array([3.0, 3.0]).tolist(), is_compiled) == 6
    with pytest.raises(RuntimeError, match="another value since the forward pass"):
        gradient(op, rebind, [1.0, 2.0], is_compiled)


@pytest.mark.parametrize("name", HOLDERS)
def test_nor_may_a_part_of_it_change(name):
    op, change = HOLDERS[name]()
    with pytest.raises(RuntimeError, match="another value since the forward pass"):
        gradient(op, change, [1.0, 2.0])
    assert gradient(op, change, [4.0, 4.0]) == pytest.approx(8)


PHYSICS = """
K = 1.0
TABLE = [1.0]

def stiffness():
    return K * TABLE[0] * Spring.factor

class Spring:
    factor = 1.0

    def stiffness(self):
        return stiffness()
"""


@pytest.fixture
def physics(tmp_path, monkeypatch):
    """A module that lies beside the user's script."""
    (tmp_path / "physics.py").write_text(PHYSICS)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("physics")
    del sys.modules["physics"]


def imports_the_module():
    import physics as laws

    return laws.stiffness()


def imports_from_the_module():
    from physics import TABLE, K, Spring

    return K * TABLE[0] * Spring.factor


@pytest.mark.parametrize("way", ["module", "function", "method", "import", "from"])
@pytest.mark.parametrize("what", ["K", "TABLE", "factor"])
def test_helpers_count_in_any_module_of_the_users(physics, way, what):
    stiffness, spring = physics.stiffness, physics.Spring()
    read = {
        "module": lambda: physics.stiffness(),
        "function": lambda: stiffness(),
        "method": lambda: spring.stiffness(),
        "import": imports_the_module,
        "from": imports_from_the_module,
    }[way]
    change = {
        "K": functools.partial(setattr, physics, "K"),
        "TABLE": functools.partial(physics.TABLE.__setitem__, 0),
        "factor": functools.partial(setattr, physics.Spring, "factor"),
    }[what]
    op = scaling(read, read)
    assert gradient(op, change, [3.0, 3.0]) == 6
    with pytest.raises(RuntimeError, match=f"{what}.* has been given another value"):
        gradient(op, change, [1.0, 2.0])


def imports_relatively():
    from .test_variables import GAIN

    return GAIN


def imports_by_a_dotted_name():
    import tests.op.calls.test_variables as this

    return this.GAIN


@pytest.mark.parametrize("read", [imports_relatively, imports_by_a_dotted_name])
def test_so_does_what_a_function_imports_from_its_own_package(read):
    op = scaling(read, read)
    assert gradient(op, set_global, [3.0, 3.0]) == 6
    with pytest.raises(RuntimeError, match="GAIN has been given another value"):
        gradient(op, set_global, [1.0, 2.0])


def test_a_compiled_graph_sees_a_write_too():
    op, change = HOLDERS["array in a dict"]()
    assert gradient(op, change, [3.0, 3.0], is_compiled=True) == 6
    with pytest.raises(RuntimeError, match=r"box\['k'\]\[0\] has been given"):
        gradient(op, change, [1.0, 2.0], is_compiled=True)


@pytest.mark.parametrize("signature", [None, "(),()->()"])
@pytest.mark.parametrize(
    "view", [np.asarray, lambda a: np.broadcast_to(a, 1), lambda a: pd.Series(a, copy=False)]
)
def test_an_array_argument_keeps_the_values_that_it_had(signature, view):
    op, array = numpy_op(lambda x, k: k * x, signature=signature), np.ones(1)
    op.register_vjp(lambda x, y, g: (g * x[1], None))
    assert gradient(lambda x: op(x, view(array)).sum(), array.fill, [1.0, 2.0]) == 3


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=needs_compiler)])
@pytest.mark.parametrize(
    ("signature", "view", "transform"),
    [
        (None, np.asarray, lambda f: f),
        ("(),()->()", lambda a: np.broadcast_to(a, 2), lambda f: f),
        ("(),()->()", np.asarray, torch.vmap),
    ],
    ids=["writable", "broadcast", "under vmap"],
)
def test_so_does_one_in_a_compiled_graph(backend, signature, view, transform):
    op, array = numpy_op(lambda x, k: k * x, signature=signature), np.ones(1)
    op.register_vjp(lambda x, y, g: (g * x[1], None))
    k = view(array)
    torch.compiler.reset()
    scaled = transform(lambda x: op(x, k).mean())
    f = torch.compile(lambda x: scaled(x[None]).sum(), backend=backend, fullgraph=True)
    assert gradient(f, array.fill, [1.0, 2.0]) == 3


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("way", ["rule", "differences"])
def test_a_work_buffer_is_the_functions_own(way, is_compiled):
    buffer = np.empty(())
    op = numpy_op(lambda x: np.sin(x) + 0 * np.cos(x, out=buffer), finite_differences=way != "rule")
    if way == "rule":
        op.register_vjp(lambda x, y, g: g * buffer, numpy=True)
    torch.compiler.reset()
    f = torch.compile(lambda x: op(x), backend="aot_eager", fullgraph=True) if is_compiled else op
    x = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    (found,) = torch.autograd.grad(f(x) + f(2 * x), x)
    assert found.item() == pytest.approx(np.cos(1) + 2 * np.cos(2))


def test_what_the_code_cannot_read_of_an_object_may_change():
    model, log, memo = Model(), logging.getLogger(__name__), {}
    spline = scipy.interpolate.LinearNDInterpolator([[0, 0], [0, 1], [1, 0]], [2, 2, 2])

    def k_of(owner):
        log.debug("called")
        memo[str(len(memo))] = None
        return owner.k * float(spline(0, 0))

    op = scaling(lambda: k_of(model), lambda: k_of(model))
    assert gradient(op, lambda value: setattr(model, "epoch", value), [1, 2]) == 4


def test_a_variable_that_only_the_function_reads_may_be_rebound():
    op = numpy_op(lambda x: GAIN * x)
    op.register_vjp(lambda x, y, g: g * y / x[0])
    assert gradient(op, set_global, [1.0, 2.0]) == gradient(op, set_global, [1.0, 2.0], True) == 3


def test_a_variable_that_only_the_rule_reads_may_change():
    table, weight = np.ones(1), np.ones(1)
    op = scaling(lambda: table[0], lambda: weight[0])
    assert gradient(op, weight.fill, [1.0, 2.0]) == 4


def test_a_state_carries_the_variable_unless_it_must_be_made_again():
    buffer = np.empty(())
    fresh = numpy_op(lambda x: (GAIN * x, GAIN), state=True)
    reused = numpy_op(lambda x: (GAIN * x, np.positive(GAIN, out=buffer)), state=True)
    for op in (fresh, reused):
        op.register_vjp(lambda x, y, g, state: g * state, numpy=True)
    assert gradient(fresh, set_global, [1.0, 2.0]) == 3
    for op, is_compiled in ((fresh, True), (reused, False)):
        with pytest.raises(RuntimeError, match="variable GAIN"):
            gradient(op, set_global, [1.0, 2.0], is_compiled)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_counters_and_caches_do_not_count(is_compiled):
    calls, table, cache, log, tally = 0, None, {}, [], [0]
    stats, box = {"calls": 0}, types.SimpleNamespace(calls=0)

    def two():
        nonlocal calls, table
        calls += 1
        stats["calls"] += 1
        box.calls += 1
        tally[0] += 1
        table = np.full(1, calls)
        cache[calls] = table[0], stats["calls"], box.calls, tally[0]
        log.append(calls)
        return 2.0 + 0 * log[-1]

    assert gradient(scaling(two, two), lambda _: None, [1, 2], is_compiled) == 4

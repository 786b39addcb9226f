"""Scan, IfElse and OpFromGraph, against the Python backend."""

import tracemalloc

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from pytensor import ifelse
from pytensor.compile import MonitorMode
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.raise_op import Assert
from pytensor.scan.utils import until

from tests.linker.oracle import PYTHON, check, function, normal, plain, table
from torchferry.pytensor import mode

V, M = normal(7), normal(7, 3)


def scan(*args, **kwargs):
    return pytensor.scan(*args, return_updates=False, **kwargs)


def recurrence(x, a, **options):
    start = {"initial": x[:3], "taps": [-3, -1]}
    return scan(lambda u, p, q, a: pt.tanh(a * p - q + u), [x], [start], [a], **options)


def doubling(x, n):
    return scan(lambda p: ([p * 2, p + 1], until(p * 2 > 20)), outputs_info=[x, None], n_steps=n)


def nested(m):
    return scan(lambda row: scan(lambda u, p: u + p / 2, [row], [row[0]])[-1], [m])


SCANS = {
    "map": (lambda m: scan(lambda row: [row.sum(), row * 2], [m]), M),
    "running state": (lambda m: scan(lambda row, p: p * 0.5 + row, [m], [m[0]]), M),
    "last state only": (lambda m: scan(lambda row, p: p * 0.5 + row, [m], [m[0]])[-1], M),
    "last rows only": (lambda x, a: recurrence(x, a)[-2:], V, 0.7),
    "taps": (recurrence, V, 0.7),
    "taps of a sequence": (lambda x: scan(lambda a, b: a - b, [{"input": x, "taps": [-1, 1]}]), V),
    "backwards": (lambda x: scan(lambda u, p: u - p, [x], [x[0]], go_backwards=True), V),
    "index from a sequence": (
        lambda x, m: scan(lambda i, m: m[i, : i % 3].sum(), [pt.arange(5)], None, [m]),
        V,
        M,
    ),
    "stops early": (doubling, 1.5, 10),
    "never stops": (doubling, 1.5, 2),
    "last of an early stop": (lambda x, n: doubling(x, n)[0][-1], 1.5, 10),
    "no steps": (lambda x, n: scan(lambda p: p * 2, outputs_info=[x], n_steps=n), V, 0),
    "nested": (nested, M),
    "sequence longer than the loop": (lambda x: scan(lambda u: u * 2, [x], n_steps=3), V),
    "long": (lambda x: scan(lambda u, p: u + p / 2, [x], [x[0]]), normal(600)),
    "gradient": (lambda x, a: pytensor.grad((recurrence(x, a) ** 2).sum(), [x, a]), V, 0.7),
    "gradient of an early stop": (lambda x, n: pytensor.grad(doubling(x, n)[0].sum(), x), 1.5, 10),
}


@pytest.mark.parametrize(
    "backend", [plain(), mode(compile=False, fallback="raise")], ids=["plain", "rewritten"]
)
@pytest.mark.parametrize("case", **table(SCANS))
def test_scan(case, backend):
    check(*case, mode=backend)


def test_an_early_stop_costs_nothing_for_the_steps_not_taken():
    x, u = pt.dscalar(), pt.dvector()
    path = scan(lambda u, p: (p * u, until(p > 100)), [u], [x])
    f = function([x, u], path, mode(compile=False))
    doubles = np.full(10**6, 2.0)
    tracemalloc.start()
    try:
        (result,) = f(1.0, doubles)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(result, 2.0 ** np.arange(1, 9))
    assert peak < len(doubles)


@pytest.mark.parametrize("taps", [[-1], [-2, -1]])
def test_an_early_stop_writes_no_rows_for_the_steps_not_taken(taps):
    x = pt.dvector()
    start = x if len(taps) == 1 else {"initial": pt.stack([x, x]), "taps": taps}
    path = scan(lambda *p: (p[-1] * 2, until(p[-1][0] > 100)), None, [start], n_steps=10**6)
    f = function([x], path, mode(compile=False))
    with LargestWrite() as watcher:
        (result,) = f(np.ones(3))
    np.testing.assert_array_equal(result.T, [2.0 ** np.arange(1, 9)] * 3)
    assert 0 < watcher.elements < 100


class LargestWrite(torch.overrides.TorchFunctionMode):
    elements = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and "empty" not in func.__name__:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.filterwarnings("ignore:The `mode` argument")
def test_the_body_is_rewritten_by_the_mode_of_the_scan():
    x = pt.dvector()

    def overflowing(own):
        path = scan(lambda u, p: pt.log(1 + pt.exp(u + p)), [x], [x[0]], mode=own)
        return function([x], path, mode(compile=False, fallback="raise"))([400.0])[0]

    assert overflowing(None) == [800]
    assert overflowing(Mode("py", None)) == [np.inf]


@pytest.mark.filterwarnings("ignore:The `mode` argument")
def test_a_mode_that_watches_the_body_of_a_scan_runs_it():
    x, seen = pt.dvector(), []
    watching = MonitorMode(post_func=lambda *args: seen.append(args), optimizer=None)
    with pytensor.config.change_flags(cxx=""):
        path = scan(lambda u, p: u + p, [x], [pt.zeros(())], mode=watching)
        np.testing.assert_allclose(function([x], path, mode(compile=False))(V)[0], V.cumsum())
    assert len(seen) >= len(V)


def test_draws_inside_a_scan_follow_the_seed():
    def walk(backend):
        rng = pytensor.shared(np.random.default_rng(3))

        def step(position, rng):
            rng, draw = pt.random.basic.NormalRV().make_node(rng, None, position, 1.0).outputs
            return draw, rng

        path, last = scan(step, outputs_info=[pt.zeros(()), rng], n_steps=4)
        f = pytensor.function([], path, updates={rng: last}, mode=backend)
        return np.concatenate([f(), f()])

    steps = np.random.default_rng(3).normal(size=(2, 4))
    np.testing.assert_allclose(walk(mode()), steps.cumsum(1).ravel())


@pytest.mark.parametrize("condition", [0, 2])
def test_ifelse(condition):
    check(lambda c, x: ifelse(c, [x[:2], x.sum()], [ifelse(x[0] > 9, x, -x), x[1]]), condition, V)


@pytest.mark.parametrize("backend", [plain(), mode()], ids=["plain", "rewritten"])
def test_the_branch_not_taken_does_not_run(backend):
    x, i = pt.dvector(), pt.lscalar()
    f = function([x, i], ifelse(i < x.size, x[i], Assert("far")(x.sum(), i < 100)), backend)
    assert f(V, 2) == [V[2]]
    assert f(V, 50) == [pytest.approx(V.sum())]
    with pytest.raises(AssertionError, match="far"):
        f(V, 100)


def test_op_from_graph():
    a, n = pt.dvector(), pt.lscalar()
    inner = OpFromGraph([a, n], [a[:n] * 2, a])
    outer = OpFromGraph([a], [inner(a, a.size - 2)[0].sum() * a])
    check(lambda x, k: [*inner(x, k), outer(x), pytensor.grad(outer(x).sum(), x)], V, 3)


@pytest.mark.filterwarnings("ignore:The `mode` argument")
def test_as_the_inner_mode_of_a_scan_in_another_backend():
    x = pt.dvector()
    with pytensor.config.change_flags(cxx=""):
        f = function([x], scan(lambda u, p: u + p, [x], [pt.zeros(())], mode=mode()), PYTHON)
        np.testing.assert_allclose(f(V)[0], V.cumsum())

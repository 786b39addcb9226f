"""Compiled code and its guards. Each compilation takes seconds, so tests share them."""

import pickle
import warnings

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from pytensor.gradient import zero_grad
from pytensor.raise_op import Assert

from tests.linker.lowerings import test_linalg, test_tensor_ops
from tests.linker.ops import Cbrt
from tests.linker.oracle import check, normal, plain, table, versions
from tests.platforms import needs_compiler
from torchferry.pytensor import mode, register_lowering
from torchferry.pytensor._program import code_cache

X, INDEX = pt.dvector("x"), pt.lvector("index")


@pytest.fixture(scope="module")
def linked():
    total = pytensor.shared(0.0)
    # The first part of the split is an output that nothing uses.
    _, x = pt.split(Assert("too large")(X, X[0] < 100), [0, X.size], n_splits=2)
    result = pt.expm1(x)[INDEX] / X.size
    f = pytensor.function(
        [X, INDEX], [result, X, X], updates={total: total + 1}, mode=mode(compile=True)
    )
    f(np.ones(20), [0, 1])
    assert versions(f) == 1
    with torch.inference_mode():
        f(torch.ones(20, dtype=torch.float64, requires_grad=True), [0, 1])
    return f, total


@needs_compiler
def test_compiled_code_follows_its_inputs(linked):
    f, total = linked
    total.set_value(10.0)
    inputs = [(normal(20, seed=i) * 1e-9**i, np.array([i, -1])) for i in range(4)]
    results = [f(*values) for values in inputs]
    for (x, index), (result, first, second) in zip(inputs, results, strict=True):
        np.testing.assert_allclose(result, np.expm1(x)[index] / 20, rtol=1e-13)
        np.testing.assert_array_equal(first, x)
        assert not np.shares_memory(first, second)
    assert (versions(f), total.get_value()) == (1, 14)


@needs_compiler
def test_other_layouts_never_reach_code_made_for_one(linked, monkeypatch):
    f, _ = linked
    monkeypatch.setattr(code_cache, "MOST_VERSIONS", 1)
    long = normal(40)
    for x in (
        long,
        long[::2],
        long[::-2],
        long[:1],
        torch.tensor(long)[::2],
        torch.tensor(long[:20]),
    ):
        f(long[:20], [0, -1])
        np.testing.assert_allclose(f(x, [0, -1])[0], np.expm1(np.asarray(x))[[0, -1]] / len(x))


@pytest.mark.parametrize(
    ("x", "index", "error"), [(200.0, 1, AssertionError), (1.0, 20, IndexError)]
)
@needs_compiler
def test_compiled_checks_raise_and_leave_state(linked, x, index, error):
    f, total = linked
    for _ in range(2):
        f(np.ones(20), [0, 1])
    before = total.get_value()
    with pytest.raises(error):
        f(np.full(20, x), [0, index])
    assert total.get_value() == before


@needs_compiler
def test_a_compiled_function_pickles(linked):
    f, _ = linked
    np.testing.assert_allclose(
        pickle.loads(pickle.dumps(f))(np.ones(20), [0, 1])[0], np.expm1(1) / 20
    )


@needs_compiler
def test_a_fallback_is_not_frozen_and_gradients_still_flow():
    y = pt.dvector()
    outputs = (pt.sin(Cbrt()(X)) * y + y.size).sum()
    f = pytensor.function([X, y], outputs, mode=mode(False, compile=True))
    weights = torch.ones(3, dtype=torch.float64)
    for seed in range(3):
        x = normal(3, seed=seed)
        assert f(x, weights).item() == pytest.approx(np.sin(np.cbrt(x)).sum() + 9)
    assert versions(f) == 1
    gradient = torch.autograd.grad(f(x, weights.requires_grad_()), weights)[0]
    np.testing.assert_allclose(gradient, np.sin(np.cbrt(x)))


@needs_compiler
def test_autograd_and_vmap_run_compiled_code():
    data = normal(3)
    cost = (pt.switch(X > 0, pt.sqrt(X), X) * zero_grad(X) * data).sum()
    f = pytensor.function(
        [X], Assert("too large")(cost, X[0] < 100), mode=mode(False, compile=True)
    )

    def plain(x):
        root = torch.where(x > 0, x.clamp(min=1e-300).sqrt(), x)
        return (root * x.detach() * torch.tensor(data)).sum(-1)

    def results(f, batched, x):
        return [
            *torch.autograd.grad(f(x[0]) ** 2, x),
            *torch.autograd.grad(batched(x).square().sum(), x),
        ]

    for seed in range(3):
        x = torch.tensor(normal(2, 3, seed=seed), requires_grad=True)
        profile = torch.autograd.profiler.profile(enabled=seed == 2)
        with profile:
            found = results(f, torch.vmap(f), x)
        torch.testing.assert_close(found, results(plain, plain, x))
    assert "aten::sqrt" not in {event.name for event in profile.function_events}
    with pytest.raises(AssertionError, match="too large"):
        torch.vmap(f)(x + torch.tensor([[0], [200]]))
    # Cotangents with no plain memory: a zero tensor, and a batch of torch's older vmap.
    assert not torch.autograd.grad(f(x[0]).sgn(), x)[0].any()
    jacobian = torch.autograd.functional.jacobian(f, x[0], vectorize=True)
    torch.testing.assert_close(jacobian, torch.func.grad(plain)(x[0]))


@needs_compiler
def test_auto_compiles_once_that_pays(monkeypatch):
    data = np.arange(50_000.0)
    f = pytensor.function([X], (X * data)[[0, 2]].set(1).sum(), mode=mode())
    for _ in range(5):
        f(data)
    assert versions(f) == 0
    monkeypatch.setattr(code_cache, "COMPILE_SECONDS", 0.0)
    for x in (data, -data, data + 1, np.repeat(data, 2)[::-2], data * 2):
        assert f(x) == pytest.approx(x @ data - 2 * x[2] + 2)
    assert versions(f) == 1


def test_a_failed_compile_warns_once_and_runs_eagerly():
    class ReadsValues(Cbrt):
        pass

    register_lowering(ReadsValues)(lambda node, context: lambda x: x * x[0].item())
    f = pytensor.function([X], ReadsValues()(X), mode=mode(compile=True))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [f([2.0] * n).sum() for n in (1, 2, 3)] == [4, 8, 12]
        assert f([3.0]) == 9
    assert [(w.category, "compile=False" in str(w.message)) for w in caught] == [
        (RuntimeWarning, True)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("case", **table(test_tensor_ops.CASES | test_linalg.CASES))
@needs_compiler
def test_every_lowering_compiles(case):
    check(*case, mode=plain(compile=True), rtol=2e-5)


@pytest.mark.slow
@needs_compiler
def test_every_kind_of_index_compiles():
    def build(x, *parts):
        views = [x[index(*parts)] for index in tables.INDICES.values()]
        return [y for view in views for y in (view, view.set(-view), view.inc(1))]

    tables = test_tensor_ops
    check(build, tables.T, -2, tables.ROWS, tables.MASK, mode=plain(compile=True))

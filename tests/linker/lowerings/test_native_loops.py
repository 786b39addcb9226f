"""Scalar loops and batches of Scans in C, and the loops that `fallbacks` lists."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
import torch
from pytensor import ifelse
from pytensor.graph.replace import vectorize_graph
from pytensor.scalar.loop import ScalarLoop
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import Elemwise

from tests.linker.lowerings.test_compiled_scan import COMPILED, python_calls
from tests.linker.lowerings.test_control_flow import scan
from tests.linker.oracle import function, normal
from tests.platforms import needs_compiler
from torchferry.pytensor import fallbacks, mode

pytestmark = pytest.mark.filterwarnings("ignore:The `mode` argument")


def counting(backend):
    """Adds 1 to each start until it passes its limit, at most `steps` times."""
    x, limit = ps.float64(), ps.float64()
    loop = Elemwise(ScalarLoop([x], [x + 1], [limit], until=x + 1 > limit))
    inputs = [pt.lvector(), pt.dvector(), pt.dscalar()]
    return function(inputs, loop(*inputs), backend)


def counted(steps, starts, limit):
    needed = np.maximum(np.floor(limit - starts) + 1, 1)
    return starts + np.clip(steps, 0, needed), needed <= steps


@pytest.fixture(scope="module")
def count_tensors():
    return counting(mode(False, compile=True))


@pytest.mark.parametrize("size", [0, 1, 17, 65, 256, 700])
def test_each_element_of_a_compiled_scalar_loop_stops_by_itself(count_tensors, size):
    rng = np.random.default_rng(size)
    for limit in (9.5, 3.5, -1):
        values = rng.integers(-1, 12, size), rng.integers(0, 9, size) * 1.0, limit
        for result, expected in zip(count_tensors(*values), counted(*values), strict=True):
            np.testing.assert_array_equal(result.numpy(), expected, strict=True)


@needs_compiler
def test_a_scalar_loop_does_not_split_the_compiled_code_around_it():
    f, steps = counting(COMPILED), np.full(3, 10**6)
    # The first call takes no step, so the loop is compiled after the code around it.
    assert f(steps * 0, np.ones(3), 5)[0].tolist() == [1, 1, 1]
    for limit in (5, 7):
        assert f(steps, np.ones(3), limit)[0].tolist() == [limit + 1] * 3
    assert python_calls(f, steps, np.ones(3), np.array(5000.0)) < 30
    assert fallbacks(f) == []


@needs_compiler
def test_a_scalar_loop_under_vmap_and_autograd(count_tensors):
    steps, starts, limits = np.full(2, 10**6), np.array([0.0, 2.0]), torch.tensor([1.5, 7, 900])
    batched = torch.vmap(lambda limit: count_tensors(steps, starts, limit)[0])
    assert batched(limits.double()).tolist() == [[2, 3], [8, 8], [901, 901]]
    assert python_calls(batched, limits.double() * 10) < 2000
    assert fallbacks(count_tensors) == []
    leaf = torch.tensor(starts, requires_grad=True)
    count_tensors(steps, leaf, 4.0)[0].sum().backward()
    assert leaf.grad.tolist() == [1, 1]
    assert [type(op) for op in fallbacks(count_tensors)] == [ScalarLoop]


def filtered(x, start, rate, **options):
    def step(x, older, old, rate):
        return pt.tanh(rate * old + x) - older / 2, (x * old).sum()

    return scan(step, [x], [{"initial": start, "taps": [-2, -1]}, None], [rate], **options)


def filtered_by_numpy(x, start, rate):
    rows = list(start)
    for row in x:
        rows.append(np.tanh(rate * rows[-1] + row) - rows[-2] / 2)
    return np.array(rows[2:]), (x * rows[1:-1]).sum(1)


@pytest.fixture(scope="module")
def filter_tensors():
    inputs = [pt.dmatrix(), pt.dmatrix(), pt.dscalar()]
    return function(inputs, filtered(*inputs, mode=COMPILED), mode(False, compile=False))


@pytest.mark.parametrize("axes", [(None, None, 0), (0, 0, None)], ids=str)
@needs_compiler
def test_a_batch_of_scans_is_one_loop_in_c(filter_tensors, axes):
    def values(length):
        batches = normal(4, length, 3), normal(4, 2, 3, seed=1), normal(4, seed=2)
        return [torch.tensor(x if a == 0 else x[0]) for x, a in zip(batches, axes, strict=True)]

    batched = torch.vmap(filter_tensors, axes)
    for given in map(values, (5, 9)):
        for i, results in enumerate(zip(*batched(*given), strict=True)):
            row = [(x[i] if a == 0 else x).numpy() for x, a in zip(given, axes, strict=True)]
            for result, expected in zip(results, filtered_by_numpy(*row), strict=True):
                np.testing.assert_allclose(result, expected, rtol=1e-10)
    assert python_calls(batched, *values(1000)) < python_calls(batched, *values(10)) + 100
    assert fallbacks(filter_tensors) == []


@needs_compiler
def test_each_thread_gets_a_loop_in_c(filter_tensors):
    x, start = normal(2000, 3), normal(2, 3)

    def calls(f):
        np.testing.assert_allclose(f(x, start, 0.1)[1], filtered_by_numpy(x, start, 0.1)[1])
        return max(python_calls(f, x, start, 0.1) for _ in range(20))

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(calls, filter_tensors).result() < 1000
    assert calls(filter_tensors) < 1000


@needs_compiler
def test_a_vectorised_scan_is_one_loop_in_c():
    x, start, rate, rates = pt.dmatrix(), pt.dmatrix(), pt.dscalar(), pt.dvector()
    output = vectorize_graph(filtered(x, start, rate)[1], {rate: rates})
    f, values = function([x, start, rates], output, COMPILED), (normal(300, 3), normal(2, 3))
    for batch in ([0.1, 0.2], [0.3, -0.4]):
        expected = [filtered_by_numpy(*values, rate)[1] for rate in batch]
        np.testing.assert_allclose(f(*values, batch)[0], expected, rtol=1e-9)
    longer = normal(5000, 3), values[1], np.ones(2)
    f(*longer)
    assert python_calls(f, *longer) < 2000
    assert fallbacks(f) == []


def test_a_scan_whose_body_cannot_compile_is_a_fallback():
    x = pt.dvector()
    path = scan(lambda x, total: ifelse(x > 0, total + x, total / 2), [x], [x[0]])
    assert [type(op) for op in fallbacks(function([x], path, mode(fallback="raise")))] == [Scan]
    assert fallbacks(function([x], path, mode(compile=False))) == []


def test_the_loops_in_gradients_of_special_functions_can_compile():
    a, b, x = pt.dvectors("a", "b", "x")
    cost = pt.betainc(a, b, x) + pt.gammainc(a, x) + pt.gammaincc(b, x) + pt.hyp2f1(a, b, a + b, x)
    assert fallbacks(function([a, b, x], pytensor.grad(cost.sum(), [a, b]), mode())) == []

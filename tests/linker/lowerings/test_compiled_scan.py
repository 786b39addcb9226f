"""Scan's loop in C. Each body takes seconds to compile, so tests share them."""

import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from pytensor.raise_op import Assert
from pytensor.scan.utils import until
from torch.fx.experimental.proxy_tensor import make_fx

from tests.linker.lowerings.test_control_flow import SCANS, recurrence, scan
from tests.linker.oracle import check, function, normal, plain, reference, table
from tests.platforms import needs_compiler
from torchferry import numpy_op
from torchferry._native import core
from torchferry.pytensor import mode
from torchferry.pytensor._inductor.replay import Replay

pytestmark = pytest.mark.filterwarnings("ignore:The `mode` argument")

# As a Scan's own mode, this spares compiling the graph around it for each length.
COMPILED = mode(compile=True)


def python_calls(f, *values):
    """How many Python functions one call of `f` enters."""
    events = []
    sys.setprofile(lambda frame, event, arg: events.append(event))
    try:
        f(*values)
    finally:
        sys.setprofile(None)
    return events.count("call")


@pytest.fixture(scope="module")
def differentiated():
    x, a = pt.dvector(), pt.dscalar()

    def outputs(**options):
        path = recurrence(x, a, **options)
        return [path, *pytensor.grad((path**2).sum(), [x, a])]

    return [x, a], outputs(), function([x, a], outputs(mode=COMPILED), mode(compile=False))


@pytest.mark.parametrize("x", [normal(9), normal(3), normal(80)[::-2]], ids=len)
def test_values_and_gradients_for_any_length(differentiated, x):
    inputs, outputs, f = differentiated
    for a in (0.7, -0.2):
        for result, want in zip(f(x, a), reference(inputs, outputs, [x, a]), strict=True):
            np.testing.assert_allclose(result, want, rtol=1e-11, strict=True)


@needs_compiler
def test_no_python_runs_for_each_step(differentiated):
    f = differentiated[2]
    f(normal(10), 0.7)
    assert python_calls(f, normal(1000), 0.7) < python_calls(f, normal(10), 0.7) + 100


@pytest.fixture(scope="module")
def search():
    """Follows `links` from 0 until it is back. Returns the visits and the last two totals."""
    links, limit = pt.lvector(), pt.lscalar()

    def step(i, total, links):
        return [links[i], total + i, i * pt.arange(2)], until(pt.eq(links[i], 0))

    start = [pt.zeros((), "int64"), limit * 0, None]
    visits, totals, pairs = scan(step, None, start, [links], n_steps=limit, mode=COMPILED)
    return function([links, limit], [visits, totals[-2:], pairs], mode(False, compile=False))


@pytest.mark.parametrize(("limit", "taken"), [(10**6, 4), (4, 4), (3, 3), (2, 2)])
def test_a_loop_stops_at_its_condition_or_its_limit(search, limit, taken):
    visits, totals, pairs = search([2, 3, 1, 0], limit)
    assert visits.tolist() == [2, 1, 3, 0][:taken]
    assert totals.tolist() == [0, 2, 3, 6][:taken][-2:]
    assert pairs.tolist() == [[0, 0], [0, 2], [0, 1], [0, 3]][:taken]


def test_a_check_that_fails_in_a_later_step_raises(search):
    earlier = search([1, 2, 3, 0], 9)[0]
    with pytest.raises(IndexError, match="out of bounds"):
        search([2, 3, 9, 0], 9)
    with torch.inference_mode():
        assert search([3, 0, 0, 1], 9)[0].tolist() == [3, 1, 0]
    assert earlier.tolist() == [1, 2, 3, 0]


@pytest.fixture(scope="module")
def whole():
    """A Scan that compiles with the graph around it. Only its last three rows are kept."""
    x, links = pt.dvector(), pt.lvector()
    start = {"initial": Assert("no start")(x, x[0] > 0)[:2], "taps": [-2, -1]}
    path = scan(lambda i, p, q, x: p * x[i] + pt.sin(q), [links[::-1]], [start], [x])
    return [x, links], path[-3:] * 2, function([x, links], path[-3:] * 2, COMPILED)


@needs_compiler
def test_a_scan_does_not_split_the_compiled_code_around_it(whole):
    inputs, output, f = whole
    f(np.ones(4), [0] * 7)  # compiles on equal initial values, which hide a mix-up of rows
    cases = [[np.abs(normal(4, seed=i)), np.arange(i, i + 7) % 4] for i in range(5)]
    for values, result in [(values, f(*values)) for values in cases]:
        np.testing.assert_allclose(result, reference(inputs, output, values), rtol=1e-12)
    assert python_calls(f, *cases[0]) < 20


@pytest.mark.parametrize(("start", "error"), [(1.0, IndexError), (-1.0, AssertionError)])
def test_compiled_code_around_a_scan_raises_the_first_error(whole, start, error):
    f = whole[2]
    good = [f(np.ones(4), [0] * 7) for _ in range(3)]
    with pytest.raises(error):
        f(np.full(4, start), [0, 0, 0, 4, 0, 0, 0])
    np.testing.assert_allclose(f(np.ones(4), [0] * 7), good[0])


def test_a_replay_shows_no_made_up_values_to_a_users_function():
    seen = []
    double = numpy_op(lambda x: seen.append(x.tolist()) or x * 2)
    x = torch.ones(2)
    traced = make_fx(double)(x)
    replay = Replay(lambda arguments: [traced(*arguments)], [x], [], [x * 2])
    assert seen[-2:] == [[1, 1], [1, 1]]
    assert replay.outputs[0].tolist() == [2, 2]


def test_a_replay_repeats_the_ops_that_are_left_to_torch():
    def code(arguments):
        a, b = arguments
        return [torch.mm(torch.linalg.cholesky_ex(a)[0], b, out=torch.empty(2, 2))]

    a, b = torch.eye(2) * 4, torch.ones(2, 2)
    replay = Replay(code, [a], [b], [b * 2])
    replay.inputs[0][...] = np.eye(2) * 9
    core.run_loop(1, replay.calls, (), (), None, None)
    np.testing.assert_array_equal(replay.outputs[0], b * 3)


def test_a_replay_that_misses_work_is_refused():
    def code(arguments):
        return [torch.from_numpy(arguments[0].numpy() * 2)]

    with pytest.raises(AssertionError, match="not close"):
        Replay(code, [torch.zeros(2)], [], [torch.zeros(2)])


@pytest.mark.parametrize(
    "rows",
    [np.zeros((0, 2)), np.zeros((4, 3)), np.zeros((4, 2), "i8"), np.zeros((8, 2))[::2]],
    ids=["none", "wider", "other dtype", "strided"],
)
def test_the_c_loop_refuses_rows_that_do_not_match(rows):
    with pytest.raises(ValueError, match="does not match"):
        core.run_loop(1, (), (), ((np.zeros(2), rows, 0),), None, None)


def test_an_error_in_a_call_ends_the_c_loop():
    items = [1, 2, 3]
    with pytest.raises(IndexError):
        core.run_loop(10**12, ((items.pop, ()),), (), (), None, None)
    assert items == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend", [plain(compile=True), mode(compile=True)], ids=["plain", "rewritten"]
)
@pytest.mark.parametrize("case", **table(SCANS))
@needs_compiler
def test_every_kind_of_scan_compiles(case, backend):
    check(*case, mode=backend)

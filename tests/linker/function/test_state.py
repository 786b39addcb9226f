"""Shared variables, on the CPU and on a device with memory of its own."""

import copy
import gc
import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from pytensor.raise_op import Assert

from tests.linker.ops import Cbrt
from torchferry.pytensor import mode


@pytest.fixture(params=["cpu", "offloaded", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "offloaded":
        request.getfixturevalue("offloaded")
    return "cuda" if request.param == "cuda" else "cpu"


def counter(state, backend, amount=1.0):
    if backend == "FAST_RUN" and not pytensor.config.cxx:
        backend = pytensor.Mode("vm", "fast_run")  # PyTensor 2.38 resolves the name to a tuple
    return pytensor.function([], state.sum(), updates={state: state + amount}, mode=backend)


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("other", ["FAST_RUN", "NUMBA", "JAX"])
def test_other_backends_see_current_values(device, other, ours_first):
    if other != "FAST_RUN":
        pytest.importorskip(other.lower())
    state = pytensor.shared(np.zeros(2))
    backends = [mode(False, device), other][:: 1 if ours_first else -1]
    steps = [counter(state, backends[0])]
    steps[0]()
    steps.append(counter(state, backends[1]))
    expected = 1
    for action in np.random.default_rng(0).integers(0, 4, 120):
        if action == 2:
            assert state.get_value().tolist() == [expected] * 2
        elif action == 3:
            expected += 10
            state.set_value(np.full(2, expected, float))
        else:
            assert steps[action]() == 2 * expected
            expected += 1


def test_a_hundred_steps_and_a_read_fetch_once(offloaded):
    state, data = pytensor.shared(np.zeros(2)), pytensor.shared(np.ones(2))
    step, peek = counter(state, mode(False), data), pytensor.function([], state, mode=mode(False))
    for i in range(100):
        step()
        assert peek()[0] == i + 1
    assert offloaded == ["upload", "upload"]
    assert state.get_value().tolist() == state.get_value().tolist() == [100, 100]
    assert offloaded[2:] == ["download"]


def test_setting_a_value_does_not_fetch_the_old_one(offloaded):
    state = pytensor.shared(np.zeros(2))
    step = counter(state, mode())
    step()
    with pytest.raises(TypeError, match="dimensions"):
        state.set_value(np.ones((2, 2)))
    assert step() == 2
    state.set_value(np.ones(3))
    assert step() == 3
    assert "download" not in offloaded


def test_state_returns_to_the_device_when_the_other_function_is_gone(offloaded):
    state = pytensor.shared(np.zeros(2))
    step, other = counter(state, mode()), counter(state, "FAST_COMPILE")
    step()
    assert offloaded == ["upload", "download"]
    del other
    gc.collect()
    assert [step() for _ in range(3)] == [2, 4, 6]
    assert offloaded[2:] == ["upload"]


def test_writes_to_a_borrowed_value_are_seen(device):
    memory = np.zeros(4)
    state = pytensor.shared(memory, borrow=True)
    total = pytensor.function([], state.sum(), mode=mode(device=device))
    assert total() == 0
    memory[0] = 1
    assert total() == 1
    state.set_value(memory[:2], borrow=True)
    assert total() == 1
    memory[1] = 2
    assert total() == 3
    state.set_value(np.zeros(2))
    assert total() == 0
    state.get_value(borrow=True)[0] = 7
    assert total() == 7


def test_updates_happen_together_and_leave_no_aliases(device):
    a, b, c = (pytensor.shared(np.array([float(n)])) for n in range(3))
    x, given = pt.dvector(), np.array([9.0])
    pytensor.function([x], updates={a: b, b: a, c: x}, mode=mode(device=device))(given)
    given[0] = -1
    assert [v.get_value()[0] for v in (a, b, c)] == [1, 0, 9]


def test_a_call_that_raises_changes_nothing(device):
    state, rng, x = (
        pytensor.shared(np.zeros(2)),
        pytensor.shared(np.random.default_rng(1)),
        pt.dvector(),
    )
    next_rng, draw = pt.random.basic.NormalRV().make_node(rng, None, 0.0, 1.0).outputs
    result = Cbrt()(Assert("negative")(x + draw, x[0] > 0))
    f = pytensor.function(
        [x],
        result,
        updates={state: state + draw, rng: next_rng},
        mode=mode(device=device).including("random_make_inplace"),
    )
    f([1.0, 1.0])
    for bad, error in (([-1.0, 1.0], AssertionError), ([1.0, np.nan], FloatingPointError)):
        with pytest.raises(error):
            f(bad)
    f([1.0, 1.0])
    assert state.get_value()[0] == np.random.default_rng(1).normal(size=2).sum()


def test_a_copy_shares_swaps_or_freezes_state(device):
    state, spare = pytensor.shared(np.zeros(2)), pytensor.shared(np.full(2, 50.0))
    step = counter(state, mode(device=device))
    step()
    same, swapped = step.copy(share_memory=True), step.copy(swap={state: spare})
    frozen = step.copy(delete_updates=True)
    calls = [same, step, swapped, frozen, frozen, swapped, same]
    assert [np.sum(f()) for f in calls] == [2, 4, 100, 6, 6, 102, 6]
    assert (state.get_value()[0], spare.get_value()[0]) == (4, 52)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_pickle_carries_current_state(device, duplicate):
    state = pytensor.shared(np.zeros(2))
    step = counter(state, mode(device=device))
    step()
    step2, state2 = duplicate((step, state))
    assert [step2(), step2(), step()] == [2, 4, 2]
    assert (state.get_value()[0], state2.get_value()[0]) == (2, 3)


def test_a_pickled_variable_does_not_need_torchferry(device):
    state = pytensor.shared(np.zeros(2))
    counter(state, mode(device=device))()
    assert b"torchferry.pytensor" not in pickle.dumps(state)


def test_state_holds_no_autograd_history(device):
    state, x = pytensor.shared(np.ones(2)), pt.dvector()
    f = pytensor.function(
        [x], (state * x).sum(), updates={state: state * x}, mode=mode(False, device)
    )
    for expected in (1, 3):
        given = torch.full((2,), 3.0, requires_grad=True)
        f(given).backward()
        assert given.grad.tolist() == [expected] * 2


def test_an_update_in_place_does_not_reach_a_pending_gradient(device):
    state, x = pytensor.shared(np.ones(2)), pt.dvector()
    given = torch.ones(2, requires_grad=True)
    result = pytensor.function([x], (state * x).sum(), mode=mode(False, device))(given)
    counter(state, "FAST_RUN")()
    assert torch.autograd.grad(result, given)[0].tolist() == [1, 1]


@pytest.mark.parametrize("transform", [lambda f: f, torch.vmap], ids=["plain", "vmap"])
def test_a_write_to_an_array_does_not_reach_a_pending_gradient(transform):
    given, state = np.array([1.0, 2.0]), np.array([10.0, 20.0])
    x, data = pt.dvector(), pt.dvector()
    products = (x * data).sum() + (x * pytensor.shared(state, borrow=True)).sum()
    f = pytensor.function([x, data], products, mode=mode(False, compile=False))
    point = torch.ones(1, 2, dtype=torch.float64, requires_grad=True)
    total = transform(lambda x: f(x.flatten(), given))(point).sum()
    given[:], state[:] = 0, 0
    total.backward()
    assert point.grad.tolist() == [[11, 22]]

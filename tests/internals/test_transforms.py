"""The private torch names behind reading values, and behind conversions in compiled code."""

import numpy as np
import pytest
import torch
from torch.func import functionalize, grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from tests.versions import needs_lazy_inputs
from torchferry import _torch_internals as internals


def test_wrappers_are_told_apart_and_taken_off():
    x = torch.ones(3, 2)
    found = []

    def f(t):
        while internals.is_transform_wrapper(t):
            kinds = internals.is_batched_wrapper(t), internals.is_functional_wrapper(t)
            found.append((internals.wrapper_level(t), *kinds))
            t = internals.wrapped_value(t)
        assert t is x

    vmap(grad(functionalize(lambda t: f(t) or t.sum())))(x)
    assert found == [(3, False, True), (2, False, False), (1, True, False)]


def test_pending_writes_are_applied():
    def f(x):
        y = x.clone()
        y[0].add_(1)
        internals.apply_pending_writes(y)
        return internals.wrapped_value(y)

    assert functionalize(f)(torch.zeros(2)).tolist() == [1, 0]


def test_transforms_are_lifted_and_put_back():
    def f(x):
        with internals.transforms_lifted_from(2):
            assert internals.wrapper_level(torch.ones(1)) == 1
        with internals.transforms_lifted_from(0):
            assert not internals.is_func_transform_running()
        assert internals.is_func_transform_running()
        return x**3

    assert grad(grad(f))(torch.tensor(2.0)) == 12


@pytest.mark.parametrize(
    "trace",
    [
        lambda f, x: make_fx(f)(x),
        lambda f, x: make_fx(f, pre_dispatch=True)(x),
        lambda f, x: torch.jit.trace(f, x),
    ],
)
def test_tracers_are_noticed_and_can_be_paused(trace):
    def f(x):
        seen.append(internals.is_recording_graph())
        with internals.dispatch_modes_lifted(), internals.jit_trace_paused():
            assert not internals.is_recording_graph()
        return x + 1

    seen = []
    assert trace(f, torch.zeros(1))(torch.ones(1)) == 2
    assert seen[0]
    assert not internals.is_recording_graph()


def test_modes_are_noticed_and_lifted():
    assert not internals.has_dispatch_modes()
    with FlopCounterMode(display=False), torch.device("meta"):
        assert internals.has_dispatch_modes()
        with internals.function_modes_lifted():
            assert torch.ones(1).is_cpu
        assert torch.ones(1).is_meta


def test_fake_tensors_are_stand_ins():
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(1)
    assert internals.is_tracer_stand_in(fake)
    assert not internals.is_tracer_stand_in(torch.nn.Parameter(torch.ones(1)))


def test_forward_ad_is_noticed():
    with torch.autograd.forward_ad.dual_level():
        assert internals.is_forward_ad_open()
    assert not internals.is_forward_ad_open()


def test_holders_of_a_storage_are_counted():
    tensor = torch.ones(2)
    assert internals.storage_holder_count(tensor) == 1
    assert internals.storage_holder_count(tensor.detach()) == 2


def test_a_graph_break_gives_its_reason():
    def f(x):
        internals.break_graph("because")
        return x + 1

    with pytest.raises(RuntimeError, match="because"):
        torch.compile(f, backend="eager", fullgraph=True)(torch.ones(1))


def test_a_skipped_function_runs_eagerly_and_sees_the_frame_hook():
    def probe(x):
        return x + 1, torch.compiler.is_dynamo_compiling(), bool(internals.dynamo_frame_hook())

    fast = torch.compile(probe, backend="eager")
    internals.never_compile_alone(probe)
    assert fast(torch.ones(1))[1:] == (False, True)
    assert not internals.dynamo_frame_hook()


def test_a_constant_function_is_run_and_not_traced():
    is_traced = internals.constant_under_dynamo(lambda: torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: x + is_traced(), backend="eager")(torch.zeros(1)) == 0


def example(array):
    return torch.from_numpy(array)


@needs_lazy_inputs
def test_a_screened_array_becomes_an_input_of_the_graph():
    fast = torch.compile(lambda a: internals.screened_input(a, example) + 1, backend="eager")
    assert [fast(np.array([value])).item() for value in (1.0, 2.0)] == [2, 3]

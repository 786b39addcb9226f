"""The values behind a tensor, under torch.func's transforms and torch's tracers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch.autograd import forward_ad

from torchferry import _torch_internals as internals
from torchferry._errors import Refusal

_REMEDY = (
    "To compute with NumPy there, wrap the NumPy code in torchferry.numpy_op. "
    "To print or log the values, use torchferry.debug_callback."
)
_BATCHED = f"is batched by vmap, so it stands for many arrays and not for one. {_REMEDY}"
TRACED = (
    "is being traced (by torch.export, make_fx or jit.trace), and a graph cannot follow its "
    f"values into NumPy. {_REMEDY}"
)
_FAKE = f"is a fake tensor, which torch traces with and which has no values. {_REMEDY}"

_NOTHING_TO_SUSPEND = nullcontext()


def is_active() -> bool:
    """Whether a torch.func transform, a tracer or a mode sees the torch calls of this thread."""
    return internals.is_intercepted()


def is_transforming() -> bool:
    """Whether this thread is inside a torch.func transform, which may depend on any tensor."""
    return internals.is_func_transform_running()


def plain_values(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor with the current values of `tensor` and no wrapper or tangent.

    It is `tensor` itself if there is nothing to take off. Otherwise a transform depends on its
    memory. Call this outside `suspended`, and work on the result inside it.
    """
    if internals.is_intercepted() and internals.is_recording_graph():
        raise Refusal(RuntimeError, TRACED)
    while True:
        if type(tensor) is not torch.Tensor and internals.is_tracer_stand_in(tensor):
            raise Refusal(RuntimeError, _FAKE)
        if not internals.is_transform_wrapper(tensor):
            return _primal(tensor) if internals.is_forward_ad_open() else tensor
        if internals.is_batched_wrapper(tensor):
            raise Refusal(RuntimeError, _BATCHED)
        if internals.is_functional_wrapper(tensor):
            _bring_up_to_date(tensor)
        tensor = internals.wrapped_value(tensor)


def _bring_up_to_date(tensor: torch.Tensor) -> None:
    # The wrapper keeps what this computes. So the transforms around its functionalize must see
    # the replayed writes, even if we are called under no_grad, and those within it must not.
    with internals.transforms_lifted_from(internals.wrapper_level(tensor)), torch.enable_grad():
        internals.apply_pending_writes(tensor)


def _primal(tensor: torch.Tensor) -> torch.Tensor:
    with suspended():
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_inference():
            return tensor  # these carry no tangent, and unpack_dual refuses some of them
        primal, tangent = forward_ad.unpack_dual(tensor)
    return tensor if tangent is None else primal


def suspended() -> AbstractContextManager[None]:
    """A context in which no transform, tracer or mode sees what is done with plain tensors."""
    return _suspend() if internals.is_intercepted() else _NOTHING_TO_SUSPEND


@contextmanager
def _suspend() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(internals.function_modes_lifted())
        stack.enter_context(internals.transforms_lifted_from(0))
        if internals.has_dispatch_modes():
            stack.enter_context(internals.dispatch_modes_lifted())
        stack.enter_context(internals.jit_trace_paused())
        yield

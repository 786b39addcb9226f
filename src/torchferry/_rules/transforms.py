"""The values behind a tensor, under torch.func's transforms and torch's tracers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch.autograd import forward_ad

from torchferry._compat import modes, wrappers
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


def plain_values(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor with the current values of `tensor` and no wrapper or tangent.

    It is `tensor` itself if there is nothing to take off. Otherwise a transform depends on its
    memory. Call this outside `suspended`, and work on the result inside it.
    """
    if modes.is_recording_graph():
        raise Refusal(RuntimeError, TRACED)
    while wrappers.unwrap_once(tensor) is not tensor:
        if wrappers.is_batch(tensor):
            raise Refusal(RuntimeError, _BATCHED)
        wrappers.apply_pending_writes(tensor)
        tensor = wrappers.unwrap_once(tensor)
    if wrappers.is_legacy_batch(tensor):
        raise Refusal(RuntimeError, _BATCHED)
    if wrappers.is_tracer_stand_in(tensor):
        raise Refusal(RuntimeError, _FAKE)
    return _primal(tensor) if wrappers.forward_ad_level() >= 0 else tensor


def _primal(tensor: torch.Tensor) -> torch.Tensor:
    with suspended():
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_inference():
            return tensor  # these carry no tangent, and unpack_dual refuses some of them
        primal, tangent = forward_ad.unpack_dual(tensor)
    return tensor if tangent is None else primal


def suspended() -> AbstractContextManager[None]:
    """A context in which no transform, tracer or mode sees what is done with plain tensors."""
    return _suspend() if modes.is_intercepted() else _NOTHING_TO_SUSPEND


@contextmanager
def _suspend() -> Iterator[None]:
    with modes.lifted(), wrappers.lifted_from(0) if modes.has_transforms() else nullcontext():
        yield

"""Autograd nodes that belong to one level of differentiation, and the switch of forward mode."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch.autograd import forward_ad

from torchferry._compat.names import PrivateNames, optional

_torch = PrivateNames(
    "derivatives of a numpy_op",
    single_level_function="torch.autograd.function:_SingleLevelFunction",
    compiled_autograd_key="torch.autograd:Function._compiled_autograd_key",
    forward_grad_mode="torch.autograd.forward_ad:_set_fwd_grad_enabled",
)
_forward = PrivateNames(
    "derivatives of a numpy_op, and arrays under torch.compile",
    is_enabled="torch._C:_is_fwd_grad_enabled",
)
_levels = PrivateNames(
    "derivatives of a numpy_op under torch.func",
    allow_single_level="torch._functorch.utils:enable_single_level_autograd_function",
)
# Without it, gradients that nobody asked for are computed too.
_will_execute: Callable[[object], bool] = optional(
    "torch._C:_will_engine_execute_node", lambda node: True
)
set_grad_enabled: Callable[[bool], object] = optional(
    "torch._C:_set_grad_enabled", torch.set_grad_enabled
)


class NodeClass(Protocol):
    def apply(self, *args: object) -> tuple[torch.Tensor, ...]: ...


def is_forward_grad_enabled() -> bool:
    return bool(_forward.is_enabled())


def needs_node(tensors: Sequence[torch.Tensor]) -> bool:
    """In an operator's autograd kernel: whether either mode follows one of `tensors`."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return True
    # Compiled graphs enter a dual level without telling Python, hence the explicit level.
    return is_forward_grad_enabled() and any(
        forward_ad.unpack_dual(tensor, level=0).tangent is not None for tensor in tensors
    )


def forward_grad_mode(enabled: bool) -> AbstractContextManager[None]:
    mode: AbstractContextManager[None] = _torch.forward_grad_mode(enabled)
    return mode


def single_level_function(name: str, **methods: Callable[..., object]) -> NodeClass:
    """Like a subclass of autograd.Function, but one that torch.func does not take over."""
    methods["_compiled_autograd_key"] = _torch.compiled_autograd_key
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(name, (_torch.single_level_function,), members)  # type: ignore[return-value]


def apply_at_one_level(function: NodeClass, *args: object) -> tuple[torch.Tensor, ...]:
    """Apply a `single_level_function` to the innermost transform's wrappers as they are."""
    with _levels.allow_single_level():
        return function.apply(*args)


def backward_will_reach(node: object) -> bool:
    """Whether the running backward pass uses the gradient that flows into `node`."""
    try:
        return _will_execute(node)
    except RuntimeError:  # torch's answer for a leaf that autograd.grad was asked about
        return True

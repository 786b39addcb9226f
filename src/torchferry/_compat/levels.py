"""Moves tensors into and out of one level of torch.func, and of the vmap that came before it."""

from contextlib import AbstractContextManager
from typing import Protocol

import torch

from torchferry._compat import wrappers
from torchferry._compat.names import PrivateNames

_torch = PrivateNames(
    "numpy_op under torch.func",
    innermost="torch._functorch.pyfunctorch:retrieve_current_functorch_interpreter",
    unwrap_if_dead="torch._C:_functorch.unwrap_if_dead",
    wrap_for_grad="torch._C:_functorch._wrap_for_grad",
    wrap_batch="torch._C:_functorch._add_batch_dim",
    unwrap_batch="torch._C:_functorch._unwrap_batched",
)
_functional = PrivateNames(
    "numpy_op under functionalize", wrap="torch._C:_functorch._wrap_functional_tensor"
)
_legacy = PrivateNames(
    "numpy_op with is_grads_batched=True",
    enter="torch._C:_vmapmode_increment_nesting",
    leave="torch._C:_vmapmode_decrement_nesting",
    wrap="torch:_add_batch_dim",
    unwrap="torch:_remove_batch_dim",
)


class _Kind(Protocol):
    name: str


class Transform(Protocol):
    """One running transform."""

    def key(self) -> _Kind: ...
    def level(self) -> int: ...
    def lower(self) -> AbstractContextManager[None]: ...


def innermost_transform() -> Transform:
    transform: Transform = _torch.innermost()
    return transform


def without_dead_wrappers(tensor: torch.Tensor) -> torch.Tensor:
    live: torch.Tensor = _torch.unwrap_if_dead(tensor)
    return live


def unwrap(tensor: torch.Tensor, level: int) -> torch.Tensor:
    """`tensor` as the transforms outside `level` see it. Not for a level of vmap."""
    if wrappers.level(tensor) != level:
        return tensor
    wrappers.apply_pending_writes(tensor)
    return wrappers.unwrap_once(tensor)


def wrap_for_autodiff(tensor: torch.Tensor, level: int) -> torch.Tensor:
    wrapped: torch.Tensor = _torch.wrap_for_grad(tensor, level)
    return wrapped


def wrap_for_functionalize(tensor: torch.Tensor, level: int) -> torch.Tensor:
    wrapped: torch.Tensor = _functional.wrap(tensor, level)
    return wrapped


def wrap_batch(tensor: torch.Tensor, level: int) -> torch.Tensor:
    wrapped: torch.Tensor = _torch.wrap_batch(tensor, 0, level)
    return wrapped


def unwrap_batch(tensor: torch.Tensor, level: int) -> tuple[torch.Tensor, int | None]:
    """The whole batch and its dimension, or `tensor` and None if `level` does not batch it."""
    batch, dim = _torch.unwrap_batch(tensor, level)
    return batch, dim


def legacy_vmap_level() -> int:
    level: int = _legacy.enter() - 1
    _legacy.leave()
    return level


def wrap_legacy_batch(tensor: torch.Tensor, level: int) -> torch.Tensor:
    wrapped: torch.Tensor = _legacy.wrap(tensor, 0, level)
    return wrapped


def unwrap_legacy_batch(tensor: torch.Tensor, level: int) -> tuple[torch.Tensor, int | None]:
    if not wrappers.is_legacy_batch(tensor):
        return tensor, None
    return _legacy.unwrap(tensor, level, 1, 0), 0

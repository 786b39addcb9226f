"""Checks on sizes, broadcasting and indices, which raise what PyTensor raises."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import SupportsInt

import numpy as np
import torch
from pytensor.graph.basic import Constant

from torchferry.pytensor._core import checks, forms
from torchferry.pytensor._core.types import Var


def as_sizes(values: Iterable[SupportsInt]) -> list[int]:
    sizes = [int(value) for value in values]
    if any(size < 0 for size in sizes):
        raise ValueError(f"negative dimensions are not allowed, but the shape is {tuple(sizes)}")
    return sizes


def check_same_shape(x: torch.Tensor, y: torch.Tensor) -> None:
    if x.shape != y.shape:
        raise ValueError(f"Shape mismatch: {tuple(x.shape)} and {tuple(y.shape)} must be equal.")


def broadcast_to(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """`x` as NumPy would broadcast it for an assignment into `shape`."""
    while x.ndim > len(shape) and x.shape[0] == 1:
        x = x[0]
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or any(have not in (1, want) for have, want in pairs):
        raise ValueError(f"could not broadcast shape {tuple(x.shape)} into {tuple(shape)}")
    return x.expand(tuple(shape))


def forbid_runtime_broadcast(variable: Var, x: torch.Tensor, shape: Sequence[int]) -> None:
    """PyTensor's gradients are right only for broadcasting that the types declare."""
    for declared, have, want in zip(
        variable.type.shape[::-1], x.shape[::-1], shape[::-1], strict=False
    ):
        if declared != 1 and have == 1 and want != 1:
            raise ValueError(
                f"Runtime broadcasting not allowed: {variable} has shape {tuple(x.shape)}, "
                f"and {tuple(shape)} is needed. Use specify_broadcastable to allow it."
            )


def bounds_check(variable: Var) -> Callable[[torch.Tensor, int], torch.Tensor]:
    """A function that checks the indices in `variable` against a size, and wraps negative ones.

    torch's own check may end the process, in compiled code and on a GPU.
    """
    known = None
    if isinstance(variable, Constant) and variable.type.dtype != "bool" and np.size(variable.data):
        known = int(np.min(variable.data)), int(np.max(variable.data))

    def check(index: torch.Tensor, size: int) -> torch.Tensor:
        error = functools.partial(IndexError, f"index is out of bounds for an axis of size {size}")
        index = forms.cast(index, torch.int64)
        if known is not None:
            if known[0] < -size or known[1] >= size:
                raise error()
            return index if known[0] >= 0 else torch.where(index < 0, index + size, index)
        if size == 0 and index.numel():
            raise error()
        index = torch.where(index < 0, index + size, index)
        inside = index.clamp(0, size - 1)
        checks.require(inside == index, error)
        return inside

    return check

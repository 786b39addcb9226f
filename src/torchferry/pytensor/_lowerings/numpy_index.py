"""Reading and writing tensors by NumPy's rules of indexing.

An index is a list of ints, slices, None, and int64 tensors that are in bounds and not negative.
Nothing here writes to its arguments or reads a tensor's values.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch

from torchferry.pytensor._lowerings import validation

Entry = int | slice | torch.Tensor | None
Write = Literal["set", "set_distinct", "add", "add_once"]


def _ascending(entry: slice, size: int) -> tuple[int, int, int, bool]:
    """The start, stop and step that cover a slice upward, and whether it runs downward."""
    span = range(*entry.indices(size))
    if not span:
        return 0, 0, 1, False
    return min(span[0], span[-1]), max(span[0], span[-1]) + 1, abs(span.step), span.step < 0


def _sliced(x: torch.Tensor, axis: int, entry: slice) -> torch.Tensor:
    if entry == slice(None):
        return x
    start, stop, step, downward = _ascending(entry, x.shape[axis])
    x = x[(slice(None),) * axis + (slice(start, stop, step),)]
    return x.flip(axis) if downward else x


def take(x: torch.Tensor, index: Sequence[Entry]) -> torch.Tensor:
    """``x[index]``."""
    gathers = any(isinstance(entry, torch.Tensor) for entry in index)
    axis = 0
    arrays = {}
    for entry in index:
        if entry is None:
            x = x.unsqueeze(axis)
        elif isinstance(entry, slice):
            x = _sliced(x, axis, entry)
        elif isinstance(entry, torch.Tensor):
            arrays[axis] = entry
        elif gathers:
            # Beside an array an int is one too, which decides where the new axes go.
            arrays[axis] = torch.full((), entry, dtype=torch.int64, device=x.device)
        else:
            x = x.select(axis, entry)
            continue
        axis += 1
    return _gather(x, arrays) if arrays else x


def _gather(x: torch.Tensor, arrays: dict[int, torch.Tensor]) -> torch.Tensor:
    shapes = [tuple(array.shape) for array in arrays.values()]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(f"index arrays of shapes {shapes} cannot be broadcast together") from None
    if not shape:
        # torch would read a 0-D index on the host.
        for axis, array in reversed(arrays.items()):
            x = x.index_select(axis, array.reshape(1)).squeeze(axis)
        return x
    full = [arrays[a].expand(shape) if a in arrays else slice(None) for a in range(max(arrays) + 1)]
    return x[tuple(full)]


def put(x: torch.Tensor, index: Sequence[Entry], y: torch.Tensor, how: Write) -> torch.Tensor:
    """A copy of `x` after ``x[index] = y``, ``np.add.at(x, index, y)`` or ``x[index] += y``.

    "set_distinct" promises that no element is indexed twice.
    """
    if any(entry is None or isinstance(entry, torch.Tensor) for entry in index):
        return _scatter(x, index, y, how)
    return _put_basic(x, index, y, how, 0)


def _put_basic(
    x: torch.Tensor, index: Sequence[Entry], y: torch.Tensor, how: Write, axis: int
) -> torch.Tensor:
    if not index:
        y = validation.broadcast_to(y, x.shape)
        return (y if how in ("set", "set_distinct") else x + y).to(x.dtype)
    entry, *rest = index
    if isinstance(entry, int):
        part = _put_basic(x.select(axis, entry), rest, y, how, axis)
        return _replaced(x, part.unsqueeze(axis), axis, entry, entry + 1, 1)
    assert isinstance(entry, slice)
    part = _put_basic(_sliced(x, axis, entry), rest, y, how, axis + 1)
    start, stop, step, downward = _ascending(entry, x.shape[axis])
    return _replaced(x, part.flip(axis) if downward else part, axis, start, stop, step)


def _replaced(
    x: torch.Tensor, part: torch.Tensor, axis: int, start: int, stop: int, step: int
) -> torch.Tensor:
    """`x` with `part` in place of a slice.

    Not by slice_scatter, whose result and gradient keep the strides that they are given. Elements
    that share memory, in a sliding window or a broadcast, would then share the write.
    """
    if part.shape == x.shape:
        return part
    if step != 1:
        return x.index_copy(axis, torch.arange(start, stop, step, device=x.device), part)
    before, _, after = x.split([start, stop - start, x.shape[axis] - stop], axis)
    return torch.cat([before, part, after], axis)


def _scatter(x: torch.Tensor, index: Sequence[Entry], y: torch.Tensor, how: Write) -> torch.Tensor:
    flat = x.reshape(-1)
    targets = take(torch.arange(len(flat), device=x.device).reshape(x.shape), index)
    y = validation.broadcast_to(y, targets.shape).reshape(-1).to(x.dtype)
    targets = targets.reshape(-1)
    if len(targets) == 0:
        return x
    if how == "add":
        return flat.scatter_add(0, targets, y).reshape(x.shape)
    if how == "add_once":
        y = flat[targets] + y
    arrays = [entry for entry in index if isinstance(entry, torch.Tensor)]
    if how == "set_distinct" or all(array.numel() == 1 for array in arrays):
        return flat.scatter(0, targets, y).reshape(x.shape)
    # Of several writes to one place NumPy keeps the last, and torch keeps any.
    order = torch.arange(len(targets), device=x.device)
    unwritten = torch.full((math.prod(x.shape),), -1, device=x.device)
    last = unwritten.scatter_reduce(0, targets, order, "amax")
    return torch.where(last >= 0, y[last.clamp(min=0)], flat).reshape(x.shape)

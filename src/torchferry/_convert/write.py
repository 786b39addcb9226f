"""The one copy of a conversion, which joins, fills, pads and casts in one pass."""

import math
import multiprocessing
import os
from collections.abc import Sequence
from itertools import count, zip_longest
from typing import Any

import numpy as np
import torch

from torchferry._compat import modes
from torchferry._errors import Refusal, each
from torchferry._memory.batches import pool
from torchferry._memory.sources import Bytes, Span
from torchferry._native import core as native
from torchferry._readers.source import BLOCK, Block, Dense, Ragged, tiles
from torchferry._rules import casts, dtypes, fill, sharing, sizes, transforms
from torchferry._rules.options import CPU, Options

_IMPORTED_IN = os.getpid()


def dense(source: Dense, dtype: np.dtype[Any], options: Options) -> np.ndarray:
    """An array of `dtype` with the numbers of `source`, to which nothing else refers."""
    if source.array is None:
        return _join(source, dtype, options)
    if source.reason and source.array.dtype == dtype:
        return source.array
    return copy_array(source.array, dtype)


def copy_array(array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """A copy of an array of numbers, with its axes in the same order in memory."""
    if array.size <= BLOCK and array.dtype == dtype:
        return array.copy("K")
    if array.size > BLOCK:
        sizes.check_size(array.shape, dtype.itemsize)
    out = np.empty_like(array, dtype)
    casts.check_array(array, dtype)
    cast_into(out, array)
    return out


def allocate(
    shape: tuple[int, ...], dtype: np.dtype[Any], options: Options
) -> tuple[torch.Tensor, np.ndarray]:
    """An empty CPU tensor from the allocator of `options`, and an array to write it through."""
    is_small = math.prod(shape) * dtype.itemsize < getattr(options.empty, "min_bytes", 0)
    empty = torch.empty if is_small or options.empty is None else options.empty
    tensor = empty(shape, dtype=dtypes.TO_TORCH[dtype], device=CPU)
    # After .numpy() the storage could never be resized, and so never be recycled.
    memory = Bytes(Span(tensor.data_ptr(), tensor.nbytes, tensor), readonly=False)
    return tensor, np.ndarray(shape, dtype, np.asarray(memory) if tensor.numel() else None)


def _join(source: Dense, dtype: np.dtype[Any], options: Options) -> np.ndarray:
    sizes.check_size(source.shape, dtype.itemsize)
    is_large = math.prod(source.shape) * dtype.itemsize >= pool.MIN_BYTES
    if is_large and options.empty is not None and not modes.is_intercepted():
        _, out = allocate(source.shape, dtype, options)
    else:
        out = np.empty(source.shape, dtype)
    flat = out.reshape(-1)
    start = 0

    def place(position: int) -> Any:
        return np.unravel_index(start + position, source.shape)

    for block in source.blocks():
        for tile in tiles(block.values.shape) if block.missing is not None else [(...,)]:
            values, missing = _cut(block, tile, dtype)
            part = flat[start : start + values.size].reshape(values.shape)
            casts.check_array(values, dtype, place)
            try:
                cast_into(part, values)
            except OverflowError:  # a Python integer beyond every float
                raise Refusal(OverflowError, f"has a number too large for {dtype}.") from None
            if missing is not None:
                if options.fill_value is None:
                    raise _missing_values(source, dtype, options)
                part[missing] = scalar("fill_value", options.fill_value, dtype)
            start += values.size
    if start != out.size:
        raise Refusal(RuntimeError, "changed its size while it was read.")
    return out


def _cut(block: Block, tile: tuple[Any, ...], dtype: np.dtype[Any]) -> Block:
    values = block.values[tile]
    if block.missing is None or not (missing := block.missing[tile]).any():
        return Block(values)
    if casts.limits_of_cast(values.dtype, dtype) is not None:
        # What lies under a mask is no value, and must not fail the range check.
        values = np.where(missing, np.zeros((), values.dtype), values)
    return Block(values, missing)


def scalar(argument: str, value: Any, dtype: np.dtype[Any]) -> np.ndarray:
    """The value of ``pad=`` or ``fill_value=`` in `dtype`."""
    fill.check(argument, value, dtype)
    kind = dtypes.number_kind(dtype)
    out = np.empty((), dtype)
    cast_into(out, np.array(int(value) if kind == "i" else float(value) if kind == "f" else value))
    return out


def _missing_values(source: Dense, dtype: np.dtype[Any], options: Options) -> Refusal:
    total = start = 0
    first: tuple[int, ...] = ()
    for values, missing in source.blocks():
        if missing is not None and (found := int(np.count_nonzero(missing))):
            if not total:
                position = start + int(missing.argmax())
                first = tuple(map(int, np.unravel_index(position, source.shape)))
            total += found
        start += values.size
    return fill.missing_values(total, first, dtype, "fill_value" in options.keywords)


def padded_shape(source: Dense | Ragged) -> tuple[int, ...]:
    """The least shape that holds every row of `source`."""
    if isinstance(source, Dense):
        return source.shape
    lengths = source.row_lengths()
    if source.flat is not None:
        inner = source.flat.shape[1:]
    else:
        rows = [row for row in source.rows if row is not None and _has_shape(row)]
        shapes = [padded_shape(row) for row in rows]
        # A row of nothing but None may stand for missing rows of any shape.
        ranks = {len(shape) for row, shape in zip(rows, shapes, strict=True) if row.is_typed}
        if ranks - {max(map(len, shapes), default=0)}:
            raise Refusal(ValueError, "has rows that differ in their number of dimensions.")
        inner = tuple(map(max, zip_longest(*shapes, fillvalue=0)))[1:]
    # A missing row needs an element, or nothing would show it to be missing.
    return len(lengths), int(np.abs(lengths).max(initial=0)), *inner


def _has_shape(row: Dense | Ragged) -> bool:
    return isinstance(row, Ragged) or row.shape != (0,)  # an empty list stands for any shape


def padded(source: Ragged, dtype: np.dtype[Any], options: Options) -> np.ndarray:
    """The rows of `source` in one array, with ``options.pad`` after each in every dimension."""
    shape = padded_shape(source)
    sizes.check_size(shape, dtype.itemsize)
    out = np.empty(shape, dtype)
    pad = scalar("pad", options.pad, dtype)
    if _gathered(out, source, pad, options):
        _fill_missing_rows(out, source, options)
    else:
        out[...] = pad
        _write_rows(out, source, options)
    return out


def _gathered(out: np.ndarray, source: Ragged, pad: np.ndarray, options: Options) -> bool:
    """Whether the C core has written and padded the rows, which it can if they lie end to end."""
    if source.flat is None:
        return False
    flat = source.flat.array
    try:
        flat = dense(source.flat, out.dtype, options) if flat is None else flat
    except Refusal:
        return False  # its index counts across the rows, so `_write_rows` finds it again
    lengths = np.ascontiguousarray(source.row_lengths(), np.int64)
    return native.pad_rows(out, flat, lengths, pad)


def check_missing_rows(source: Ragged, dtype: np.dtype[Any], options: Options) -> np.ndarray:
    """The indices of the rows that are missing. Without a fill value, any is refused."""
    missing = np.flatnonzero(source.row_lengths() < 0)
    if missing.size and options.fill_value is None:
        can_fill = "fill_value" in options.keywords
        raise fill.missing_values(missing.size, (int(missing[0]),), dtype, can_fill)
    return missing


def _fill_missing_rows(out: np.ndarray, source: Ragged, options: Options) -> None:
    if (missing := check_missing_rows(source, out.dtype, options)).size:
        out[missing] = scalar("fill_value", options.fill_value, out.dtype)


def _write_rows(out: np.ndarray, source: Dense | Ragged | None, options: Options) -> None:
    if source is None:
        return
    if isinstance(source, Dense):
        if _has_shape(source):
            values = _values(source, out.dtype, options)
            further = (1,) * (out.ndim - values.ndim)
            out[tuple(map(slice, source.shape))] = values.reshape(values.shape + further)
        return
    _fill_missing_rows(out, source, options)
    if source.flat is not None:
        lengths = source.row_lengths()
        is_real = np.arange(out.shape[1]) < lengths[:, None]
        part = out[(slice(len(lengths)), slice(None), *map(slice, source.flat.shape[1:]))]
        try:
            part[is_real] = _values(source.flat, out.dtype, options)
            return
        except Refusal:
            pass  # its index counts across the rows, so it is found again below
    rows: Sequence[Dense | Ragged | None] = source.rows
    each(lambda part, row: _write_rows(part, row, options), count(), out, rows)


def _values(source: Dense, dtype: np.dtype[Any], options: Options) -> np.ndarray:
    """The numbers of `source` in `dtype`, to be read at once."""
    is_ready = source.array is not None and source.dtype == dtype
    return source.array if is_ready else dense(source, dtype, options)  # type: ignore[return-value]


def cast_into(out: np.ndarray, values: np.ndarray) -> None:
    """``out[...] = values``, with no warning. A float that is too large becomes inf."""
    if out.size > 4 * BLOCK and _threads_are_safe() and _copied_by_torch(out, values):
        return
    if values.dtype == out.dtype:
        out[...] = values
    elif out.itemsize <= 2 and dtypes.number_kind(out.dtype) == "f":
        _round_as_torch(out, values)
    else:
        _assign(out, values)


def _assign(out: np.ndarray, values: np.ndarray) -> None:
    with np.errstate(all="ignore"):
        out[...] = values


def _threads_are_safe() -> bool:
    """Whether torch can use its thread pool, which hangs in a process that was forked."""
    is_child = os.getpid() != _IMPORTED_IN or multiprocessing.parent_process() is not None
    return not is_child or torch.get_num_threads() == 1


def _copied_by_torch(out: np.ndarray, values: np.ndarray) -> bool:
    if values.dtype not in dtypes.TO_TORCH or out.dtype not in dtypes.TO_TORCH:
        return False
    view = sharing.holdable(values)
    if isinstance(view, str):
        return False
    with transforms.suspended():
        dtypes.view_as_tensor(out).copy_(sharing.borrow(view))
    return True


def _round_as_torch(out: np.ndarray, values: np.ndarray) -> None:
    """NumPy and ml_dtypes round and overflow differently in the narrow float types."""
    dtype = dtypes.native(values.dtype)
    for tile in tiles(values.shape):
        part = values[tile]
        if not _copied_by_torch(out[tile], part):
            staged = np.empty(part.shape, dtype if dtype in dtypes.TO_TORCH else np.float64)
            _assign(staged, part)
            if not _copied_by_torch(out[tile], staged):
                _assign(out[tile], staged)

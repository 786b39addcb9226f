"""Reader of object arrays that hold numbers, or arrays of them."""

import itertools
import math
import numbers
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from torchferry import _memory, _tree
from torchferry._errors import Refusal
from torchferry._native import core as native
from torchferry._readers import labels, ndarrays, tensor_memory
from torchferry._readers.alignment import Alignment
from torchferry._readers.source import (
    BLOCK,
    Block,
    Dense,
    Ragged,
    absent,
    in_blocks,
    spans,
    tiles,
    view,
)
from torchferry._rules import dtypes, promotion, transforms
from torchferry._rules.options import Options

_OBJECT = np.dtype(object)
_REASON = "holds Python objects"
_ROWS = (np.ndarray, list, tuple, torch.Tensor)
_MAX_DIMS = 32  # NumPy 1 allows no more
_BYTES_PER_ROW = 100  # an array with no elements


def read(
    array: np.ndarray, options: Options, ancestors: tuple[object, ...] = ()
) -> Dense | Ragged | None:
    """The numbers in an object array, or None if it holds anything else.

    The dtype is object if no other holds them exactly, as with decimals and huge integers.
    """
    values = np.asarray(array)
    if ndarrays.is_masked(array):
        values = np.where(np.ma.getmaskarray(array), np.array(None), values)
    if values.size == 0 or isinstance(values.flat[0], (str, bytes)):
        return None
    types = set(map(type, values.flat))
    if options.nan_is_missing and float in types and any(issubclass(c, _ROWS) for c in types):
        # pandas puts NaN for a missing row.
        is_nan = np.fromiter((type(v) is float and v != v for v in values.flat), bool, values.size)
        values = np.where(is_nan.reshape(values.shape), np.array(None), values)
        types = set(map(type, values.flat))
    null_types = types & _null_types()
    types -= null_types
    if all(_is_number(cls) for cls in types):
        return _read_numbers(values, types, null_types, options)
    if not all(issubclass(cls, _ROWS) for cls in types):
        return None
    alike = None if null_types else _read_alike(values, types, options)
    if alike is not None:
        return alike
    if not ancestors:
        size = _least_bytes(values, {}, ())
        if size is None:
            return None
        if not native.can_allocate(min(size, 2**64)):
            raise Refusal(
                MemoryError,
                "holds rows that repeat so often that they are too large to allocate. "
                "Convert a part of it at a time.",
            )
    return _read_rows(values, null_types, options, ancestors)


def _least_bytes(row: Any, done: dict[int, int | None], ancestors: tuple[Any, ...]) -> int | None:
    """The memory that reading `row` takes at least, or None if it holds more than numbers.

    This visits each distinct row once. Reading visits it once for each place that it is in.
    """
    if isinstance(row, torch.Tensor) or (isinstance(row, np.ndarray) and row.dtype.kind != "O"):
        return _BYTES_PER_ROW
    if id(row) not in done:
        items = np.ma.compressed(row).tolist() if isinstance(row, np.ndarray) else row
        others = {cls for cls in set(map(type, items)) - _null_types() if not _is_number(cls)}
        total = None
        if all(issubclass(cls, _ROWS) for cls in others):
            inner = _tree.descend(ancestors, row)
            rows = [v for v in items if type(v) in others] if others else []
            sizes = [_least_bytes(v, done, inner) for v in rows]
            if None not in sizes:
                total = _BYTES_PER_ROW + len(items) + sum(filter(None, sizes))
        done[id(row)] = total
    return done[id(row)]


def _null_types() -> set[type]:
    pandas = sys.modules.get("pandas")
    return {type(None), type(np.ma.masked), type(getattr(pandas, "NA", None))}


def _is_number(cls: type) -> bool:
    if issubclass(cls, np.generic):
        return bool(dtypes.number_kind(np.dtype(cls)))
    return issubclass(cls, numbers.Number)


def _read_numbers(
    array: np.ndarray, types: set[type], null_types: set[type], options: Options
) -> Dense:
    found = {_dtype_of(cls) for cls in types}
    dtype = promotion.common_column_dtype(found) if found else _OBJECT
    if dtype.kind in "ifc" and any(d.kind in "iu" and d.itemsize == 8 for d in found):
        for tile in tiles(array.shape):
            integers = array[tile].reshape(-1)
            if types | null_types != {int}:
                whole = [int(v) for v in integers if isinstance(v, (int, np.integer))]
                integers = np.array(whole, _OBJECT)
            if not _holds_integers(dtype, integers):
                dtype = _OBJECT
                break
    if dtype.kind == "O" and any(d.kind == "c" for d in found) and options.dtype is not None:
        dtype = np.dtype(np.complex128)  # so that a cast to a real dtype is refused

    def blocks() -> Iterator[Block]:
        for tile in tiles(array.shape):
            values, missing = array[tile].reshape(-1), None
            if null_types:
                missing = np.fromiter((type(v) in null_types for v in values), bool, values.size)
                values = np.where(missing, 0, values)
            yield Block(values.astype(dtype, copy=False), missing)

    return in_blocks(array.shape, dtype, _REASON, blocks, is_typed=bool(types))


def _dtype_of(cls: type) -> np.dtype[Any]:
    if issubclass(cls, np.generic):
        return np.dtype(cls)
    if issubclass(cls, (int, float, complex)):
        return dtypes.TO_NUMPY[promotion.dtype_of_number(cls, torch.float64)]
    return _OBJECT


def _holds_integers(dtype: np.dtype[Any], values: np.ndarray) -> bool:
    if dtype.kind == "i" and values.size:
        return bool(values.min() >= -(2**63) and values.max() < 2**63)
    return promotion.first_rounded(values, dtype) is None


def _read_alike(array: np.ndarray, types: set[type], options: Options) -> Dense | None:
    """The usual rows, in bulk: arrays of one shape and dtype, or flat lists of one length."""
    rows = array.reshape(-1).tolist()
    if types <= {list, tuple} and len(set(map(len, rows))) == 1 and len(rows[0]):
        elements = set(map(type, itertools.chain.from_iterable(rows)))
        if not all(map(_is_number, elements)):
            return None
        shape = (*array.shape, len(rows[0]))
        flat = np.fromiter(itertools.chain.from_iterable(rows), _OBJECT, math.prod(shape))
        return _read_numbers(flat.reshape(shape), elements, set(), options)
    if types != {np.ndarray} or len({(row.shape, row.dtype) for row in rows}) > 1:
        return None
    first = rows[0]
    if not dtypes.number_kind(first.dtype):
        return None
    for row in rows:
        _memory.check_source(row)
    step = max(1, BLOCK // max(1, first.size))

    def blocks() -> Iterator[Block]:
        for span in spans(len(rows), step):
            yield Block(np.array(rows[span]) if step > 1 else rows[span.start])

    return in_blocks((*array.shape, *first.shape), first.dtype, _REASON, blocks)


def _read_rows(
    array: np.ndarray, null_types: set[type], options: Options, ancestors: tuple[object, ...]
) -> Dense | Ragged | None:
    seen: dict[int, Dense | Ragged] = {}
    alignment = Alignment()
    for position, item in enumerate(array.flat):
        if type(item) not in null_types and id(item) not in seen:
            if (row := _read_row(item, options, ancestors)) is None:
                return None
            try:
                if row.is_typed:
                    alignment.check_unit(labels.unit_of(item))
            except Refusal as refusal:
                refusal.inside(*map(int, np.unravel_index(position, array.shape)))
                raise
            seen[id(item)] = row
    dtype, is_typed = _common_dtype(list(seen.values()))
    shapes = {row.shape if isinstance(row, Dense) else None for row in seen.values()}
    shape = shapes.pop()
    if shapes or shape is None or (null_types and options.takes_ragged()):
        cast = {key: _as_dtype(row, dtype) for key, row in seen.items()}
        return _nest([cast.get(id(item)) for item in array.flat], array.shape, dtype, is_typed)
    if array.ndim + len(shape) > _MAX_DIMS:
        return None
    rows = [seen.get(id(item)) for item in array.flat]

    def blocks() -> Iterator[Block]:
        for row in rows:
            yield from row.blocks() if isinstance(row, Dense) else [absent(shape, dtype)]

    return in_blocks((*array.shape, *shape), dtype, _REASON, blocks, is_typed)


def _read_row(item: Any, options: Options, ancestors: tuple[object, ...]) -> Dense | Ragged | None:
    if isinstance(item, torch.Tensor):
        plain = type(item) is torch.Tensor and item.layout == torch.strided and item.is_cpu
        if not plain or item.requires_grad or item.is_nested or item.dtype not in dtypes.TO_NUMPY:
            return None
        values = transforms.plain_values(item)
        if values is not item:  # a transform follows it, as autograd does one that requires grad
            return None
        with transforms.suspended():
            tensor_memory.check_memory(item)
            return view(
                tensor_memory.peek(item)
                if tensor_memory.obstacle_to_view(item)
                else tensor_memory.view(item, False)
            )
    if isinstance(item, np.ndarray):
        if item.dtype.kind != "O":
            row = ndarrays.read(item, options) if dtypes.number_kind(item.dtype) else None
            return row if isinstance(row, Dense) else None
        objects = item
    else:
        objects = np.fromiter(item, _OBJECT, len(item))
    if objects.size == 0:
        return Dense(objects.shape, np.dtype(float), "", np.empty(objects.shape), is_typed=False)
    return read(objects, options, _tree.descend(ancestors, item))


def _common_dtype(rows: list[Dense | Ragged]) -> tuple[np.dtype[Any], bool]:
    """The dtype of all `rows`, and whether any of them has one of its own."""
    typed = [row for row in rows if row.is_typed]
    # An empty row has no values to keep, and NumPy makes it float64 for want of any.
    voters = [row for row in typed if isinstance(row, Ragged) or 0 not in row.shape] or typed
    dtype = promotion.common_column_dtype(row.dtype for row in voters or rows)
    return (dtype if all(_is_exact(row, dtype) for row in voters) else _OBJECT), bool(typed)


def _is_exact(row: Dense | Ragged | None, dtype: np.dtype[Any]) -> bool:
    if row is None or row.dtype == dtype or row.dtype.kind not in "iu":
        return True
    if isinstance(row, Ragged):
        return all(_is_exact(inner, dtype) for inner in row.rows)
    return row.first_rounded(dtype) is None


def _as_dtype(row: Dense | Ragged, dtype: np.dtype[Any]) -> Dense | Ragged:
    if row.dtype == dtype:
        return row
    if isinstance(row, Ragged):
        return Ragged(dtype, lambda: [inner and _as_dtype(inner, dtype) for inner in row.rows])
    return in_blocks(row.shape, dtype, "has rows of several dtypes", row.blocks, row.is_typed)


def _nest(
    rows: list[Dense | Ragged | None], shape: tuple[int, ...], dtype: np.dtype[Any], is_typed: bool
) -> Ragged:
    for length in reversed(shape[1:]):
        rows = [Ragged(dtype, rows[span].copy) for span in spans(len(rows), length)]
    return Ragged(dtype, rows.copy, is_typed=is_typed)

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
from torchferry._readers import ndarrays
from torchferry._readers.model import (
    BLOCK,
    Block,
    Pieces,
    Source,
    absent,
    blocks_of,
    null_row,
    spans,
    tiles,
)
from torchferry._rules import dtypes as _dtypes

_OBJECT = np.dtype(object)
_REASON = "holds Python objects"
_ROWS = (np.ndarray, list, tuple, torch.Tensor)
_MAX_DIMS = 32  # NumPy 1 allows no more
_BYTES_PER_ROW = 100  # an array with no elements


def read(array: np.ndarray, ancestors: tuple[Any, ...] = ()) -> "Pieces | list[Source] | None":
    """The numbers in an object array, or None if it holds anything else.

    The dtype is object if no other holds them exactly, as with decimals and huge integers.
    """
    values = np.asarray(array)
    if ndarrays.is_masked(array):
        values = np.where(np.ma.getmaskarray(array), np.array(None), values)
    if values.size == 0 or isinstance(values.flat[0], (str, bytes)):
        return None
    types = set(map(type, values.flat))
    null_types = types & _null_types()
    types -= null_types
    if all(_is_number(cls) for cls in types):
        return _read_numbers(values, types, null_types)
    if not all(issubclass(cls, _ROWS) for cls in types):
        return None
    alike = None if null_types else _read_alike(values, types)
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
    return _read_rows(values, null_types, ancestors)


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
    return {type(None), type(getattr(pandas, "NA", None))}


def _is_number(cls: type) -> bool:
    if issubclass(cls, np.generic):
        return bool(_dtypes.number_kind(np.dtype(cls)))
    return issubclass(cls, numbers.Number)


def _read_numbers(array: np.ndarray, types: set[type], null_types: set[type]) -> Pieces:
    dtypes = {_dtype_of(cls) for cls in types}
    dtype = _promote(dtypes)
    if dtype.kind in "if" and any(d.kind in "iu" and d.itemsize == 8 for d in dtypes):
        for tile in tiles(array.shape):
            integers = array[tile].reshape(-1).tolist()
            if types | null_types != {int}:
                integers = [int(v) for v in integers if isinstance(v, (int, np.integer))]
            if integers and not (_holds(dtype, min(integers)) and _holds(dtype, max(integers))):
                dtype = _OBJECT
                break
    if dtype.kind == "O" and any(d.kind == "c" for d in dtypes):
        dtype = np.dtype(np.complex128)

    def blocks() -> Iterator[Block]:
        for tile in tiles(array.shape):
            values, missing = array[tile].reshape(-1), None
            if null_types:
                missing = np.fromiter((type(v) in null_types for v in values), bool, values.size)
                values = np.where(missing, 0, values)
            yield Block(values.astype(dtype, copy=False), missing)

    return Pieces(array.shape, dtype, _REASON, blocks)


def _dtype_of(cls: type) -> np.dtype[Any]:
    if issubclass(cls, np.generic):
        return np.dtype(cls)
    for base, name in ((bool, "bool"), (int, "int64"), (float, "float64"), (complex, "complex128")):
        if issubclass(cls, base):
            return np.dtype(name)
    return _OBJECT


def _promote(dtypes: set[np.dtype[Any]]) -> np.dtype[Any]:
    try:
        return np.result_type(*dtypes) if dtypes else _OBJECT
    except TypeError:  # such as bfloat16 with float16
        return np.dtype(np.complex128 if any(d.kind == "c" for d in dtypes) else np.float64)


def _holds(dtype: np.dtype[Any], value: int) -> bool:
    return -(2**63) <= value < 2**63 if dtype.kind == "i" else abs(value) <= 2**53


def _read_alike(array: np.ndarray, types: set[type]) -> Pieces | None:
    """The usual rows, in bulk: arrays of one shape and dtype, or flat lists of one length."""
    rows = array.reshape(-1).tolist()
    if types <= {list, tuple} and len(set(map(len, rows))) == 1 and len(rows[0]):
        elements = set(map(type, itertools.chain.from_iterable(rows)))
        if not all(map(_is_number, elements)):
            return None
        shape = (*array.shape, len(rows[0]))
        flat = np.fromiter(itertools.chain.from_iterable(rows), _OBJECT, math.prod(shape))
        return _read_numbers(flat.reshape(shape), elements, set())
    if types != {np.ndarray} or len({(row.shape, row.dtype) for row in rows}) > 1:
        return None
    first = rows[0]
    if not _dtypes.number_kind(first.dtype):
        return None
    step = max(1, BLOCK // max(1, first.size))

    def blocks() -> Iterator[Block]:
        for span in spans(len(rows), step):
            yield Block(np.array(rows[span]) if step > 1 else rows[span.start])

    return Pieces((*array.shape, *first.shape), first.dtype, _REASON, blocks)


def _read_rows(
    array: np.ndarray, null_types: set[type], ancestors: tuple[Any, ...]
) -> "Pieces | list[Source] | None":
    rows: list[Any] = []
    seen: dict[int, Source | None] = {}
    for item in array.flat:
        if type(item) in null_types:
            rows.append(None)
            continue
        if id(item) not in seen:
            seen[id(item)] = _read_row(item, ancestors)
        if seen[id(item)] is None:
            return None
        rows.append(seen[id(item)])

    present = [row for row in seen.values() if isinstance(row, (np.ndarray, Pieces))]
    dtype = _common_dtype(present)
    shapes = {row.shape for row in present}
    if len(present) < len(seen) or len(shapes) > 1:
        return _nest([_ragged_row(row, dtype) for row in rows], array.shape)
    (shape,) = shapes

    def blocks() -> Iterator[Block]:
        for row in rows:
            yield from [absent(shape, dtype)] if row is None else blocks_of(row)

    if array.ndim + len(shape) > _MAX_DIMS:
        return None
    return Pieces((*array.shape, *shape), dtype, _REASON, blocks)


def _read_row(item: Any, ancestors: tuple[Any, ...]) -> "Source | None":
    if isinstance(item, torch.Tensor):
        plain = type(item) is torch.Tensor and item.layout == torch.strided and item.is_cpu
        if not plain or item.requires_grad or item.is_nested or item.dtype not in _dtypes.TO_NUMPY:
            return None
        shared = _memory.shared_view(item)
        return (
            _dtypes.view_as_array(item.resolve_conj().resolve_neg()) if shared is None else shared
        )
    if isinstance(item, np.ndarray):
        if _dtypes.number_kind(item.dtype):
            return item if type(item) is np.ndarray else ndarrays.read(item)
        if item.dtype.kind != "O":
            return None
        objects = item
    else:
        objects = np.fromiter(item, _OBJECT, len(item))
    if objects.size == 0:
        return np.empty(objects.shape)
    return read(objects, _tree.descend(ancestors, item))


def _common_dtype(rows: "list[np.ndarray | Pieces]") -> np.dtype[Any]:
    # An empty row has no values to keep, and NumPy makes it float64 for want of any.
    voters = [row for row in rows if math.prod(row.shape) and not is_all_missing(row)] or rows
    dtype = _promote({row.dtype for row in voters})
    if dtype.kind in "fc":
        wide = (row for row in voters if row.dtype.kind in "iu" and row.dtype.itemsize == 8)
        for values, _ in itertools.chain.from_iterable(map(blocks_of, wide)):
            if not (_holds(dtype, int(values.min())) and _holds(dtype, int(values.max()))):
                return _OBJECT
    return dtype


def is_all_missing(source: "np.ndarray | Pieces") -> bool:
    """Whether `source` is objects that are all None, which suggest no dtype."""
    return source.dtype.kind == "O" and all(
        missing is not None and missing.all() for _, missing in blocks_of(source)
    )


def _ragged_row(row: Any, dtype: np.dtype[Any]) -> Source:
    if row is None:
        return null_row(dtype)
    if isinstance(row, list) or row.dtype == dtype:
        return row  # type: ignore[no-any-return]
    return Pieces(row.shape, dtype, "has rows of several dtypes", lambda: blocks_of(row))


def _nest(rows: list[Any], shape: tuple[int, ...]) -> list[Any]:
    for length in reversed(shape[1:]):
        rows = [rows[start : start + length] for start in range(0, len(rows), length)]
    return rows

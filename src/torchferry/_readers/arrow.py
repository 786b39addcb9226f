"""Reader of Arrow arrays and tables, from pyarrow or through the Arrow C interface."""

import dataclasses
import functools
import importlib
import itertools
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchferry import _memory
from torchferry._errors import Refusal, a_type
from torchferry._readers import arrow_codes, protocols
from torchferry._readers.source import (
    BLOCK,
    MISSING,
    Block,
    Dense,
    Ragged,
    Source,
    absent,
    as_codes,
    fresh,
    gathered,
    in_blocks,
    rearranged,
    spans,
    table,
    view,
)
from torchferry._rules.options import Options
from torchferry._rules.sharing import read_only


def owns(cls: type) -> bool:
    """Whether `cls` offers the Arrow C interface, and is not a scalar."""
    if issubclass(cls, getattr(sys.modules.get("pyarrow"), "Scalar", ())):
        return False
    return hasattr(cls, "__arrow_c_array__") or hasattr(cls, "__arrow_c_stream__")


def read(x: Any, options: Options) -> Source | None:
    """The columns of a table, the fields of a struct array, or the elements of any other."""
    # A NumPy dtype has no nulls to lose, and xarray's Arrow form is a table of another shape.
    if hasattr(type(x), "__array__") and isinstance(getattr(x, "dtype", None), np.dtype):
        return protocols.read(x, options)
    x = _load(x)
    pa = _pyarrow()
    if isinstance(x, (pa.Table, pa.RecordBatch)):
        names, columns = x.column_names, x.columns
    elif pa.types.is_struct(x.type):
        names, columns = [field.name for field in x.type], x.flatten()
    elif options.codes and arrow_codes.has_dictionary(x.type):
        codes, categories = arrow_codes.encode(x)
        return as_codes(read_column(codes, options.pad is not None), categories.to_pylist)
    else:
        return read_column(x, keeps_null_rows=options.pad is not None)
    return table([(name, _plain_view(c) or c) for name, c in zip(names, columns, strict=True)])


def _load(x: Any) -> Any:
    """What `x` exports through the Arrow C interface, as a pyarrow array."""
    try:
        pa = sys.modules.get("pyarrow") or importlib.import_module("pyarrow")
    except ImportError:
        raise Refusal(
            ImportError, f"is {a_type(x)}, whose Arrow data takes pyarrow to read. Install it."
        ) from None
    if isinstance(x, (pa.Array, pa.ChunkedArray, pa.Table, pa.RecordBatch)):
        return x
    return pa.array(x) if hasattr(x, "__arrow_c_array__") else pa.chunked_array(x)


def _plain_view(x: Any) -> Dense | None:
    """A view of the usual column, of numbers in one chunk with no nulls. None for any other."""
    if x.null_count or getattr(x, "num_chunks", 1) != 1 or x.type.id not in _plain_dtypes():
        return None
    array = x.to_numpy()
    array.setflags(write=False)
    return view(array)


def read_column(x: Any, keeps_null_rows: bool = False) -> Dense | Ragged:
    """The elements of a pyarrow array or chunked array.

    A null among lists of one length is that many missing elements, unless `keeps_null_rows`.
    """
    if (plain := _plain_view(x)) is not None:
        return plain
    chunks = x.chunks if isinstance(x, _pyarrow().ChunkedArray) else [x]
    chunks = [chunk for chunk in chunks if len(chunk)]
    if _is_ragged_tensor(x.type):
        return _read_ragged_tensors(chunks, x.type)
    dtype = _element_dtype(x.type)
    if dtype is None:
        return _read_other(x)
    is_typed = not _pyarrow().types.is_null(_element_type(x.type))
    inner = _row_shape(chunks, x.type)
    if inner is None or (keeps_null_rows and x.null_count and _is_list(x.type)):
        return _read_ragged([_plain(chunk) for chunk in chunks], dtype, is_typed)
    stored = _tensor_shape(x.type, inner)
    if math.prod(inner) != math.prod(stored):  # null tensors are stored without elements
        inner = stored
    axes = (0, *(axis + 1 for axis in _permutation(x.type) or range(len(stored))))
    shape = tuple((len(x), *stored)[axis] for axis in axes)
    if math.prod(shape) == 0:
        return Dense(shape, dtype, "", np.empty(shape, dtype), is_typed=is_typed)
    flat = _view(chunks[0], dtype) if len(chunks) == 1 else f"lies in {len(chunks)} chunks"
    if not isinstance(flat, str):
        return view(flat.reshape(len(x), *stored).transpose(axes))

    def blocks() -> Iterator[Block]:
        for chunk in chunks:
            if list(axes) == sorted(axes):
                yield from _blocks(chunk, inner, dtype)
                continue
            for span in spans(len(chunk), max(1, BLOCK // math.prod(stored))):
                block = gathered(_blocks(chunk[span], inner, dtype), (-1, *stored))
                yield Block(*(np.transpose(part, axes) for part in block))  # type: ignore[arg-type]

    return in_blocks(shape, dtype, flat, blocks, is_typed)


def _pyarrow() -> Any:
    return sys.modules["pyarrow"]


@functools.cache
def _plain_dtypes() -> dict[int, np.dtype[Any]]:
    """The dtype of each type that Arrow stores as NumPy does, by the id of the type."""
    dtypes = map(np.dtype, ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])
    return {_pyarrow().from_numpy_dtype(dtype).id: dtype for dtype in dtypes}


def _is_list(kind: Any) -> bool:
    return hasattr(kind, "value_field")  # lists, large lists, fixed-size lists and list views


def _is_encoded(kind: Any) -> bool:
    types = _pyarrow().types
    return bool(types.is_dictionary(kind) or types.is_run_end_encoded(kind))


def _is_extension(kind: Any) -> bool:
    return isinstance(kind, _pyarrow().BaseExtensionType)


def _plain(array: Any) -> Any:
    """`array` with no extension type or encoding on its outermost level."""
    if _is_extension(array.type):
        return _plain(array.storage)
    if not _is_encoded(array.type):
        return array
    if _pyarrow().types.is_dictionary(array.type):
        return _plain(array.dictionary.take(array.indices))
    return _plain(importlib.import_module("pyarrow.compute").run_end_decode(array))


def _element_type(kind: Any) -> Any:
    return _element_type(kind.value_type) if _is_list(kind) else kind


def _element_dtype(kind: Any) -> np.dtype[Any] | None:
    """The dtype of the innermost elements, or None if they are not numbers."""
    types = _pyarrow().types
    if _is_extension(kind):
        if kind.extension_name == "arrow.bool8":
            return np.dtype(bool)
        is_period = kind.extension_name == "pandas.period"  # dates, stored as integers
        return None if is_period else _element_dtype(kind.storage_type)
    if _is_list(kind) or _is_encoded(kind):
        return _element_dtype(kind.value_type)
    if types.is_boolean(kind):
        return np.dtype(bool)
    if types.is_null(kind):
        return np.dtype(np.float64)
    return _plain_dtypes().get(kind.id)


def _row_shape(chunks: list[Any], kind: Any) -> tuple[int, ...] | None:
    """The shape that all rows which are not null have, or None if they differ."""
    while _is_extension(kind) or _is_encoded(kind):
        kind = kind.storage_type if _is_extension(kind) else kind.value_type
    if not _is_list(kind):
        return ()
    chunks = [_plain(chunk) for chunk in chunks]
    width = getattr(kind, "list_size", None)
    if width is None:
        widths: set[int] = set()
        for chunk in chunks:
            for span in spans(len(chunk)):
                lengths = chunk[span].value_lengths().drop_null().to_numpy()
                widths.update((int(lengths.min()), int(lengths.max())) if lengths.size else ())
            if len(widths) > 1:
                return None
        # A null row needs an element, or nothing would show it to be missing.
        has_nulls = any(chunk.null_count for chunk in chunks)
        if has_nulls and widths == {0}:
            return None
        width = widths.pop() if widths else int(has_nulls)
    if _row_shape([], kind.value_type) == ():
        return (width,)
    inner = _row_shape([chunk.flatten() for chunk in chunks], kind.value_type)
    return None if inner is None else (width, *inner)


def _tensor_shape(kind: Any, inner: tuple[int, ...]) -> tuple[int, ...]:
    """Arrow's and Ray's tensor types store each tensor as a flat list."""
    shape = getattr(kind, "shape", None) if _is_extension(kind) else None
    return inner if shape is None or None in shape else tuple(shape)


def _permutation(kind: Any) -> list[int] | None:
    """For each axis of the tensors of an Arrow tensor type, the stored axis that it is."""
    # pyarrow shows that of a variable_shape_tensor only in the name of the type.
    found = re.search(r"permutation=\[([\d, ]+)\]", str(kind)) if _is_extension(kind) else None
    return [int(axis) for axis in found[1].split(",")] if found else None


def _view(array: Any, dtype: np.dtype[Any]) -> np.ndarray | str:
    """All the elements of `array` as one flat view, or the reason why there is none."""
    if _is_encoded(array.type):
        return "is stored in an encoding"
    if array.null_count:
        return MISSING
    if _is_extension(array.type):
        return "is stored as integers" if dtype.kind == "b" else _view(array.storage, dtype)
    if _is_list(array.type):
        return _view(array.flatten(), dtype)
    return "stores booleans as single bits" if dtype.kind == "b" else _numbers(array, dtype)


def _numbers(array: Any, dtype: np.dtype[Any]) -> np.ndarray:
    # Arrow data is immutable, even where its buffer says that it may be written to.
    memory = memoryview(array.buffers()[1]).toreadonly()
    numbers = np.frombuffer(memory, dtype, len(array), array.offset * dtype.itemsize)
    _memory.check_source(numbers)
    return numbers


def _bits(array: Any, buffer: int) -> np.ndarray:
    first, skip = divmod(array.offset, 8)
    count = (skip + len(array) + 7) // 8
    packed = np.frombuffer(array.buffers()[buffer], np.uint8, count, first)
    return np.unpackbits(packed, bitorder="little")[skip : skip + len(array)].view(np.bool_)


def _blocks(chunk: Any, inner: tuple[int, ...], dtype: np.dtype[Any]) -> Iterator[Block]:
    for span in spans(len(chunk), max(1, 4 * BLOCK // max(1, math.prod(inner)))):
        array = _plain(chunk[span])
        if array.null_count == len(array):
            yield absent((len(array), *inner), dtype)
        elif not inner:
            missing = ~_bits(array, 0) if array.null_count else None
            if _pyarrow().types.is_boolean(array.type):
                yield Block(_bits(array, 1), missing)
            else:
                yield Block(
                    _numbers(array, np.dtype("i1") if dtype.kind == "b" else dtype), missing
                )
        elif not array.null_count:
            yield from _blocks(array.flatten(), inner[1:], dtype)
        else:  # in runs of rows that are all null or all present
            edges = [0, *(np.flatnonzero(np.diff(_bits(array, 0))) + 1).tolist(), len(array)]
            for start, stop in itertools.pairwise(edges):
                yield from _blocks(array[start:stop], inner, dtype)


def _read_ragged(chunks: list[Any], dtype: np.dtype[Any], is_typed: bool) -> Ragged:
    lengths = np.concatenate([chunk.value_lengths().fill_null(-1).to_numpy() for chunk in chunks])
    flat = read_column(_pyarrow().chunked_array([chunk.flatten() for chunk in chunks]))
    return Ragged(
        dtype,
        lambda: [row for chunk in chunks for row in _rows(chunk)],
        flat if isinstance(flat, Dense) else None,
        lengths.astype(np.int64),
        is_typed,
    )


def _rows(chunk: Any) -> Iterator[Dense | Ragged | None]:
    flat = chunk.flatten()
    whole = _plain_view(flat)
    start = 0
    for length in chunk.value_lengths().to_pylist():
        if length is None:
            yield None
            continue
        span = slice(start, start + length)
        yield (
            read_column(flat[span])
            if whole is None or whole.array is None
            else view(whole.array[span])
        )
        start += length


def _is_ragged_tensor(kind: Any) -> bool:
    """Whether `kind` is Arrow's or Ray's type for tensors of several shapes."""
    return (
        _is_extension(kind)
        and _pyarrow().types.is_struct(kind.storage_type)
        and [field.name for field in kind.storage_type] == ["data", "shape"]
        and _element_dtype(kind.storage_type["data"].type) is not None
    )


def _read_ragged_tensors(chunks: list[Any], kind: Any) -> Ragged:
    dtype = _element_dtype(kind.storage_type["data"].type)
    assert dtype is not None
    return Ragged(dtype, lambda: [row for chunk in chunks for row in _tensor_rows(chunk)])


def _tensor_rows(chunk: Any) -> Iterator[Dense | None]:
    data, shapes = chunk.storage.flatten()
    axes = _permutation(chunk.type)
    for row, shape in zip(_rows(data), shapes.to_pylist(), strict=True):
        if row is None or shape is None:
            yield None
            continue
        assert isinstance(row, Dense)
        array = None if row.array is None else row.array.reshape(shape)
        row = dataclasses.replace(row, shape=tuple(shape), array=array)
        yield row if axes is None else rearranged(row, lambda a: a.transpose(axes), row.reason)


def _read_other(x: Any) -> Dense:
    """Strings, dates, decimals and the like."""
    pa = _pyarrow()
    reason = f"is Arrow data of type {x.type}"
    if isinstance(x, pa.ChunkedArray) and x.num_chunks == 1:
        x = x.chunk(0)
    if _is_encoded(x.type) and isinstance(x, pa.Array):
        return _read_other(_plain(x))
    if _is_encoded(x.type):
        return _read_other(pa.chunked_array(map(_plain, x.chunks), x.type.value_type))
    if x.type.num_fields or _is_extension(x.type):
        # On its way to NumPy, pyarrow turns nested integers with nulls into floats.
        is_period = getattr(x.type, "extension_name", None) == "pandas.period"
        items = x.to_pandas() if is_period else x.to_pylist()
        return fresh(np.fromiter(items, object, len(x)), reason)
    try:
        array = x.to_numpy(zero_copy_only=False)
    except pa.ArrowException:  # such as times finer than Python's, which stay Arrow scalars
        return fresh(np.fromiter(x, object, len(x)), reason)
    return fresh(array, reason) if array.flags.writeable else view(read_only(array))

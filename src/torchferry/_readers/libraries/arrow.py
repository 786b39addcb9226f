"""Reader of Arrow arrays and tables, from pyarrow or through the Arrow C interface."""

import dataclasses
import importlib
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchferry._containers import is_subclass
from torchferry._errors import Refusal, a_type
from torchferry._readers.libraries import arrow_buffers, arrow_codes, arrow_types
from torchferry._readers.libraries.arrow_types import pyarrow
from torchferry._readers.protocols import interfaces
from torchferry._readers.source import (
    BLOCK,
    Block,
    Dense,
    Ragged,
    Source,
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
    """Whether `cls` offers the Arrow C interface and is not a scalar, or is an Arrow dataset."""
    if _is_dataset(cls):
        return True
    if issubclass(cls, getattr(sys.modules.get("pyarrow"), "Scalar", ())):
        return False
    return hasattr(cls, "__arrow_c_array__") or hasattr(cls, "__arrow_c_stream__")


def _is_dataset(cls: type) -> bool:
    return is_subclass(cls, "pyarrow.dataset", "Dataset", "Scanner")


def read(x: Any, options: Options) -> Source | None:
    """The columns of a table, the fields of a struct array, or the elements of any other."""
    # A NumPy dtype has no nulls to lose, and xarray's Arrow form is a table of another shape.
    if hasattr(type(x), "__array__") and isinstance(getattr(x, "dtype", None), np.dtype):
        return interfaces.read(x, options)
    x = _load(x)
    pa = pyarrow()
    if isinstance(x, (pa.Table, pa.RecordBatch)):
        names, columns = x.column_names, x.columns
    elif pa.types.is_struct(x.type):
        names, columns = [field.name for field in x.type], x.flatten()
    elif options.takes_ragged() and not options.jagged and _is_list_of_structs(x.type):
        names = [field.name for field in x.type.value_type]
        columns = [_lists_of_field(x, index) for index in range(len(names))]
    elif options.codes and arrow_codes.has_dictionary(x.type):
        codes, categories = arrow_codes.encode(x)
        return as_codes(read_column(codes, options.takes_ragged()), categories.to_pylist)
    else:
        return read_column(x, keeps_null_rows=options.takes_ragged())
    return table([(name, _plain_view(c) or c) for name, c in zip(names, columns, strict=True)])


def _is_list_of_structs(kind: Any) -> bool:
    return hasattr(kind, "value_field") and pyarrow().types.is_struct(kind.value_type)


def _lists_of_field(x: Any, index: int) -> Any:
    """For a column of lists of structs, the lists of one of their fields."""
    pa = pyarrow()

    def of_chunk(chunk: Any) -> Any:
        offsets = np.append(0, chunk.value_lengths().fill_null(0).to_numpy().cumsum(dtype=np.int64))
        values = chunk.flatten().flatten()[index]
        return pa.LargeListArray.from_arrays(offsets, values, mask=chunk.is_null())

    return pa.chunked_array(map(of_chunk, getattr(x, "chunks", [x]) or [pa.nulls(0, x.type)]))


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
    if _is_dataset(type(x)):
        return x.to_table()
    return pa.array(x) if hasattr(x, "__arrow_c_array__") else pa.chunked_array(x)


def _plain_view(x: Any) -> Dense | None:
    """A view of the usual column, of numbers in one chunk with no nulls. None for any other."""
    if (
        x.null_count
        or getattr(x, "num_chunks", 1) != 1
        or x.type.id not in arrow_types.plain_dtypes()
    ):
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
    chunks = x.chunks if isinstance(x, pyarrow().ChunkedArray) else [x]
    chunks = [chunk for chunk in chunks if len(chunk)]
    if arrow_types.is_ragged_tensor(x.type):
        return _read_ragged_tensors(chunks, x.type)
    dtype = arrow_types.element_dtype(x.type)
    if dtype is None:
        return _read_other(x)
    is_typed = not pyarrow().types.is_null(arrow_types.element_type(x.type))
    inner = _row_shape(chunks, x.type)
    if inner is None or (keeps_null_rows and _has_null_lists(chunks)):
        return _read_ragged([arrow_buffers.decoded(chunk) for chunk in chunks], dtype, is_typed)
    stored = arrow_types.tensor_shape(x.type, inner)
    if math.prod(inner) != math.prod(stored):  # null tensors are stored without elements
        inner = stored
    axes = (0, *(axis + 1 for axis in arrow_types.permutation(x.type) or range(len(stored))))
    shape = tuple((len(x), *stored)[axis] for axis in axes)
    if math.prod(shape) == 0:
        return Dense(shape, dtype, "", np.empty(shape, dtype), is_typed=is_typed)
    flat = (
        arrow_buffers.flat_view(chunks[0], dtype)
        if len(chunks) == 1
        else f"lies in {len(chunks)} chunks"
    )
    if not isinstance(flat, str):
        return view(flat.reshape(len(x), *stored).transpose(axes))

    def blocks() -> Iterator[Block]:
        for chunk in chunks:
            if list(axes) == sorted(axes):
                yield from arrow_buffers.blocks(chunk, inner, dtype)
                continue
            for span in spans(len(chunk), max(1, BLOCK // math.prod(stored))):
                block = gathered(arrow_buffers.blocks(chunk[span], inner, dtype), (-1, *stored))
                yield Block(*(np.transpose(part, axes) for part in block))  # type: ignore[arg-type]

    return in_blocks(shape, dtype, flat, blocks, is_typed)


def _has_null_lists(chunks: list[Any]) -> bool:
    """Whether a list is null, at any depth."""
    while chunks and arrow_types.is_list(chunks[0].type):
        if any(chunk.null_count for chunk in chunks):
            return True
        if not arrow_types.is_list(chunks[0].type.value_type):
            break
        chunks = [chunk.flatten() for chunk in chunks]
    return False


def _row_shape(chunks: list[Any], kind: Any) -> tuple[int, ...] | None:
    """The shape that all rows which are not null have, or None if they differ."""
    kind = arrow_types.decoded(kind)
    if not arrow_types.is_list(kind):
        return ()
    chunks = [arrow_buffers.decoded(chunk) for chunk in chunks]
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
    if not arrow_types.is_list(arrow_types.decoded(kind.value_type)):
        return (width,)
    inner = _row_shape([chunk.flatten() for chunk in chunks], kind.value_type)
    return None if inner is None else (width, *inner)


def _read_ragged(chunks: list[Any], dtype: np.dtype[Any], is_typed: bool) -> Ragged:
    lengths = np.concatenate([chunk.value_lengths().fill_null(-1).to_numpy() for chunk in chunks])
    flat = read_column(pyarrow().chunked_array([chunk.flatten() for chunk in chunks]), True)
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
            read_column(flat[span], keeps_null_rows=True)
            if whole is None or whole.array is None
            else view(whole.array[span])
        )
        start += length


def _read_ragged_tensors(chunks: list[Any], kind: Any) -> Ragged:
    dtype = arrow_types.element_dtype(kind.storage_type["data"].type)
    assert dtype is not None
    return Ragged(dtype, lambda: [row for chunk in chunks for row in _tensor_rows(chunk)])


def _tensor_rows(chunk: Any) -> Iterator[Dense | None]:
    data, shapes = chunk.storage.flatten()
    axes = arrow_types.permutation(chunk.type)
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
    pa = pyarrow()
    reason = f"is Arrow data of type {x.type}"
    if isinstance(x, pa.ChunkedArray) and x.num_chunks == 1:
        x = x.chunk(0)
    if arrow_types.is_encoded(x.type) and isinstance(x, pa.Array):
        return _read_other(arrow_buffers.decoded(x))
    if arrow_types.is_encoded(x.type):
        chunks = x.chunks or [pa.nulls(0, x.type)]
        return _read_other(pa.chunked_array(map(arrow_buffers.decoded, chunks)))
    if x.type.num_fields or arrow_types.is_extension(x.type):
        # On its way to NumPy, pyarrow turns nested integers with nulls into floats.
        is_period = getattr(x.type, "extension_name", None) == "pandas.period"
        items = x.to_pandas() if is_period else x.to_pylist()
        return fresh(np.fromiter(items, object, len(x)), reason)
    try:
        array = x.to_numpy(zero_copy_only=False)
    except pa.ArrowException:  # such as times finer than Python's, which stay Arrow scalars
        return fresh(np.fromiter(x, object, len(x)), reason)
    source = fresh(array, reason) if array.flags.writeable else view(read_only(array))
    return dataclasses.replace(source, may_hold_numbers=pa.types.is_decimal(x.type))

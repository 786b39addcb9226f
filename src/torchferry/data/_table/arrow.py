"""Columns of Arrow data. Numbers and text stay in their buffers."""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from torchferry._readers import rows as row_reader
from torchferry._readers.libraries import arrow, arrow_buffers, arrow_codes, arrow_types
from torchferry._readers.libraries.arrow_types import pyarrow
from torchferry._readers.source import Dense, table
from torchferry._rules.options import Options
from torchferry.data._table.chunks import Chunk, NumberColumn, TextColumn, is_native, offsets_of
from torchferry.data._table.columns import (
    ArrayColumn,
    CategoryColumn,
    Column,
    Encoded,
    Fields,
    IndexedColumn,
    leaves_text,
    marked_as_text,
)


def is_table(x: object) -> bool:
    pa = sys.modules.get("pyarrow")
    return pa is not None and isinstance(x, (pa.Table, pa.RecordBatch))


def as_arrow(x: Any) -> Any:
    """`x` as a chunked array if it is stored as Arrow data, and else None."""
    pd, pl = sys.modules.get("pandas"), sys.modules.get("polars")
    if pd is not None and isinstance(x, (pd.Series, pd.Index, pd.api.extensions.ExtensionArray)):
        with contextlib.suppress(ImportError):
            if isinstance(x.dtype, (pd.ArrowDtype, pd.StringDtype)):
                x = getattr(x, "array", x).__arrow_array__()
    elif pl is not None and isinstance(x, pl.Series) and x.dtype not in (pl.Object, pl.Int128):
        with contextlib.suppress(ImportError):
            x = importlib.import_module("pyarrow").chunked_array(x)
    pa = sys.modules.get("pyarrow")
    if pa is None or not isinstance(x, (pa.Array, pa.ChunkedArray)):
        return None
    return x if isinstance(x, pa.ChunkedArray) else pa.chunked_array([x])


def open_arrow(column: Any) -> Column | Fields:
    """A chunked array as a column, or as the fields of its structs."""
    kind = column.type
    if pyarrow().types.is_struct(kind):
        named = table(list(zip(kind.names, column.flatten(), strict=True))).columns
        fields = Fields({name: open_arrow(field) for name, field in named.items()})
        fields.absent = np.asarray(column.is_null()) if column.null_count else None
        return fields
    if arrow_codes.has_dictionary(kind):
        return CategoryColumn(_decoded(column), functools.partial(_dictionary_codes, column))
    opened = _open_values(column)
    # Arrow packs bools and text into buffers of its own.
    opened.is_lent = not (pyarrow().types.is_boolean(kind) or _is_text(kind))
    return opened


def _open_values(column: Any) -> Column:
    types, kind = pyarrow().types, column.type
    if types.is_timestamp(kind) and kind.tz is not None:
        return _ZonedColumn(column)
    if types.is_timestamp(kind) or types.is_date(kind) or types.is_duration(kind):
        return ArrayColumn(column.to_numpy())
    return in_chunks(column) or ArrowColumn(column)


def in_chunks(column: Any) -> NumberColumn | TextColumn | None:
    """A chunked array as a column that the C core gathers, if its type allows."""
    pa, kind = pyarrow(), column.type
    arrays = [array for array in column.chunks if len(array)] or [pa.nulls(0, kind)]
    encode = functools.partial(_encoded, column)
    if kind.id in _text_types():
        return TextColumn(list(map(_text_chunk, arrays)), encode)
    return number_column(arrays, encode)


def number_column(
    arrays: list[Any], encode: Callable[[], Encoded | None] | None = None
) -> NumberColumn | None:
    """Arrays of one type as a column of numbers, lists of them or tensors, if they are that."""
    chunks = []
    for array in arrays:
        if (chunk := number_chunk(array)) is None:
            return None
        chunks.append(chunk)
    is_even = len(chunks) == 1 or len({chunk.values.shape[1:] for chunk in chunks}) == 1
    return NumberColumn(chunks, encode) if is_even else None


@functools.cache
def _text_types() -> set[int]:
    pa = pyarrow()
    return {pa.string().id, pa.large_string().id, pa.string_view().id}


def _text_chunk(array: Any) -> Chunk:
    pa = pyarrow()
    if array.type == pa.string_view():
        array = array.cast(pa.large_string())
    _, offsets, text = array.buffers()
    width = np.dtype(np.int32 if array.type == pa.string() else np.int64)
    edges = np.zeros(1, np.int64)
    if len(array):
        edges = np.frombuffer(offsets, width, len(array) + 1, array.offset * width.itemsize)
    values = np.frombuffer(text or b"", np.uint8)
    return Chunk(values, None, np.require(edges, np.int64, ["C", "A"]), _nulls(array))


def _numbers(array: Any, dtype: np.dtype[Any]) -> np.ndarray:
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def _nulls(array: Any) -> np.ndarray | None:
    return ~arrow_buffers.bits(array, 0) if array.null_count else None


def number_chunk(array: Any) -> Chunk | None:
    """One array of `number_column`."""
    types = pyarrow().types
    if not (types.is_list(array.type) or types.is_large_list(array.type)):
        return _entries(array)
    offsets = np.zeros(1, np.int64)
    if len(array):
        offsets = array.offsets.to_numpy().astype(np.int64)
    entries = _entries(array.values[offsets[0] : offsets[-1]])
    # A missing row within a row has no length of its own.
    if entries is None or entries.absent is not None:
        return None
    offsets -= offsets[0]
    return Chunk(entries.values, entries.missing, offsets, _nulls(array))


def _entries(array: Any) -> Chunk | None:
    """`array` as entries of one shape, if it is that."""
    types, kind = pyarrow().types, array.type
    if (dtype := arrow_types.plain_dtypes().get(kind.id)) is not None:
        return Chunk(_numbers(array, dtype), _nulls(array))
    if types.is_boolean(kind):
        return Chunk(
            arrow_buffers.bits(array, 1) if len(array) else np.empty(0, bool), _nulls(array)
        )
    if types.is_fixed_size_list(kind):
        return _fixed_size_lists(array)
    if not len(array) or array.null_count or arrow_types.element_dtype(kind) is None:
        return None
    source = arrow.read_column(array)
    if not isinstance(source, Dense) or source.array is None or not source.is_typed:
        return None
    return Chunk(source.array) if is_native(source.array) and source.array.size else None


def _fixed_size_lists(array: Any) -> Chunk | None:
    count, size = len(array), array.type.list_size
    entries = _entries(array.values[array.offset * size : (array.offset + count) * size])
    if entries is None or entries.absent is not None or (array.null_count and not size):
        return None
    shape = (count, size, *entries.values.shape[1:])
    missing = None if entries.missing is None else entries.missing.reshape(shape)
    if (absent := _nulls(array)) is not None:
        missing = np.zeros(shape, bool) if missing is None else missing
        missing[absent] = True
    return Chunk(entries.values.reshape(shape), missing, None, absent)


def _decoded(column: Any) -> Column:
    """The values of a column with dictionaries."""
    pa = pyarrow()
    if not pa.types.is_dictionary(column.type) or not len(column):
        return ArrowColumn(column)
    if getattr(column.type.value_type, "tz", None) is not None:
        return _ZonedColumn(pa.chunked_array(map(arrow_buffers.decoded, column.chunks)))
    if arrow_types.element_dtype(column.type) is not None:
        decoded = pa.chunked_array(map(arrow_buffers.decoded, column.chunks))
        return in_chunks(decoded) or ArrowColumn(decoded)
    dictionaries = [pa.nulls(1, column.type.value_type), *(c.dictionary for c in column.chunks)]
    starts = offsets_of(np.array(list(map(len, dictionaries))))[1:]
    index = [
        chunk.indices.cast(pa.int64()).fill_null(-start).to_numpy() + start
        for chunk, start in zip(column.chunks, starts.tolist(), strict=False)
    ]
    values = pa.chunked_array(dictionaries)
    return IndexedColumn(in_chunks(values) or ArrowColumn(values), np.concatenate(index))


def _dictionary_codes(column: Any) -> Encoded:
    codes, categories = arrow_codes.encode(column)
    return Encoded(in_chunks(codes) or ArrowColumn(codes), categories.to_pylist())


def _can_encode(kind: Any) -> bool:
    """Whether `kind` is that of single numbers or strings, or of lists of them."""
    types = pyarrow().types
    kind = kind.value_type if types.is_list(kind) or types.is_large_list(kind) else kind
    is_number = types.is_integer(kind) or types.is_boolean(kind) or types.is_float64(kind)
    return bool(is_number or types.is_float32(kind) or kind.id in _text_types())


def _encoded(column: Any) -> Encoded | None:
    pa = pyarrow()
    arrays = [array for array in column.chunks if len(array)]
    if not arrays or not _can_encode(column.type):
        return None
    is_list = arrow_types.is_list(column.type)
    elements = pa.chunked_array([array.flatten() if is_list else array for array in arrays])
    if not len(elements):
        return None
    # All its chunks get one dictionary.
    encoded = elements.dictionary_encode()
    indices = pa.chunked_array([chunk.indices for chunk in encoded.chunks])
    parts = [indices.combine_chunks()] if is_list else indices.chunks
    chunks = [Chunk(_numbers(part, np.dtype(np.int32)), _nulls(part)) for part in parts]
    if is_list:
        lengths = np.concatenate([a.value_lengths().fill_null(-1).to_numpy() for a in arrays])
        absent = lengths < 0 if column.null_count else None
        chunks = [chunks[0]._replace(offsets=offsets_of(lengths.clip(0)), absent=absent)]
    return Encoded(
        NumberColumn(chunks, dtype=np.dtype(np.int64)), encoded.chunk(0).dictionary.to_pylist()
    )


class _ZonedColumn(ArrayColumn):
    """Timestamps with a time zone, which NumPy's type lacks."""

    def __init__(self, column: Any) -> None:
        super().__init__(column.to_numpy())
        self._type = column.type

    def values(self, rows: np.ndarray) -> list[Any]:
        taken = pyarrow().array(self.array[rows], self._type)
        # Unlike Python's, the timestamps of pandas keep the unit of their ticks.
        found = taken.to_pandas() if importlib.util.find_spec("pandas") else taken.to_pylist()
        return [value if value == value else None for value in found]

    def batch(self, rows: np.ndarray, options: Options) -> object:
        if "dtypes" in options.named:
            return super().batch(rows, options)
        return np.fromiter(self.values(rows), object, len(rows))


class ArrowColumn(Column):
    """Arrow data of any other type. Only the rows that are taken are decoded."""

    def __init__(self, column: Any) -> None:
        self.arrow, self.length, self.form = column, len(column), column.type
        self._chunks = column.chunks
        self._first_rows = offsets_of(np.array([len(chunk) for chunk in self._chunks], np.int64))

    def take(self, rows: np.ndarray) -> Any:
        """These rows as Arrow data."""
        pa = pyarrow()
        if len(self._chunks) == 1:  # with more, pyarrow's take would first join them all
            with contextlib.suppress(pa.ArrowNotImplementedError):
                return self._chunks[0].take(rows)
        which = self._first_rows[1:].searchsorted(rows, "right")
        places = zip(which.tolist(), (rows - self._first_rows[which]).tolist(), strict=True)
        slices = [self._chunks[number].slice(row, 1) for number, row in places]
        if arrow_codes.has_dictionary(self.arrow.type):  # joining would merge the dictionaries
            return pa.chunked_array(slices)
        try:
            return pa.concat_arrays(slices)
        except pa.ArrowException:  # such as more than 2 GB of strings
            return pa.chunked_array(slices)

    def values(self, rows: np.ndarray) -> list[Any]:
        return list(map(marked_as_text, row_reader.values(self.take(rows))))

    def batch(self, rows: np.ndarray, options: Options) -> object:
        if leaves_text(options) and _is_text(self.arrow.type):
            return self.values(rows)  # which may all be missing or empty, and not show it
        return super().batch(rows, options)

    def encoded(self) -> Encoded | None:
        return _encoded(self.arrow)

    def lengths(self, axis: int = 0) -> np.ndarray:
        if axis != 0 or not arrow_types.is_list(self.arrow.type) or not self.length:
            return super().lengths(axis)
        parts = [chunk.value_lengths().fill_null(-1).to_numpy() for chunk in self._chunks]
        return np.concatenate(parts).astype(np.int64)


def _is_text(kind: Any) -> bool:
    """Whether the innermost elements are strings or bytes."""
    while arrow_types.is_list(kind) or arrow_types.is_encoded(kind):
        kind = kind.value_type
    return str(kind).removeprefix("large_").startswith(("string", "binary"))

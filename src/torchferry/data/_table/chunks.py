"""Columns of numbers and of text, in the chunks that the C core gathers from."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry._build import batches
from torchferry._build.eager import EAGER
from torchferry._convert import write
from torchferry._native import core as native
from torchferry._readers import rows as row_reader
from torchferry._rules import dtypes, fill
from torchferry._rules.options import Options
from torchferry.data._table.columns import Column, Encoded, size_along

NATIVE_DTYPES = frozenset(dtypes.TO_NUMPY[dtype] for dtype in native.DTYPES)


class Chunk(NamedTuple):
    """Consecutive rows. A row is one entry of `values` or, with `offsets`, a run of entries."""

    values: np.ndarray
    # A contiguous mark for each element of `values` that is missing.
    missing: np.ndarray | None = None
    # int64: where each row starts, and where the last one ends.
    offsets: np.ndarray | None = None
    # A mark for each row that is missing. Without `offsets`, its elements are marked too.
    absent: np.ndarray | None = None

    def row_count(self) -> int:
        return len(self.values) if self.offsets is None else len(self.offsets) - 1


class Source(NamedTuple):
    """One column of a `Field`."""

    chunks: tuple[Chunk, ...]
    # The bytes of the fill value in the dtype of the field. Without it, a missing value declines.
    fill: bytes | None = None
    nan_is_missing: bool = False
    # If not 0, an integer of greater size declines.
    exact_limit: int = 0


class Field(NamedTuple):
    """One output of the C core, and the siblings that follow it. _native/tables/plan.c reads it."""

    # "dense", "stacked", "padded", "flat" or "text".
    layout: str
    dtype: torch.dtype
    sources: tuple[Source, ...]
    # Of "mask", "lengths", "offsets", "positions" and "owners".
    siblings: tuple[str, ...] = ()
    # The bytes of the pad value. Without it, rows of several lengths decline.
    pad: bytes | None = None
    pads_left: bool = False
    truncates: bool = False
    multiple_of: int = 1
    # -1 follows the longest row.
    length: int = -1


def is_native(array: np.ndarray) -> bool:
    """Whether the C core can gather the entries of `array`."""
    is_packed = array.ndim == 1 or array[:1].flags.c_contiguous
    return array.dtype in NATIVE_DTYPES and array.ndim <= 30 and is_packed


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """The offsets of rows that lie end to end."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def values_by_part(
    rows: np.ndarray, first_rows: np.ndarray, read: Callable[[int, np.ndarray], list[Any]]
) -> list[Any]:
    """The values of `rows`, of which ``read(number, own_rows)`` gives those in one part."""
    which = first_rows[1:].searchsorted(rows, "right")
    found: list[Any] = [None] * len(rows)
    for number in set(which.tolist()):
        places = np.flatnonzero(which == number)
        values = read(number, rows[places] - first_rows[number])
        for place, value in zip(places.tolist(), values, strict=True):
            found[place] = value
    return found


def no_codes() -> None:
    """The `encode` of a column that cannot change, and has no quick way to codes."""


class ChunkedColumn(Column):
    """One or more chunks, which are only read. `encode` stands for the method `encoded`."""

    def __init__(
        self, chunks: Sequence[Chunk], encode: Callable[[], Encoded | None] | None = None
    ) -> None:
        self.chunks, self.encode = tuple(chunks), encode
        self.length = sum(map(Chunk.row_count, chunks))
        self.last_views = [chunks[-1].values]  # a file is cut from its end

    def encoded(self) -> Encoded | None:
        return None if self.encode is None else self.encode()

    def views(self) -> Sequence[np.ndarray]:
        return self.last_views


class NumberColumn(ChunkedColumn):
    """Numbers, whose chunks agree in the shape of an entry and in whether they have offsets.

    They are shown as `dtype`, which is by default that of the first chunk.
    """

    def __init__(
        self,
        chunks: Sequence[Chunk],
        encode: Callable[[], Encoded | None] | None = None,
        dtype: np.dtype[Any] | None = None,
    ) -> None:
        super().__init__(chunks, encode)
        first = chunks[0]
        self.dtype = first.values.dtype if dtype is None else dtype
        self.entry_shape, self.is_ragged = first.values.shape[1:], first.offsets is not None
        # Whether a cast straight from the chunks gives what one through `dtype` does.
        self.is_exact = dtype is None or all(np.can_cast(c.values.dtype, dtype) for c in chunks)
        self.form = self.dtype, self.entry_shape, self.is_ragged, self.is_exact, encode is None

    @functools.cached_property
    def _first_rows(self) -> np.ndarray:
        return offsets_of(np.array([chunk.row_count() for chunk in self.chunks]))

    def values(self, rows: np.ndarray) -> list[Any]:
        if len(self.chunks) == 1:
            return self._values_in(self.chunks[0], rows)
        return values_by_part(
            rows, self._first_rows, lambda number, own: self._values_in(self.chunks[number], own)
        )

    def _values_in(self, chunk: Chunk, rows: np.ndarray) -> list[Any]:
        found: list[Any]
        if chunk.offsets is not None:
            starts, stops = chunk.offsets[rows].tolist(), chunk.offsets[rows + 1].tolist()
            found = [self._shown(chunk, run) for run in map(slice, starts, stops)]
        elif self.entry_shape:
            found = [self._shown(chunk, row) for row in rows.tolist()]
        else:
            found = list(self._shown(chunk, rows))
        for index in () if chunk.absent is None else np.flatnonzero(chunk.absent[rows]):
            found[index] = None
        return found

    def _shown(self, chunk: Chunk, index: Any) -> np.ndarray:
        values = chunk.values[index]
        if chunk.missing is None:
            return write.copy_array(values, self.dtype)
        missing, values = chunk.missing[index], values.copy()
        values[missing] = 0  # what lies under a mark must not fail the cast
        return row_reader.with_none(write.copy_array(values, self.dtype), missing)

    def batch(self, rows: np.ndarray, options: Options) -> object:
        values = self.values(rows)
        if options.fill_value is not None and options.vocabulary is None:
            # Rows that are all missing do not show their dtype or their shape.
            dtype = options.tensor_dtype(dtypes.TO_TORCH[self.dtype])
            if fill.holds(dtype, options.fill_value):
                options = options._replace(dtype=dtype, named=(*options.named, "fill_value"))
        return batches.field(values, options, EAGER)

    def lengths(self, axis: int = 0) -> np.ndarray:
        shape = (-1, *self.entry_shape) if self.is_ragged else self.entry_shape
        size, parts = size_along(shape, axis), []
        for chunk in self.chunks:
            is_even = size >= 0 or chunk.offsets is None
            sizes = (
                np.full(chunk.row_count(), size, np.int64)
                if is_even
                else np.diff(np.asarray(chunk.offsets))
            )
            parts.append(sizes if chunk.absent is None else np.where(chunk.absent, -1, sizes))
        return np.concatenate(parts)

    def distinct(self) -> list[Any]:
        """Each number that is in a row and is not missing."""
        found = []
        for values, missing, offsets, absent in self.chunks:
            if offsets is not None and absent is not None:
                hidden = absent.repeat(np.diff(offsets)).reshape(-1, *[1] * (values.ndim - 1))
                missing = np.broadcast_to(hidden, values.shape) | (missing is not None and missing)
            found.append(np.unique(values if missing is None else values[~missing]))
        distinct: list[Any] = np.unique(np.concatenate(found).astype(self.dtype)).tolist()
        return distinct

    def of_frame(self) -> "NumberColumn":
        """This column as that of a pandas frame, which copies its data before it writes to it."""
        encode = functools.partial(_by_distinct_values, self.chunks, self.dtype)
        column = NumberColumn(self.chunks, encode, self.dtype)
        column.is_lent = self.encode is None  # Packed numbers have one, and cannot change.
        return column

    def recoded(self, table: np.ndarray) -> "NumberColumn":
        """For a column of codes: ``table[code]`` for each. A negative entry is a missing value."""
        table = np.append(table, -1)
        chunks = []
        for chunk in self.chunks:
            # A code under a mark may be anything.
            codes = table.take(chunk.values, mode="clip")
            missing = codes < 0 if chunk.missing is None else (codes < 0) | chunk.missing
            chunks.append(chunk._replace(values=codes, missing=missing if missing.any() else None))
        return NumberColumn(chunks, no_codes, np.dtype(np.int64))


def _by_distinct_values(chunks: Sequence[Chunk], dtype: np.dtype[Any]) -> Encoded:
    values = np.concatenate([chunk.values.ravel() for chunk in chunks]).astype(dtype, copy=False)
    distinct, codes = np.unique(values, return_inverse=True)
    ends = np.cumsum([chunk.values.size for chunk in chunks], dtype=np.int64)
    parts = zip(chunks, np.split(codes.astype(np.int64, copy=False), ends[:-1]), strict=True)
    coded = [chunk._replace(values=part.reshape(chunk.values.shape)) for chunk, part in parts]
    return Encoded(NumberColumn(coded), distinct.tolist())


class TextColumn(ChunkedColumn):
    """Strings, each a run of UTF-8 bytes."""

    form = "text"

    @functools.cached_property
    def _plan(self) -> object:
        return native.plan((Field("text", torch.uint8, (Source(self.chunks),)),))

    def values(self, rows: np.ndarray) -> list[Any]:
        taken = native.take(self._plan, np.ascontiguousarray(rows, np.int64), None)
        assert taken is not None
        texts: list[Any] = taken[0]
        return texts

"""Packs a column of Python numbers, strings or lists into arrays.

Reading a Python object writes its reference count, so a forked worker would copy them all.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchferry._build.eager import EAGER
from torchferry._build.selection import TextRow
from torchferry._memory.sources import check_source
from torchferry._readers.source import BLOCK, spans
from torchferry._rules import dtypes
from torchferry._rules.options import Options
from torchferry.data._table.chunks import (
    Chunk,
    NumberColumn,
    TextColumn,
    is_native,
    no_codes,
    offsets_of,
)
from torchferry.data._table.columns import Column, Encoded, ObjectColumn

_NUMBERS = {bool, int, float, complex}
_NONE = type(None)
# For a longer array, the Python object is a small part of its memory and of the time to gather it.
_SHORT_BYTES = 1024


def pack(items: Sequence[Any] | np.ndarray) -> Column:
    """`items` as a column that holds no Python object for a row, if they are plain enough."""
    types = set(map(type, items))
    absent = _marks(items) if _NONE in types else None
    types -= {_NONE}
    packed: Column | None = None
    if types == {str}:
        packed = _text(items, absent)
    elif types == {list}:
        packed = _lists(items, absent)
    elif types == {np.ndarray} and isinstance(items, np.ndarray):
        packed = _vectors(items, absent)
    elif types and (numbers := _numbers(items, types, absent)) is not None:
        packed = (_PythonNumbers if types <= _NUMBERS else NumberColumn)([numbers], no_codes)
    return ObjectColumn(items) if packed is None else packed


class AsList:
    """Stands for a packed column, and is pickled as the list that it was made of."""

    def __init__(self, column: Column) -> None:
        self._column = column

    def __reduce__(self) -> tuple[Any, ...]:
        items = (v.tolist() if isinstance(v, np.ndarray) else v for v in self._column.all_values())
        return list, (), None, items


def _marks(items: Sequence[Any] | np.ndarray) -> np.ndarray:
    return np.fromiter((item is None for item in items), bool, len(items))


def _numbers(items: Any, types: set[type], missing: np.ndarray | None) -> Chunk | None:
    is_numpy = len(types) == 1 and all(issubclass(t, (np.number, np.bool_)) for t in types)
    if not (types <= _NUMBERS or is_numpy):
        return None
    present = list(items) if missing is None else [item for item in items if item is not None]
    tensor = EAGER.try_core(present, Options("Rows", real=torch.float64))
    if not isinstance(tensor, torch.Tensor):
        return None
    values = dtypes.view_as_array(tensor)
    if missing is None:
        return Chunk(values)
    spread = np.zeros(len(missing), values.dtype)
    spread[~missing] = values
    return Chunk(spread, missing)


class _PythonNumbers(NumberColumn):
    """Rows are the Python numbers that were given, which other collators tell from NumPy's."""

    def values(self, rows: np.ndarray) -> list[Any]:
        return [None if value is None else value.item() for value in super().values(rows)]


def _text(items: Any, absent: np.ndarray | None) -> TextColumn:
    chunks = []
    for span in spans(len(items), 4 * BLOCK):
        parts = [(text or "").encode(errors="surrogatepass") for text in items[span]]
        offsets = offsets_of(np.fromiter(map(len, parts), np.int64, len(parts)))
        values = np.frombuffer(b"".join(parts), np.uint8)
        chunks.append(Chunk(values, None, offsets, None if absent is None else absent[span]))
    return TextColumn(chunks, functools.partial(_encode_text, TextColumn(chunks)))


def _encode_text(column: TextColumn) -> Encoded:
    places: dict[str | None, int] = {}
    found = (places.setdefault(text, len(places)) for text in column.all_values())
    codes = np.fromiter(found, np.int64, column.length)
    return Encoded(NumberColumn([Chunk(codes)]), list(places))


def _lists(items: Any, absent: np.ndarray | None) -> Column | None:
    rows = items if absent is None else [row or () for row in items]
    offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
    # A list that is there many times would take that many times its memory.
    if offsets[-1] > BLOCK and 2 * sum({id(r): len(r) for r in rows}.values()) < offsets[-1]:
        return None
    elements = list(itertools.chain.from_iterable(rows))
    types = set(map(type, elements))
    missing = _marks(elements) if _NONE in types else None
    types -= {_NONE}
    if types == {str}:
        return _TextLists(_text(elements, missing), offsets, absent)
    numbers = _numbers(elements, types, missing) if types and types <= _NUMBERS else None
    if numbers is None:
        return None
    return NumberColumn([numbers._replace(offsets=offsets, absent=absent)])


def _vectors(items: np.ndarray, absent: np.ndarray | None) -> Column | None:
    """Short vectors of one dtype, which is how pandas holds the lists of a Parquet file."""
    rows = (items if absent is None else items[~absent]).tolist()
    if {(row.dtype, row.ndim) for row in rows} != {(rows[0].dtype, 1)} or not is_native(rows[0]):
        return None
    lengths = np.zeros(len(items), np.int64)
    lengths[slice(None) if absent is None else ~absent] = list(map(len, rows))
    if lengths.mean() * rows[0].itemsize > _SHORT_BYTES:
        return None
    for row in rows:
        check_source(row)
    return NumberColumn([Chunk(np.concatenate(rows), None, offsets_of(lengths), absent)])


class _TextLists(Column):
    """Lists of strings, each a run of the rows of `words`."""

    def __init__(self, words: TextColumn, offsets: np.ndarray, absent: np.ndarray | None) -> None:
        self._words, self._offsets, self._absent = words, offsets, absent
        self.length = len(offsets) - 1

    def values(self, rows: np.ndarray) -> list[Any]:
        return [
            None
            if self._absent is not None and self._absent[row]
            else TextRow(self._words.values(np.arange(*self._offsets[row : row + 2])))
            for row in rows.tolist()
        ]

    def encoded(self) -> Encoded:
        codes, categories = _encode_text(self._words)
        chunk = codes.chunks[0]._replace(offsets=self._offsets, absent=self._absent)
        return Encoded(NumberColumn([chunk]), categories)

"""The rows of several tables, one after another."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchferry._errors import Refusal, each
from torchferry._rules import promotion
from torchferry.data._table.chunks import (
    NATIVE_DTYPES,
    Chunk,
    NumberColumn,
    TextColumn,
    offsets_of,
    values_by_part,
)
from torchferry.data._table.columns import CategoryColumn, Column, Encoded, Fields, leaves


def join(parts: Sequence[Column | Fields]) -> Any:
    """One column of `parts`, or for tables, their fields in the order of the first."""
    if len(parts) == 1:
        return parts[0]
    columns = [part for part in parts if isinstance(part, Column)]
    tables = [part for part in parts if isinstance(part, Fields)]
    if columns and tables:
        raise Refusal(TypeError, "has fields in one table and not in another. Give it one type.")
    return _join_fields(tables) if tables else _join_columns(columns)


def _join_fields(tables: list[Fields]) -> Fields:
    first = tables[0]
    for table in tables:
        if table.keys() != first.keys():
            name = next(n for n in (*first, *table) if n not in first or n not in table)
            raise Refusal(
                ValueError,
                f"has the column {name!r} in one table and not in another. "
                "Select the same ones with columns=.",
            )
    joined = each(join, first, ([table[name] for table in tables] for name in first))
    fields = Fields(zip(first, joined, strict=True))
    if any(table.absent is not None for table in tables):
        marks = [np.zeros(_length(t), bool) if t.absent is None else t.absent for t in tables]
        fields.absent = np.concatenate(marks)
    return fields


def _length(table: Fields) -> int:
    return next((column.length for _, column in leaves(table)), 0)


def _join_columns(parts: list[Column]) -> Column:
    parts = [part for part in parts if part.length] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if categorical := [part for part in parts if isinstance(part, CategoryColumn)]:
        if len(categorical) < len(parts):
            plain = [part.plain if isinstance(part, CategoryColumn) else part for part in parts]
            return CategoryColumn(_join_columns(plain), _refuse_codes)
        plain = [part.plain for part in categorical]
        return CategoryColumn(_join_columns(plain), functools.partial(_encoded, parts))
    texts = [part for part in parts if isinstance(part, TextColumn)]
    numbers = [part for part in parts if isinstance(part, NumberColumn)]
    if numbers and texts:
        raise Refusal(
            TypeError, "holds numbers in one table and text in another. Give it one type."
        )
    joined: NumberColumn | TextColumn | None = None
    if len(texts) == len(parts):
        joined = TextColumn([chunk for part in texts for chunk in part.chunks], _encoder(texts))
    elif len(numbers) == len(parts):
        joined = _join_numbers(numbers)
    if joined is None:
        return _JoinedColumn(parts)
    joined.is_lent = joined.encode is not None and any(part.is_lent for part in parts)
    joined.last_views = [view for part in parts for view in part.views()]
    return joined


def _refuse_codes() -> Encoded:
    raise Refusal(
        ValueError,
        "is categorical in one table and not in another, so it has no codes. "
        'List its values, as in categories={"site": ["x", "y"]}.',
    )


def _join_numbers(parts: list[NumberColumn]) -> NumberColumn | None:
    is_ragged = len({(part.is_ragged, part.entry_shape) for part in parts}) > 1
    chunks = [_as_runs(c) if is_ragged else c for part in parts for c in part.chunks]
    dtype = promotion.common_column_dtype(part.dtype for part in parts)
    forms = {(chunk.offsets is None, chunk.values.shape[1:]) for chunk in chunks}
    if len(forms) > 1 or dtype not in NATIVE_DTYPES:
        return None
    for part in parts:
        if part.dtype != dtype and not part.is_exact:
            return None
        if part.dtype != dtype and any(_would_round(chunk, dtype) for chunk in part.chunks):
            raise Refusal(
                ValueError,
                f"holds integers in one table that {dtype}, its dtype with the other, would round. "
                "Give the column one type.",
            )
    return NumberColumn(chunks, _encoder(parts), dtype)


def _would_round(chunk: Chunk, dtype: np.dtype[Any]) -> bool:
    present = chunk.values if chunk.missing is None else chunk.values[~chunk.missing]
    return promotion.first_rounded(present, dtype) is not None


def _as_runs(chunk: Chunk) -> Chunk:
    """Rows of one length as runs of entries, where that needs no copy."""
    if chunk.offsets is not None or chunk.values.ndim < 2 or not chunk.values.flags.c_contiguous:
        return chunk
    count, width, *inner = chunk.values.shape
    shape = (count * width, *inner)
    missing = None if chunk.missing is None else chunk.missing.reshape(shape)
    offsets = width * np.arange(count + 1, dtype=np.int64)
    return Chunk(chunk.values.reshape(shape), missing, offsets, chunk.absent)


def _encoder(parts: Sequence[NumberColumn | TextColumn]) -> Callable[[], Encoded | None] | None:
    return functools.partial(_encoded, parts) if all(part.encode for part in parts) else None


def _encoded(parts: Sequence[Column]) -> Any:
    """Values are numbered as they first appear among the categories of `parts`."""
    places: dict[Any, int] = {}
    columns: list[Column] = []
    for part in parts:
        encoded = part.encoded()
        if encoded is None or not isinstance(encoded.codes, NumberColumn):
            return _refuse_codes() if isinstance(part, CategoryColumn) else None
        table = [places.setdefault(value, len(places)) for value in encoded.categories]
        columns.append(encoded.codes.recoded(np.array(table, np.int64)))
    return Encoded(_join_columns(columns), list(places))


class _JoinedColumn(Column):
    """Columns of any kinds."""

    def __init__(self, parts: list[Column]) -> None:
        nested = (part._parts if isinstance(part, _JoinedColumn) else [part] for part in parts)
        self._parts: list[Column] = [part for group in nested for part in group]
        self._first_rows = offsets_of(np.array([part.length for part in self._parts]))
        self.length = int(self._first_rows[-1])
        self.is_lent = any(part.is_lent for part in parts)

    def values(self, rows: np.ndarray) -> list[Any]:
        return values_by_part(rows, self._first_rows, lambda k, own: self._parts[k].values(own))

    def example(self) -> object:
        return next((found for p in self._parts if (found := p.example()) is not None), None)

    def lengths(self, axis: int = 0) -> np.ndarray:
        return np.concatenate([part.lengths(axis) for part in self._parts])

    def views(self) -> Sequence[np.ndarray]:
        return [view for part in self._parts for view in part.views()]

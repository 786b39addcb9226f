"""Splits a column into its rows."""

from typing import Any

import numpy as np

from torchferry import _readers
from torchferry._readers.source import Block, Dense, Ragged, Table
from torchferry._rules.options import Options

# For ragged rows, a reader tells a missing row from a row of missing elements.
_KEEPING_MISSING_ROWS = Options("", jagged=True)


def values(column: Any) -> list[Any]:
    """The value of each row of an array-like. Their numbers are copies.

    Numbers are NumPy scalars and arrays, a ragged row is a list of arrays, and a struct is a
    dict. What is missing is None, so an array with missing elements holds objects.
    """
    source = _readers.read(column, _KEEPING_MISSING_ROWS)
    if isinstance(source, Table):
        fields = zip(*map(values, source.columns.values()), strict=True)
        return _without_nulls([dict(zip(source.columns, r, strict=True)) for r in fields], column)
    assert isinstance(source, (Dense, Ragged))
    value = _value(source)
    is_text = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "SU"
    rows: list[Any] = value.tolist() if is_text else list(value)  # type: ignore[union-attr]
    is_nested = isinstance(source, Dense) and len(source.shape) > 1
    return _without_nulls(rows, column) if is_nested else rows


def _without_nulls(rows: list[Any], column: Any) -> list[Any]:
    """`rows`, with None where an Arrow `column` has a null, which is not a row of nulls."""
    if isinstance(count := getattr(column, "null_count", 0), int) and count:
        for index in np.flatnonzero(column.is_null()):
            rows[index] = None
    return rows


def _value(source: Dense | Ragged) -> np.ndarray | list[Any]:
    if isinstance(source, Ragged):
        return [None if row is None else _value(row) for row in source.rows]
    elements, missing = whole(source)
    if source.array is None or not source.reason:
        elements = elements.copy()
    if missing is None:
        return elements
    if elements.ndim > 1:
        return [with_none(*pair) for pair in zip(elements, missing, strict=True)]
    return with_none(elements, missing)


def with_none(elements: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """`elements`, or if any are missing, an array of objects with None for those."""
    if not missing.any():
        return elements
    # Not a masked array, whose mask torch would drop in silence.
    objects = np.fromiter(elements.flat, object, elements.size).reshape(elements.shape)
    objects[missing] = None
    return objects


def describe(source: Dense | Ragged) -> list[Dense | Ragged | None]:
    """The description of each row of `source`."""
    if isinstance(source, Ragged):
        return source.rows
    elements, missing = whole(source)

    def row(index: int) -> Dense:
        block = Block(elements[index, ...], None if missing is None else missing[index, ...])
        return Dense(source.shape[1:], source.dtype, "is one row", None, lambda: iter([block]))

    return [row(index) for index in range(len(elements))]


def whole(source: Dense) -> Block:
    """All the elements of `source` in its shape. They may be a view of its input."""
    if source.array is not None:
        return Block(source.array)
    blocks = list(source.blocks())
    if len(blocks) == 1 and blocks[0].values.dtype == source.dtype:
        values, mask = blocks[0]
        mask = None if mask is None else mask.reshape(source.shape)
        return Block(values.reshape(source.shape), mask)
    elements, missing = np.empty(source.shape, source.dtype), np.zeros(source.shape, bool)
    start = 0
    for block in blocks:
        span = slice(start, start + block.values.size)
        elements.reshape(-1)[span] = block.values.reshape(-1)
        if block.missing is not None:
            missing.reshape(-1)[span] = block.missing.reshape(-1)
        start = span.stop
    return Block(elements, missing if missing.any() else None)

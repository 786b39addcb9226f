"""Keeps a write to an array under a table from reaching only a part of a batch.

pandas, Arrow and polars can all hold a user's array without a copy, and none tells whether it does.
A plan keeps stacks and codes that it has made of such columns, and reads the rest in place.
"""

import copy
from collections.abc import Sequence

import numpy as np
import torch

from torchferry._native import core as native
from torchferry._rules import dtypes
from torchferry.data._table.chunks import Chunk, Field, NumberColumn, Source
from torchferry.data._table.columns import ArrayColumn, Column


def settled(column: Column) -> Column:
    """`column` on the same memory, for a caller who knows that to stay as it is."""
    if column.is_lent:
        column = copy.copy(column)
        column.is_lent = False
    return column


def size_of_copies(columns: Sequence[Column]) -> int | None:
    """The bytes that `copy_values` takes for all of these, or None if it cannot copy one."""
    size = 0
    for column in columns:
        if isinstance(column, NumberColumn):
            size += sum(chunk.values.nbytes for chunk in column.chunks)
        elif isinstance(column, ArrayColumn):
            size += column.array.nbytes
        else:
            return None
    return size


def copy_values(column: NumberColumn | ArrayColumn) -> None:
    """Give `column` its own copy of the memory that it reads."""
    if isinstance(column, NumberColumn):
        column.chunks = _copied(column.chunks)
    else:
        column.array = column.array.copy()


def _copied(chunks: Sequence[Chunk]) -> tuple[Chunk, ...]:
    return tuple(chunk._replace(values=chunk.values.copy()) for chunk in chunks)


class Witness:
    """The values that some columns have now."""

    def __init__(self, columns: Sequence[NumberColumn]) -> None:
        fields = []
        for column in columns:
            layout, dtype = "flat" if column.is_ragged else "dense", dtypes.TO_TORCH[column.dtype]
            chunks = tuple(Chunk(chunk.values, offsets=chunk.offsets) for chunk in column.chunks)
            fields += [Field(layout, dtype, (Source(own),)) for own in (chunks, _copied(chunks))]
        self._plan = native.plan(tuple(fields))

    def has_changed(self, rows: np.ndarray) -> bool:
        """Whether these rows have other values by now."""
        taken = native.take(self._plan, rows, torch.empty)
        found = [dtypes.view_as_array(tensor).tobytes() for tensor in taken or ()]
        return found[::2] != found[1::2]

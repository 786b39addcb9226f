"""Keeps a write to the array under a pandas frame from reaching only a part of a batch.

A plan keeps stacks and codes that it has made of a frame's columns, and reads the rest in place.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchferry._native import core as native
from torchferry._rules import dtypes
from torchferry.data._table.chunks import Chunk, Field, NumberColumn, Source, lent


def is_lent(column: object) -> bool:
    return isinstance(column, NumberColumn) and column.encode is lent


def as_constant(column: Any) -> Any:
    return column.as_constant() if is_lent(column) else column


def copied(chunks: Sequence[Chunk]) -> tuple[Chunk, ...]:
    return tuple(chunk._replace(values=chunk.values.copy()) for chunk in chunks)


class Witness:
    """The values that some columns have now."""

    def __init__(self, columns: Sequence[NumberColumn]) -> None:
        fields = []
        for column in columns:
            dtype = dtypes.TO_TORCH[column.dtype]
            chunks = tuple(Chunk(chunk.values) for chunk in column.chunks)
            fields += [Field("dense", dtype, (Source(own),)) for own in (chunks, copied(chunks))]
        self._plan = native.plan(tuple(fields))

    def has_changed(self, rows: np.ndarray) -> bool:
        """Whether these rows have other values by now."""
        taken = native.take(self._plan, rows, torch.empty)
        found = [dtypes.view_as_array(tensor).tobytes() for tensor in taken or ()]
        return found[::2] != found[1::2]

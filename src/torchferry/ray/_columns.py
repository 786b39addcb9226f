"""The columns of Ray's blocks, for the plan.

The C core gathers their numbers, as it does for `Rows`. What is particular to Ray is here: a large
column is shared with the object store, text comes as an array, and blocks may differ in type.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data.extensions import ArrowPythonObjectType

from torchferry._build import joined
from torchferry._readers import rows as row_reader
from torchferry._rules import dtypes, sharing
from torchferry._rules.options import Options
from torchferry.data._table import arrow
from torchferry.data._table.chunks import Chunk, NumberColumn
from torchferry.data._table.columns import Column, Fields

# Up to this size a copy costs no more than sharing, and does not hold on to its block.
_COPY_BYTES = 1 << 16


def open_columns(
    tables: Sequence[dict[str, pa.Array]], lengths: Sequence[int], batch_size: int
) -> Fields:
    """The rows of `tables` in turn. Where one lacks a column, its rows are missing."""
    fields = Fields()
    for name in {name: None for table in tables for name in table}:
        pairs = zip(tables, lengths, strict=True)
        arrays = [table[name] if name in table else pa.nulls(length) for table, length in pairs]
        kinds = [array.type for array in arrays if not isinstance(array, pa.NullArray)]
        if not kinds or not all(isinstance(kind, pa.StructType) for kind in kinds):
            fields[name] = _BlockColumn(arrays, batch_size)
            continue
        inner = [_fields_of(array) for array in arrays]
        fields[name] = child = open_columns(inner, lengths, batch_size)
        if any(array.null_count for array in arrays):
            child.absent = np.concatenate([np.asarray(array.is_null()) for array in arrays])
    return fields


def chunks_like(columns: Fields, block: dict[str, pa.Array]) -> dict[str, Chunk] | None:
    """The arrays of `block`, if they are numbers with the names and the forms of `columns`."""
    if list(block) != list(columns):
        return None
    chunks = {}
    for (name, array), column in zip(block.items(), columns.values(), strict=True):
        if not isinstance(column, _BlockColumn) or (chunk := column.chunk_like(array)) is None:
            return None
        chunks[name] = chunk
    return chunks


def _fields_of(array: pa.Array) -> dict[str, pa.Array]:
    if pa.types.is_null(array.type):
        return {}
    return dict(zip(array.type.names, array.flatten(), strict=True))


class _BlockColumn(Column):
    """One array, of which a batch is a run of rows, or several that are one batch."""

    def __init__(self, arrays: list[pa.Array], batch_size: int) -> None:
        self._arrays, self.length = arrays, sum(map(len, arrays))
        self._numbers: NumberColumn | None = None
        if all(array.type == arrays[0].type for array in arrays[1:]):
            self._numbers = arrow.number_column(arrays)
        self._view = None
        if self._numbers is not None and len(arrays) == 1:
            values, missing, offsets, _ = self._numbers.chunks[0]
            is_view = missing is None and offsets is None and values.dtype.kind != "b"
            if is_view and values[:batch_size].nbytes > _COPY_BYTES:
                self._view = sharing.read_only(values)
        self.form = self._numbers and self._numbers.form, self._view is None

    def chunk_like(self, array: pa.Array) -> Chunk | None:
        """`array` as a chunk, if it has the form of this column, and that is one to copy."""
        numbers = self._numbers
        if numbers is None or self._view is not None or array.type != self._arrays[0].type:
            return None
        chunk = arrow.number_chunk(array)
        if chunk is None or chunk.values.shape[1:] != numbers.entry_shape:
            return None
        return chunk if numbers.is_ragged or chunk.values.nbytes <= _COPY_BYTES else None

    def for_core(self, options: Options) -> Column:
        if options.copy is False or self._is_shared(options):
            return self
        return self._numbers or self

    def _is_shared(self, options: Options) -> bool:
        if self._view is None or options.copy or options.vocabulary or options.stacks:
            return False
        dtype = dtypes.TO_TORCH[self._view.dtype]
        return options.tensor_dtype(dtype) == dtype

    def _pieces(self, rows: np.ndarray) -> list[Any]:
        arrays = self._arrays
        if len(arrays) == 1 and len(rows):
            run = slice(int(rows[0]), int(rows[-1]) + 1)
            if self._view is not None:
                return [self._view[run]]
            arrays = [arrays[0][run]]
        return [
            np.fromiter(array.to_pylist(), object, len(array))
            if isinstance(array.type, ArrowPythonObjectType)
            else array
            for array in arrays
        ]

    def values(self, rows: np.ndarray) -> list[Any]:
        found = [value for piece in self._pieces(rows) for value in row_reader.values(piece)]
        return found if len(self._arrays) == 1 else [found[row] for row in rows.tolist()]

    def batch(self, rows: np.ndarray, options: Options) -> object:
        """A CPU tensor of numbers, or an array of anything else."""
        pieces = self._pieces(rows)
        kind = self._arrays[0].type
        if getattr(kind, "tz", None) is not None and all(a.type == kind for a in self._arrays):
            zoned: Any = arrow.open_arrow(pa.chunked_array(pieces))
            return zoned.batch(np.arange(len(rows)), options)
        return joined.column(pieces, options)

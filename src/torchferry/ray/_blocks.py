"""Ray's blocks as columns that are cheap to slice, and batches cut from them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from ray.data.extensions import ArrowTensorType, ArrowTensorTypeV2, TensorDtype

from torchferry._readers import arrow
from torchferry._readers.source import Dense
from torchferry.ray import _to_arrow

# Consecutive rows of one column: a read-only NumPy view if they are numbers or tensors of one
# shape, else an Arrow array.
Piece = Any

_ONE_SHAPE = (ArrowTensorType, ArrowTensorTypeV2, pa.FixedShapeTensorType, pa.FixedSizeListType)
_LISTS = (pa.ListType, pa.LargeListType)


class Span(NamedTuple):
    """The rows `start` to `stop` of some columns. A batch is a list of spans."""

    columns: dict[str, Piece]
    start: int
    stop: int
    row_bytes: int


def as_table(block: Any) -> pa.Table:
    """An Arrow or pandas block as an Arrow table."""
    if isinstance(block, pa.Table):
        return block
    # Ray's own conversion would turn NaN into a missing value.
    return pa.table(
        {
            str(name): _to_arrow.from_array(np.asarray(series.array))
            if isinstance(series.dtype, (np.dtype, TensorDtype))
            else pa.array(series)
            for name, series in block.items()
        }
    )


def read_table(table: pa.Table, types: Mapping[str, pa.DataType]) -> list[Span]:
    """All rows of `table`.

    A block with only None or empty lists in some column does not know that column's type.
    It is taken from `types`.
    """
    spans = []
    for chunk in table.to_batches():
        if chunk.num_rows:
            arrays = zip(table.column_names, chunk.columns, strict=True)
            columns = {name: _piece(array, types.get(name)) for name, array in arrays}
            size = sum(piece.nbytes for piece in columns.values())
            spans.append(Span(columns, 0, chunk.num_rows, size // chunk.num_rows))
    return spans


def _piece(array: pa.Array, known: pa.DataType | None) -> Piece:
    if isinstance(array, (pa.IntegerArray, pa.FloatingPointArray)) and not array.null_count:
        return array.to_numpy()
    if isinstance(array.type, _ONE_SHAPE) and holds_numbers(array.type):
        source = arrow.read_column(array)
        if isinstance(source, Dense) and source.array is not None and not source.reason:
            return source.array
    return with_type(array, known)


def holds_numbers(kind: pa.DataType) -> bool:
    """Whether the elements of `kind` are of a type that a tensor can have."""
    while hasattr(kind, "value_type"):  # a list, a tensor or an encoding
        kind = kind.value_type
    types = pa.types
    is_bool = types.is_boolean(kind) or getattr(kind, "extension_name", "") == "arrow.bool8"
    return bool(is_bool or types.is_integer(kind) or types.is_floating(kind))


def is_untyped(kind: pa.DataType) -> bool:
    """Whether `kind` was inferred from nothing but None and empty lists."""
    while isinstance(kind, _LISTS):
        kind = kind.value_type
    return bool(pa.types.is_null(kind))


def with_type(array: pa.Array, known: pa.DataType | None) -> pa.Array:
    """`array` as the `known` type of its column, if it has none of its own."""
    if known is None or not is_untyped(array.type):
        return array
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), known)
    return array.cast(known) if isinstance(known, _LISTS) else array


def cut_batches(
    blocks: Iterable[list[Span]], batch_size: int | None, drop_last: bool
) -> Iterator[list[Span]]:
    """Batches of `batch_size` rows, or one for each block if that is None."""
    if batch_size is None:
        yield from filter(None, blocks)
        return
    batch: list[Span] = []
    wanted = batch_size
    for block in blocks:
        for columns, start, end, row_bytes in block:
            while start < end:
                stop = min(start + wanted, end)
                batch.append(Span(columns, start, stop, row_bytes))
                wanted -= stop - start
                start = stop
                if not wanted:
                    yield batch
                    batch, wanted = [], batch_size
    if batch and not drop_last:
        yield batch

"""Ray's blocks as columns that are cheap to slice, and batches cut from them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from ray.data.extensions import TensorDtype

from torchferry.ray import _to_arrow

# Consecutive rows of one column: a read-only NumPy view if they are plain numbers, else an
# Arrow array.
Piece = Any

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
    names = table.column_names
    return [
        Span(
            {
                name: _piece(with_type(array, types.get(name)))
                for name, array in zip(names, chunk.columns, strict=True)
            },
            0,
            chunk.num_rows,
            chunk.nbytes // chunk.num_rows,
        )
        for chunk in table.to_batches()
        if chunk.num_rows
    ]


def _piece(array: pa.Array) -> Piece:
    is_number = pa.types.is_integer(array.type) or pa.types.is_floating(array.type)
    return array.to_numpy() if is_number and not array.null_count else array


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

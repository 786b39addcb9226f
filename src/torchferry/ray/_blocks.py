"""Ray's blocks as columns that are cheap to slice, and batches cut from them."""

import threading
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from ray.data.extensions import ArrowPythonObjectType, ArrowTensorType, ArrowTensorTypeV2

from torchferry import _readers
from torchferry._errors import Refusal
from torchferry._readers.libraries import arrow_codes
from torchferry._readers.source import Dense, Table, table
from torchferry._rules.options import Options
from torchferry.ray._outputs import as_table

_ONE_SHAPE = (ArrowTensorType, ArrowTensorTypeV2, pa.FixedShapeTensorType, pa.FixedSizeListType)
_LISTS = (pa.ListType, pa.LargeListType)


class BlockRows(NamedTuple):
    """The rows `start` to `stop` of some columns. A batch is a list of spans.

    A column is a read-only ndarray of numbers, or anything whose slices have a reader.
    """

    columns: dict[str, Any]
    start: int
    stop: int
    row_bytes: int


class BlockReader:
    """Reads the blocks of one dataset, and carries what one block tells about the next."""

    def __init__(self, options: Options) -> None:
        self._options = options
        # A block with only None or empty lists in a column does not know that column's type.
        self.types: dict[str, pa.DataType] = {}
        # The value of each code so far, by the path of a categorical column.
        self.categories: dict[tuple[Hashable, ...], pa.Array] = {}
        # False where other processes number the same column, and would not learn of an addition.
        self.may_add_categories = True
        self._schema: pa.Schema | None = None
        self._lock = threading.Lock()  # Ray calls a Collate from several threads

    def read(self, block: pa.Table | pd.DataFrame) -> list[BlockRows]:
        """All rows of `block`."""
        block = as_table(block)
        if self._schema is None or block.schema != self._schema:
            table([(name, None) for name in block.column_names])  # refuses a repeated name
            self.types |= {f.name: f.type for f in block.schema if not _is_untyped(f.type)}
            self._schema = block.schema
        spans = []
        for chunk in block.to_batches():
            if chunk.num_rows:
                arrays = zip(block.column_names, chunk.columns, strict=True)
                columns = {name: self._column(array, name) for name, array in arrays}
                size = sum(column.nbytes for column in columns.values())
                spans.append(BlockRows(columns, 0, chunk.num_rows, size // chunk.num_rows))
        return spans

    def _column(self, array: pa.Array, name: str) -> Any:
        if isinstance(array, (pa.IntegerArray, pa.FloatingPointArray)) and not array.null_count:
            return array.to_numpy()
        if isinstance(array.type, _ONE_SHAPE):
            source = _readers.read(array, Options(""))
            if isinstance(source, Dense) and not source.reason and source.dtype.kind in "iuf":
                return source.array
        array = _with_type(array, self.types.get(name))
        return self._prepared(array, (name,), self._options.field(name))

    def _prepared(self, array: pa.Array, path: tuple[Hashable, ...], options: Options) -> Any:
        if isinstance(array.type, ArrowPythonObjectType):
            return _Pickled(array)
        if isinstance(array.type, pa.StructType):
            fields = zip(array.type.names, array.flatten(), strict=True)
            return _Struct({k: self._prepared(v, (*path, k), options.field(k)) for k, v in fields})
        if options.codes and not options.keep and arrow_codes.has_dictionary(array.type):
            with self._lock:
                return self._codes(array, path)
        return array

    def _codes(self, array: pa.Array, path: tuple[Hashable, ...]) -> pa.Array:
        known = self.categories.get(path)
        before = [] if known is None else [_empty_with(known, array.type)]
        codes, categories = arrow_codes.encode(pa.chunked_array([*before, array]))
        if known is not None and len(categories) > len(known) and not self.may_add_categories:
            raise Refusal(
                ValueError,
                f"has the category {categories[len(known)].as_py()!r}, which the first block "
                "lacks, so workers would number it differently. "
                "Give every block the same categories.",
            ).inside(*path)
        self.categories[path] = categories
        return codes.chunk(codes.num_chunks - 1)


class _Pickled:
    """A column of Python objects, which are loaded a slice at a time."""

    def __init__(self, array: pa.Array) -> None:
        self._array, self.nbytes = array, array.nbytes

    def __getitem__(self, span: slice) -> np.ndarray:
        array = self._array[span]
        return np.fromiter(array.to_pylist(), object, len(array))


class _Struct:
    """A column of structs, field by field."""

    def __init__(self, fields: dict[Hashable, Any]) -> None:
        self._fields, self.nbytes = fields, sum(field.nbytes for field in fields.values())

    def __getitem__(self, span: slice) -> Table:
        return Table({name: field[span] for name, field in self._fields.items()})


def _empty_with(categories: pa.Array, kind: pa.DataType) -> pa.Array:
    """An empty array of type `kind`, a dictionary type or lists of one, that has `categories`."""
    if pa.types.is_dictionary(kind):
        values = categories.cast(kind.value_type)
        return pa.DictionaryArray.from_arrays(
            pa.nulls(0, kind.index_type), values, ordered=kind.ordered
        )
    buffers = pa.nulls(0, kind).buffers()[: kind.num_buffers]
    return pa.Array.from_buffers(
        kind, 0, buffers, children=[_empty_with(categories, kind.value_type)]
    )


def _is_untyped(kind: pa.DataType) -> bool:
    """Whether `kind` was inferred from nothing but None and empty lists."""
    while isinstance(kind, _LISTS):
        kind = kind.value_type
    return bool(pa.types.is_null(kind))


def _with_type(array: pa.Array, known: pa.DataType | None) -> pa.Array:
    """`array` as the `known` type of its column, if it has none of its own."""
    if known is None or not _is_untyped(array.type):
        return array
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), known)
    return array.cast(known) if isinstance(known, _LISTS) else array


def cut_batches(
    blocks: Iterable[list[BlockRows]], batch_size: int | None, drop_last: bool
) -> Iterator[list[BlockRows]]:
    """Batches of `batch_size` rows, or one for each block if that is None."""
    if batch_size is None:
        yield from filter(None, blocks)
        return
    batch: list[BlockRows] = []
    wanted = batch_size
    for block in blocks:
        for columns, start, end, row_bytes in block:
            while start < end:
                stop = min(start + wanted, end)
                batch.append(BlockRows(columns, start, stop, row_bytes))
                wanted -= stop - start
                start = stop
                if not wanted:
                    yield batch
                    batch, wanted = [], batch_size
    if batch and not drop_last:
        yield batch

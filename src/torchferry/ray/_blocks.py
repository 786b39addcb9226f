"""Ray's blocks as columns of one type, and batches cut from them."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from torchferry._readers.libraries import arrow_codes
from torchferry._readers.source import table
from torchferry._rules.options import Options
from torchferry.data._categories import Numbering, no_common_codes
from torchferry.ray._outputs import as_table

_LISTS = (pa.ListType, pa.LargeListType)


class BlockRows(NamedTuple):
    """The rows `start` to `stop` of some Arrow arrays. A batch is a list of these."""

    columns: dict[str, pa.Array]
    start: int
    stop: int
    row_bytes: int


class BlockReader:
    """Reads the blocks of one dataset, and carries what one block tells about the next."""

    def __init__(self, options: Options) -> None:
        self._options = options
        # A block with only None or empty lists in a column does not know that column's type.
        self.types: dict[str, pa.DataType] = {}
        # None where other processes may read other blocks, and could number categories otherwise.
        self.numbering: Numbering | None = None
        self._schema: pa.Schema | None = None
        self._names: list[str] = []
        self._untyped: list[str] = []
        self._sized = 0, 0  # the rows of the latest chunk, and the bytes of one

    def read(self, block: pa.Table | pd.DataFrame) -> list[BlockRows]:
        """All rows of `block`."""
        block = as_table(block)
        if self._schema is None or block.schema != self._schema:
            names = block.column_names
            table([(name, None) for name in names])  # refuses a repeated name
            self.types |= {f.name: f.type for f in block.schema if not _is_untyped(f.type)}
            self._schema, self._names, self._sized = block.schema, names, (0, 0)
            self._untyped = [f.name for f in block.schema if _is_untyped(f.type)]
        found = []
        for chunk in block.to_batches():
            if count := chunk.num_rows:
                columns = dict(zip(self._names, chunk.columns, strict=True))
                for name in self._untyped:
                    columns[name] = _with_type(columns[name], self.types.get(name))
                if count != self._sized[0]:  # An estimate will do, and nbytes is slow.
                    self._sized = count, chunk.nbytes // count
                if self._options.codes or "categories" in (self._options.by_name or ()):
                    columns = self._with_codes(columns, (), self._options)
                found.append(BlockRows(columns, 0, count, self._sized[1]))
        return found

    def _with_codes(
        self, columns: dict[str, pa.Array], path: tuple[Hashable, ...], options: Options
    ) -> dict[str, pa.Array]:
        pairs = zip(columns.items(), options.fields(list(columns)), strict=True)
        return {name: self._codes(array, (*path, name), own) for (name, array), own in pairs}

    def _codes(self, array: pa.Array, path: tuple[Hashable, ...], options: Options) -> Any:
        if options.keep:
            return array
        if isinstance(array.type, pa.StructType) and array.type.num_fields:
            fields = dict(zip(array.type.names, array.flatten(), strict=True))
            coded = self._with_codes(fields, path, options)
            return pa.StructArray.from_arrays(coded.values(), list(coded), mask=array.is_null())
        if not (options.codes and arrow_codes.has_dictionary(array.type)):
            return array
        if self.numbering is None:
            raise no_common_codes("is one part of data whose other parts are not seen here").inside(
                *path
            )
        codes, categories = arrow_codes.encode(array)
        if array.null_count < len(array):
            self.numbering.check(path, categories.to_pylist())
        return codes.chunk(0)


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

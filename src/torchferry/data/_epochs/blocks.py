"""Data as blocks of rows, of which a few at a time are read into memory."""

import functools
import math
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchferry._containers import is_subclass
from torchferry._errors import each
from torchferry._readers.libraries import hdf5
from torchferry.data._rows import Rows, open_rows, table_of
from torchferry.data._table import hugging_face, joining, opening
from torchferry.data._table.column_set import ColumnSet
from torchferry.data._table.columns import Fields

# A window of this size holds enough rows to mix, and is read in a few hundredths of a second.
_WINDOW_BYTES = 16 << 20
# With large blocks the default window grows to hold several, up to this size.
_LARGEST_WINDOW_BYTES = 1 << 30
_BLOCKS_IN_WINDOW = 4
# Small chunks of an array are read together, in blocks of about this size.
_BLOCK_BYTES = 1 << 20
# The packages whose arrays read or compute the rows that they are asked for.
_LAZY_PACKAGES = ("dask", "h5py", "netCDF4", "zarr")


class Piece(NamedTuple):
    """The rows `start` to `stop` of one block."""

    block: int
    start: int
    stop: int


Reader = Callable[[Sequence[Piece]], ColumnSet]


class Blocks:
    """Blocks with these numbers of rows, whose rows take about `row_bytes` each."""

    # What `open_blocks` makes these blocks of again.
    data: Any
    sizes: np.ndarray
    row_bytes: float
    names: list[Hashable]
    is_in_memory = False

    def reader(self, names: list[Hashable] | None = None) -> Reader:
        """A function that reads pieces of these columns as one table. One thread may use it."""
        raise NotImplementedError

    def identity(self) -> object:
        """What tells this data from other data, in a form with a lasting repr."""
        return self.sizes.tolist(), list(map(str, self.names))

    def default_window(self) -> int:
        """How many rows to shuffle at a time."""
        row_bytes, largest = max(self.row_bytes, 1), int(self.sizes.max(initial=1))
        several = min(_BLOCKS_IN_WINDOW * largest, _LARGEST_WINDOW_BYTES / row_bytes)
        return math.ceil(max(_WINDOW_BYTES / row_bytes, several))

    def tables(self, names: list[Hashable] | None = None) -> Iterator[ColumnSet]:
        """Each block that has rows, in order."""
        read = self.reader(names)
        for block, size in enumerate(self.sizes.tolist()):
            if size:
                yield read([Piece(block, 0, size)])


class InMemory(Blocks):
    """A table in memory or in mapped files. It is one block, and is never cut."""

    is_in_memory = True

    def __init__(self, rows: Rows) -> None:
        self.data = rows
        self.sizes, self.row_bytes = np.array([len(rows)], np.int64), 0
        self.names = list(table_of(rows).columns)

    def reader(self, names: list[Hashable] | None = None) -> Reader:
        table = table_of(self.data)
        return lambda pieces: table if names is None else table.select(names)

    def identity(self) -> object:
        table = table_of(self.data)
        probes = np.unique(np.linspace(0, table.length - 1, min(table.length, 8)).astype(np.int64))
        return super().identity(), table.sample(table.locate(probes))


class LazyArrays(Blocks):
    """A table of which some columns are read in chunks, as those of zarr and HDF5 are."""

    def __init__(self, columns: dict[Hashable, Any], window: int | None) -> None:
        opening.check_dimensions(columns)
        self._arrays = {name: column for name, column in columns.items() if _is_lazy(column)}
        others = {name: column for name, column in columns.items() if name not in self._arrays}
        self._others = open_rows(others, None) if others else None
        self.data, self.names = columns, list(columns)
        lengths = [((name,), int(array.shape[0])) for name, array in self._arrays.items()]
        if self._others is not None:
            lengths.append(((next(iter(others)),), len(self._others)))
        length = opening.common_length(lengths)
        arrays = self._arrays.values()
        self.row_bytes = sum(math.prod(a.shape[1:]) * np.dtype(a.dtype).itemsize for a in arrays)
        chunk = max(map(_chunk_rows, arrays))
        wanted = _BLOCK_BYTES / max(self.row_bytes, 1)
        wanted = wanted if window is None else min(wanted, window / (2 * _BLOCKS_IN_WINDOW))
        self._step = chunk * max(1, int(wanted // chunk))
        self.sizes = np.diff([*range(0, length, self._step), length]).astype(np.int64)

    def reader(self, names: list[Hashable] | None = None) -> Reader:
        return functools.partial(self._read, opening.select(self.names, names))

    def _read(self, names: list[Hashable], pieces: Sequence[Piece]) -> ColumnSet:
        runs = [slice(self._step * block + a, self._step * block + b) for block, a, b in pieces]
        rows = np.concatenate([np.arange(run.start, run.stop, dtype=np.int64) for run in runs])

        def column(name: Hashable) -> Any:
            if name in self._arrays:
                parts = [hdf5.decoded(self._arrays[name][run]) for run in runs]
                return joining.join([opening.Opener().column(part, ()) for part in parts])
            assert self._others is not None
            return opening.taken(table_of(self._others).columns[name], rows)

        return ColumnSet(Fields(zip(names, each(column, names, names), strict=True)))


def _is_lazy(column: Any) -> bool:
    if is_subclass(type(column), "xarray", "DataArray"):
        return column.chunks is not None and column.ndim > 0
    is_of_package = type(column).__module__.partition(".")[0] in _LAZY_PACKAGES
    shape: Any = (
        getattr(column, "shape", ()) if is_of_package and hasattr(type(column), "ndim") else ()
    )
    return bool(shape) and isinstance(shape[0], (int, np.integer)) and hasattr(column, "dtype")


def _chunk_rows(array: Any) -> int:
    # The views of h5py, such as that of asstr, do not tell their chunks.
    chunks = array.chunking() if hasattr(type(array), "chunking") else getattr(array, "chunks", 1)
    first = chunks[0] if isinstance(chunks, (tuple, list)) else 1
    return max(1, int(np.max(first)))  # dask lists the size of each chunk


def open_blocks(data: Any, names: list[Hashable] | None, window: int | None = None) -> Blocks:
    """The columns `names` of anything that `Batches` takes."""
    is_paths = isinstance(data, (list, tuple)) and data and all(map(_is_path, data))
    if is_paths or _is_path(data) or _is_arrow_dataset(data):
        from torchferry.data._epochs.files import Files  # which needs pyarrow

        return Files(data, names)
    if not isinstance(data, Rows) and not hugging_face.is_dataset(data):
        data, names = opening.named_columns(data, names), None
        if any(map(_is_lazy, data.values())):
            return LazyArrays(data, window)
    return InMemory(open_rows(data, names))


def _is_path(x: object) -> bool:
    return isinstance(x, (str, os.PathLike))


def _is_arrow_dataset(x: object) -> bool:
    # Loading a pickled dataset imports this module, and not the public one.
    return isinstance(x, getattr(sys.modules.get("pyarrow._dataset"), "Dataset", ()))

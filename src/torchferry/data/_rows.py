"""Rows."""

import array
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, SupportsIndex, overload

import numpy as np
import torch
from torch.utils.data import Dataset

from torchferry._build.selection import Selection
from torchferry._errors import Refusal
from torchferry._native import core as native
from torchferry.data import _pickling
from torchferry.data._table import hugging_face, opening, packing
from torchferry.data._table.column_set import ColumnSet
from torchferry.data._table.columns import Column, Fields, ObjectColumn

Row = dict[Hashable, Any]
_Several = slice | range | list[int] | np.ndarray | torch.Tensor


class Rows(Dataset[Row]):
    """A map-style dataset of the rows of a table, which `collate` gathers a column at a time.

    ``rows[i]`` is a dict. Its numbers are NumPy scalars and arrays, or tensors if their column is
    one, and are copies. A missing value is None. ``rows[indices]``, for a list, an array or a
    slice, is a list of such dicts. Any ``collate_fn`` takes it, and `collate` is many times
    faster than the others, since it never makes the dicts. ``rows + other`` is a `Rows` of both.

    Parameters
    ----------
    data
        A dict of arrays, memory maps, tensors or lists; a pandas, polars or Arrow table; a
        structured array; or a Hugging Face ``Dataset``. Mapped files stay on disk, and the
        workers of a DataLoader share them.
    columns
        The names of the columns to use, in order. By default, all.

    Examples
    --------
    >>> from torchferry import collate
    >>> from torchferry.data import Rows
    >>> rows = Rows({"ids": [[7, 8, 9], [5], [6]], "label": [1, 0, 1]})
    >>> collate(rows[[0, 1]], pad={"ids": 0})
    {'ids': tensor([[7, 8, 9],
            [5, 0, 0]]), 'label': tensor([1, 0])}
    """

    def __init__(self, data: object, *, columns: Iterable[Hashable] | None = None) -> None:
        try:
            self._open(data, opening.as_names(columns))
        except Refusal as refusal:
            raise refusal.error("Rows", "data") from None

    def _open(self, data: Any, names: list[Hashable] | None) -> None:
        if isinstance(data, Rows):
            self._table, self._sources = table_of(data).select(names), [(data, names)]
            return
        if not hugging_face.is_dataset(data):
            data, names = opening.named_columns(data, names), None
        self._table = ColumnSet.open(data, names)
        # What a pickle holds: the data and the names of each table that was joined.
        self._sources = [(_without_lists(data, self._table.columns), names)]

    def __len__(self) -> int:
        return self._table.length

    @overload
    def __getitem__(self, index: _Several) -> Sequence[Row]: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, index: SupportsIndex) -> Row: ...
    def __getitem__(self, index: Any) -> Row | Sequence[Row]:
        if isinstance(index, (list, slice, range)) or getattr(index, "ndim", 0) > 0:
            return Selection(self._table, self._locate(index))
        try:
            row: Row = self._table.values(self._locate([index]))[0]
        except Refusal as refusal:
            raise refusal.error("Rows", "data") from None
        return row

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> Sequence[Row]:
        """The list of these rows. DataLoader calls this for each batch."""
        if _changes_rows(self):
            return [self[index] for index in indices]
        return Selection(self._table, self._locate(indices))

    def __add__(self, other: Dataset[Row]) -> Any:
        """A `Rows` with the rows of both, which must have the same columns. Nothing is copied."""
        if not isinstance(other, Rows) or _changes_rows(self) or _changes_rows(other):
            return super().__add__(other)
        joined = Rows.__new__(Rows)
        try:
            joined._table = ColumnSet.join([self._table, other._table])
        except Refusal as refusal:
            raise refusal.error("Rows", "data") from None
        joined._sources = [*self._sources, *other._sources]
        return joined

    def lengths(self, column: Hashable, axis: int = 0) -> np.ndarray:
        """The size of each row of `column` along `axis`, as int64. That of a missing row is 0.

        For a column of lists this reads the offsets only. It suits a sampler that groups by length.
        """
        try:
            return self._table.lengths(column, axis).clip(0)
        except Refusal as refusal:
            raise refusal.error("Rows.lengths", "data") from None

    def _locate(self, indices: Any) -> np.ndarray:
        """The rows of the columns that `indices` stand for."""
        table = self._table
        rows = native.row_numbers(indices, table.length)
        return table.locate(_row_numbers(indices, table.length) if rows is None else rows)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self)} rows of {list(self._table.columns)}>"

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key != "_table"}
        return state | {"_sources": _pickling.dumps(self._sources)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_source" in state:  # format 2 had one table, and its length
            sources = [_pickling.loads(*state.pop("_source"))]
            del state["_length"]
        else:
            sources = _pickling.loads(*state["_sources"])
        parts = [Rows(data, columns=names) for data, names in sources]
        vars(self).update(state)
        self._table = ColumnSet.join([part._table for part in parts])
        self._sources = [source for part in parts for source in part._sources]


def open_rows(data: object, names: list[Hashable] | None) -> Rows:
    """As `Rows`, for another function: it raises Refusal."""
    rows = Rows.__new__(Rows)
    rows._open(data, names)
    return rows


def table_of(rows: Rows) -> ColumnSet:
    """The columns of `rows`, for code that gathers from them and so would pass over a subclass."""
    if _changes_rows(rows):
        raise Refusal(
            TypeError,
            "is a Rows with a __getitem__ of its own, which would not be run. "
            "Use it in a DataLoader, or pass its table and change the batches.",
        )
    return rows._table


def _changes_rows(rows: Rows) -> bool:
    return type(rows).__getitem__ is not Rows.__getitem__


def _without_lists(data: Any, opened: Column | Fields) -> Any:
    """`data` with no reference to the lists that were packed, so that they can be freed."""
    if isinstance(data, (list, tuple)) and isinstance(opened, Column):
        return data if isinstance(opened, ObjectColumn) else packing.AsList(opened)
    if type(data) is dict and isinstance(opened, Fields):
        return {name: _without_lists(data[name], column) for name, column in opened.items()}
    return data


def _row_numbers(indices: Any, length: int) -> np.ndarray:
    """Any form of several indices, as numbers from 0."""
    if isinstance(indices, slice):
        return np.arange(*indices.indices(length), dtype=np.int64)
    if isinstance(indices, torch.Tensor):
        indices = indices.numpy(force=True)
    if _is_mask(indices):
        if np.shape(indices) != (length,):
            raise IndexError(f"Rows: a mask of shape {np.shape(indices)} needs {length} entries.")
        return np.flatnonzero(indices).astype(np.int64)
    if type(indices) is np.ndarray and indices.ndim == 1 and np.can_cast(indices.dtype, np.int64):
        found = indices.astype(np.int64)
    else:
        try:
            found = np.frombuffer(array.array("q", map(operator.index, indices)), np.int64)
        except OverflowError:
            raise IndexError(f"Rows: an index is out of range for {length} rows.") from None
        except TypeError as error:
            raise TypeError(f"Rows: an index must be an integer: {error}.") from None
    for index in (found.min(), found.max()) if len(found) else ():
        if not -length <= index < length:
            raise IndexError(f"Rows: index {index} is out of range for {length} rows.")
    return found % max(length, 1)


def _is_mask(indices: Any) -> bool:
    if isinstance(indices, (list, tuple)):
        return bool(indices) and all(isinstance(index, (bool, np.bool_)) for index in indices)
    return hasattr(indices, "__array__") and np.asarray(indices).dtype == bool

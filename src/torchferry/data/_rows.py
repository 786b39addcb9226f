"""Rows."""

import array
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np
from torch.utils.data import Dataset

from torchferry import _readers
from torchferry._build import selection
from torchferry._errors import Refusal, a_type, format_path
from torchferry._readers.source import Dense, Table
from torchferry._rules.options import Options
from torchferry.data import _columns, _pickling

Row = dict[Hashable, Any]


class Rows(Dataset[Row]):
    """A map-style dataset of the rows of a table, which `collate` gathers a column at a time.

    ``rows[i]`` is a dict. Its numbers are NumPy scalars and arrays, or tensors if their column is
    one, and are copies. A missing value is None. Any ``collate_fn`` works, and `collate` is many
    times faster than the others, since it never makes the dicts.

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
    >>> from functools import partial
    >>> from torch.utils.data import DataLoader
    >>> from torchferry import collate
    >>> from torchferry.data import Rows
    >>> rows = Rows({"ids": [[7, 8, 9], [5], [6]], "label": [1, 0, 1]})
    >>> next(iter(DataLoader(rows, 2, collate_fn=partial(collate, pad={"ids": 0}))))
    {'ids': tensor([[7, 8, 9],
            [5, 0, 0]]), 'label': tensor([1, 0])}
    """

    def __init__(self, data: object, *, columns: Iterable[Hashable] | None = None) -> None:
        columns = [columns] if isinstance(columns, str) else columns
        try:
            self._open(data, None if columns is None else list(columns))
        except Refusal as refusal:
            raise refusal.error("Rows", "data") from None

    def _open(self, data: Any, names: list[Hashable] | None) -> None:
        # For each of our rows, the row of the columns. None if they are the same.
        self._order: np.ndarray | None = None
        if isinstance(data, getattr(sys.modules.get("datasets"), "Dataset", ())):
            found, self._order = _read_hugging_face(data, names)
        else:
            data = found = _select(_read_table(data), names)
        self._source = data, names
        self._columns = _columns.open_columns(found)
        length = _common_length(_columns.lengths(self._columns))
        self._length = length if self._order is None else len(self._order)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: SupportsIndex) -> Row:
        try:
            row: Row = selection.values(self._columns, self._locate([index]))[0]
        except Refusal as refusal:
            raise refusal.error("Rows", "data") from None
        return row

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> Sequence[Row]:
        """The list of these rows. DataLoader calls this for each batch."""
        if type(self).__getitem__ is not Rows.__getitem__:  # a subclass that changes each row
            return [self[index] for index in indices]
        return selection.Selection(self._columns, self._locate(indices))

    def _locate(self, indices: Sequence[Any]) -> np.ndarray:
        """The rows of the columns that `indices` stand for."""
        try:
            found = np.frombuffer(array.array("q", indices), np.int64)
        except OverflowError:
            raise IndexError(f"Rows: an index is out of range for {len(self)} rows.") from None
        except TypeError as error:
            raise TypeError(f"Rows: an index must be an integer: {error}.") from None
        if len(found) and found.view(np.uint64).max() >= self._length:  # or is negative
            for index in (found.min(), found.max()):
                if not -self._length <= index < self._length:
                    raise IndexError(f"Rows: index {index} is out of range for {len(self)} rows.")
            found = found % self._length
        return found if self._order is None else self._order[found]

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self)} rows of {list(self._columns)}>"

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k not in ("_columns", "_order")}
        return state | {"_source": _pickling.dumps(self._source)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open(*_pickling.loads(*state["_source"]))


def _read_table(data: object) -> Mapping[Hashable, object]:
    source = _readers.read(data, Options("Rows"))
    if isinstance(source, Table):
        return {name: _as_given(column) for name, column in source.columns.items()}
    if source is None and isinstance(data, Mapping):
        return data
    raise Refusal(
        TypeError, f'is {a_type(data)}. Pass a table, or a dict of columns such as {{"x": data}}.'
    )


def _as_given(column: object) -> object:
    """`column` in a form that can be pickled."""
    return column.array if isinstance(column, Dense) and column.array is not None else column


def _select(columns: Mapping[Any, object], names: list[Any] | None) -> dict[Hashable, object]:
    for name in names or ():
        if name not in columns:
            raise Refusal(
                ValueError,
                f"has no column {name!r}, which columns= names. Its columns are {list(columns)}.",
            )
    return {name: columns[name] for name in (columns if names is None else names)}


def _read_hugging_face(
    dataset: Any, names: list[Any] | None
) -> tuple[dict[Hashable, object], np.ndarray | None]:
    """The columns of a dataset, and the order that a shuffle, filter or select has given it."""
    shown = dataset.format
    if shown["type"] == "custom":
        raise Refusal(
            ValueError,
            "has a transform, which Rows would not run. Apply it with map or in collate_fn, "
            "and pass data.with_format(None).",
        )
    if names is None and not shown["output_all_columns"]:
        names = [name for name in dataset.column_names if name in shown["columns"]]
    columns = _select({name: dataset.data.column(name) for name in dataset.column_names}, names)
    features = dataset.features
    for name, column in columns.items():
        if sys.modules["datasets.features.features"].require_decoding(features[name]):
            columns[name] = _columns.Decoded(column, features, str(name))
    order = dataset._indices  # it has no public name
    return columns, None if order is None else order.column(0).to_numpy().astype(np.int64)


def _common_length(lengths: dict[tuple[object, ...], int]) -> int:
    if not lengths:
        raise Refusal(ValueError, "has no columns. Pass at least one.")
    (first, length), *others = lengths.items()
    for path, other in others:
        if other != length:
            raise Refusal(
                ValueError,
                f"has {other} rows, but data{format_path(first)} has {length}. "
                "Give all columns one length.",
            ).inside(*path)
    return length

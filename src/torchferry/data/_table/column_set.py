"""An opened table: its columns, the order of its rows, and the plans that were made for it."""

import copy
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from torchferry._compat import registries
from torchferry._errors import Refusal
from torchferry._memory.readonly.spawning import MappedFiles
from torchferry._memory.sources import check_source
from torchferry._rules.options import Options, parse
from torchferry.data._table import hugging_face, joining, opening
from torchferry.data._table.chunks import ChunkedColumn
from torchferry.data._table.columns import Column, Fields, Path, leaves, values_of
from torchferry.data._table.plan import Plan

# A table may be read with this many sets of options in turn, and keep a plan for each.
_PLANS = 4


class ColumnSet:
    """Columns of one length. `order` has, for each row of the table, its row in the columns.

    All `rows` below are rows of the columns, as `locate` gives them.
    """

    def __init__(self, columns: Fields, order: np.ndarray | None = None) -> None:
        self.columns, self.order = columns, order
        found = list(leaves(columns))
        self._stored_length = opening.common_length((path, c.length) for path, c in found)
        self.length = self._stored_length if order is None else len(order)
        files = MappedFiles()
        self._mapped = [(path, v) for path, c in found for v in c.views() if files.may_hold(v)]
        self._plans: list[tuple[Sequence[Any], object, Plan]] = []

    @classmethod
    def open(cls, data: object, names: list[Hashable] | None) -> "ColumnSet":
        """The columns `names` of any table."""
        if hugging_face.is_dataset(data):
            return cls(opening.open_dataset(data, names), hugging_face.order_of(data))
        return cls(opening.Opener().fields(opening.named_columns(data, names)))

    @classmethod
    def join(cls, parts: Sequence["ColumnSet"]) -> "ColumnSet":
        """The rows of `parts`, one after another."""
        columns = joining.join([part.columns for part in parts])
        if all(part.order is None for part in parts):
            return cls(columns)
        starts = np.cumsum([0, *(part._stored_length for part in parts)], dtype=np.int64)
        orders = [part.locate(np.arange(part.length, dtype=np.int64)) for part in parts]
        return cls(columns, np.concatenate(list(map(np.add, orders, starts))))

    def select(self, names: list[Hashable] | None) -> "ColumnSet":
        """The table of some of these columns."""
        chosen = opening.select(self.columns, names)
        return ColumnSet(Fields({name: self.columns[name] for name in chosen}), self.order)

    def locate(self, indices: np.ndarray) -> np.ndarray:
        """The rows of the columns that these rows of the table stand for."""
        return indices if self.order is None else self.order[indices]

    def find(self, name: Hashable) -> tuple[Path, Column]:
        """The column that has this name or this path, at any depth."""
        found = [(path, c) for path, c in leaves(self.columns) if name in (path[-1], path)]
        found = [(path, c) for path, c in found if path == (name,)] or found
        if len(found) != 1:
            problem = "several columns" if found else "no column"
            names = [path if len(path) > 1 else path[0] for path, _ in leaves(self.columns)]
            raise Refusal(ValueError, f"has {problem} {name!r}. Name one of {names!s:.500}.")
        return found[0]

    def lengths(self, name: Hashable, axis: int = 0) -> np.ndarray:
        """The size along `axis` of each row of the table in one column, or -1 if it is missing."""
        path, column = self.find(name)
        self.check_files()
        try:
            lengths = column.lengths(axis)
        except Refusal as refusal:
            raise refusal.inside(*path) from None
        return lengths if self.order is None else lengths[self.order]

    def check_files(self) -> None:
        """Refuse to read a mapped file that has been cut."""
        for path, view in self._mapped:
            try:
                check_source(view)
            except Refusal as refusal:
                raise refusal.inside(*path) from None

    def values(self, rows: np.ndarray) -> list[Any]:
        """A dict for each of these rows."""
        self.check_files()
        return values_of(self.columns, rows)

    def sample(self, rows: np.ndarray) -> list[str]:
        """Text that shows the numbers and strings in these rows, the same in every process."""
        self.check_files()
        columns = [c for _, c in leaves(self.columns) if isinstance(c, ChunkedColumn)]
        values = [value for column in columns for value in column.values(rows)]
        return [" ".join(map(str, np.ravel(value)[:16].tolist())) for value in values]

    def plan(self, options: Options, is_shuffled: bool = True, is_shared: bool = True) -> Plan:
        """A new plan. `is_shared` says that a worker has these columns from its parent."""
        is_own = not self._mapped and not (is_shared and get_worker_info())
        return Plan(self.columns, options, may_copy=is_shuffled and is_own)

    def batch(self, rows: np.ndarray, arguments: dict[str, Any]) -> Any:
        """What collate makes of these rows, with its keyword `arguments`."""
        if self._mapped:
            self.check_files()
        given = arguments.values()
        for kept, functions, plan in self._plans:
            is_same = all(map(operator.is_, given, kept)) or all(map(_is_same, given, kept))
            if is_same and functions == registries.COLLATE_FUNCTIONS:
                return plan.run(rows)
        plan = self.plan(parse("collate", arguments, real=torch.float64))
        entry = list(map(_snapshot, given)), dict(registries.COLLATE_FUNCTIONS), plan
        self._plans = [entry, *self._plans[: _PLANS - 1]]
        return plan.run(rows)


def _as_plain(value: Any) -> Any:
    """An array or a series as a list, and any other mapping as a dict."""
    for method in ("to_pylist", "tolist", "to_list"):
        if hasattr(value, method):
            return getattr(value, method)()
    return dict(value) if isinstance(value, Mapping) else value


def _snapshot(value: Any) -> Any:
    """An argument as it is now, since the caller may change it between batches."""
    value = _as_plain(value)
    if isinstance(value, dict):
        return {key: _snapshot(item) for key, item in value.items()}
    return copy.copy(value) if isinstance(value, (list, set)) else value


def _is_same(value: Any, kept: Any) -> bool:
    if value is kept:
        return True
    if type(value) is not type(kept) and type(value := _as_plain(value)) is not type(kept):
        return False
    if isinstance(value, dict):
        return list(value) == list(kept) and all(map(_is_same, value.values(), kept.values()))
    # A pad value of 0.0 equals one of -0.0.
    is_collection = isinstance(value, (list, tuple, set, frozenset))
    return bool(value == kept) if is_collection else repr(value) == repr(kept)

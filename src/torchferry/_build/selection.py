"""What `Rows` gives a ``collate_fn``: a list of dicts that is made only if it is read."""

import functools
from collections import UserList
from collections.abc import Hashable
from itertools import repeat
from typing import Any, Protocol, TypeAlias

import numpy as np

from torchferry._errors import Refusal, each
from torchferry._rules.options import Options


class Column(Protocol):
    """A column whose rows can be had in any order. `indices` is int64, in range and not empty."""

    def values(self, indices: np.ndarray) -> list[Any]:
        """The value of each of these rows."""

    def batch(self, indices: np.ndarray, options: Options) -> object:
        """What collate makes of `values`, or None if the column has no faster way to it."""


Columns: TypeAlias = dict[Hashable, "Column | Columns"]


def values(column: Column | Columns, indices: np.ndarray) -> list[Any]:
    """The value of each of these rows, which for several columns is a dict."""
    if not isinstance(column, dict):
        return column.values(indices)
    rows: list[dict[Hashable, object]] = [{} for _ in range(len(indices))]
    fields = each(values, column, column.values(), repeat(indices))
    for name, field in zip(column, fields, strict=True):
        for row, value in zip(rows, field, strict=True):
            row[name] = value
    return rows


class Selection(UserList[dict[Hashable, Any]]):
    """The rows `indices` of `columns`."""

    def __init__(self, columns: Columns, indices: np.ndarray) -> None:
        self.columns, self.indices = columns, indices

    @functools.cached_property
    def data(self) -> list[dict[Hashable, Any]]:  # type: ignore[override]
        try:
            return values(self.columns, self.indices) if len(self.indices) else []
        except Refusal as refusal:
            raise refusal.error("Rows", "data") from None

    def is_unread(self) -> bool:
        """Whether the dicts are yet to be made, so that nothing can have changed them."""
        return "data" not in vars(self)

    def __len__(self) -> int:
        return len(self.indices if self.is_unread() else self.data)

    def __iter__(self) -> Any:
        return iter(self.data)

    # Collators such as Hugging Face's ask isinstance(samples, list). A real subclass would not
    # do: C code reads the items of a list directly, and would find none.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def __copy__(self) -> list[dict[Hashable, Any]]:  # type: ignore[override]
        return list(self.data)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, (self.data,)

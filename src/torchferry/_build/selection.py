"""What `Rows` gives a ``collate_fn``: a list of dicts that is made only if it is read."""

import functools
from collections import UserList
from collections.abc import Hashable
from typing import Any, Protocol

import numpy as np

from torchferry._errors import Refusal


class RowSource(Protocol):
    """A table whose rows can be had in any order. `rows` is int64, in range and not empty."""

    def values(self, rows: np.ndarray) -> list[Any]:
        """A dict for each of these rows."""

    def batch(self, rows: np.ndarray, arguments: dict[str, Any]) -> Any:
        """What collate makes of `values` with its keyword `arguments`, without making them."""


class TextRow(list[Any]):
    """The strings in one row of a column. collate would take a plain list for several fields."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class Selection(UserList[dict[Hashable, Any]]):
    """The `rows` of a table."""

    def __init__(self, table: RowSource, rows: np.ndarray) -> None:
        self.table, self.rows = table, rows

    @functools.cached_property
    def data(self) -> list[dict[Hashable, Any]]:  # type: ignore[override]
        try:
            return self.table.values(self.rows) if len(self.rows) else []
        except Refusal as refusal:
            raise refusal.error("Rows", "data") from None

    def is_unread(self) -> bool:
        """Whether there are dicts yet to be made, so that nothing can have changed them."""
        return "data" not in self.__dict__ and len(self.rows) > 0

    def batch(self, arguments: dict[str, Any]) -> Any:
        """The result of collate with its keyword `arguments`, for rows that are unread."""
        try:
            return self.table.batch(self.rows, arguments)
        except Refusal as refusal:
            raise refusal.error("collate", "batch") from None

    def __len__(self) -> int:
        return len(self.rows if self.is_unread() else self.data)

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

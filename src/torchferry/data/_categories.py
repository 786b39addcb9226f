"""find_categories, and the check that the parts of a dataset number their categories alike."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from torchferry._errors import Refusal, a_type
from torchferry._rules import dtypes
from torchferry.data._epochs.blocks import open_blocks
from torchferry.data._table import opening
from torchferry.data._table.chunks import NumberColumn
from torchferry.data._table.column_set import ColumnSet
from torchferry.data._table.columns import Path


def find_categories(data: object, columns: Hashable | Iterable[Hashable]) -> dict[Any, list[Any]]:
    """The distinct values of some columns, for ``categories=``.

    Parameters
    ----------
    data
        Anything that `Batches` takes. Files are read a block at a time.
    columns
        The names of columns of text, numbers or categories, or of lists of those.

    Returns
    -------
    dict
        For each name, the sorted list of the values that occur, without missing ones and NaN.
        Strings, numbers and bools are Python's own, so it can be stored as JSON.

    Examples
    --------
    >>> from torchferry.data import find_categories
    >>> table = {"site": ["y", "x", None, "y"], "tags": [[3], [1, 3], [], [2]]}
    >>> find_categories(table, ["site", "tags"])
    {'site': ['x', 'y'], 'tags': [1, 2, 3]}
    """
    is_one = isinstance(columns, str) or not isinstance(columns, Iterable)
    names: list[Any] = [columns] if is_one else list(columns)  # type: ignore[arg-type]
    found: dict[Any, set[Any]] = {name: set() for name in names}
    try:
        for table in open_blocks(data, names).tables() if names else ():
            for name, values in found.items():
                values.update(_distinct(table, name))
        return {name: _sorted(values, name) for name, values in found.items()}
    except Refusal as refusal:
        raise refusal.error("find_categories", "data") from None


def _distinct(table: ColumnSet, name: Hashable) -> Iterator[Any]:
    _, column = table.find(name)
    table.check_files()
    if table.order is not None:
        column = opening.taken(column, table.order)
    encoded = column.encoded()
    if encoded is not None and isinstance(encoded.codes, NumberColumn):
        return map(encoded.categories.__getitem__, encoded.codes.distinct())
    if isinstance(column, NumberColumn) and column.is_exact:
        return iter(column.distinct())
    return (element for value in column.all_values() for element in _elements(value))


def _elements(value: Any) -> Iterator[Any]:
    if isinstance(value, (np.ndarray, np.generic, torch.Tensor)) and not _is_time(value):
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from _elements(item)
    else:
        yield value if isinstance(value, Hashable) else object()


def _is_time(value: Any) -> bool:
    return getattr(value.dtype, "kind", "") in ("m", "M")


def _sorted(values: set[Any], name: Hashable) -> list[Any]:
    present = [value for value in values if value is not None and value == value]
    present = [dtypes.canonical(v).item() if isinstance(v, np.longdouble) else v for v in present]
    for value in present:
        if not isinstance(value, (str, bytes, int, float)):
            problem = f"holds {a_type(value)}, and a category is text or a number."
            raise Refusal(TypeError, f"{problem} Convert the column first.").inside(name)
    return sorted(present, key=lambda v: (isinstance(v, str), isinstance(v, bytes), v))


class Numbering:
    """The categories of each column in the first part of a dataset that was read.

    A code then does not depend on the order in which parts are read, or on who reads which.
    """

    def __init__(self) -> None:
        self._known: dict[Path, list[Any]] = {}

    def check(self, path: Path, categories: list[Any]) -> None:
        """Refuse `categories` unless all other parts had the same."""
        if self._known.setdefault(path, categories) != categories:
            raise no_common_codes("has other categories in one block than in another").inside(*path)


def no_common_codes(problem: str) -> Refusal:
    """The refusal of ``categories="codes"``."""
    return Refusal(
        ValueError,
        f'{problem}, so categories="codes" could give one value several codes. List the values, '
        'as in categories={"site": ["x", "y"]}, which find_categories can make.',
    )

"""Batches that hold at most so many elements of a ragged column, padding included."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from torchferry._errors import Refusal
from torchferry._rules.layout import padding
from torchferry._rules.options import Options
from torchferry.data._epochs.blocks import Blocks
from torchferry.data._table.columns import Fields, Path


class Budget(NamedTuple):
    """The limit of one column, and what each row of the data takes of it."""

    limit: int
    widths: np.ndarray
    # Whether each row takes as much as the widest in its batch.
    is_padded: bool


def read_budget(blocks: Blocks, name: Hashable, limit: int, options: Options) -> Budget:
    """Read the length of every row of the column `name`."""
    parts, is_padded, first = [np.empty(0, np.uint8)], True, 0
    for table in blocks.tables([name] if name in blocks.names else None):
        path, _ = table.find(name)
        own = _options_at(path, table.columns, blocks.names, options)
        is_padded = own.flat is None
        widths = _widths(table.lengths(name, _axis(own, path)), own)
        if widths.max() > limit:
            raise Refusal(
                ValueError,
                f"takes {widths.max()} elements, which is more than its budget of {limit}. "
                "Raise the budget, or cut the rows with Pad(length=..., truncate=True).",
            ).inside(*path, first + int(widths.argmax()))
        parts.append(widths.astype(np.min_scalar_type(widths.max())))
        first += table.length
    return Budget(limit, np.concatenate(parts), is_padded)


def _options_at(path: Path, columns: Fields, names: list[Hashable], options: Options) -> Options:
    """The options of a column, of which `columns` may be all that was read of `names`."""
    for key in path:
        options = options.fields(names)[names.index(key)]
        if isinstance(child := columns[key], Fields):
            columns, names = child, list(child)
    return options


def _axis(options: Options, path: Path) -> int:
    layout = options.flat or options.arrangement
    axis = 0 if layout is None or layout.axis is None else layout.axis
    if isinstance(axis, tuple) and len(axis) > 1:
        problem = "is padded along several axes, and a budget counts along one."
        raise Refusal(ValueError, f"{problem} Give its Pad one axis.").inside(*path)
    return axis[0] if isinstance(axis, tuple) else axis


def _widths(lengths: np.ndarray, options: Options) -> np.ndarray:
    if options.flat is not None:
        return lengths.clip(0)
    if (pad := options.arrangement) is None:
        return np.asarray(np.abs(lengths))  # a missing row has one element
    distinct, inverse = np.unique(np.abs(lengths), return_inverse=True)
    widths = [padding.width_for(pad, length) for length in distinct.tolist()]
    return np.asarray(np.take(widths, inverse))


def cut_by_budget(budgets: Sequence[Budget], rows: np.ndarray) -> np.ndarray:
    """The size of each batch of `rows`, which are sorted by their widths in the first budget."""
    # An empty row counts as one element, so that the number of rows has a limit too.
    widths = [np.maximum(budget.widths[rows].astype(np.int64), 1) for budget in budgets]
    sizes, start = [], 0
    while start < len(rows):
        size = budgets[0].limit // int(widths[0][start])
        for budget, own in zip(budgets, widths, strict=True):
            part = own[start : start + size]
            if budget.is_padded:
                costs = np.maximum.accumulate(part) * np.arange(1, len(part) + 1)
            else:
                costs = part.cumsum()
            size = int(costs.searchsorted(budget.limit, "right"))
        sizes.append(size)
        start += size
    return np.array(sizes, np.int64)

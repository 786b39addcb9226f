"""Makes arrays that are to be stacked agree: aligns them by their labels, or refuses them."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from torchferry._errors import Refusal
from torchferry._readers.source import Dense, Labels, Ragged, rearranged

_ALIGNED = "is aligned with the items before it"


class Alignment:
    """The labels of the items of one stack so far. Later items are held to them."""

    def __init__(self, units: list[object] | None = None) -> None:
        self._units: list[object] = [] if units is None else units  # empty, or the one unit
        self._inner: Alignment | None = None
        self._dims: dict[object, tuple[Hashable, ...]] = {}  # by the `axes` of `aligned`
        self._indexes: dict[Hashable, Any] = {}  # by axis
        self._categories: list[object] | None = None
        self._columns: dict[Hashable, Alignment] | None = None

    def at_depth(self, depth: int) -> "Alignment":
        """The alignment of the items `depth` levels further in. All levels have one unit."""
        if depth == 0:
            return self
        if self._inner is None:
            self._inner = Alignment(self._units)
        return self._inner.at_depth(depth - 1)

    def aligned(
        self, source: Dense | Ragged, axes: tuple[Hashable, ...] | None = None
    ) -> Dense | Ragged:
        """The next item, with its axes and its elements in the order of the items before it.

        Axes correspond by position, unless `axes` gives each a key.
        """
        labels = source.labels
        if labels is None:
            return source
        if source.is_typed:
            self.check_unit(labels.unit)
        if labels.categories is not None:
            self._check_categories(labels.categories())
        if isinstance(source, Ragged):
            return source
        if labels.dims is not None:
            source, labels = _transposed(source, labels, self._dims.setdefault(axes, labels.dims))
        for axis, index in enumerate(labels.indexes):
            key = axis if axes is None else axes[axis]
            if index is not None and not index.equals(self._indexes.setdefault(key, index)):
                source = _reordered(source, axis, index, self._indexes[key])
        return source

    def check_unit(self, unit: object) -> None:
        """Refuse a unit other than that of the items before. None stands for plain numbers."""
        if not self._units:
            self._units.append(unit)
        elif not _is_same_unit(unit, self._units[0]):
            raise Refusal(
                ValueError,
                f"has {_in_words(unit)}, but the items before it have {_in_words(self._units[0])}, "
                "and a tensor has no units. Convert them all to one unit first.",
            )

    def columns(self, names: Sequence[Hashable]) -> "dict[Hashable, Alignment]":
        """For the next item, which is a table: the alignment of each column, in order."""
        if self._columns is None:
            self._columns = {name: Alignment() for name in names}
        elif self._columns.keys() != set(names):
            raise _other_labels("column", names, list(self._columns), "Select the same columns")
        return self._columns

    def _check_categories(self, categories: list[object]) -> None:
        if self._categories is None:
            self._categories = categories
        elif categories != self._categories:
            raise Refusal(
                ValueError,
                "has other categories than the items before it, so its codes would mean other "
                "values. Give them all the same categories, in the same order.",
            )


def _transposed(
    source: Dense, labels: Labels, wanted: tuple[Hashable, ...]
) -> tuple[Dense, Labels]:
    dims = labels.dims or ()
    if dims == wanted:
        return source, labels
    if len(set(dims)) != len(wanted) or set(dims) != set(wanted):
        raise Refusal(
            ValueError,
            f"has the dimensions {dims}, but the items before it have {wanted}. "
            "Rename them, or pass plain arrays to stack by position.",
        )
    axes = [dims.index(dim) for dim in wanted]
    labels = labels._replace(dims=wanted, indexes=tuple(labels.indexes[i] for i in axes))
    source = rearranged(source, lambda array: array.transpose(axes), _ALIGNED)
    return dataclasses.replace(source, labels=labels), labels


def _is_same_unit(unit: object, other: object) -> bool:
    if unit is other or unit is None or other is None:
        return unit is other
    try:
        return str(unit) == str(other) or bool(unit == other)
    except ValueError:  # they belong to two pint registries
        return False


def _in_words(unit: object) -> str:
    return "no unit" if unit is None else f"the unit {unit}"


def _reordered(source: Dense, axis: int, index: Any, wanted: Any) -> Dense:
    """`source`, whose `axis` has the pandas `index`, in the order of the index `wanted`.

    Text labels name features, so all items need the same ones. Numbers and dates say where a
    sample lies in a longer series, so they may differ.
    """
    is_permutation = False
    if len(index) == len(wanted) > 0 and index.is_unique and wanted.is_unique:
        is_permutation = bool(wanted[0] in index and wanted.isin(index).all())
    if not (_has_names(index) or _has_names(wanted)):
        if is_permutation:  # it may have been sorted or shuffled on purpose
            raise Refusal(
                ValueError,
                "has the index labels of the items before it, in another order. Reindex it to "
                "stack by label, or pass plain arrays to stack by position.",
            )
        return source
    if not is_permutation:
        raise _other_labels("label", index, wanted, "Reindex it")
    order = index.get_indexer(wanted)
    assert source.labels is not None
    indexes = tuple(wanted if i == axis else old for i, old in enumerate(source.labels.indexes))
    moved = rearranged(source, lambda array: np.take(array, order, axis), _ALIGNED)
    return dataclasses.replace(moved, labels=source.labels._replace(indexes=indexes))


def _has_names(index: Any) -> bool:
    if index.dtype.kind != "O":
        return False
    return any(
        all(isinstance(part, str) for part in (label if isinstance(label, tuple) else (label,)))
        for label in index
    )


def _other_labels(
    kind: str, found: Sequence[Hashable], wanted: Sequence[Hashable], remedy: str
) -> Refusal:
    have, want = set(found), set(wanted)
    if missing := [label for label in wanted if label not in have]:
        problem = f"lacks the {kind} {missing[0]!r}, which the items before it have"
    elif extra := [label for label in found if label not in want]:
        problem = f"has the {kind} {extra[0]!r}, which the items before it lack"
    else:
        problem = f"cannot be aligned with the items before it, since a {kind} is repeated"
    return Refusal(ValueError, f"{problem}. {remedy}, or pass plain arrays to stack by position.")

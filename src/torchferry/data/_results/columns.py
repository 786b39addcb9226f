"""The number of samples in a batch, and which of its lists are columns.

A list in a batch is either a column, with an item for each sample, or a record of fields, as
collate makes of a tuple. Which one follows from the size of the batch.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from torchferry import _readers, _tensordicts, _tree
from torchferry._containers import Leaf, Node, open_node
from torchferry._errors import Refusal, a_type
from torchferry._readers.source import Table
from torchferry._rules.options import Options


@dataclasses.dataclass(slots=True)
class Run(Leaf):
    """A flat field of one batch, or a field that it names, on its way to be joined."""

    values: Any
    axis: int = 0
    # What this batch adds to the values of all later ones, if they count on from batch to batch.
    step: int | None = None
    # Whether the first value repeats the last of the batch before, as in offsets.
    overlaps: bool = False
    # The number of samples, if it is known.
    size: int | None = None


def open_fields(x: object) -> Node | None:
    """The fields of a container or a table, or None for a column."""
    node = open_node(x)
    if node is None and (hasattr(x, "columns") or hasattr(type(x), "variables")):
        source = _readers.read(x, Options(""))
        return open_node(source.columns) if isinstance(source, Table) else None
    return node


def is_plain_list(x: object) -> bool:
    """Whether `x` could be a column or a record."""
    return type(x) is list or type(x) is tuple


def size_of(batch: object, options: Options) -> int:
    """The number of samples in `batch`."""
    sizes = _possible_sizes(batch, options, ())
    if sizes is None and "flat" in (options.by_name or ()):
        return 0  # it has flat fields alone, and so no list that the number would explain
    if sizes is None:
        raise Refusal(ValueError, "has no column to take the number of samples from.")
    if len(sizes) > 1:
        raise _ambiguous(f"could hold {min(sizes)} samples or {max(sizes)}")
    return sizes.pop()


def _possible_sizes(x: Any, options: Options, ancestors: tuple[object, ...]) -> set[int] | None:
    """The numbers of samples that `x` can hold, or None for any."""
    if x is None:
        return None
    if isinstance(x, Run):
        return None if x.size is None else {x.size}
    if _tensordicts.has_rows(x):
        for key in x.keys(include_nested=True) if options.by_name else ():
            options.field(key if isinstance(key, str) else key[-1])  # so that its name has matched
        return {len(x)}
    if is_plain_list(x):
        as_record = None if options.keep else _sizes_as_record(x, options, ancestors)
        return (
            as_record
            if as_record and _is_record(x, not ancestors)
            else {len(x), *(as_record or ())}
        )
    node = open_fields(x)
    if node is not None:
        return _common_sizes(node, options, _tree.descend(ancestors, x))
    if isinstance(x, (str, bytes)) or getattr(x, "ndim", 1) == 0 or not hasattr(x, "__len__"):
        raise Refusal(
            TypeError,
            f"is {a_type(x)} with no first dimension, so it has no entry for each sample. "
            "Give it one, or leave it out.",
        )
    return {x.size(0) if isinstance(x, torch.Tensor) else len(x)}


def _is_record(x: Sequence[object], is_root: bool) -> bool:
    """Whether a sequence that could be either is taken for a record."""
    return is_root or type(x) is tuple


def _common_sizes(node: Node, options: Options, ancestors: tuple[object, ...]) -> set[int] | None:
    common = None
    for key, child in zip(node.keys, node.children, strict=True):
        try:
            sizes = _possible_sizes(child, options.field(key), ancestors)
            if sizes is not None and common is not None and not sizes & common:
                raise Refusal(
                    ValueError,
                    f"has {min(sizes)} rows, but the fields before it have {min(common)}. "
                    "Put the samples on the first axis of each field.",
                )
        except Refusal as refusal:
            raise refusal.inside(key) from None
        common = sizes if common is None else common if sizes is None else common & sizes
    return common


def _sizes_as_record(
    x: Sequence[object], options: Options, ancestors: tuple[object, ...]
) -> set[int] | None:
    """The numbers of samples for which `x` is a record of columns. None if there are none."""
    inner = _tree.descend(ancestors, x)
    is_root = not ancestors
    # Within a field, collate gives the strings of a record as tuples, so lists of values are rows.
    if not is_root and all(type(item) is list and has_values(item) for item in x):
        return None
    try:
        return _common_sizes(Node(range(len(x)), x, list), options, inner)
    except Refusal:
        if _is_record(x, is_root) and not has_values(x):
            raise
        return None


def has_values(items: Sequence[object]) -> bool:
    """Whether all `items` are single values, which no record of columns has."""
    return all(type(item) in _tree.ATOMS or getattr(item, "ndim", 1) == 0 for item in items)


def are_rows(lists: Sequence[Any], sizes: list[int], options: Options, is_root: bool) -> bool:
    """Whether the lists that the batches have in one place are columns, and not records."""
    if any(len(x) != size for x, size in zip(lists, sizes, strict=True)):
        return False
    if options.keep:
        return True
    ancestors = () if is_root else (None,)
    for x, size in zip(lists, sizes, strict=True):
        if len(x) != len(lists[0]) or size not in (_sizes_as_record(x, options, ancestors) or ()):
            return True
    if _is_record(lists[0], is_root):
        return False
    raise _ambiguous(f"could be {sizes[0]} samples or {sizes[0]} fields")


def _ambiguous(problem: str) -> Refusal:
    return Refusal(
        ValueError,
        f"{problem}. Name a list in keep= if it has an item for each sample, or else make it "
        "a tuple.",
    )

"""Turns a column of containers into a container of columns.

A column is the values that all samples have in one place.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from torchferry._build.elements import NUMBERS, SYMBOLS, number_types
from torchferry._containers import Node, kind_of, open_node
from torchferry._errors import Refusal, a_type, format_path
from torchferry._native import core as native
from torchferry._readers.source import Table
from torchferry._rules.options import Options
from torchferry._tensordicts import is_tensordict
from torchferry._tree import MAX_DEPTH

_SCALARS = (*NUMBERS, *SYMBOLS, np.number, np.bool_)
_ARRAYS = (np.ndarray, torch.Tensor)


def split_quickly(column: Sequence[Any]) -> Node | None:
    """As `split`, for samples that plainly have one type and the same fields. Else None."""
    columns = native.columns(column)
    if columns is not None:
        return open_node(columns)  # a list for samples that are tuples, as in default_collate
    kind = kind_of(type(column[0]))
    if kind is None or len(set(map(type, column))) > 1:
        return None
    first = open_sample(column[0])
    if first is None or is_tensordict(type(column[0])):
        return None
    children: list[Any] | None = None
    if kind in ("list", "tuple", "namedtuple") and len(set(map(len, column))) == 1:
        children = list(zip(*column, strict=True))
    elif kind in ("dict", "mapping"):
        keys = set(first.keys)
        if all(sample.keys() == keys for sample in column):
            children = [[sample[key] for sample in column] for key in first.keys]
    elif kind == "dataclass":
        with contextlib.suppress(AttributeError):  # a field that some sample has not set
            names = [field.name for field in dataclasses.fields(column[0])]
            children = [list(map(attrgetter(name), column)) for name in names]
    return None if children is None else Node(first.keys, children, first.rebuild)


def open_sample(x: Any, open_container: Callable[[Any], Node | None] = open_node) -> Node | None:
    """One level of a sample. As in default_collate, a plain sequence becomes a list."""
    if isinstance(x, (torch.Tensor, int, float, str, bytes)):
        return None
    if isinstance(x, tuple) and not hasattr(x, "_fields"):
        return Node(range(len(x)), x, list)
    node = open_container(x.columns if isinstance(x, Table) else x)
    if node is None and isinstance(x, Sequence):
        return Node(range(len(x)), list(x), list)
    return node


def split(
    column: Sequence[Any], options: Options, open_sample: Callable[[Any], Node | None]
) -> Node | None:
    """The node of the first sample, with a column for each child. None for leaves."""
    model = first_present(column)
    first = open_sample(model)
    if first is None:
        return None
    rows: list[Sequence[Any]] = []
    for index, sample in enumerate(column):
        try:
            if sample is None:  # a missing record, each of whose fields is missing
                rows.append([None] * len(first.keys))
            else:
                rows.append(_children_like(first, model, open_sample(sample), sample, options))
        except Refusal as refusal:
            refusal.inside(index)
            raise
    # A column of strings is returned as it is, and default_collate's is a list under a key.
    make: Any = tuple if isinstance(model, Sequence) else list
    children = [make([row[k] for row in rows]) for k in range(len(first.keys))]
    return Node(first.keys, children, first.rebuild)


def first_present(column: Sequence[Any]) -> Any:
    """The first value that is not None, if there is one."""
    for value in column:
        if value is not None:
            return value
    return None


def split_lists_of_dicts(column: Sequence[Any]) -> Node | None:
    """For lists of dicts with the same keys, a column of lists for each key. Else None."""
    lists = [value for value in column if value is not None]
    if not all(type(x) is list or _is_object_vector(x) for x in lists):
        return None
    starts = [first_present(x) for x in lists]
    model = first_present(starts)
    if not isinstance(model, dict) or not model:
        return None
    keys = list(model)
    items = [item for x in lists for item in x if item is not None]
    if not all(isinstance(item, dict) and item.keys() == model.keys() for item in items):
        return None
    children = [
        [None if x is None else [None if item is None else item[key] for item in x] for x in column]
        for key in keys
    ]
    return Node(keys, children, lambda new: dict(zip(keys, new, strict=True)))


def _is_object_vector(x: object) -> bool:
    return type(x) is np.ndarray and x.ndim == 1 and x.dtype.kind == "O"


def _children_like(
    first: Node, first_sample: object, node: Node | None, sample: object, options: Options
) -> Sequence[Any]:
    """The children of `sample`, in the order of those of the first sample."""
    is_sequence = isinstance(first_sample, Sequence)
    if node is None or is_sequence != isinstance(sample, Sequence):
        raise Refusal(
            TypeError,
            f"is {a_type(sample)}, but in the first sample it is {a_type(first_sample)}. "
            f"Give all samples the same structure.{options.keep_advice()}",
        )
    if is_sequence and len(node.keys) != len(first.keys):
        raise Refusal(
            ValueError,
            f"has length {len(node.keys)}, but in the first sample it has {len(first.keys)}. "
            + options.ragged_advice(),
        )
    if list(node.keys) == list(first.keys) or (is_sequence and isinstance(node.keys, range)):
        return node.children
    children = dict(zip(node.keys, node.children, strict=True))
    wanted = dict.fromkeys(first.keys)
    missing = [key for key in wanted if key not in children]
    extra = [key for key in children if key not in wanted]
    if missing or extra:
        field = format_path((missing or extra)[:1])
        found = f"has the field {field}, which the first sample lacks"
        if missing:
            found = f"lacks the field {field}, which the first sample has"
        raise Refusal(ValueError, f"{found}. Give all samples the same fields.")
    return [children[key] for key in first.keys]


def holds_rows(column: Sequence[Any], is_sample: bool) -> bool:
    """Whether a padded column holds sequences that become one tensor, and not records."""
    has_sequence = False
    for value in column:
        if value is None:
            continue
        if not _is_sequence(value):
            if has_sequence:
                continue
            return False
        has_sequence = True
        # A tuple, or a whole sample, that holds arrays is a record, such as (image, mask).
        rank = _rank(value, not (is_sample or isinstance(value, tuple)), 0)
        if rank is not None:
            # A tuple of lists is one too, such as (source tokens, target tokens).
            return rank == 1 or (rank > 1 and not isinstance(value, tuple))
    return True


def _is_sequence(x: object) -> bool:
    return isinstance(x, (list, tuple, range)) and not hasattr(x, "_fields")


def _is_scalar(x: object, arrays_allowed: bool) -> bool:
    if isinstance(x, _SCALARS):
        return True
    return arrays_allowed and getattr(x, "ndim", None) == 0


def _rank(x: Any, arrays_allowed: bool, depth: int) -> int | None:
    """The number of dimensions of numeric data; -1 for anything else; None if it is empty."""
    if not _is_sequence(x):
        return x.ndim if arrays_allowed and isinstance(x, _ARRAYS) else -1
    if len(x) == 0:
        return None
    # Data that is too deep is refused, with its place, when it is built.
    if isinstance(x, range) or number_types(x) or depth > MAX_DEPTH:
        return 1
    x = [item for item in x if item is not None] if isinstance(x, list) else x
    if len(x) == 0:
        return None
    if _is_scalar(x[0], arrays_allowed):
        return 1 if all(_is_scalar(item, arrays_allowed) for item in x) else -1
    # Only the first item is followed down.
    if not all(_is_sequence(item) or isinstance(item, _ARRAYS) for item in x):
        return -1
    rank = _rank(x[0], arrays_allowed, depth + 1)
    return 2 if rank is None else -1 if rank == -1 else rank + 1

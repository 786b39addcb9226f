"""Turns a column of containers into a container of columns."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from torchferry import _readers
from torchferry._compat import registries
from torchferry._containers import Node, open_node
from torchferry._convert import compiled
from torchferry._errors import Refusal, format_path, type_name
from torchferry._native import core as native
from torchferry._rules import dtypes


def split(column: Sequence[Any], use_core: bool) -> Node | None:
    """The node of the first sample, with a column for each child. None for leaves."""
    columns = native.columns(column) if use_core else None
    if columns is not None:
        return open_node(columns)
    first = _open(column[0])
    if first is None:
        return None
    children = _split_alike(column, first) if use_core else None
    if children is not None:
        return Node(first.keys, children, first.rebuild)
    rows = [first.children]
    for index in range(1, len(column)):
        try:
            rows.append(_children_like(first, column[0], column[index]))
        except Refusal as refusal:
            refusal.inside(index)
            raise
    # A column of strings is returned as it is, and default_collate's is a list under a key.
    make: Any = tuple if isinstance(column[0], Sequence) else list
    children = [make([row[k] for row in rows]) for k in range(len(first.keys))]
    return Node(first.keys, children, first.rebuild)


def _split_alike(column: Sequence[Any], first: Node) -> list[Any] | None:
    """The columns of samples that plainly have one type and the same fields, else None."""
    model = column[0]
    cls = type(model)
    if len(set(map(type, column))) > 1:
        return None
    if cls is list or isinstance(model, tuple):
        return list(zip(*column, strict=True)) if len(set(map(len, column))) == 1 else None
    if isinstance(model, Mapping) and list(model) == first.keys:
        keys = set(first.keys)
        if all(sample.keys() == keys for sample in column):
            return [[sample[key] for sample in column] for key in first.keys]
    elif dataclasses.is_dataclass(cls) and registries.PYTREES.get(cls) is None:
        names = [field.name for field in dataclasses.fields(cls)]
        if len(names) == len(first.keys):
            with contextlib.suppress(AttributeError):
                return [list(map(attrgetter(name), column)) for name in names]
    return None


def _open(x: Any) -> Node | None:
    if isinstance(x, (torch.Tensor, int, float, str, bytes)):
        return None
    # As in default_collate, a plain tuple becomes a list.
    if isinstance(x, tuple) and not hasattr(x, "_fields"):
        return Node(range(len(x)), x, list)
    if torch.compiler.is_dynamo_compiling():
        return compiled.open_node(x)
    node = open_node(x)
    if node is not None:
        return node
    if not _readers.is_array_like(x):
        return Node(range(len(x)), list(x), list) if isinstance(x, Sequence) else None
    columns = _readers.table_columns(x)
    return None if columns is None else open_node(columns)


def _children_like(first: Node, model: Any, sample: Any) -> Sequence[Any]:
    """The children of `sample`, in the order of those of the first sample, `model`."""
    node = _open(sample)
    is_sequence = isinstance(model, Sequence)
    if node is None or is_sequence != isinstance(sample, Sequence):
        raise Refusal(
            TypeError,
            f"is a {type_name(sample)}, but in the first sample it is a {type_name(model)}. "
            "Give all samples the same structure.",
        )
    if is_sequence and len(node.keys) != len(first.keys):
        raise Refusal(
            ValueError,
            f"has length {len(node.keys)}, but in the first sample it has {len(first.keys)}. "
            "Ragged lists of numbers need pad=, for example pad=0.",
        )
    if list(node.keys) == list(first.keys) or (is_sequence and isinstance(node.keys, range)):
        return node.children
    children = dict(zip(node.keys, node.children, strict=True))
    missing = [key for key in first.keys if key not in children]
    extra = [key for key in children if key not in first.keys]
    if missing or extra:
        found = (
            "lacks the field {}, which the first sample has"
            if missing
            else ("has the field {}, which the first sample lacks")
        )
        field = format_path((missing or extra)[:1])
        raise Refusal(ValueError, f"{found.format(field)}. Give all samples the same fields.")
    return [children[key] for key in first.keys]


def stack_formless(column: Sequence[Any]) -> np.ndarray[Any, Any] | None:
    """Arrays of strings, dates or objects as one NumPy array. None for any other column."""
    arrays = _readers.each(list(column), _readers.read_dense)
    for index, array in enumerate(arrays):
        if not isinstance(array, np.ndarray) or dtypes.number_kind(array.dtype):
            return None
        if array.shape != arrays[0].shape or array.dtype.kind != arrays[0].dtype.kind:
            raise Refusal(
                ValueError,
                f"has shape {array.shape} and dtype {array.dtype}, but in the first sample it "
                f"has {arrays[0].shape} and {arrays[0].dtype}. Make them alike first.",
            ).inside(index)
    return np.stack(arrays)

"""A nested value, split into its tensors and a constant description of the rest.

The dispatcher carries only flat lists of tensors. Dynamo traces `Splitter` and `join`,
and saved programs hold layouts as JSON, so the tags below are a stored format.
"""

import dataclasses
import enum
import types
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchferry import _tree
from torchferry._api import to_torch
from torchferry._build.elements import SYMBOLS
from torchferry._compat import ops as compat_ops
from torchferry._containers import open_node
from torchferry._errors import Attribute, Refusal, type_name
from torchferry._rules import dtypes

# None, a bool, a number or a string; or a tuple of a tag and its parts.
Layout = Any

TENSOR = ("tensor",)
SCALAR = ("scalar",)  # a number made into a tensor, whose precision has no say in promotion

# Ruled out first: an enum may be a number too, and Dynamo cannot look inside the others.
_OPAQUE = (enum.Enum, type, np.ufunc, np.dtype, types.FunctionType, torch.nn.Module)
_SEQUENCES = {"tuple": tuple, "list": list}
_MAPPINGS = {"dict": dict, "ordereddict": OrderedDict}


class Splitter:
    """Collects the tensors of the values that it splits, and the objects that have no layout."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.objects: list[Any] = []
        self._repeats = None if torch.compiler.is_dynamo_compiling() else _tree.Repeats()

    def split(self, x: Any, arrays_as_tensors: bool, depth: int = 0) -> Layout:
        if isinstance(x, torch.Tensor):
            self.tensors.append(x)
            return TENSOR
        if isinstance(x, (np.ndarray, np.generic)):
            if arrays_as_tensors and (torch.compiler.is_dynamo_compiling() or _is_numeric(x)):
                self.tensors.append(array_as_tensor(x))
                return TENSOR
            return self.refer(x)
        if isinstance(x, _OPAQUE):
            return self.refer(x)
        if x is None or isinstance(x, str):
            return x
        if isinstance(x, (int, float, *SYMBOLS)):
            return _specialize(x)
        if depth > _tree.MAX_DEPTH:
            raise ValueError(
                f"An argument contains itself, or is nested deeper than {_tree.MAX_DEPTH} levels."
            )
        description = self._split_container(x, arrays_as_tensors, depth + 1)
        if self._repeats is not None and description[0] != "object":
            self._repeats.note(x, len(description) - 1)
        return description

    def _split_container(self, x: Any, arrays: bool, depth: int) -> Layout:
        cls = type(x)
        if cls is tuple or cls is list or cls is torch.Size:
            return ("list" if cls is list else "tuple", *[self.split(v, arrays, depth) for v in x])
        if cls is dict or cls is OrderedDict:
            items = [(self.split(k, False, depth), self.split(x[k], arrays, depth)) for k in x]
            return ("dict" if cls is dict else "ordereddict", *items)
        names = _field_names(x)
        if names is not None:
            fields = [(name, self.split(getattr(x, name), arrays, depth)) for name in names]
            return ("record", self.refer(cls), *fields)
        node = open_node(x)
        if node is None:
            return self.refer(x)
        empty = self.refer(node.rebuild([None] * len(node.children)))
        return ("node", empty, *[self.split(v, arrays, depth) for v in node.children])

    def refer(self, x: Any) -> Layout:
        """The layout that stands for `x` itself. Under Dynamo, `objects` gets a capture's name."""
        if torch.compiler.is_dynamo_compiling():
            x = compat_ops.capture_from_dynamo(x)
        self.objects.append(x)
        return ("object", len(self.objects) - 1)


def array_as_tensor(array: Any) -> torch.Tensor:
    if torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(array)
    tensor: torch.Tensor = to_torch(array)
    return tensor


def _is_numeric(array: Any) -> bool:
    return array.dtype.newbyteorder("=") in dtypes.TO_TORCH


def _specialize(number: Any) -> Any:
    """The value of a number that may be symbolic. The graph then holds for that value only."""
    if torch.compiler.is_dynamo_compiling() or isinstance(number, SYMBOLS):
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return guard_scalar(number)
    return number


def _field_names(x: Any) -> Sequence[str] | None:
    if isinstance(x, tuple) and hasattr(x, "_fields"):
        return list(x._fields)
    if isinstance(x, Mapping) or not dataclasses.is_dataclass(x):
        return None
    if not torch.compiler.is_dynamo_compiling() and hasattr(x, "__dict__"):
        return list(vars(x))  # with whatever __post_init__ added
    return [field.name for field in dataclasses.fields(x)]


def join(layout: Layout, leaves: Iterator[Any], objects: Sequence[Any]) -> Any:
    """The value that `layout` describes, with `leaves` in the places of its tensors."""
    if not isinstance(layout, tuple):
        return layout
    tag, *parts = layout
    if tag in ("tensor", "scalar"):
        return next(leaves)
    if tag == "object":
        return objects[parts[0]]
    if tag in _SEQUENCES:
        return _SEQUENCES[tag]([join(part, leaves, objects) for part in parts])
    if tag in _MAPPINGS:
        items = [(join(k, leaves, objects), join(v, leaves, objects)) for k, v in parts]
        return _MAPPINGS[tag](items)
    kind = join(parts[0], leaves, objects)
    if tag == "node":
        node = open_node(kind)
        assert node is not None
        return node.rebuild([join(part, leaves, objects) for part in parts[1:]])
    fields = {name: join(part, leaves, objects) for name, part in parts[1:]}
    if issubclass(kind, tuple):
        if torch.compiler.is_dynamo_compiling():
            return kind(*fields.values())
        return tuple.__new__(kind, fields.values())
    record = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def pick(layout: Layout, value: Any, objects: Sequence[Any]) -> list[Any]:
    """What `value` holds in the places of the tensors of `layout`. None fills a whole part."""
    if not isinstance(layout, tuple) or layout[0] == "object":
        return []
    if layout[0] in ("tensor", "scalar"):
        return [value]
    parts = _parts(layout, objects)
    picked = []
    for (key, part), child in zip(parts, _children(value, [key for key, _ in parts]), strict=True):
        try:
            picked += pick(part, child, objects)
        except Refusal as refusal:
            refusal.inside(key)
            raise
    return picked


def _parts(layout: Layout, objects: Sequence[Any]) -> list[tuple[Any, Layout]]:
    tag, *parts = layout
    if tag in _MAPPINGS:
        return [(join(key, iter(()), objects), part) for key, part in parts]
    if tag == "record":
        return [(Attribute(name), part) for name, part in parts[1:]]
    if tag == "node":
        node = open_node(join(parts[0], iter(()), objects))
        assert node is not None
        return list(zip(node.keys, parts[1:], strict=True))
    return list(enumerate(parts))


def _children(value: Any, keys: list[Any]) -> Sequence[Any]:
    if value is None:
        return [None] * len(keys)
    if isinstance(value, (tuple, list)) and all(isinstance(k, (int, Attribute)) for k in keys):
        if len(value) != len(keys):
            raise Refusal(ValueError, f"has {len(value)} items, where {len(keys)} are expected.")
        return value
    node = open_node(value)
    found = dict(zip(node.keys, node.children, strict=True)) if node else {}
    for key in keys:
        if key not in found and not (isinstance(key, Attribute) and hasattr(value, key.name)):
            raise Refusal(
                ValueError,
                f"is a {type_name(value)} with no item {key!r}, where a container of "
                f"{len(keys)} items is expected.",
            )
    return [found[key] if key in found else getattr(value, key.name) for key in keys]

"""A nested value, split into its tensors and a layout: a constant description of the rest.

The dispatcher carries only flat lists of tensors. Dynamo traces `Splitter` and `join`,
and saved programs hold layouts as JSON, so the tags below are a stored format.
"""

import dataclasses
import enum
import types
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from torchferry import _tree
from torchferry._api import exact_tensor as exact_tensor
from torchferry._api import to_torch
from torchferry._build.elements import SYMBOLS
from torchferry._containers import attributes_of, kind_of, make, open_node
from torchferry._errors import Attribute, Refusal, a_type
from torchferry._op.calls.contents import is_constant
from torchferry._readers.protocols.dlpack import is_capsule
from torchferry._rules import dtypes
from torchferry._tensordicts import is_tensordict

# None, a bool, a number or a string; or a tuple of a tag and its parts.
Layout = Any

TENSOR = ("tensor",)
SCALAR = ("scalar",)  # a number made into a tensor, whose precision has no say in promotion

# Ruled out first: an enum may be a number too, and Dynamo cannot look inside the others.
_OPAQUE = (enum.Enum, type, np.ufunc, np.dtype, types.FunctionType, torch.nn.Module)
_SEQUENCES = {"tuple": tuple, "list": list}
_MAPPINGS = {"dict": dict, "ordereddict": OrderedDict}


class Splitter:
    """Collects the tensors of the values that it splits, and the objects that have no layout.

    Under Dynamo, a subclass replaces the public methods that follow `split`.
    """

    is_traced: ClassVar[bool] = False

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.objects: list[object] = []
        self.has_array_subclass = False  # such as one with a unit
        self.has_foreign_array = False
        self.borrowed: set[int] = set()  # which of `tensors` lie on arrays that may be written to
        self._repeats = None if self.is_traced else _tree.Repeats()

    def borrow_next(self) -> None:
        """Note that the next tensor to be collected lies on an array that may be written to."""
        self.borrowed.add(len(self.tensors))

    def split(self, x: object, arrays_as_tensors: bool, depth: int = 0) -> Layout:
        if arrays_as_tensors and (tensor := self.array_as_tensor(x)) is not None:
            x = tensor
        elif self.is_array(x):
            return self.refer(x)
        if isinstance(x, torch.Tensor):
            self.tensors.append(x)
            return TENSOR
        if isinstance(x, _OPAQUE):
            return self.refer(x)
        if x is None or isinstance(x, str):
            return x
        if isinstance(x, (int, float, *SYMBOLS)):
            return specialize(x) if self.is_traced or isinstance(x, SYMBOLS) else x
        if depth > _tree.MAX_DEPTH:
            raise ValueError(
                f"An argument contains itself, or is nested deeper than {_tree.MAX_DEPTH} levels."
            )
        layout = self._split_container(x, arrays_as_tensors, depth + 1)
        if self._repeats is not None and layout[0] != "object":
            self._repeats.note(x, len(layout) - 1)
        return layout

    def is_array(self, x: object) -> bool:
        return isinstance(x, (np.ndarray, np.generic))

    def array_as_tensor(self, x: Any) -> torch.Tensor | None:
        """The tensor for `x` if it is a NumPy array or scalar of numbers or a DLPack capsule."""
        has_numbers = self.is_array(x) and x.dtype.newbyteorder("=") in dtypes.TO_TORCH
        if not (has_numbers or is_capsule(x)):
            return None
        self.has_array_subclass |= isinstance(x, np.ndarray) and type(x) is not np.ndarray
        tensor: torch.Tensor = to_torch(x)
        if isinstance(x, np.ndarray) and not is_constant(x):
            self.borrow_next()
        return tensor

    def rows_as_tensor(self, rows: object, place: dict[str, str]) -> torch.Tensor:
        return exact_tensor(rows, place)

    def refer(self, x: object) -> Layout:
        """The layout that stands for `x` itself."""
        self.objects.append(x)
        return ("object", len(self.objects) - 1)

    def _split_container(self, x: Any, arrays: bool, depth: int) -> Layout:
        cls = type(x)
        if cls is tuple or cls is list or cls is torch.Size:
            return ("list" if cls is list else "tuple", *[self.split(v, arrays, depth) for v in x])
        if cls is dict or cls is OrderedDict:
            items = [
                (self.split(k, False, depth), self.split(v, arrays, depth)) for k, v in x.items()
            ]
            return ("dict" if cls is dict else "ordereddict", *items)
        kind = kind_of(cls)
        if kind is None:
            self.has_foreign_array |= arrays and is_foreign_array(cls)
            return self.refer(x)
        if kind == "namedtuple" or self._is_record(x):
            items = [(name, getattr(x, name)) for name in x._fields] if kind == "namedtuple" else []
            items += list(attributes_of(x).items())
            fields = [(name, self.split(value, arrays, depth)) for name, value in items]
            return ("record", self.refer(cls), *fields)
        node = open_node(x)
        assert node is not None
        empty = self.refer(node.rebuild([None] * len(node.children)))
        return ("node", empty, *[self.split(v, arrays, depth) for v in node.children])

    def _is_record(self, x: object) -> bool:
        is_dataclass = dataclasses.is_dataclass(x) and not isinstance(x, Mapping)
        return is_dataclass and (self.is_traced or not is_tensordict(type(x)))


def is_foreign_array(cls: type) -> bool:
    """Whether `cls` is another library's array, such as a Series. A table is none."""
    return hasattr(cls, "__array__") and not hasattr(cls, "columns")


def specialize(number: Any) -> float:
    """The value of a number that may be symbolic. The graph then holds for that value only."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # takes half a second

    return guard_scalar(number)


def join(layout: Layout, leaves: Iterator[object], objects: Sequence[object]) -> Any:
    """The value that `layout` describes, with `leaves` in the places of its tensors.

    Named tuples and dataclasses are made without running their constructors.
    """

    def build(part: Layout) -> Any:
        return join(part, leaves, objects)

    if not isinstance(layout, tuple):
        return layout
    tag, *parts = layout
    if tag in ("tensor", "scalar"):
        return next(leaves)
    if tag == "object":
        return objects[parts[0]]
    if tag in _SEQUENCES:
        return _SEQUENCES[tag]([build(part) for part in parts])
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]([(build(key), build(value)) for key, value in parts])
    kind = build(parts[0])
    if tag == "node":
        node = open_node(kind)
        assert node is not None
        return node.rebuild([build(part) for part in parts[1:]])
    fields, count = [(name, build(part)) for name, part in parts[1:]], _count_items(kind)
    return make(kind, [value for _, value in fields[:count]], dict(fields[count:]))


def _count_items(kind: Any) -> int:
    """How many fields of a record are items of a tuple. The others are attributes."""
    return len(kind._fields) if issubclass(kind, tuple) else 0


def pick(layout: Layout, value: object, objects: Sequence[object]) -> list[Any]:
    """What `value` holds in the places of the tensors of `layout`. None fills a whole part."""
    if not isinstance(layout, tuple) or layout[0] == "object":
        return []
    if layout[0] in ("tensor", "scalar"):
        return [value]
    parts = _parts(layout, objects)
    keys: list[Any] = [key for key, _ in parts]
    # A result may leave out the extra attributes of a named tuple.
    count = (layout[0] == "record" and _count_items(join(layout[1], iter(()), objects))) or None
    children = list(_children(value, keys[:count]))
    children += [getattr(value, key.name, None) for key in keys[len(children) :]]
    picked = []
    for (key, part), child in zip(parts, children, strict=True):
        try:
            picked += pick(part, child, objects)
        except Refusal as refusal:
            refusal.inside(key)
            raise
    return picked


def _parts(layout: Layout, objects: Sequence[object]) -> list[tuple[object, Layout]]:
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


def _children(value: object, keys: list[Any]) -> Sequence[object]:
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
                f"is {a_type(value)} with no item {key!r}, where a container of "
                f"{len(keys)} items is expected.",
            )
    return [found[key] if key in found else getattr(value, key.name) for key in keys]

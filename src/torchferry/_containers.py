"""Containers: how each kind is opened, and made again around new children."""

import copy
import dataclasses
import functools
import numbers
import sys
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry import _tensordicts
from torchferry._compat import registries
from torchferry._errors import Attribute
from torchferry._tensordicts import is_tensordict

_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__dlpack__", "__arrow_c_array__")


class Node(NamedTuple):
    """One level of a container."""

    keys: Sequence[object]
    children: Sequence[Any]
    rebuild: Callable[[list[Any]], Any]


class Leaf:
    """A base for our own dataclasses that stand for one array, so that no walk opens them."""

    __slots__ = ()


def kind_of(cls: type) -> str | None:
    """Which kind of container the instances of `cls` are, or None if they are leaves.

    Every walk asks this, traced or not, so that all of them find the same leaves.
    """
    if cls is list or cls is tuple or cls is dict:
        return cls.__name__
    if issubclass(cls, (torch.Tensor, np.ndarray, torch.Size, type, Leaf)):
        return None
    if is_group(cls) or _is_sparse_matrix(cls):
        return None
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "namedtuple"
    if cls in registries.PYTREES and cls is not OrderedDict and cls is not defaultdict:
        return "registered"
    if issubclass(cls, Mapping):
        return "mapping"
    if issubclass(cls, (list, tuple)):
        return "sequence"
    if not dataclasses.is_dataclass(cls):
        return None
    is_array = offers_array(cls) and hasattr(cls, "shape") and hasattr(cls, "dtype")
    return None if is_array else "dataclass"


def open_node(x: Any) -> Node | None:
    """The children of the container `x`, or None if `x` is a leaf."""
    kind = kind_of(type(x))
    if kind is None:
        return None
    if kind in ("list", "tuple"):
        return Node(range(len(x)), tuple(x), type(x))
    if kind == "dict":
        keys = list(x)
        return Node(keys, list(x.values()), lambda new: dict(zip(keys, new, strict=True)))
    if kind == "namedtuple":
        return _open_fields(x, kind, [Attribute(name) for name in x._fields], tuple(x))
    if kind == "sequence":
        return _open_fields(x, kind, range(len(x)), tuple(x))
    if is_tensordict(type(x)):
        return Node(*_tensordicts.opened(x))
    if kind == "registered":
        return _open_registered(x, registries.PYTREES[type(x)])
    if kind == "mapping":
        return _open_mapping(x)
    names = field_names(x)
    children = [getattr(x, name) for name in names]
    if offers_array(type(x)) and not _is_record(x, children):
        return None
    return _open_fields(x, kind, [Attribute(name) for name in names], children)


def is_subclass(cls: type, module: str, *names: str) -> bool:
    """Whether `cls` derives from a class of a library that may not have been imported."""
    found = sys.modules.get(module)
    return found is not None and issubclass(cls, tuple(getattr(found, name, ()) for name in names))


def is_group(cls: type) -> bool:
    """Whether `cls` is a group of arrays that a reader reads as a table."""
    return is_subclass(cls, "xarray", "Dataset", "DataTree") or is_subclass(cls, "zarr", "Group")


def offers_array(cls: type) -> bool:
    """Whether `cls` has an array protocol."""
    return any(hasattr(cls, name) for name in _ARRAY_PROTOCOLS)


def _is_record(x: object, fields: Sequence[Any]) -> bool:
    """Whether a dataclass with an array form is still a record, of arrays or of numbers alone."""
    is_numbers = all(isinstance(field, (numbers.Number, np.generic)) for field in fields)
    return (is_numbers and bool(fields) and not hasattr(x, "shape")) or _holds_arrays(fields)


def _holds_arrays(children: Sequence[Any], levels: int = 8) -> bool:
    """Whether an array is among `children`, or in the lists, tuples and dicts among them."""
    for child in children:
        if offers_array(type(child)) and not isinstance(child, np.generic):
            return True
        if levels and isinstance(child, (list, tuple, dict)):
            inner = list(child.values()) if isinstance(child, dict) else child
            if _holds_arrays(inner, levels - 1):
                return True
    return False


def _is_sparse_matrix(cls: type) -> bool:
    return is_subclass(cls, "scipy.sparse", "sparray", "spmatrix")  # a dok_array is a dict


def _open_registered(x: Any, entry: registries.PytreeEntry) -> Node:
    children, context = entry.flatten_fn(x)
    children = list(children)
    keys = registered_keys(x, len(children))
    return Node(keys, children, lambda new: entry.unflatten_fn(new, context))


def registered_keys(x: object, count: int) -> Sequence[object]:
    """The keys of the `count` children of an instance of a type in torch's pytree registry."""
    if isinstance(x, Mapping) and len(x) == count:
        return list(x)
    if dataclasses.is_dataclass(type(x)) and len(dataclasses.fields(x)) == count:  # type: ignore[arg-type]
        return [Attribute(field.name) for field in dataclasses.fields(x)]  # type: ignore[arg-type]
    return range(count)


def make(cls: Any, items: Any, attributes: Mapping[str, Any]) -> Any:
    """An instance of `cls` with `attributes` and, if it is a tuple, a list or a dict, `items`.

    No constructor runs. A subclass may give it any signature, and it may check or convert its
    arguments, which would refuse the new children or change them again. Dynamo traces this.
    """
    made: Any
    if issubclass(cls, tuple):
        if is_struct_sequence(cls):
            return cls(items)
        made = tuple.__new__(cls, items)
    elif issubclass(cls, list):
        made = list.__new__(cls)
        if cls.extend is list.extend:
            made.extend(items)  # Dynamo (torch 2.13) traces no unbound method of list
        else:
            list.extend(made, items)
    elif issubclass(cls, dict):
        base: Any = OrderedDict if issubclass(cls, OrderedDict) else dict
        made = base.__new__(cls)
        for key, value in items.items():
            base.__setitem__(made, key, value)
    else:
        try:
            made = object.__new__(cls)
        except TypeError:  # it has another built-in base, such as Exception
            made = cls.__new__(cls)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made


def is_struct_sequence(cls: type) -> bool:
    """Whether `cls` is a tuple type made in C, such as os.stat_result."""
    return hasattr(cls, "n_sequence_fields")


def attributes_of(x: Any) -> dict[str, Any]:
    """The instance attributes of `x`, slots included. Dynamo traces this."""
    if torch.compiler.is_dynamo_compiling() and is_read_by_fields(type(x)):
        return {name: getattr(x, name) for name in field_names(x)}
    has_dict, slots = storage_of(type(x))
    attributes = {name: x.__dict__[name] for name in x.__dict__} if has_dict else {}
    for name in slots:
        if _has_attribute(x, name):
            attributes[name] = getattr(x, name)
    return attributes


def is_read_by_fields(cls: Any) -> bool:
    """Whether Dynamo must take the fields of `cls` for its attributes, and it has no others.

    On torch 2.9 it cannot list the ``__dict__`` of a dataclass, so any other breaks the graph.
    """
    if torch.__version__ >= "2.13" or "__dataclass_params__" not in vars(cls):
        return False
    params = cls.__dataclass_params__
    return bool(params.frozen and params.init) and not hasattr(cls, "__post_init__")


def _has_attribute(x: object, name: str) -> bool:
    # To answer hasattr, Dynamo (torch 2.13) looks at the value, and makes an array writable.
    try:
        getattr(x, name)
    except AttributeError:
        return False
    return True


def storage_of(cls: type) -> tuple[bool, tuple[str, ...]]:
    """Whether the instances of `cls` have a ``__dict__``, and the names of their slots."""
    slots = [
        name
        for base in cls.__mro__
        if base is defaultdict or "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
    return bool(cls.__dictoffset__), tuple(slots)


def field_names(x: Any) -> list[str]:
    """The fields of a dataclass that are set. One with ``init=False`` need not be."""
    return [field.name for field in dataclasses.fields(x) if _has_attribute(x, field.name)]


def with_children(x: Any, kind: str | None, children: Sequence[Any]) -> Any:
    """`x`, a named tuple, a sequence or a dataclass, made again around `children`."""
    attributes = attributes_of(x)
    if kind != "dataclass":
        return make(type(x), children, attributes)
    for name, child in zip(field_names(x), children, strict=True):
        attributes[name] = child
    return make(type(x), (), attributes)


def _open_fields(x: Any, kind: str, keys: Sequence[object], children: Sequence[Any]) -> Node:
    return Node(keys, children, functools.partial(with_children, x, kind))


def _open_mapping(x: Mapping[Any, Any]) -> Node:
    old = {key: x[key] for key in x}

    def rebuild(new: list[Any]) -> Any:
        items = dict(zip(old, new, strict=True))
        for make in (_clone_mapping, _construct_mapping):
            try:
                made = make(x, old, items)
                if len(made) == len(items) and all(made[key] is items[key] for key in items):
                    return made
            except Exception:  # foreign code, which may refuse in any way
                continue
        # A view of something else, such as an open .npz file, cannot hold other values.
        return items

    return Node(list(old), list(old.values()), rebuild)


def _clone_mapping(x: Any, old: dict[Any, Any], items: dict[Any, Any]) -> Any:
    """A copy of `x` that holds `items`, wherever `x` keeps `old`. No write reaches `x`."""
    state = attributes_of(x)
    replaced = isinstance(x, dict)
    for name, value in state.items():
        if name in old and value is old[name]:  # an item mirrored as an attribute
            state[name], replaced = items[name], True
        elif isinstance(value, dict) and value is not x and _holds(value, old):
            state[name], replaced = copy.copy(value), True
            state[name].update(items)
    if not replaced:
        raise TypeError("the mapping keeps its items out of reach")
    if getattr(x, "__dict__", None) is not x:
        return make(type(x), items, state)
    made = make(type(x), items, {})
    object.__setattr__(made, "__dict__", made)
    return made


def _construct_mapping(x: Any, old: dict[Any, Any], items: dict[Any, Any]) -> Any:
    return type(x)(items)


def _holds(store: dict[Any, Any], items: dict[Any, Any]) -> bool:
    return len(store) == len(items) and all(
        key in store and store[key] is value for key, value in items.items()
    )

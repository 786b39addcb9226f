"""Noticing a change to the Python state that a user's function can read.

A trace freezes attributes, globals, closures and arrays, and takes each tensor to be the one that
it met. A `Watch` finds all the state that a function can reach, and compares it again in a few C
calls. Dynamo's guards would do the same, but only for code that Dynamo has traced.
"""

import array
import ctypes
import dis
import functools
import itertools
import logging
import operator
import sys
import types
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry._compat import wrappers
from torchferry._native import core

# Past these, comparing would take a millisecond or so of each call.
_MOST_OBJECTS = 50_000
_MOST_BYTES = 2**22

_ATOMS = (type(None), bool, int, float, complex, str, bytes)
# The globals and classes of these count as constant. Their objects are watched.
_LIBRARIES = frozenset({*sys.stdlib_module_names, "numpy", "scipy", "torch"} - {"__main__"})
# The objects of these, such as a node or a numpy_op, count as constant too.
_GRAPH_LIBRARIES = frozenset({"jax", "jaxlib", "pymc", "pytensor", "torchferry"})
_MEMOISED = type(functools.cache(len))


class _Unwatchable(Exception):
    """There is too much state, or some that cannot be compared."""


class Watch:
    """The state that can be reached from `root`. `tensors` are those in it.

    A tensor counts by its identity, and with `tensor_values` by its values too.
    """

    def __init__(self, root: object, tensor_values: bool) -> None:
        self.tensors: list[torch.Tensor] = []
        # Objects that count by all that they refer to.
        self._holders: list[object] = []
        # Single entries, in parallel lists: of a module's globals, and attributes of other objects.
        self._namespaces: list[dict[str, object]] = []
        self._globals: list[str] = []
        self._owners: list[object] = []
        self._attributes: list[str] = []
        self._arrays: list[np.ndarray] = []
        self._buffers: list[Any] = []
        self._walk(root)
        self._valued = self.tensors if tensor_values else []
        if not all(map(_has_readable_memory, self._valued)):
            raise _Unwatchable
        sizes = [x.nbytes for x in self._arrays] + [memoryview(x).nbytes for x in self._buffers]
        if sum(sizes) + sum(x.untyped_storage().nbytes() for x in self._valued) > _MOST_BYTES:
            raise _Unwatchable
        self._frozen_holders = tuple(self._holders)
        self._referents = core.referents(self._frozen_holders)
        self._entries, self._values = self._read_entries(), self._read_values()

    @classmethod
    def of(cls, root: object, *, tensor_values: bool = False) -> "Watch | None":
        """A watch on `root`, or None if its state is too large to compare on each call."""
        try:
            return cls(root, tensor_values)
        except _Unwatchable:
            return None

    def has_changed(self) -> bool:
        if not core.has_referents(self._frozen_holders, self._referents):
            now = core.referents(self._frozen_holders)
            if not _are_same(now, self._referents):
                return True
            self._referents = now
        return self._read_values() != self._values or not _are_same(
            self._read_entries(), self._entries
        )

    def was_written_to(self) -> bool:
        """Whether an array or a buffer that it met has other values now."""
        return len(self._values) > 1 and self._read_values()[1:] != self._values[1:]

    def _read_entries(self) -> list[object]:
        return [
            *map(dict.get, self._namespaces, self._globals),
            *map(getattr, self._owners, self._attributes, itertools.repeat(None)),
        ]

    def _read_values(self) -> list[object]:
        return [
            torch.get_default_dtype(),
            *[(x.shape, x.dtype, np.ndarray.tobytes(x)) for x in self._arrays],
            *map(bytes, self._buffers),
            *[(x.shape, x.stride(), x.data_ptr(), _memory_of(x)) for x in self._valued],
        ]

    def _walk(self, root: object) -> None:
        seen: dict[int, object] = {}
        # A module counts by the attributes whose names occur in the code that was reached.
        modules: dict[types.ModuleType, set[str]] = {}
        names: set[str] = set()
        pending = [root]
        while pending:
            x = pending.pop()
            if id(x) not in seen and type(x) not in _ATOMS:
                seen[id(x)] = x
                if len(seen) > _MOST_OBJECTS:
                    raise _Unwatchable
                if issubclass(type(x), types.ModuleType):
                    if not _is_library(vars(x).get("__name__")):
                        modules[x] = set()  # type: ignore[index]
                else:
                    pending += self._add(x, names)
            for module, added in () if pending else modules.items():
                for name in (names & vars(module).keys()) - added:
                    added.add(name)
                    pending.append(self._add_global(vars(module), name))

    def _add(self, x: Any, names: set[str]) -> list[object]:
        """Watch `x` itself. Returns the objects that it leads to."""
        # Not by isinstance, which would run the __class__ of a proxy.
        kind = type(x)
        if issubclass(kind, torch.Tensor):
            self.tensors.append(x)
            return []
        if issubclass(kind, np.ndarray):
            self._arrays.append(x)
            return [getattr(x, "__dict__", None), x.tolist() if x.dtype.hasobject else None]
        if issubclass(kind, (bytearray, array.array)):
            self._buffers.append(x)
            return []
        if kind is types.FunctionType:
            return self._add_function(x, names)
        if issubclass(kind, type):
            return self._add_class(x)
        if kind is _MEMOISED:
            return [x.__wrapped__]
        if issubclass(kind, logging.Logger) or _package(kind.__module__) in _GRAPH_LIBRARIES:
            return []
        # Reading an object's dict creates it, which must not look like a change later.
        attributes = object.__getattribute__(x, "__dict__") if kind.__dictoffset__ else None
        if kind not in (tuple, frozenset, types.MethodType):
            self._holders.append(x)
        return [*core.referents((x,)), attributes]

    def _add_function(self, function: types.FunctionType, names: set[str]) -> list[object]:
        found: list[object] = [function.__closure__, vars(function)]
        if _is_library(function.__globals__.get("__name__")):
            return found
        for attribute in ("__defaults__", "__kwdefaults__"):
            found.append(self._add_attribute(function, attribute))
        self._add_attribute(function, "__code__")
        uses = _names_in(function.__code__)
        values = [self._add_global(function.__globals__, name) for name in uses.globals]
        if "-packages" in function.__code__.co_filename:
            # Following the globals of an installed package would reach most of that package.
            return found
        names.update(uses.attributes)
        return [*found, *values, *map(sys.modules.get, uses.modules)]

    def _add_class(self, cls: type) -> list[object]:
        if _is_library(cls.__module__):
            return []
        found: list[object] = [cls.__bases__]
        for name, member in vars(cls).items():
            is_method = isinstance(member, types.FunctionType)
            if is_method or not (name.startswith("__") or name == "_abc_impl"):
                found.append(member)
                # Other descriptors give a new object each time.
                if is_method or not hasattr(type(member), "__get__"):
                    self._add_attribute(cls, name)
        return found

    def _add_global(self, namespace: dict[str, object], name: str) -> object:
        self._namespaces.append(namespace)
        self._globals.append(name)
        return namespace.get(name)

    def _add_attribute(self, owner: object, name: str) -> object:
        self._owners.append(owner)
        self._attributes.append(name)
        return getattr(owner, name, None)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_library(module: object) -> bool:
    return _package(module) in _LIBRARIES or _package(module) in _GRAPH_LIBRARIES


class _Names(NamedTuple):
    globals: set[str]
    attributes: set[str]
    modules: set[str]


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> _Names:
    """The names that `code`, or a function inside it, reads or imports."""
    names = _Names(set(), set(code.co_names), set())
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            names.globals.add(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            names.modules.add(instruction.argval)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for own, more in zip(names, _names_in(inner), strict=True):
                own.update(more)
    return names


def _has_readable_memory(x: torch.Tensor) -> bool:
    is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and wrappers.unwrap_once(x) is x
    return is_plain and x.is_cpu and x.layout is torch.strided


def _memory_of(x: torch.Tensor) -> bytes:
    # `Tensor.numpy` would forbid resizing the user's tensor from then on.
    storage = x.untyped_storage()
    return ctypes.string_at(storage.data_ptr(), storage.nbytes())


def _are_same(now: list[object], before: list[object]) -> bool:
    return len(now) == len(before) and (
        all(map(operator.is_, now, before)) or all(map(_is_same, now, before))
    )


def _is_same(a: object, b: object) -> bool:
    # By repr, which tells 0.0 from -0.0.
    return a is b or (type(a) is type(b) and type(a) in _ATOMS and repr(a) == repr(b))

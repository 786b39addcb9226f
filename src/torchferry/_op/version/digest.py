"""The default version of an op: a digest of its function, and of the values that it refers to.

Saved programs hold these digests. A change to what is hashed here would orphan them.
"""

import contextlib
import dis
import hashlib
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry._api import to_numpy
from torchferry._op.version import source
from torchferry._rules import dtypes
from torchferry._rules.pickling import is_importable

# Beyond these limits, a value counts only by its type.
_MAX_OBJECTS = 2_000
_MAX_ITEMS = 100_000
_MAX_DEPTH = 50
_MAX_BYTES = 1 << 30
_MAX_BYTES_IN_FORMAT_1 = 1 << 26
# How much of the arrays is read when an op is defined. The rest waits until it is needed.
_BYTES_READ_AT_ONCE = 1 << 20

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...), torch.dtype})
_ARRAYS = (np.ndarray, np.generic, torch.Tensor)
_COUNTED = ("CALL", "CALL_KW", "BUILD_LIST", "BUILD_TUPLE", "IS_OP", "CONTAINS_OP")

_Parts = Sequence[object]


class Digest(NamedTuple):
    text: str
    complete: bool  # False if equal digests may hide a difference


class Snapshot:
    """The data that some values hold now, from which a digest can be made later.

    A function may fill a cache or draw from a generator as it runs. That must not change its
    version, so data counts as it was when the op was defined.
    """

    def __init__(self, *values: object) -> None:
        self._values = values
        # Each entry keeps its object alive, so that no other can take its id.
        self._data: dict[int, tuple[object, _Parts]] = {}
        self._bytes_left = _BYTES_READ_AT_ONCE
        self._format_1 = _Walk(values, self._parts_in_format_1, _MAX_BYTES_IN_FORMAT_1)

    def digest(self, *options: object) -> Digest:
        """The digest of format 2. It follows names to what they are bound to now."""
        return _Walk((*self._values, *options), self._parts, _MAX_BYTES).digest()

    def digest_in_format_1(self) -> Digest:
        return self._format_1.digest()

    def _parts(self, x: object) -> _Parts:
        if isinstance(x, type) and not _is_installed(x.__module__):
            return [x.__name__, *x.__bases__, *_members(x)]
        if isinstance(x, types.FunctionType) and not _is_from_library(x):
            text, references = source.meaning(x)
            return [text, x.__defaults__, x.__kwdefaults__, *_referents(x, references)]
        if id(x) in self._data:
            return self._data[id(x)][1]
        if isinstance(x, _ARRAYS):  # which take long to hash again
            return self._data_parts(x)
        return _parts(x)

    def _parts_in_format_1(self, x: object) -> _Parts:
        if isinstance(x, types.CodeType):
            return list(_instructions(x))
        if isinstance(x, types.FunctionType) and not _is_from_library(x):
            return [x.__code__, x.__defaults__, x.__kwdefaults__, *_cells_and_globals(x)]
        return self._data_parts(x)

    def _data_parts(self, x: object) -> _Parts:
        if isinstance(x, _ARRAYS):
            self._bytes_left -= (size := x.nbytes)
            parts = _array_parts(x, read=self._bytes_left >= 0)
            if self._bytes_left < 0:
                self._bytes_left += size
        else:
            parts = _parts(x)
        self._data[id(x)] = x, parts
        return parts


class _Contents:
    """The hash of an array, made at first use."""

    def __init__(self, array: np.ndarray | np.generic | torch.Tensor) -> None:
        self._array = array
        self._text = ""

    def text(self) -> str:
        if not self._text:
            array = np.ascontiguousarray(_as_array(self._array))
            self._text = hashlib.sha256(array.reshape(-1).view(np.uint8).data).hexdigest()
        return self._text


class _Mark(NamedTuple):
    text: str


_OPEN, _CLOSE, _CYCLE = _Mark("("), _Mark(")"), _Mark("cycle;")


class _Walk:
    """A value taken apart into atoms, by a function that gives the parts of each object."""

    def __init__(self, x: object, parts: Callable[[object], _Parts], max_bytes: int) -> None:
        self._tokens: list[object] = []
        self._complete = True
        self._objects = self._items = 0
        self._bytes_left = max_bytes
        self._add(x, parts, ())

    def digest(self) -> Digest:
        state = hashlib.sha256()
        for token in self._tokens:
            if isinstance(token, _Mark):
                text = token.text
            else:
                atom = token.text() if isinstance(token, _Contents) else token
                text = f"{hex(atom) if type(atom) is int else ascii(atom)};"
            state.update(text.encode())
        return Digest(state.hexdigest()[:16], self._complete)

    def _add(self, x: object, parts: Callable[[object], _Parts], path: tuple[int, ...]) -> None:
        if id(x) in path:
            self._tokens.append(_CYCLE)
            return
        self._objects += 1
        self._tokens.append(_OPEN)
        for part in self._within_limits(x, parts, len(path)):
            if type(part) in _ATOMS or type(part) is _Contents:
                self._tokens.append(part)
            else:
                self._add(part, parts, (*path, id(x)))
        self._tokens.append(_CLOSE)

    def _within_limits(self, x: object, parts: Callable[[object], _Parts], depth: int) -> _Parts:
        # A lock, a handle or foreign code may refuse in any way.
        with contextlib.suppress(Exception):
            size = x.nbytes if isinstance(x, _ARRAYS) else 0
            if self._objects <= _MAX_OBJECTS and size <= self._bytes_left and depth <= _MAX_DEPTH:
                found = parts(x)
                if self._items + len(found) <= _MAX_ITEMS:
                    self._bytes_left -= size
                    self._items += len(found)
                    return found
        self._complete = False
        return [type(x).__name__]


def _parts(x: Any) -> _Parts:
    if type(x) in (tuple, list, dict, set, frozenset) and len(x) > _MAX_ITEMS:
        raise ValueError("too long to copy")
    if type(x) in (tuple, list):
        return tuple(x)
    if type(x) is dict:
        return list(x.items())
    if isinstance(x, (set, frozenset)):
        if not all(type(item) in _ATOMS for item in x):
            raise TypeError("the items have no order that every process agrees on")
        return sorted(x, key=ascii)
    if isinstance(x, (types.ModuleType, type, np.ufunc)):
        return [x.__name__]
    if isinstance(x, types.MethodType):
        return [x.__func__, x.__self__]
    if callable(x) and _is_from_library(x):
        return [x.__module__.partition(".")[0], x.__name__]
    if "__wrapped__" in getattr(x, "__dict__", ()):  # Numba, functools.cache, another op
        return [x.__wrapped__]
    return [type(x).__call__ if callable(x) and _has_own_call(x) else None, *_state(x)]


def _has_own_call(x: Callable[..., object]) -> bool:
    return isinstance(type(x).__call__, types.FunctionType) and not _is_from_library(type(x))


def _is_from_library(x: object) -> bool:
    return is_importable(x) and _is_installed(x.__module__)


def _is_installed(module: str) -> bool:
    """Installed code counts by its name, so that an upgrade orphans no saved program."""
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return package in sys.stdlib_module_names or package == "torchferry" or "-packages" in file


def _state(x: object) -> _Parts:
    if isinstance(x, torch.nn.Module):
        # Training changes the parameters, but not which module this is.
        machinery = vars(torch.nn.Module())
        own = {name: value for name, value in vars(x).items() if name not in machinery}
        return [type(x), own, dict(x.named_buffers(recurse=False)), dict(x.named_children())]
    reduced = x.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _as_array(x: np.ndarray | np.generic | torch.Tensor) -> np.ndarray:
    return np.asarray(to_numpy(x) if isinstance(x, torch.Tensor) else x)


def _array_parts(x: np.ndarray | np.generic | torch.Tensor, read: bool) -> _Parts:
    if isinstance(x, torch.Tensor):
        if type(x) not in (torch.Tensor, torch.nn.Parameter):
            raise TypeError("reading a subclass may be costly, or need other processes")
        if not read and not x.is_meta:
            return [tuple(x.shape), dtypes.TO_NUMPY[x.dtype].name, _Contents(x)]
    array = _as_array(x)
    if array.dtype.hasobject:
        return [array.shape, array.tolist()]
    return [array.shape, array.dtype.name, _Contents(x).text() if read else _Contents(x)]


def _cells(function: types.FunctionType) -> dict[str, object]:
    cells = dict.fromkeys(function.__code__.co_freevars)
    for name, cell in zip(list(cells), function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            cells[name] = cell.cell_contents
    return cells


def _referents(function: types.FunctionType, references: list[tuple[str, ...]]) -> _Parts:
    """The values of dotted names, followed through the user's own modules."""
    cells = _cells(function)
    found = {}
    for name, *attributes in references:
        value = cells[name] if name in cells else function.__globals__.get(name)
        while attributes and isinstance(value, types.ModuleType):
            if _is_installed(value.__name__):
                break
            name, value = f"{name}.{attributes[0]}", getattr(value, attributes.pop(0), None)
        found[name] = value
    return list(found.values())


def _members(cls: type) -> Iterator[object]:
    """The methods and constants that the body of a class defines."""
    for name, member in sorted(vars(cls).items()):
        if name.startswith("__") and name not in ("__init__", "__call__", "__getitem__"):
            continue
        member = member.fget if isinstance(member, property) else member
        member = getattr(member, "__wrapped__", member)
        if isinstance(member, types.FunctionType):
            # Methods that dataclasses and the like add differ between versions of Python.
            filename = member.__code__.co_filename
            if member.__module__ == cls.__module__ and (name[:2] != "__" or filename[0] != "<"):
                yield from (name, member)
        elif type(member) in _ATOMS and not name.startswith("_"):
            yield from (name, member)


# Format 1 hashed bytecode, and looked names up when the op was defined.


def _cells_and_globals(function: types.FunctionType) -> _Parts:
    names = {
        instruction.argval
        for code in source.nested_code(function.__code__)
        for instruction in dis.get_instructions(code)
        if instruction.opname == "LOAD_GLOBAL"
    }
    return [*_cells(function).values(), *map(function.__globals__.get, sorted(names))]


def _instructions(code: types.CodeType) -> Iterator[object]:
    yield from code.co_varnames[: code.co_argcount]
    for instruction in dis.get_instructions(code):
        name, opcode, value = instruction.opname, instruction.opcode, instruction.argval
        if opcode in dis.hasconst:
            yield code.co_consts[instruction.arg or 0]
        elif opcode in dis.hasname or opcode in dis.haslocal or opcode in dis.hasfree:
            yield from value if isinstance(value, tuple) else [value]
        elif name in _COUNTED:
            yield f"{name.removesuffix('_KW')} {instruction.arg}"
        elif name == "BINARY_OP":
            yield instruction.argrepr
        elif name == "COMPARE_OP":
            yield value
        elif name.startswith("UNARY_") or "_IF_" in name:
            yield name.rpartition("_IF_")[2]

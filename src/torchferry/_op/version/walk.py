"""Takes a value apart into atoms, and hashes them.

Saved programs hold these digests. A change to what is hashed here would orphan them.
"""

import contextlib
import hashlib
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry._api import to_numpy
from torchferry._rules import dtypes, transforms
from torchferry._rules.pickling import is_importable

# Beyond these limits, a value counts only by its type.
_MAX_OBJECTS = 2_000
_MAX_ITEMS = 100_000
_MAX_DEPTH = 50

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...), torch.dtype})
ARRAYS = (np.ndarray, np.generic, torch.Tensor)
Parts = Sequence[object]


class Digest(NamedTuple):
    text: str
    complete: bool  # False if equal digests may hide a difference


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


class Walk:
    """A value taken apart into atoms, by a function that gives the parts of each object."""

    def __init__(self, x: object, parts: Callable[[object], Parts], max_bytes: int) -> None:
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

    def _add(self, x: object, parts: Callable[[object], Parts], path: tuple[int, ...]) -> None:
        if id(x) in path:
            self._tokens.append(_CYCLE)
            return
        self._objects += 1
        self._tokens.append(_OPEN)
        for part in self._within_limits(x, parts, len(path)):
            if type(part) in ATOMS or type(part) is _Contents:
                self._tokens.append(part)
            else:
                self._add(part, parts, (*path, id(x)))
        self._tokens.append(_CLOSE)

    def _within_limits(self, x: object, parts: Callable[[object], Parts], depth: int) -> Parts:
        # A lock, a handle or foreign code may refuse in any way.
        with contextlib.suppress(Exception):
            size = x.nbytes if isinstance(x, ARRAYS) else 0
            if self._objects <= _MAX_OBJECTS and size <= self._bytes_left and depth <= _MAX_DEPTH:
                found = parts(x)
                if self._items + len(found) <= _MAX_ITEMS:
                    self._bytes_left -= size
                    self._items += len(found)
                    return found
        self._complete = False
        return [type(x).__name__]


def parts_of(x: Any) -> Parts:
    if type(x) in (tuple, list, dict, set, frozenset) and len(x) > _MAX_ITEMS:
        raise ValueError("too long to copy")
    if type(x) in (tuple, list):
        return tuple(x)
    if type(x) is dict:
        return list(x.items())
    if isinstance(x, (set, frozenset)):
        if not all(type(item) in ATOMS for item in x):
            raise TypeError("the items have no order that every process agrees on")
        return sorted(x, key=ascii)
    if isinstance(x, (types.ModuleType, type, np.ufunc)):
        return [x.__name__]
    if isinstance(x, types.MethodType):
        return [x.__func__, x.__self__]
    if callable(x) and is_from_library(x):
        return [x.__module__.partition(".")[0], x.__name__]
    if "__wrapped__" in getattr(x, "__dict__", ()):  # Numba, functools.cache, another op
        return [x.__wrapped__]
    return [type(x).__call__ if callable(x) and _has_own_call(x) else None, *_state(x)]


def _has_own_call(x: Callable[..., object]) -> bool:
    return isinstance(type(x).__call__, types.FunctionType) and not is_from_library(type(x))


def is_from_library(x: object) -> bool:
    return is_importable(x) and is_installed(x.__module__)


def is_installed(module: str) -> bool:
    """Installed code counts by its name, so that an upgrade orphans no saved program."""
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return package in sys.stdlib_module_names or package == "torchferry" or "-packages" in file


def _state(x: object) -> Parts:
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
    if not isinstance(x, torch.Tensor):
        return np.asarray(x)
    with transforms.suspended():  # A version is made while a graph is traced.
        # The dtype keeps the bits of bfloat16 and float8, which to_numpy would widen.
        return np.asarray(to_numpy(x, dtype=dtypes.TO_NUMPY.get(x.dtype)))


def array_parts(x: np.ndarray | np.generic | torch.Tensor, read: bool) -> Parts:
    if isinstance(x, torch.Tensor):
        if type(x) not in (torch.Tensor, torch.nn.Parameter):
            raise TypeError("reading a subclass may be costly, or need other processes")
        if not read and not x.is_meta:
            return [tuple(x.shape), dtypes.TO_NUMPY[x.dtype].name, _Contents(x)]
    array = _as_array(x)
    if array.dtype.hasobject:
        return [array.shape, array.tolist()]
    return [array.shape, array.dtype.name, _Contents(x).text() if read else _Contents(x)]


def cells_of(function: types.FunctionType) -> dict[str, object]:
    cells = dict.fromkeys(function.__code__.co_freevars)
    for name, cell in zip(list(cells), function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            cells[name] = cell.cell_contents
    return cells

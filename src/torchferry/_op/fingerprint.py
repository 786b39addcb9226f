"""A digest that tells functions of one name apart, and is the same in every process.

Saved programs hold these digests. A change to what is hashed here would orphan them.
"""

import dis
import hashlib
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry._api import to_numpy

# Every definition pays for its digest, so large captured data is only described.
_MAX_OBJECTS = 2_000
_MAX_ITEMS = 100_000
_MAX_BYTES = 1 << 26
_MAX_DEPTH = 50

_ATOMS = (type(None), bool, int, float, complex, str, bytes, type(...), torch.dtype)
_ARRAYS = (np.ndarray, np.generic, torch.Tensor)
_COUNTED = ("CALL", "CALL_KW", "BUILD_LIST", "BUILD_TUPLE", "IS_OP", "CONTAINS_OP")


class Fingerprint(NamedTuple):
    digest: str
    complete: bool  # False if equal digests may hide a difference


def fingerprint(*values: Any) -> Fingerprint:
    """Digest `values`: for a function, its code and the values that the code refers to."""
    hasher = _Hasher()
    hasher.add(values, 0)
    return Fingerprint(hasher.state.hexdigest()[:16], hasher.complete)


def is_importable(x: Any) -> bool:
    """Whether the module and qualified name of `x` lead back to it."""
    found: Any = sys.modules.get(getattr(x, "__module__", None) or "")
    for name in getattr(x, "__qualname__", "<none>").split("."):
        found = getattr(found, name, None)
    return found is x


class _Hasher:
    def __init__(self) -> None:
        self.state = hashlib.sha256()
        self.complete = True
        self.ancestors: list[int] = []
        self.objects = self.items = self.bytes = 0

    def add(self, x: Any, depth: int) -> None:
        if type(x) in _ATOMS:
            self.state.update(f"{hex(x) if type(x) is int else ascii(x)};".encode())
        elif id(x) in self.ancestors:
            self.state.update(b"cycle;")
        else:
            self.objects += 1
            self.ancestors.append(id(x))
            self.state.update(b"(")
            for part in self._parts_within_limits(x, depth):
                self.add(part, depth + 1)
            self.state.update(b")")
            self.ancestors.pop()

    def _parts_within_limits(self, x: Any, depth: int) -> Any:
        try:
            size = x.nbytes if isinstance(x, _ARRAYS) else 0
            if self.objects <= _MAX_OBJECTS and self.bytes + size <= _MAX_BYTES:
                parts = _parts(x)
                if depth <= _MAX_DEPTH and self.items + len(parts) <= _MAX_ITEMS:
                    self.bytes += size
                    self.items += len(parts)
                    return parts
        except Exception:  # a lock, a handle, or foreign code that refuses in its own way
            pass
        self.complete = False
        return [type(x).__name__]


def _parts(x: Any) -> Any:
    if type(x) in (tuple, list):
        return x
    if type(x) is dict:
        return list(x.items())
    if isinstance(x, (set, frozenset)):
        if not all(type(item) in _ATOMS for item in x):
            raise TypeError("the items have no order that every process agrees on")
        return sorted(x, key=ascii)
    if isinstance(x, (types.ModuleType, type, np.ufunc)):
        return [x.__name__]
    if isinstance(x, types.CodeType):
        return list(_instructions(x))
    if isinstance(x, types.MethodType):
        return [x.__func__, x.__self__]
    if callable(x) and _is_from_library(x):
        return [x.__module__.partition(".")[0], x.__name__]
    if isinstance(x, types.FunctionType):
        return [x.__code__, x.__defaults__, x.__kwdefaults__, *_referents(x)]
    if isinstance(x, _ARRAYS):
        return _array_parts(x)
    if "__wrapped__" in getattr(x, "__dict__", ()):  # Numba, functools.cache, another op
        return [x.__wrapped__]
    return [type(x).__call__ if callable(x) and _has_own_call(x) else None, *_state(x)]


def _has_own_call(x: Any) -> bool:
    return isinstance(type(x).__call__, types.FunctionType) and not _is_from_library(type(x))


def _is_from_library(x: Any) -> bool:
    """Installed code counts by its name, so that an upgrade orphans no saved program."""
    if not is_importable(x):
        return False
    package = x.__module__.partition(".")[0]
    file = getattr(sys.modules[x.__module__], "__file__", None) or ""
    return package in sys.stdlib_module_names or package == "torchferry" or "-packages" in file


def _state(x: Any) -> list[Any]:
    if isinstance(x, torch.nn.Module):
        # Training changes the parameters, but not which module this is.
        machinery = vars(torch.nn.Module())
        own = {name: value for name, value in vars(x).items() if name not in machinery}
        return [type(x), own, dict(x.named_buffers(recurse=False)), dict(x.named_children())]
    reduced = x.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _array_parts(x: Any) -> list[Any]:
    if isinstance(x, torch.Tensor) and type(x) not in (torch.Tensor, torch.nn.Parameter):
        raise TypeError("reading a subclass may be costly, or need other processes")
    array = np.asarray(to_numpy(x) if isinstance(x, torch.Tensor) else x)
    if array.dtype.hasobject:
        return [array.shape, array.tolist()]
    return [array.shape, array.dtype.name, hashlib.sha256(array.tobytes()).hexdigest()]


def _referents(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # assigned after the function was defined
            yield None
    for name in sorted(set(_global_names(function.__code__))):
        yield function.__globals__.get(name)


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _instructions(code: types.CodeType) -> Iterator[Any]:
    """What the code does, without its position and what Python versions spell differently."""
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

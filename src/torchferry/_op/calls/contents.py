"""What a value holds at one time, part by part, so that a later change can be named."""

import array
import collections
import copy
import dataclasses
import functools
import mmap
import numbers
import sys
import types
import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry._api import to_numpy
from torchferry._containers import is_subclass
from torchferry._errors import Refusal
from torchferry._op.calls import checksums
from torchferry._op.version.walk import is_installed
from torchferry._rules import transforms

SCALARS = (numbers.Number, np.bool_, str, bytes, type(None))
UNBOUND = object()

_EXACT_SCALARS = frozenset({bool, int, float, complex, str, bytes, type(None)})
# The objects of these packages, such as a logger or a compiled function, count by identity.
_OPAQUE = frozenset(
    {*sys.stdlib_module_names, "jax", "jaxlib", "numba", "pymc", "pytensor", "torchferry"}
    - {"__main__", "argparse", "collections"}
)
# The methods that code runs without naming them.
_OPERATORS = ("__call__", "__getitem__", "__iter__", "__array__", "__matmul__", "__rmatmul__")
# A dict of more numbers than this is a table, and is copied in one step.
_LONG = 64


class Key(NamedTuple):
    """A subscript."""

    value: object


Path = tuple[str | Key, ...]
# By the way to each part, something that compares equal for as long as that part is unchanged.
Contents = dict[Path, object]
_Parts = Iterable[tuple[str | Key, object]]


def spelled(path: Path) -> str:
    return "".join(f"[{s.value!r}]" if isinstance(s, Key) else f".{s}" for s in path)


def differences(old: Contents, new: Contents) -> list[Path]:
    """The parts of `old` that `new` has changed or lacks. A further one is a cache's."""
    return [] if old == new else [path for path, fact in old.items() if fact != new.get(path)]


def package_of(x: object) -> str:
    return str(getattr(x, "__module__", None) or "").partition(".")[0]


def is_own(x: object, package: str | None) -> bool:
    """Whether the function or class `x` is from `package`, or from any module of the user's."""
    if package_of(x) == package:
        return True
    module = str(getattr(x, "__module__", None))
    return module in sys.modules and not (is_installed(module) or is_installed(package_of(x)))


def is_array(x: object) -> bool:
    return isinstance(x, (np.ndarray, torch.Tensor)) or hasattr(type(x), "__array_namespace__")


def is_constant(x: np.ndarray) -> bool:
    """Whether `x` is read-only, and so is all that it is a view of."""
    owner: object = x
    while isinstance(owner, np.ndarray) and not owner.flags.writeable:
        owner = owner.base
    is_buffer = isinstance(owner, (bytes, mmap.mmap)) and memoryview(owner).readonly
    return owner is None or is_buffer


def attribute(x: object, name: str) -> object:
    """An attribute or UNBOUND, without running any property."""
    own = vars(x) if type(x).__dictoffset__ else {}
    found = own[name] if name in own else getattr(type(x), name, UNBOUND)
    try:
        if isinstance(x, types.CellType) or isinstance(found, types.MemberDescriptorType):
            return getattr(x, name)
        if found is UNBOUND and isinstance(x, torch.nn.Module):
            return torch.nn.Module.__getattr__(x, name)
    except (AttributeError, ValueError):
        return UNBOUND
    if isinstance(x, tuple) and name in getattr(x, "_fields", ()):
        return getattr(x, name)
    return found


class _Itself:
    """Equal to that of the same object, or of an equal array."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Itself):
            return False
        a, b = self._value, other._value
        are_arrays = type(a) is type(b) and is_array(a) and not isinstance(a, torch.Tensor)
        return a is b or (are_arrays and a.shape == b.shape and bool((a == b).all()))


class Scope:
    """Which parts of a value some code may read.

    Of an object from the code's own `package` or another module of the user's, those are the
    attributes among `names`. Of any other object they are all. Those among `assigned` are the
    code's own to change.
    """

    def __init__(self, package: str | None, names: set[str], assigned: set[str]) -> None:
        self._package, self._names, self._assigned = package, names, assigned
        self._classes: weakref.WeakKeyDictionary[type, tuple[list[str], set[str] | None]]
        self._classes = weakref.WeakKeyDictionary()

    def contents(self, value: object, known: dict[int, tuple[object, object]]) -> Contents:
        """The contents of `value`. `known` has the arrays that were read just now, by their ids."""
        if type(value) in _EXACT_SCALARS and value == value:
            return {(): (value,)}
        found: Contents = {}
        seen: dict[int, tuple[object, Path]] = {}
        pending: collections.deque[tuple[Path, Any]] = collections.deque([((), value)])
        while pending:
            path, x = pending.popleft()
            if isinstance(x, SCALARS):
                found[path] = (x,) if x == x else ("not", "a number")
            elif is_array(x) and not (isinstance(x, np.ndarray) and x.dtype.hasobject):
                if id(x) not in known:
                    known[id(x)] = x, _of_array(x)
                found[path] = known[id(x)][1]
            elif id(x) in seen:
                found[path] = "the same as", seen[id(x)][1]
            else:
                found[path], parts = self._opened(x, path)
                pending += [((*path, step), part) for step, part in parts]
                if parts:
                    seen[id(x)] = x, path
        return found

    def _opened(self, x: Any, path: Path) -> tuple[object, _Parts]:
        """What there is to compare of `x` itself, and its parts."""
        cls: Any = type(x)
        # Code fills its private attributes and tables as it runs.
        is_private = any(isinstance(step, str) and step.startswith("_") for step in path)
        if isinstance(x, (list, tuple, collections.deque, np.ndarray)):
            items = x.ravel().tolist() if isinstance(x, np.ndarray) else x
            if _EXACT_SCALARS.issuperset(map(type, items)):
                return (cls, tuple(items)), ()
            return (cls, len(items)), [(Key(i), item) for i, item in enumerate(items)]
        if isinstance(x, dict):
            if len(x) > _LONG and not is_private and _are_scalars(x):
                return (cls, dict(x)), ()
            entries = {k: v for k, v in list(dict.items(x)) if k not in self._assigned}
            names = None if is_private else {k for k in entries if isinstance(k, str)}
            return (cls, names), [(Key(k), v) for k, v in entries.items()]
        if isinstance(x, (set, bytearray, array.array)):
            return (cls, None if is_private else copy.copy(x)), ()
        if isinstance(x, functools.partial):
            return (cls, None), [("func", x.func), ("args", x.args), ("keywords", x.keywords)]
        if isinstance(x, (types.MethodType, types.BuiltinMethodType)):
            return (cls, getattr(x, "__func__", x.__name__)), [("__self__", x.__self__)]
        if is_subclass(cls, "pandas", "DataFrame", "Series"):
            columns = x.items() if x.ndim == 2 else [(x.name, x)]
            return (cls, x.shape), [(Key(k), c.to_numpy()) for k, c in columns]
        is_open = isinstance(x, types.SimpleNamespace) or package_of(cls) not in _OPAQUE
        if not is_open or isinstance(x, (type, types.ModuleType, np.ufunc)):
            return _Itself(x), ()
        # A class with a __new__ of its own may keep data outside its attributes, as in C.
        is_whole = cls.__new__ is object.__new__ or cls is types.SimpleNamespace
        parts = [(k, v) for k, v in self._attributes(x) if v is not None or k[:1] != "_"]
        return (cls, None) if is_whole else _Itself(x), parts

    def _attributes(self, x: object) -> list[tuple[str, object]]:
        if (known := self._classes.get(cls := type(x))) is None:
            known = self._classes[cls] = self._of_class(cls)
        inherited, wanted = known
        found = {name: attribute(x, name) for name in inherited}
        found |= vars(x) if cls.__dictoffset__ else {}
        if isinstance(x, torch.nn.Module):
            found = {k: v for k, v in found.items() if k not in _module_internals()}
            for members in (x.named_parameters, x.named_buffers):
                found.update(members(recurse=False))
            found.update(x.named_children())
        return [
            (name, value)
            for name, value in found.items()
            if (wanted is None or name in wanted)
            and not (name in self._assigned or name[:2] == "__" or value is UNBOUND)
        ]

    def _of_class(self, cls: type) -> tuple[list[str], set[str] | None]:
        """The attributes that are not in an instance's dict, and those that count, if not all."""
        members = {k: v for base in reversed(cls.__mro__) for k, v in vars(base).items()}
        is_read = is_own(cls, self._package)
        inherited = [
            name
            for name, member in members.items()
            if isinstance(member, types.MemberDescriptorType)
            or (is_read and name[:1] != "_" and not hasattr(type(member), "__get__"))
        ]
        if not is_read or dataclasses.is_dataclass(cls) or self._names & {"vars", "__dict__"}:
            return inherited, None
        wanted, pending = set(), [*self._names, *_OPERATORS]
        while pending:
            if (name := pending.pop()) not in wanted:
                wanted.add(name)
                method = function_behind(members.get(name))
                pending += _names_in(method.__code__) if hasattr(method, "__code__") else ()
        return inherited, wanted


def function_behind(member: Any) -> Any:
    """The function that a property runs. Any other member is itself."""
    if isinstance(member, functools.cached_property):
        return member.func
    return member.fget if isinstance(member, property) else member


def _names_in(code: types.CodeType) -> list[str]:
    inner = [c for c in code.co_consts if isinstance(c, types.CodeType)]
    return [*code.co_names, *[name for part in inner for name in _names_in(part)]]


@functools.cache
def _module_internals() -> frozenset[str]:
    return frozenset(vars(torch.nn.Module())) - {"training"}


def _are_scalars(table: Mapping[Hashable, object]) -> bool:
    return _EXACT_SCALARS.issuperset(map(type, table.values()))


def _of_array(x: Any) -> object:
    if isinstance(x, torch.Tensor):
        return _of_tensor(x)
    if not isinstance(x, np.ndarray) or is_constant(x):
        return _Itself(x)
    mask = np.ma.getmaskarray(x) if is_subclass(type(x), "numpy.ma", "MaskedArray") else None
    return checksums.of_array(np.asarray(x)), mask is not None and checksums.of_array(mask)


def _of_tensor(tensor: torch.Tensor) -> object:
    try:
        with transforms.suspended():
            plain = transforms.plain_values(tensor).detach()
            is_sparse = plain.layout != torch.strided
            parts = [plain]
            if is_sparse:
                plain = plain.to_sparse_coo().coalesce()
                parts = [plain.indices(), plain.values()]
            return tensor.shape, *map(checksums.of_array, to_numpy(parts))
    except (Refusal, TypeError, ValueError, RuntimeError):  # It has no values, as under vmap.
        return _Itself(tensor)

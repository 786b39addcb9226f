"""The default version of an op: a digest of its function, and of the values that it refers to.

Saved programs hold these digests. A change to what is hashed here would orphan them.
"""

import functools
import types
from collections.abc import Iterator, Sequence

from torchferry._op.version import format1, source
from torchferry._op.version.walk import (
    ARRAYS,
    ATOMS,
    Digest,
    Parts,
    Walk,
    array_parts,
    cells_of,
    is_from_library,
    is_installed,
    parts_of,
)

# Beyond this, an array counts only by its type.
_MAX_BYTES = 1 << 30
# How much of the arrays is read when an op is defined. The rest waits until it is needed.
_BYTES_READ_AT_ONCE = 1 << 20


class Snapshot:
    """The data that some values hold now, from which a digest can be made later.

    A function may fill a cache or draw from a generator as it runs. That must not change its
    version, so data counts as it was when the op was defined.
    """

    def __init__(self, *values: object) -> None:
        self._values = values
        # Each entry keeps its object alive, so that no other can take its id.
        self._data: dict[int, tuple[object, Parts]] = {}
        self._bytes_left = _BYTES_READ_AT_ONCE
        parts = functools.partial(format1.parts, self._remember)
        self._format_1 = Walk(values, parts, format1.MAX_BYTES)
        self._ids_in_format_1 = set(self._data)
        # The names that the code assigns, and what each function's or class's names stood for.
        self._assigned: set[str] = set()
        self._bindings: dict[object, dict[str, object]] = {}
        self.extend()

    def extend(self) -> None:
        """Add the data that was out of reach so far, such as a global defined below the op."""
        Walk(self._values, self._visit, _MAX_BYTES)

    def digest(self, *options: object) -> Digest:
        """The digest of format 2. A name that the code never assigns counts as it is bound now."""
        parts = functools.partial(self._parts, True)
        return Walk((*self._values, *options), parts, _MAX_BYTES).digest()

    def earlier_digests(self, *options: object) -> Iterator[Digest]:
        """The digests that earlier releases would give."""
        yield self._format_1.digest()
        # Release 0.2 read what format 1 does not reach, such as a module's cache, when it saved.
        parts = functools.partial(self._parts, False)
        yield Walk((*self._values, *options), parts, _MAX_BYTES).digest()

    def _visit(self, x: object) -> Parts:
        if _is_users_class(x):
            assert isinstance(x, type)
            self._bindings.setdefault(x, dict(vars(x)))
            return [*x.__bases__, *_members(x, dict(vars(x)))]
        if isinstance(x, types.FunctionType) and not is_from_library(x):
            self._assigned |= source.assigned_names(x.__code__)
            referents = _referents(x, source.references(x.__code__, x.__code__.co_freevars))
            known = self._bindings.get(x, {})
            self._bindings[x] = referents | {k: v for k, v in known.items() if v is not None}
            return [x.__defaults__, x.__kwdefaults__, *referents.values()]
        return self._data[id(x)][1] if id(x) in self._data else self._remember(x)

    def _parts(self, is_extended: bool, x: object) -> Parts:
        if _is_users_class(x):
            assert isinstance(x, type)
            names = self._as_at_first(x, dict(vars(x))) if is_extended else dict(vars(x))
            return [x.__name__, *x.__bases__, *_members(x, names)]
        if isinstance(x, types.FunctionType) and not is_from_library(x):
            text, references = source.meaning(x)
            names = _referents(x, references)
            names = self._as_at_first(x, names) if is_extended else names
            return [text, x.__defaults__, x.__kwdefaults__, *names.values()]
        if id(x) in (self._data if is_extended else self._ids_in_format_1):
            return self._data[id(x)][1]
        if not isinstance(x, ARRAYS):
            return parts_of(x)
        return self._remember(x) if is_extended else array_parts(x, read=False)

    def _as_at_first(self, owner: object, names: dict[str, object]) -> dict[str, object]:
        """`names`, with their first values for those that the code assigns. They are caches."""
        first = self._bindings.get(owner, names)
        return {
            name: first.get(name, value) if name.rpartition(".")[2] in self._assigned else value
            for name, value in names.items()
        }

    def _remember(self, x: object) -> Parts:
        if isinstance(x, ARRAYS):
            self._bytes_left -= (size := x.nbytes)
            parts = array_parts(x, read=self._bytes_left >= 0)
            if self._bytes_left < 0:
                self._bytes_left += size
        else:
            parts = parts_of(x)
        self._data[id(x)] = x, parts
        return parts


def _is_users_class(x: object) -> bool:
    return isinstance(x, type) and not is_installed(x.__module__)


def _referents(
    function: types.FunctionType, references: Sequence[tuple[str, ...]]
) -> dict[str, object]:
    """The values of dotted names, followed through the user's own modules."""
    cells = cells_of(function)
    found = {}
    for name, *attributes in references:
        value = cells[name] if name in cells else function.__globals__.get(name)
        while attributes and isinstance(value, types.ModuleType):
            if is_installed(value.__name__):
                break
            name, value = f"{name}.{attributes[0]}", getattr(value, attributes.pop(0), None)
        found[name] = value
    return found


def _members(cls: type, names: dict[str, object]) -> Iterator[object]:
    """The methods and constants that the body of a class defines."""
    for name, member in sorted(names.items()):
        if name.startswith("__") and name not in ("__init__", "__call__", "__getitem__"):
            continue
        member = member.fget if isinstance(member, property) else member
        member = getattr(member, "__wrapped__", member)
        if isinstance(member, types.FunctionType):
            # Methods that dataclasses and the like add differ between versions of Python.
            filename = member.__code__.co_filename
            if member.__module__ == cls.__module__ and (name[:2] != "__" or filename[0] != "<"):
                yield from (name, member)
        elif type(member) in ATOMS and not name.startswith("_"):
            yield from (name, member)

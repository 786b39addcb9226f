"""Refuses a derivative if a variable that it reads has been rebound since the forward pass.

The value would come from one number and the gradient from another. The variables are found in the
bytecode: globals, closure variables and ``self``, with their attributes and constant keys. One
that the code itself assigns is a counter or a cache.
"""

import functools
import numbers
import re
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry._op.calls.call import RECEIVER, Call, takes_self
from torchferry._op.calls.definition import Definition
from torchferry._op.version.source import assigned_names, instructions

_LIBRARIES = ("builtins", "math", "numpy", "scipy", "torch", "torchferry")
_SCALARS = (numbers.Number, np.bool_, str, type(None))
_WATCHED = (*_SCALARS, tuple, list, types.FunctionType, np.ufunc)
# An object on which the code calls one of these methods is a log or a cache.
_FILLING = ("append", "extend", "insert", "update", "setdefault", "pop", "clear")
_UNBOUND = object()


class _Key(NamedTuple):
    """A constant subscript."""

    value: object


class Variable(NamedTuple):
    name: str
    # A namespace, a cell or an instance. None stands for the instance of a call of a method.
    root: object
    path: tuple[str | _Key, ...]

    @property
    def identity(self) -> tuple[object, ...]:
        return id(self.root), *self.path

    def is_among(self, assigned: set[str]) -> bool:
        """Whether the variable, or an object on the way to it, has one of these names."""
        return not assigned.isdisjoint(re.findall(r"\w+", self.name))

    def read(self, receiver: object) -> object:
        """The value, without running any property."""
        x: Any = receiver if self.root is None else self.root
        for step in self.path:
            if isinstance(x, _SCALARS) or _is_array(x):
                break  # The rest is a method or an element of it.
            x = _item(x, step.value) if isinstance(step, _Key) else _attribute(x, step)
        return x


def _is_array(x: object) -> bool:
    return isinstance(x, (np.ndarray, torch.Tensor)) or hasattr(type(x), "__array_namespace__")


def _item(x: object, key: Any) -> object:
    if isinstance(x, dict):
        return dict.get(x, key, _UNBOUND)
    is_inside = isinstance(x, (list, tuple)) and type(key) is int and -len(x) <= key < len(x)
    return x[key] if is_inside else _UNBOUND  # type: ignore[index]


def _attribute(x: object, name: str) -> object:
    own = vars(x) if type(x).__dictoffset__ else {}
    found = own[name] if name in own else getattr(type(x), name, _UNBOUND)
    if isinstance(x, types.CellType) or isinstance(found, types.MemberDescriptorType):
        try:
            return getattr(x, name)
        except (AttributeError, ValueError):
            return _UNBOUND
    if isinstance(x, tuple) and name in getattr(x, "_fields", ()):
        return getattr(x, name)
    return found


class Reading(NamedTuple):
    """Some variables and their values at one time."""

    variables: Sequence[Variable]
    values: Sequence[object]

    def check(self, call: Call) -> None:
        """Raise if any has another value now."""
        self.check_for(call.definition.name, _receiver(call))

    def check_for(self, name: str, receiver: object = None) -> None:
        """As `check`, for the op `name`."""
        for variable, old in zip(self.variables, self.values, strict=True):
            is_watched = isinstance(old, _WATCHED) or _is_array(old)
            if is_watched and not _is_same(old, variable.read(receiver)):
                raise RuntimeError(
                    f"{name}: the variable {variable.name} has been given another "
                    "value since the forward pass, so the derivative would not match the output. "
                    "Pass it as an argument of the op, or change it after the backward pass."
                )


def _is_same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if isinstance(old, _SCALARS) and isinstance(new, _SCALARS):
        return bool(old == new or (old != old and new != new))
    if type(old) is not type(new):
        return False
    if isinstance(old, (tuple, list)):
        return len(old) == len(new) and all(map(_is_same, old, new))
    if isinstance(old, torch.Tensor):
        return old.device == new.device and torch.equal(old, new)
    return _is_array(old) and np.array_equal(old, new)


def read(call: Call, runs_again: bool = False) -> Reading | None:
    """The variables that the function of `call` reads, and that its derivative will read too.

    That is all of them if the function `runs_again`, as it does for finite differences.
    """
    return read_for(call.definition, _receiver(call), runs_again)


def read_for(
    definition: Definition, receiver: object = None, runs_again: bool = False
) -> Reading | None:
    """As `read`, for a call of `definition`."""
    if definition.variables is None:
        definition.variables = _find(definition, receiver)
    variables = definition.variables[runs_again or definition.finite_differences]
    if not variables:
        return None
    return Reading(variables, [variable.read(receiver) for variable in variables])


def _receiver(call: Call) -> object:
    for key, layout in call.kwargs[1:]:
        if key == RECEIVER:
            return call.objects[layout[1]]
    return None


def _find(definition: Definition, receiver: object) -> tuple[list[Variable], list[Variable]]:
    """The variables that the function shares with a rule, and all those of the function."""
    # A function of ours names the user's, if its rules run that again.
    rerun = getattr(definition.function, "rerun_function", None) if definition.is_built_in else None
    if definition.is_built_in and rerun is None:
        return [], []
    function, rules = _Scan(receiver), _Scan(receiver)
    function.visit(definition.function if rerun is None else rerun)
    rules.visit(definition.vjp)
    rules.visit(definition.jvp)
    assigned = function.assigned | rules.assigned
    own = [variable for variable in function.found.values() if not variable.is_among(assigned)]
    return [variable for variable in own if rerun is not None or rules.reads(variable)], own


class _Scan:
    """Collects the variables of a function, and of the helpers and ops that it names."""

    def __init__(self, receiver: object) -> None:
        self.found: dict[tuple[object, ...], Variable] = {}
        self.assigned: set[str] = set()
        self._receiver = receiver
        self._visited: set[tuple[int, int]] = set()
        self._package: str | None = None

    def reads(self, variable: Variable) -> bool:
        """Whether the code reads `variable`, a part of it, or the object that has it."""
        theirs = variable.identity
        return any(own[: len(theirs)] == theirs[: len(own)] for own in self.found)

    def visit(self, function: object, instance: object = None) -> None:
        if isinstance(definition := _attribute(function, "_definition"), Definition):
            self.visit(definition.function, instance)
        elif isinstance(function, functools.partial):
            self.visit(function.func)
        elif isinstance(function, types.MethodType):
            self.visit(function.__func__, function.__self__)
        elif isinstance(function, types.FunctionType):
            package = (function.__module__ or "").partition(".")[0]
            self._package = package if self._package is None else self._package
            key = id(function), id(instance)
            if package == self._package and key not in self._visited:
                self._visited.add(key)
                self._visit_code(function, instance)
        elif callable(function) and isinstance(type(function).__call__, types.FunctionType):
            self.visit(type(function).__call__, function)

    def _visit_code(self, function: types.FunctionType, instance: object) -> None:
        code = function.__code__
        if (function.__module__ or "").partition(".")[0] in _LIBRARIES:
            return
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        chains, keys = _chains(code)
        self.assigned |= assigned_names(code) | keys
        for is_global, name, *steps in chains:
            root: object
            if is_global:
                root, path = function.__globals__, (_Key(name), *steps)
            elif name in cells:
                root, path = cells[name], ("cell_contents", *steps)
            elif name == "self" and takes_self(function):
                root, path = None if instance is self._receiver else instance, tuple(steps)
            else:
                continue
            words = [f"[{s.value!r}]" if isinstance(s, _Key) else f".{s}" for s in steps]
            self._note(Variable(name + "".join(words), root, path))

    def _note(self, variable: Variable) -> None:
        first = variable._replace(path=variable.path[:1]).read(self._receiver)
        if isinstance(first, types.ModuleType) and first.__name__.partition(".")[0] in _LIBRARIES:
            return
        value = variable.read(self._receiver)
        if variable.path and variable.path[-1] in _FILLING:
            self.assigned.update(re.findall(r"\w+", variable.name)[-2:-1])
        elif value is not _UNBOUND:
            self.found[variable.identity] = variable
            holder = variable._replace(path=variable.path[:-1]).read(self._receiver)
            self.visit(value, holder if takes_self(_function_of(value)) else None)


def _function_of(x: Any) -> Callable[..., object]:
    definition = _attribute(x, "_definition")
    return definition.function if isinstance(definition, Definition) else x


def _chains(code: types.CodeType) -> tuple[list[list[Any]], set[str]]:
    """Each name that `code` loads, with the steps taken from it; and the items it assigns."""
    chains: list[list[Any]] = []
    chain: list[Any] = []
    assigned = set()
    key = None
    for instruction in (i for i in instructions(code) if i.opname != "EXTENDED_ARG"):
        name, value = instruction.opname, instruction.argval
        if name in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in name:
            last = value[-1] if isinstance(value, tuple) else value
            chains.append(chain := [name == "LOAD_GLOBAL", last])
        elif name in ("LOAD_ATTR", "LOAD_METHOD") and not key:
            chain.append(value)
        elif key and (name == "BINARY_SUBSCR" or instruction.argrepr == "[]"):
            chain.append(key)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT") and type(value) in (str, int) and not key:
            key = _Key(value)
            continue
        else:
            if key and chain and name in ("STORE_SUBSCR", "COPY"):
                if isinstance(key.value, str):
                    assigned.add(key.value)
                elif isinstance(chain[-1], str):
                    assigned.add(chain[-1])
            chain = []
        key = None
    return chains, assigned

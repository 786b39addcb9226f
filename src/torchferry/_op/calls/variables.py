"""The variables that a function reads, as its bytecode shows them.

They are globals, closure variables, imports, defaults and ``self``, with their attributes and
constant keys. One that the code itself assigns is a counter or a cache.
"""

import contextlib
import functools
import importlib.util
import inspect
import itertools
import re
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from torchferry._op.calls import contents
from torchferry._op.calls.call import parameters, takes_self
from torchferry._op.calls.contents import SCALARS, UNBOUND, Key, attribute, is_array, package_of
from torchferry._op.calls.definition import Definition
from torchferry._op.version.source import assigned_names, instructions

_LIBRARIES = ("builtins", "jax", "math", "numba", "numpy", "scipy", "torch", "torchferry")
# An object on which the code calls one of these methods is a log or a cache.
_FILLING = ("append", "extend", "insert", "update", "setdefault", "pop", "clear")


class Variable(NamedTuple):
    name: str
    # A namespace, a cell or an instance. None stands for the instance of a call of a method.
    root: object
    path: contents.Path
    default_of: str = ""  # the parameter, if the root is its default

    def overlaps(self, other: "Variable") -> bool:
        """Whether the two are one variable, or one is a part of the other."""
        steps = zip(self.path, other.path, strict=False)
        return self.root is other.root and all(a == b for a, b in steps)

    def read(self, receiver: object) -> object:
        """The value, without running any property."""
        x: Any = receiver if self.root is None else self.root
        for step in self.path:
            if type(x) is not dict and (isinstance(x, SCALARS) or is_array(x)):
                break  # The rest is a method or an element of it.
            x = _item(x, step.value) if isinstance(step, Key) else attribute(x, step)
        return x


class _Chain(NamedTuple):
    """A name in the code, and the steps that the code takes from it."""

    start: Variable
    steps: contents.Path

    @property
    def variable(self) -> Variable:
        name, root, path, default_of = self.start
        name = f"the variable {name}{contents.spelled(self.steps)}"
        return Variable(name, root, (*path, *self.steps), default_of)

    @property
    def holder(self) -> "_Chain":
        return self._replace(steps=self.steps[:-1])

    @property
    def words(self) -> list[str]:
        return re.findall(r"\w+", self.start.name + contents.spelled(self.steps))


def _item(x: object, key: Any) -> object:
    if isinstance(x, dict):
        return dict.get(x, key, UNBOUND)
    is_inside = isinstance(x, (list, tuple)) and type(key) is int and -len(x) <= key < len(x)
    return x[key] if is_inside else UNBOUND  # type: ignore[index]


def is_code(x: object) -> bool:
    """Whether `x` is a function, a class or an op, and so holds no data."""
    is_op = isinstance(attribute(x, "_definition"), Definition)
    return is_op or isinstance(x, (types.FunctionType, np.ufunc, type, types.ModuleType))


class Scan:
    """Collects the variables of a function, and of the helpers and ops that it names."""

    def __init__(self, receiver: object) -> None:
        self.assigned: set[str] = set()
        self.names: set[str] = set()
        self.package: str | None = None
        self._found: dict[tuple[object, ...], _Chain] = {}
        self._receiver = receiver
        self._visited: set[tuple[int, int]] = set()

    def variables(self, assigned: set[str]) -> list[Variable]:
        """Those that have none of these names, and lie in no object that has."""
        return [c.variable for c in self._found.values() if assigned.isdisjoint(c.words)]

    def scope(self, assigned: set[str]) -> contents.Scope:
        return contents.Scope(self.package, self.names, assigned)

    def visit(self, function: object, instance: Variable | None = None) -> None:
        """`instance` is the variable that `self` stands for, if that is not the receiver."""
        if isinstance(definition := attribute(function, "_definition"), Definition):
            self.visit(definition.function, instance)
        elif isinstance(function, functools.partial):
            self.visit(function.func)
            bound: dict[object, object] = dict(enumerate(function.args))
            bound.update(function.keywords)
            for key in bound:
                self._note(_Chain(Variable(f"{key} of a partial", bound, (Key(key),)), ()))
        elif isinstance(function, types.MethodType):
            self._visit_method(function.__func__, function.__self__)
        elif isinstance(function, types.BuiltinMethodType):
            self._visit_method(None, function.__self__)
        elif isinstance(function, types.FunctionType):
            self._visit_function(function, instance)
        elif callable(function) and not isinstance(function, type):
            self._visit_method(type(function).__call__, function, instance)
            self.visit(vars(function).get("__wrapped__") if hasattr(function, "__dict__") else None)

    def _visit_method(self, method: object, owner: object, place: Variable | None = None) -> None:
        instance = place or Variable("self", owner, ())
        if isinstance(method, types.FunctionType):
            self._visit_function(method, instance)
        is_data = not (owner is None or is_code(owner))
        if is_data and place is None and not self._is_own(method):
            self._keep(_Chain(instance, ()))

    def _is_own(self, function: object) -> bool:
        """Whether the scan reads the code of `function`."""
        if not isinstance(function, types.FunctionType):
            return False
        # The module of a decorator's wrapper is that of the function in it, and its globals differ.
        home = str(function.__globals__.get("__name__")).partition(".")[0]
        return contents.is_own(function, self.package) and home not in _LIBRARIES

    def _visit_function(self, function: types.FunctionType, instance: Variable | None) -> None:
        if self.package is None and package_of(function) not in _LIBRARIES:
            self.package = package_of(function)
        key = id(function), id(instance and instance.read(self._receiver))
        if key in self._visited:
            return
        self._visited.add(key)
        if self._is_own(function):
            self._visit_code(function, instance)
        else:
            self.visit(vars(function).get("__wrapped__"), instance)

    def _visit_code(self, function: types.FunctionType, instance: Variable | None) -> None:
        code = function.__code__
        local = {
            name: Variable(name, cell, ("cell_contents",))
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        }
        for name, parameter in parameters(function).items():
            default = parameter.default
            if default is not inspect.Parameter.empty and not isinstance(default, SCALARS):
                local[name] = Variable(name, default, (), default_of=name)
        package = function.__globals__.get("__package__")
        for name, (module, *path) in _imports(code).items():
            with contextlib.suppress(ImportError, KeyError):  # That import has not run.
                full_name = importlib.util.resolve_name(module, package)
                local[name] = Variable(name, sys.modules[full_name], tuple(path))
        if takes_self(function):
            local["self"] = (instance or Variable("", None, ()))._replace(name="self")
        chains, names, assigned, stores = _uses(code)
        self.names |= names
        self.assigned |= assigned
        for place, is_global, name, *steps in chains:
            start = Variable(name, function.__globals__, (Key(name),)) if is_global else None
            if start := start or local.get(name):
                chain = _Chain(start, tuple(steps))
                if place in stores and isinstance(self._read(chain), dict):
                    self.assigned.add(chain.words[-1])
                else:
                    self._note(chain)

    def _read(self, chain: _Chain) -> object:
        return chain.variable.read(self._receiver)

    def _note(self, chain: _Chain) -> None:
        first = self._read(chain._replace(steps=()))
        if isinstance(first, types.ModuleType) and first.__name__.partition(".")[0] in _LIBRARIES:
            return
        if chain.steps and chain.steps[-1] in _FILLING:
            self.assigned.update(chain.words[-2:-1])
            return
        value, holder = self._read(chain), self._read(chain.holder)
        is_instance = bool(chain.steps) and not (is_code(holder) or is_array(holder))
        name = chain.steps[-1] if is_instance else None
        is_member = isinstance(name, str) and hasattr(type(holder), name)
        if is_member and hasattr(type(value), "__get__"):
            method = _function_of(contents.function_behind(value))
            if isinstance(method, types.FunctionType):
                self._visit_function(method, chain.holder.variable)
            if not self._is_own(method):  # It may read any part of its object.
                self._note(chain.holder)
        elif value is not UNBOUND:
            self._keep(chain)
            is_callable_object = callable(value) and not is_code(value)
            self.visit(value, chain.variable if is_callable_object else None)
        elif is_instance and not isinstance(holder, dict):  # such as a column of a table
            self._note(chain.holder)

    def _keep(self, chain: _Chain) -> None:
        self._found.setdefault((id(chain.start.root), *chain.variable.path), chain)


def _function_of(x: Any) -> Callable[..., object]:
    definition = attribute(x, "_definition")
    return definition.function if isinstance(definition, Definition) else x


@functools.lru_cache(maxsize=1024)
def _imports(code: types.CodeType) -> dict[str, tuple[str, ...]]:
    """For each name that an import within `code` binds: the module, and any name taken from it."""
    found: dict[str, tuple[str, ...]] = {}
    steps = [i for i in instructions(code) if i.opname != "EXTENDED_ARG"]
    module, is_from = "", False
    for index, (step, store) in enumerate(itertools.pairwise(steps)):
        if step.opname == "IMPORT_NAME":
            level, names = steps[index - 2].argval, steps[index - 1].argval
            module, is_from = "." * level + step.argval, names is not None
        if step.opname.startswith("IMPORT_") and store.opname.startswith("STORE_"):
            name = store.argval[0] if isinstance(store.argval, tuple) else store.argval
            if step.opname == "IMPORT_NAME":
                found[name] = (module.partition(".")[0],)
            else:
                found[name] = (module, step.argval) if is_from else (module,)
    return found


class _Uses(NamedTuple):
    # For each name that is loaded: its place, whether it is global, itself, and the steps from it.
    chains: list[list[Any]]
    names: set[str]  # all names and strings
    assigned: set[str]  # names and constant keys
    stores: set[object]  # the place of each object whose items are assigned


@functools.lru_cache(maxsize=1024)
def _uses(code: types.CodeType) -> _Uses:
    chains: list[list[Any]] = []
    chain: list[Any] = []
    names = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    assigned = assigned_names(code)
    stores: set[object] = set()
    key = None
    for instruction in (i for i in instructions(code) if i.opname != "EXTENDED_ARG"):
        name, value = instruction.opname, instruction.argval
        if isinstance(value, str):
            names.add(value)
        place = instruction.positions and instruction.positions[::2]
        if name == "STORE_SUBSCR" and not key:
            stores.add(place)
        if name in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in name:
            last = value[-1] if isinstance(value, tuple) else value
            chains.append(chain := [place, name == "LOAD_GLOBAL", last])
        elif name in ("LOAD_ATTR", "LOAD_METHOD") and not key:
            chain.append(value)
        elif key and (name == "BINARY_SUBSCR" or instruction.argrepr == "[]"):
            chain.append(key)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT") and type(value) in (str, int) and not key:
            key = Key(value)
            continue
        else:
            if key and chain and name in ("STORE_SUBSCR", "COPY"):
                if isinstance(key.value, str):
                    assigned.add(key.value)
                elif isinstance(chain[-1], str):
                    assigned.add(chain[-1])
            chain = []
        key = None
    return _Uses(chains, names, assigned, stores)

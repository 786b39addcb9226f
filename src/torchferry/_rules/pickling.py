"""Pickles callables: by name where another process can import them, and otherwise by value."""

import contextvars
import copy
import functools
import pickle
import sys
import types
from typing import Any

import cloudpickle

from torchferry._compat import python

_is_in_cloudpickle = contextvars.ContextVar("is_in_cloudpickle", default=False)


def is_importable(x: object) -> bool:
    """Whether the module and qualified name of `x` lead back to it."""
    found: object = sys.modules.get(getattr(x, "__module__", None) or "")
    for name in getattr(x, "__qualname__", "<none>").split("."):
        found = getattr(found, name, None)
    return found is x


def has_shared_name(x: object) -> bool:
    """Whether another process finds `x` by its name. A worker has a __main__ of its own."""
    return is_importable(x) and x.__module__ != "__main__"


def portable(value: object) -> object:
    """What any pickler can store in place of `value`. It loads as `value`.

    A lambda, a closure or a function of __main__ is sent by value, and so is a partial of one.
    A class that returns this from ``__reduce__`` needs a ``__copy__`` of its own.
    """
    if _is_in_cloudpickle.get() or not _needs_cloudpickle(value):
        return _with_readable_annotations(value)
    return _Function(_with_readable_annotations(value))


def by_value(function: object) -> object:
    """As `portable`, for a callable that may hold a function with no name, as ``jax.jit``'s do."""
    return function if _is_in_cloudpickle.get() else _Function(_with_readable_annotations(function))


def portable_together(*values: object) -> tuple[object, ...]:
    """As `portable`, for a tuple. An object in it stays the one that a function in it refers to."""
    by_value = any(map(_needs_cloudpickle, values)) and not _is_in_cloudpickle.get()
    return (_Tuple if by_value else tuple)(map(_with_readable_annotations, values))


def _with_readable_annotations(x: object) -> object:
    is_by_value = isinstance(x, types.FunctionType) and not has_shared_name(x)
    return python.copy_function(x) if is_by_value else x  # type: ignore[arg-type]


def _needs_cloudpickle(x: object) -> bool:
    if isinstance(x, functools.partial):
        return any(map(_needs_cloudpickle, (x.func, *x.args, *x.keywords.values())))
    return isinstance(x, types.FunctionType) and not has_shared_name(x)


def _reduce_by_value(value: object) -> tuple[Any, ...]:
    # A function may refer to the object that holds it. One pickler must see the whole cycle.
    token = _is_in_cloudpickle.set(True)
    try:
        return pickle.loads, (cloudpickle.dumps(value),)
    finally:
        _is_in_cloudpickle.reset(token)


# copy.deepcopy uses an object's reduction too. It must share a function, as it does elsewhere.


class _Function:
    def __init__(self, function: object) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduce_by_value(self.function)

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        return copy.deepcopy(self.function, memo)


class _Tuple(tuple[object, ...]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _reduce_by_value(tuple(self))

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        return copy.deepcopy(tuple(self), memo)

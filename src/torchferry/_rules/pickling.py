"""Pickles callables: by name where another process can import them, and otherwise by value."""

import contextvars
import functools
import pickle
import sys
import types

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
    """
    return _by_value(_with_readable_annotations(value)) if _needs_cloudpickle(value) else value


def portable_together(*values: object) -> object:
    """As `portable`, for a tuple. An object in it stays the one that a function in it refers to."""
    if any(map(_needs_cloudpickle, values)):
        return _by_value(tuple(map(_with_readable_annotations, values)))
    return values


def _by_value(value: object) -> object:
    return value if _is_in_cloudpickle.get() else _ByValue(value)


def _with_readable_annotations(x: object) -> object:
    is_by_value = isinstance(x, types.FunctionType) and not has_shared_name(x)
    return python.copy_function(x) if is_by_value else x  # type: ignore[arg-type]


def _needs_cloudpickle(x: object) -> bool:
    if isinstance(x, functools.partial):
        return any(map(_needs_cloudpickle, (x.func, *x.args, *x.keywords.values())))
    return isinstance(x, types.FunctionType) and not has_shared_name(x)


class _ByValue:
    def __init__(self, value: object) -> None:
        self.value = value

    def __reduce__(self) -> tuple[object, ...]:
        # A function may refer to the object that holds it. One pickler must see the whole cycle.
        token = _is_in_cloudpickle.set(True)
        try:
            return pickle.loads, (cloudpickle.dumps(self.value),)
        finally:
            _is_in_cloudpickle.reset(token)

"""Pickles the functions of an op that no worker could import: lambdas, closures and rules."""

import functools
import importlib.util
import pickle
import threading
import types
from typing import Any

from torchferry._op.fingerprint import is_importable

_state = threading.local()


def can_pickle_by_value() -> bool:
    return importlib.util.find_spec("cloudpickle") is not None


def portable(value: Any) -> Any:
    """`value`, or a stand-in that unpickles as `value` even under the standard pickle."""
    if not isinstance(value, (types.FunctionType, functools.partial)) or getattr(
        _state, "inside", False
    ):
        return value
    if not can_pickle_by_value():
        if isinstance(value, functools.partial) or is_importable(value):
            return value
        raise pickle.PicklingError(
            f"A numpy_op uses {value.__qualname__}, which cannot be imported by that name. "
            "Define the op at the top level of a module, or install cloudpickle."
        )
    return _ByValue(value)


class _ByValue:
    def __init__(self, function: object) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        # A rule usually refers to its own op. One pickler must see the whole of that cycle.
        _state.inside = True
        try:
            return pickle.loads, (cloudpickle.dumps(self.function),)
        finally:
            _state.inside = False

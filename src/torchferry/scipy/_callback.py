"""The user's callback, shown iterates in the structure of x0."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from torchferry._errors import type_name
from torchferry.scipy._layout import Vector
from torchferry.scipy._variables import Variables


class Callback:
    """Gives every method both of SciPy's signatures, and a stop by StopIteration."""

    def __init__(
        self, callback: Callable[..., Any], variables: Variables, fun: Callable[[Vector], Any]
    ) -> None:
        if not callable(callback):
            raise TypeError(f"callback must be callable, but is a {type_name(callback)}.")
        self._callback, self._variables, self._fun = callback, variables, fun
        try:
            self._parameters = inspect.signature(callback).parameters
        except ValueError:  # a built-in, such as print
            self._parameters = inspect.signature(lambda xk: None).parameters
        self._wants_result = set(self._parameters) == {"intermediate_result"}
        self._count = 0
        self.stopped_at: OptimizeResult | None = None

    def for_method(self, method: Any) -> Callable[..., Any]:
        """The callback to give SciPy, which goes by its signature."""
        if self._wants_result and method != "TNC":
            return lambda intermediate_result: self._call(intermediate_result)
        # trust-constr adds its state, which a callback written for other methods has no room for.
        extras = 0 if len(self._parameters) == 1 and not self._has_varargs() else 1
        return lambda xk, *state: self._call(xk, *state[:extras])

    def _has_varargs(self) -> bool:
        return any(p.kind is p.VAR_POSITIONAL for p in self._parameters.values())

    def _call(self, iterate: Any, *state: OptimizeResult) -> Any:
        self._count += 1
        is_result = isinstance(iterate, OptimizeResult)
        x = np.array(iterate.x if is_result else iterate, np.float64)
        if self._wants_result and not is_result:
            iterate = OptimizeResult(fun=self._fun(x))
        try:
            with self._variables.showing(x) as shown:
                if self._wants_result:
                    return self._callback(intermediate_result=OptimizeResult(iterate, x=shown))
                return self._callback(shown, *(OptimizeResult(s, x=shown) for s in state))
        except StopIteration:
            self.stopped_at = OptimizeResult(x=x, fun=self._fun(x), nit=self._count)
            raise

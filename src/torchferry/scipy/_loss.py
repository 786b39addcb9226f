"""The loss of `minimize`, checked at the start, with the derivatives that a method takes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from torchferry.scipy import _checks, _handwritten
from torchferry.scipy._layout import Vector
from torchferry.scipy._methods import Method, has_second_derivative
from torchferry.scipy._objective import Objective
from torchferry.scipy._precision import FLOAT64_EPSILON, DifferencedHessian, RefinedLoss
from torchferry.scipy._variables import Variables, recording


class Loss:
    """A scalar function of the flat vector. `jac` has the meanings that it has in SciPy."""

    def __init__(
        self,
        fn: Callable[..., Any],
        x0: Any,
        variables: Variables,
        args: Any,
        start: Vector,
        jac: Any,
    ) -> None:
        self._fn, self._variables, self._start, self._jac = fn, variables, start, jac
        self._args = args if isinstance(args, tuple) else (args,)
        self.epsilon = variables.layout.epsilon
        if jac is True:
            self._split_pair()
        self._objective = Objective(self._scalar if callable(fn) else fn, x0, args=self._args)
        self._objective._vet(start, always_repeat=True)
        self._first = self._objective.fun(start)
        self._has_varied = False

    def _split_pair(self) -> None:
        """``jac=True`` promises the gradient beside the loss. If there is none, derive it."""
        fn = self._fn
        with recording():
            binding = self._variables.bind(self._start)
            with self._variables.using(binding):
                is_pair = isinstance(fn(binding.argument, *self._args), tuple)
        self._jac = (lambda *args: fn(*args)[1]) if is_pair else None
        self._fn = (lambda *args: fn(*args)[0]) if is_pair else fn

    def _scalar(self, x: Any, *args: Any) -> torch.Tensor:
        result = self._fn(x, *args)
        output = _checks.as_output(result)
        if output.numel() != 1:
            found = f"shape {tuple(result.shape)}" if hasattr(result, "shape") else "several values"
            raise ValueError(
                f"fn must return a real scalar, but returned {found}. Reduce it with .sum() or "
                ".mean(), or give an Objective to scipy.optimize.least_squares."
            )
        self.epsilon = max(self.epsilon, torch.finfo(output.dtype).eps)
        return output.reshape(()) if output.ndim else output

    def fun(self, x: Vector) -> float:
        """The loss at `x`."""
        value: float = self._objective.fun(x)
        self._has_varied |= bool(value != self._first)
        return value

    def check_varied(self) -> None:
        """Refuse a loss that was the same wherever a method without derivatives looked."""
        if self._has_varied:
            return
        if self._first == 0:  # A hinge loss is flat at its minimum. Ask autograd, which may raise.
            self._objective.jac(self._start)
            return
        raise ValueError(
            f"the result of fn does not depend on the parameters in x0: it was {self._first} at "
            "every point that the solver tried. Compute it from fn's argument, or start where it "
            "is not flat."
        )

    @property
    def is_differenced(self) -> bool:
        """Whether the caller asked for finite differences in place of the gradient."""
        return self._jac is False or isinstance(self._jac, str)

    def gradient(self, x: Vector) -> Vector:
        """The caller's gradient at `x`, or else autograd's."""
        if callable(self._jac):
            return _handwritten.gradient(self._jac, self._variables, self._args, x)
        return self._objective.jac(x)

    def callables(self, method: Method, hess: Any, hessp: Any) -> dict[str, Any]:
        """`fun`, `jac`, `hess` and `hessp` for SciPy."""
        if not method.gradient:
            return {"fun": self.fun}
        first_order = self._differenced() if self.is_differenced else self._exact()
        return {**first_order, **self._second_order(method, hess, hessp)}

    def default_options(self, method: Any) -> dict[str, Any]:
        """Options whose defaults in SciPy suit float64 alone."""
        if method == "TNC" and self.epsilon != FLOAT64_EPSILON:
            return {"accuracy": self.epsilon**0.5}  # its step for differences of the gradient
        return {}

    def _exact(self) -> dict[str, Any]:
        slope = self.gradient(self._start)
        _checks.check_finite(slope, self._variables, "the gradient at the start")
        if self.epsilon == FLOAT64_EPSILON:
            return {"fun": self.fun, "jac": self.gradient}
        return {"fun": RefinedLoss(self.fun, self.gradient, self.epsilon), "jac": True}

    def _differenced(self) -> dict[str, Any]:
        scheme = self._jac or "2-point"
        if scheme not in ("2-point", "3-point"):
            raise ValueError(
                f"jac={scheme!r} is not supported. Leave jac= out to get exact gradients, "
                'or pass "2-point" or "3-point".'
            )
        if self.epsilon == FLOAT64_EPSILON:
            return {"fun": self.fun, "jac": scheme}
        # SciPy sizes its steps by the dtype of the value. Those for float64 would be rounded away.
        return {"fun": lambda x: np.float32(self.fun(x)), "jac": scheme}

    def _second_order(self, method: Method, hess: Any, hessp: Any) -> dict[str, Any]:
        if isinstance(hess, str) and self.epsilon != FLOAT64_EPSILON:
            raise ValueError(
                f"hess={hess!r} takes steps that only float64 can resolve. "
                "Leave hess= out to get exact second derivatives."
            )
        if hess is not None or hessp is not None:
            problem = self._variables, self._args
            return {
                "hess": partial(_handwritten.matrix, hess, *problem) if callable(hess) else hess,
                "hessp": hessp and partial(_handwritten.hessian_product, hessp, *problem),
            }
        if not method.curvature:
            return {}
        source: Objective | DifferencedHessian = self._objective
        probe = self._start, np.ones_like(self._start)
        if callable(self._jac) or not has_second_derivative(lambda: source.hessp(*probe)):
            source = DifferencedHessian(self.gradient, self.epsilon)
        return {name: getattr(source, name) for name in method.curvature}

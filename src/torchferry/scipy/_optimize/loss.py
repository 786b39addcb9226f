"""The loss of `minimize`, checked at the start, with the derivatives that a method takes."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from scipy.optimize import HessianUpdateStrategy

from torchferry.scipy._optimize import checks, handwritten
from torchferry.scipy._optimize.derivatives import has_second_derivative
from torchferry.scipy._optimize.methods import Choice, Method
from torchferry.scipy._optimize.objective import Objective
from torchferry.scipy._optimize.packing import Vector
from torchferry.scipy._optimize.variables import Variables, recording

Jac: TypeAlias = Callable[..., object] | str | bool | None
Hess: TypeAlias = Callable[..., object] | str | HessianUpdateStrategy | None

FLOAT64_EPSILON = float(np.finfo(np.float64).eps)

# How many units in the last place the rounding errors of a loss may add up to.
_NOISE = 8


class Loss:
    """A scalar function of the flat vector. `jac` has the meanings that it has in SciPy."""

    def __init__(
        self,
        fn: Callable[..., Any],
        x0: object,
        variables: Variables,
        args: object,
        start: Vector,
        jac: Jac,
    ) -> None:
        self._fn, self._variables, self._start, self._jac = fn, variables, start, jac
        self._args = args if isinstance(args, tuple) else (args,)
        self.epsilon = variables.packing.epsilon
        if jac is True:
            self._split_pair()
        self._objective = Objective(self._scalar if callable(fn) else fn, x0, args=self._args)
        self._objective._vet(start, always_repeat=True)
        self.first = self._objective.fun(start)
        self._has_varied = False
        self._rejected: Vector | None = None

    def _split_pair(self) -> None:
        """``jac=True`` promises the gradient beside the loss. If there is none, derive it."""
        fn = self._fn
        with recording():
            binding = self._variables.bind(self._start)
            with self._variables.using(binding):
                is_pair = isinstance(fn(binding.argument, *self._args), tuple)
        self._jac = (lambda *args: fn(*args)[1]) if is_pair else None
        self._fn = (lambda *args: fn(*args)[0]) if is_pair else fn

    def _scalar(self, x: object, *args: object) -> torch.Tensor:
        result = self._fn(x, *args)
        output = checks.as_output(result)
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
        try:
            value: float = self._objective.fun(x)
        except Exception as error:
            self._locate(error, x)
            raise
        self._rejected = np.array(x) if value == np.inf else None
        self._has_varied |= bool(value != self.first)
        return value

    def other_leaves(self, x: Vector) -> list[torch.Tensor]:
        """The leaves that require grad, beside the variables, on which the loss depends."""
        return self._objective._other_leaves(x)

    def noise(self, value: float) -> float:
        """A change in a loss of `value` that rounding cannot explain."""
        return _NOISE**2 * self.epsilon * abs(value)

    @functools.cached_property
    def first_slope(self) -> Vector:
        """The gradient at the start."""
        return self.gradient(self._start)

    def check_varied(self) -> None:
        """Refuse a loss that was the same wherever a method without derivatives looked."""
        if self._has_varied:
            return
        if self.first == 0:  # A hinge loss is flat at its minimum. Ask autograd, which may raise.
            self._objective.jac(self._start)
            return
        raise ValueError(
            f"the result of fn does not depend on the parameters in x0: it was {self.first} at "
            "every point that the solver tried. Compute it from fn's argument, or start where it "
            "is not flat."
        )

    @property
    def is_differenced(self) -> bool:
        """Whether the caller asked for finite differences in place of the gradient."""
        return self._jac is False or isinstance(self._jac, str)

    def gradient(self, x: Vector) -> Vector:
        """The caller's gradient at `x`, or else autograd's. It is zero where fn returned inf."""
        if self._rejected is not None and np.array_equal(x, self._rejected):
            return np.zeros_like(x)  # A bare inf has no graph.
        try:
            if callable(self._jac):
                return handwritten.gradient(self._jac, self._variables, self._args, x)
            return self._objective.jac(x)
        except Exception as error:
            self._locate(error, x)
            raise

    def _locate(self, error: Exception, x: Vector) -> None:
        """Say where the search was, since the caller has only seen the start."""
        if np.array_equal(x, self._start):
            return
        here, start = (np.array2string(v, precision=4, threshold=12) for v in (x, self._start))
        error.add_note(
            f"minimize was trying the point {here}, as a flat vector. fn worked at the start, "
            f"{start}. If the point makes no sense for fn, keep the search away with bounds=, fit "
            "the logarithms of positive unknowns, or catch the error in fn and return inf."
        )

    def callables(
        self, method: Method, hess: Hess, hessp: Callable[..., object] | None
    ) -> dict[str, Any]:
        """`fun`, `jac`, `hess` and `hessp` for SciPy."""
        if not method.gradient:
            return {"fun": self.fun}
        first_order = self._differenced() if self.is_differenced else self._exact()
        return {**first_order, **self._second_order(method, hess, hessp)}

    def default_options(self, method: Choice) -> dict[str, Any]:
        """Options whose defaults in SciPy suit float64 alone."""
        if method == "TNC" and self.epsilon != FLOAT64_EPSILON:
            return {"accuracy": self.epsilon**0.5}  # its step for differences of the gradient
        return {}

    def _exact(self) -> dict[str, Any]:
        checks.check_finite(self.first_slope, self._variables, "the gradient at the start")
        if self.epsilon == FLOAT64_EPSILON:
            return {"fun": self.fun, "jac": self.gradient}
        return {"fun": _RefinedLoss(self.fun, self.gradient, self.epsilon), "jac": True}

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

    def _second_order(
        self, method: Method, hess: Hess, hessp: Callable[..., object] | None
    ) -> dict[str, Any]:
        if isinstance(hess, str) and self.epsilon != FLOAT64_EPSILON:
            raise ValueError(
                f"hess={hess!r} takes steps that only float64 can resolve. "
                "Leave hess= out to get exact second derivatives."
            )
        if hess is not None or hessp is not None:
            problem = self._variables, self._args
            return {
                "hess": functools.partial(handwritten.matrix, hess, *problem)
                if callable(hess)
                else hess,
                "hessp": hessp and functools.partial(handwritten.hessian_product, hessp, *problem),
            }
        if not method.curvature:
            return {}
        source: Objective | _DifferencedHessian = self._objective
        probe = self._start, np.ones_like(self._start)
        if callable(self._jac) or not has_second_derivative(lambda: source.hessp(*probe)):
            source = _DifferencedHessian(self.gradient, self.epsilon)
        return {name: getattr(source, name) for name in method.curvature}


class _RefinedLoss:
    """A float32 loss whose last digits are filled in from its gradient.

    Near a minimum the loss changes by less than its rounding error, and line searches give up,
    while the gradient is still good to several digits. The trapezoid rule turns gradients into
    the change since an earlier point. That estimate is used only if it agrees with the computed
    loss to within rounding.
    """

    def __init__(
        self, fun: Callable[[Vector], float], jac: Callable[[Vector], Vector], epsilon: float
    ) -> None:
        self._fun, self._jac = fun, jac
        self._tolerance = _NOISE * epsilon
        self._known: list[tuple[float, Vector, Vector]] = []  # the lowest point and the latest

    def __call__(self, x: Vector) -> tuple[float, Vector]:
        value, slope = self._fun(x), self._jac(x)
        if not (np.isfinite(value) and np.isfinite(slope).all()):
            return value, slope
        for old_value, old_x, old_slope in self._known:
            estimate = old_value + float((slope + old_slope) @ (x - old_x)) / 2
            if abs(estimate - value) <= self._tolerance * abs(value):
                value = estimate
                break
        latest = value, x.copy(), slope.copy()
        self._known = [min([latest, *self._known], key=lambda point: point[0]), latest]
        return value, slope


class _DifferencedHessian:
    """Second derivatives as central differences of an exact gradient.

    They only steer the steps. Where the solver stops is still decided by the gradient.
    """

    def __init__(self, jac: Callable[[Vector], Vector], epsilon: float) -> None:
        self._jac = jac
        self._step = epsilon ** (1 / 3)

    def hessp(self, x: Vector, p: Vector) -> Vector:
        p = np.asarray(p, np.float64).ravel()
        if not p.any():
            return np.zeros_like(p)
        step = self._step / np.abs(p / np.maximum(np.abs(x), 1)).max()
        product: Vector = (self._jac(x + step * p) - self._jac(x - step * p)) / (2 * step)
        return product

    def hess(self, x: Vector) -> Vector:
        matrix = np.array([self.hessp(x, unit) for unit in np.eye(len(x))])
        return (matrix + matrix.T) / 2

"""Help for solvers that expect more digits, or more derivatives, than the loss has."""

from collections.abc import Callable

import numpy as np

from torchferry.scipy._layout import Vector

FLOAT64_EPSILON = float(np.finfo(np.float64).eps)

# How many units in the last place the rounding errors of a loss may add up to.
_NOISE = 8


class RefinedLoss:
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


class DifferencedHessian:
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

"""The points around x that the bounds and constraints allow."""

import numpy as np
import scipy.sparse
from scipy.optimize import Bounds, LinearConstraint, approx_fprime

from torchferry.scipy._optimize.constraints import Constraint
from torchferry.scipy._optimize.packing import Vector

_SLACK = 1e-6  # how near a constraint counts as on it, as in SLSQP
_STEP = 1.5e-8  # of a forward difference: the root of float64's epsilon


class FeasibleSet:
    """The feasible points around `x`. The constraints are SciPy's objects, on the flat vector."""

    def __init__(self, x: Vector, box: Bounds, constraints: list[Constraint]) -> None:
        self._x, self._box, self._constraints = x, box, constraints

    def is_held(self, slope: Vector) -> np.ndarray:
        """Whether each unknown presses against a bound."""
        x, box = self._x, self._box
        return np.asarray(((x <= box.lb) & (slope > 0)) | ((x >= box.ub) & (slope < 0)))

    def _normals(self) -> Vector:
        """The gradients of the active constraints, as rows."""
        x = self._x
        active = [jacobian(c, x)[excess(c, x) > -_SLACK] for c in self._constraints]
        return np.concatenate([np.empty((0, len(x))), *active])

    def free_part(self, slope: Vector) -> Vector:
        """`slope`, less the part that presses against a bound or leaves an active constraint."""
        held = self.is_held(slope)
        slope, normals = np.where(held, 0.0, slope), np.where(held, 0.0, self._normals()).T
        if normals.size:
            if not (np.isfinite(normals).all() and np.isfinite(slope).all()):
                return np.zeros_like(slope)
            slope = slope - normals @ np.linalg.lstsq(normals, slope, rcond=None)[0]
        return slope

    def moved(self, step: Vector) -> Vector:
        """`x` plus `step`, within the bounds. It is `x` itself if that would break a constraint."""
        point: Vector = np.clip(self._x + step, self._box.lb, self._box.ub)
        is_feasible = all(np.all(excess(c, point) <= _SLACK) for c in self._constraints)
        return point if is_feasible else self._x


def values(constraint: Constraint, x: Vector) -> Vector:
    """What `constraint` keeps within its limits."""
    is_linear = isinstance(constraint, LinearConstraint)
    return np.ravel(constraint.A @ x if is_linear else constraint.fun(x.copy()))


def excess(constraint: Constraint, x: Vector) -> Vector:
    """How far each value lies beyond its nearer limit. It is negative within both."""
    found = values(constraint, x)
    beyond: Vector = np.maximum(constraint.lb - found, found - constraint.ub)
    return beyond


def jacobian(constraint: Constraint, x: Vector) -> Vector:
    """The dense Jacobian of `values`."""
    if isinstance(constraint, LinearConstraint):
        matrix = constraint.A
    elif callable(constraint.jac):
        matrix = constraint.jac(x.copy())
    else:
        steps = _STEP * np.maximum(abs(x), 1)
        matrix = approx_fprime(x, lambda point: values(constraint, point), steps)
    dense: Vector = np.atleast_2d(matrix.toarray() if scipy.sparse.issparse(matrix) else matrix)
    return dense

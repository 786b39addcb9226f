"""Checks SciPy's claim of success or failure, and overrules it only on clear evidence."""

import numpy as np
from scipy.optimize import Bounds, OptimizeResult, nnls

from torchferry.scipy._optimize import rescaled
from torchferry.scipy._optimize.constraints import Constraint
from torchferry.scipy._optimize.loss import FLOAT64_EPSILON, Loss
from torchferry.scipy._optimize.methods import METHODS
from torchferry.scipy._optimize.packing import Vector
from torchferry.scipy._optimize.region import FeasibleSet

_STALLED = 2  # the status of a gradient method whose line search or model has failed

# A fall in the loss, relative to max(|loss|, 1), larger than any default tolerance allows.
_CLEAR_FALL = 1e-3
_DEFAULT_GTOL = 1e-5
_PROBES = 4
_MAX_FACES = 30  # of a kink, each of which takes one call of the loss


class Convergence:
    """Probes around the flat `result.x`."""

    def __init__(
        self,
        loss: Loss,
        result: OptimizeResult,
        start: Vector,
        box: Bounds,
        constraints: list[Constraint],
    ) -> None:
        self._loss, self._result, self._start = loss, result, start
        self._box, self._constraints = box, constraints
        self._is_constrained = bool(constraints)
        self._is_bounded = bool(np.isfinite([box.lb, box.ub]).any())
        self._can_move = bool(np.any(box.lb < box.ub))

    @property
    def _x(self) -> Vector:
        x: Vector = self._result.x
        return x

    @property
    def _value(self) -> float:
        return float(self._result.fun)

    @property
    def _region(self) -> FeasibleSet:
        return FeasibleSet(self._x, self._box, self._constraints)

    def amend(self, method: str, has_tolerance: bool) -> None:
        """Finish a solve that the units cut short, and correct `success` and `message`."""
        result, loss = self._result, self._loss
        is_stalled = result.get("status") == _STALLED and METHODS[method].gradient
        is_over = result.success or (is_stalled and not self._is_constrained)
        is_finite = np.isfinite(result.fun) and np.isfinite(result.x).all()
        if is_over and is_finite and self._can_move and not has_tolerance:
            rescaled.finish(loss, result, self._box, self._constraints)
        # An interior-point method stops short of bounds and constraints by design.
        is_interior = method == "trust-constr" and (self._is_bounded or self._is_constrained)
        can_probe = self._can_move and not is_interior
        has_gradient = can_probe and METHODS[method].gradient and not loss.is_differenced
        if not result.success:
            can_upgrade = has_gradient and not has_tolerance and not self._is_constrained
            if can_upgrade and self._is_at_precision_limit():
                message = "Converged: the gradient is zero to the precision of the parameters."
                result.update(success=True, status=0, message=message)
            return
        reason = None
        if not is_finite:
            reason = f"The solver ended where the loss, {self._value}, or x is not finite."
        elif has_gradient:
            reason = self._doubt(has_tolerance)
        elif can_probe and not self._is_constrained:
            loss.check_varied()
        if reason:
            result.update(success=False, status=rescaled.NO_MINIMUM, message=reason)

    def _doubt(self, has_tolerance: bool) -> str | None:
        slope = self._loss.gradient(self._x)
        if not slope.any() and np.array_equal(self._x, self._start) and not self._is_constrained:
            return self._stuck_at_start()
        if has_tolerance and self._result.get("nit", 0) > 1:
            return None  # The caller has said how close is close enough.
        return self._still_falling(self._region.free_part(slope))

    def _noise(self, scale: float) -> Vector:
        return np.random.default_rng(0).normal(0, scale, (_PROBES, len(self._x)))

    def _still_falling(self, slope: Vector) -> str | None:
        """Why x is no minimum, if a short step downhill clearly lowers the loss.

        At a kink the step crosses to another face. The way down is then the shortest blend of the
        gradients on the faces seen.
        """
        if not np.isfinite(slope).all():
            return "The solver ended where the gradient is not finite."
        fall, slopes = _CLEAR_FALL * max(abs(self._value), 1), [slope]
        for _ in range(_MAX_FACES):
            steepness = np.linalg.norm(slope)
            if 2 * fall > steepness * max(np.abs(self._x).max(), 1):
                return None  # The step would be long enough to reach another valley.
            point = self._region.moved(-2 * fall / steepness * (slope / steepness))
            lower = self._loss.fun(point)
            if fall <= self._value - lower <= 3 * fall:  # The gradient predicts twice `fall`.
                return (
                    f"The solver stopped where the loss still falls, from {self._value:.6g} to "
                    f"{lower:.6g}. Rescale the loss, smooth any kink, use bounds to keep it "
                    "finite, or try another method."
                )
            if not np.isfinite(lower):
                return None
            slopes.append(self._region.free_part(self._loss.gradient(point)))
            if not np.isfinite(slopes[-1]).all():
                return None
            slope = _shortest_blend(np.array(slopes))
        return None

    def _stuck_at_start(self) -> str | None:
        """Why a start with a gradient of exactly zero is no minimum, if points nearby show it."""
        steps, value = self._noise(0.01) * np.maximum(np.abs(self._x), 1), self._value
        nearby = np.array([self._loss.fun(self._region.moved(step)) for step in (*steps, *-steps)])
        if np.any(nearby < value - 16 * self._loss.epsilon * abs(value)):
            return "The gradient is zero at x0, but x0 is not a minimum. Start from another point."
        if value != 0 and np.all(nearby == value):
            return (
                "The loss is flat around x0, so the solver could not move. Steps such as round and "
                "argmax have no gradient: use a smooth loss, or a method that needs no derivatives."
            )
        return None

    def _is_at_precision_limit(self) -> bool:
        """Whether the gradient is no larger than rounding x to float32 can make it.

        SciPy's default tolerances assume float64, so it calls such a point a failure.
        """
        epsilon = float(np.finfo(np.float32).eps)
        if not FLOAT64_EPSILON < self._loss.epsilon <= epsilon or not np.isfinite(self._value):
            return False
        slope = self._loss.gradient(self._x)
        # Measured over a longer step and scaled down, so that a kink does not pass for curvature.
        zoom = 256
        noise = self._noise(2 * zoom * epsilon)
        changes = [self._loss.gradient(self._region.moved(n * self._x)) - slope for n in noise]
        limit = np.abs(changes).max(axis=0) / zoom
        is_small = np.abs(self._region.free_part(slope)) <= np.maximum(limit, _DEFAULT_GTOL)
        return bool(np.isfinite(limit).all() and is_small.all())


def _shortest_blend(vectors: Vector) -> Vector:
    """The point nearest to zero in the convex hull of the rows."""
    # With a row of ones that is to give 1, the least squares weights are that point's, scaled.
    matrix = np.vstack([vectors.T / abs(vectors).max(), np.ones(len(vectors))])
    weights = nnls(matrix, np.append(np.zeros(vectors.shape[1]), 1))[0]
    blend: Vector = weights @ vectors / weights.sum()
    return blend

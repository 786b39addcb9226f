"""A minimisation in which each unknown, each constraint and the loss have a unit of their own.

The units come from gradients alone, so they are the same whichever ones the caller chose.
"""

import contextlib
import warnings

import numpy as np
import scipy.optimize
from scipy.optimize import Bounds, NonlinearConstraint, OptimizeResult

from torchferry.scipy._optimize import region
from torchferry.scipy._optimize.constraints import Constraint
from torchferry.scipy._optimize.loss import Loss
from torchferry.scipy._optimize.packing import Vector

_PROBE = 1e-2  # of a unit: short enough to be local, and far above the noise of an ODE solve
_ULPS = 16  # the shortest probe that is not mostly rounding
_MAX_GROWTH = 1e4  # of a probe at a time, so that the loss is not called at wild points
_MAX_PASSES = 12  # enough for units that are 1e30 from the first guess
_DIRECTIONS = 3  # in each pass, since the terms of one can cancel
_MAX_DENSE = 300  # unknowns for SLSQP, whose work is cubic
_PATIENCE = 20  # iterations in which to lower the loss by enough to go on
_MAX_ITERATIONS = 1000
_FEASIBLE = 1e-7  # in the unit of a constraint


class InOwnUnits:
    """The problem around `x`. Moving an unknown by its unit changes the loss by about `height`."""

    def __init__(
        self, loss: Loss, x: Vector, height: float, box: Bounds, constraints: list[Constraint]
    ) -> None:
        self._loss, self._x, self._box, self._constraints = loss, x, box, constraints
        self._value, self._slope = loss.fun(x), loss.gradient(x)
        self._height = height
        self.is_blocked = False  # whether the edge of the loss's domain left the units too short
        with np.errstate(all="ignore"):
            self._units = self._measure()
        free = np.where(region.FeasibleSet(x, box, []).is_held(self._slope), 0, self._slope)
        # About the length of Newton's step in these units, if there are no constraints.
        self.distance = float(np.linalg.norm(free * self._units / height))
        is_resolved = self._units * _PROBE > 2 * _ULPS * loss.epsilon * abs(x)
        self.steepest = float(abs(is_resolved * free * self._units / height).max())

    def _attempt(self, x: Vector) -> tuple[float, Vector] | None:
        """The loss and its gradient. The caller did not ask for `x`, so a failure is no error."""
        with contextlib.suppress(ArithmeticError, RuntimeError, ValueError):
            value = self._loss.fun(x)
            if np.isfinite(value) and np.isfinite(slope := self._loss.gradient(x)).all():
                return value, slope
        return None

    def _probe(self, move: Vector) -> tuple[float, Vector] | None:
        ahead = self._x + move
        is_inside = (self._box.lb < ahead) & (ahead < self._box.ub)
        return self._attempt(np.where(is_inside, ahead, self._x - move))

    def _measure(self) -> Vector:
        """Balance the rows of the Hessian, as seen in the gradient after random steps."""
        x, box, rng = self._x, self._box, np.random.default_rng(0)
        shortest = _ULPS * self._loss.epsilon * abs(x)
        longest = np.maximum(box.ub - x, x - box.lb) / 2
        steps = np.minimum(_PROBE**2 * np.where(x == 0, 1, abs(x)), longest)
        for _ in range(_MAX_PASSES):
            change = np.zeros_like(x)
            for _ in range(_DIRECTIONS):
                move = steps * rng.uniform(0.5, 1, len(x)) * rng.choice([-1, 1], len(x))
                found = self._probe(move) or self._probe(-move)
                if found is None:
                    break
                change = np.maximum(change, abs(found[1] - self._slope))
            if found is None:
                steps, self.is_blocked = steps * _PROBE, True
                continue
            effect = steps * (change + _PROBE * abs(self._slope)) / (_PROBE**2 * self._height)
            growth = np.where(effect > 0, effect**-0.5, 1).clip(1 / _MAX_GROWTH, _MAX_GROWTH)
            before, steps = steps, np.minimum(np.maximum(steps * growth, shortest), longest)
            if ((steps <= 4 * before) & (before <= 4 * steps)).all():
                self.is_blocked = False
                break
        return np.where(steps > 0, steps / _PROBE, 1)

    def on_bounds(self, x: Vector, value: float) -> tuple[Vector, float]:
        """`x` and its loss, with each unknown on the bound that a short step downhill would meet.

        So near a bound, the fall in the loss can be too small for a line search to see.
        """
        ahead = x - _PROBE * self._units * (self._loss.gradient(x) * self._units / self._height)
        inside = np.clip(ahead, self._box.lb, self._box.ub)
        moved = np.where(inside == ahead, x, inside)
        found = self._attempt(moved)
        return (
            (moved, found[0])
            if found and found[0] <= value + self._loss.noise(value)
            else (x, value)
        )

    def solve(self, worthwhile: float = 0) -> tuple[Vector, float]:
        """The lowest point found, and its loss. It gives up unless that soon falls `worthwhile`."""
        x, box = self._x, self._box
        # The first step of L-BFGS-B has length 1. That of SLSQP is the gradient.
        zoom = 1 if self._constraints else self.distance
        height = self._height * zoom**2
        if not 0 < height < np.inf:
            return x, self._value
        varied = np.flatnonzero(box.lb < box.ub)
        if self._constraints:
            varied = varied[np.argsort(-abs(self._slope * self._units)[varied])[:_MAX_DENSE]]
        units = zoom * self._units[varied]
        low, high = (np.broadcast_to(side, x.shape)[varied] for side in (box.lb, box.ub))
        limits = Bounds((low - x[varied]) / units, (high - x[varied]) / units)

        def point(z: Vector) -> Vector:
            moved, inside = x.copy(), np.clip(x[varied] + units * z, low, high)
            moved[varied] = np.select([z <= limits.lb, z >= limits.ub], [low, high], inside)
            return moved

        lowest = self._x, self._value  # A line search that fails does not return its best point.

        def scaled(z: Vector) -> tuple[float, Vector]:
            nonlocal lowest
            found = self._attempt(point(z))
            if found is None:  # Line searches step back from a higher value, but not from inf.
                return 1, np.zeros_like(z)
            if found[0] < lowest[1] and not constraints:
                lowest = point(z), found[0]
            return (found[0] - self._value) / height, found[1][varied] * units / height

        def in_units(constraint: Constraint) -> NonlinearConstraint:
            sizes = abs(region.jacobian(constraint, x)[:, varied] * units).max(1)
            sizes = np.where(sizes > 0, sizes, 1)
            return NonlinearConstraint(
                lambda z: region.values(constraint, point(z)) / sizes,
                constraint.lb / sizes,
                constraint.ub / sizes,
                lambda z: region.jacobian(constraint, point(z))[:, varied] * units / sizes[:, None],
            )

        history: list[float] = []

        def watch(intermediate_result: OptimizeResult) -> None:
            history.append(intermediate_result.fun * height)
            if len(history) > _PATIENCE and history[-_PATIENCE - 1] - history[-1] < worthwhile:
                raise StopIteration

        constraints = [in_units(constraint) for constraint in self._constraints]
        # Smaller changes are rounding, or of no interest.
        least = max(self._loss.epsilon * abs(self._value), 1e-6 * worthwhile) / height
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="scipy.optimize")  # about this solve's setup
            z = scipy.optimize.minimize(
                scaled,
                np.zeros(len(varied)),
                jac=True,
                method="SLSQP" if constraints else "L-BFGS-B",
                bounds=limits,
                constraints=constraints,
                callback=None if constraints else watch,
                options={"ftol": _FEASIBLE / 2, "maxiter": _MAX_ITERATIONS // 10}
                if constraints
                else {"ftol": min(least, 1e-9), "maxiter": _MAX_ITERATIONS, "maxls": 10},
            ).x
        if not constraints:
            return lowest
        found = self._attempt(point(z))
        is_feasible = all((region.excess(c, z) <= _FEASIBLE).all() for c in constraints)
        if found and is_feasible and found[0] < self._value:
            return point(z), found[0]
        return x, self._value

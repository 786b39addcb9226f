"""Decides when a minimisation is solved again in the problem's own units.

SciPy's tolerances are absolute. An unknown of size 1e9 has a gradient of 1e-9, which passes for
zero, and one of size 1e-9 makes the steps of all the others too short to count.
"""

import numpy as np
from scipy.optimize import Bounds, OptimizeResult

from torchferry.scipy._optimize.constraints import Constraint
from torchferry.scipy._optimize.loss import Loss
from torchferry.scipy._optimize.packing import Vector
from torchferry.scipy._optimize.region import FeasibleSet
from torchferry.scipy._optimize.units import InOwnUnits

NO_MINIMUM = 98  # the status, beside SciPy's 99 for a callback that stops the solver

_SUSPECT = 1e-3  # A solver that has dealt with an unknown has cut its gradient by more than this.
_CLEAR_FALL = 1e-4  # of the loss, or of what the solver achieved; its tolerances leave far less
_CLEAR_MOVE = 1e-2  # of an unknown's own size, or else of the loss
_CONDITION = 1e4  # how much further than its gradient suggests the loss may fall along a valley
_SETTLED = 1e-3  # a distance from the minimum that is shorter than a kink appears to leave
_STEEP = 0.3  # a slope that no kink or rounding explains; the largest is about 1
_MAX_ROUNDS = 8


def finish(loss: Loss, result: OptimizeResult, box: Bounds, constraints: list[Constraint]) -> None:
    """Move `result` to the minimum if it is clearly short of it, and say whether that worked."""
    slope = _slope(loss, result.x, box)
    if slope is None:
        return
    # A gradient also falls when another unknown is fitted, so its size counts too.
    is_large = abs(slope * result.x) > _SUSPECT * abs(result.fun)
    if result.success and not (is_large | (abs(slope) > _SUSPECT * abs(loss.first_slope))).any():
        return
    x, value, is_falling = result.x, result.fun, False
    # To overrule a failure takes a closer approach than to confirm a success.
    share = _CLEAR_FALL if result.success else _SETTLED**2 / 10
    for _ in range(_MAX_ROUNDS):
        height = _height(loss, x, value)
        clear = share * min(abs(value), abs(loss.first - value))
        clear = max(clear, _negligible(loss, value), loss.noise(value))
        problem = InOwnUnits(loss, x, height, box, constraints)
        if _CONDITION * problem.distance**2 * height <= clear:
            break
        lower, lowest = problem.solve(clear)
        counts = not result.success or (abs(lower - x) > _CLEAR_MOVE * abs(x)).any()
        if value - lowest <= (clear if counts else max(clear, _CLEAR_MOVE * abs(value))):
            break
        x, value = lower, lowest
    else:
        is_falling = True
    is_steep = problem.steepest > _STEEP or problem.is_blocked
    first, is_moved = result.fun, x is not result.x
    if is_moved:
        _move(loss, result, x, value)
    if is_falling or (is_moved and not constraints and is_steep):
        message = (
            f"The solver stopped at a loss of {first:.6g}. Solving again lowered it to "
            f"{value:.6g}, where it still falls. It may have no minimum in its domain: add bounds."
        )
        result.update(success=False, status=NO_MINIMUM, message=message)
    elif is_moved if result.success else problem.distance <= _SETTLED and not is_steep:
        message = "Converged, with each unknown measured on its own scale."
        result.update(success=True, status=0, message=message)


def polish(loss: Loss, result: OptimizeResult, box: Bounds) -> None:
    """Put `result` exactly on the bounds that hold it, which its derivative has to know."""
    if _slope(loss, result.x, box) is None:
        return
    x, value = result.x, result.fun
    height = _height(loss, x, value)
    x, value = InOwnUnits(loss, x, height, box, []).on_bounds(x, value)
    problem = InOwnUnits(loss, x, height, box, [])
    _move(loss, result, *problem.on_bounds(*problem.solve()))


def _slope(loss: Loss, x: Vector, box: Bounds) -> Vector | None:
    """The gradient by the unknowns that no bound holds, if there is one to follow."""
    try:
        slope, _ = loss.gradient(x), loss.first_slope
    except (RuntimeError, ValueError):  # A method without derivatives needs no graph.
        return None
    slope = np.where(FeasibleSet(x, box, []).is_held(slope), 0, slope)
    return slope if slope.any() and np.isfinite(slope).all() else None


def _negligible(loss: Loss, value: float) -> float:
    """A loss that tends to zero can always be halved. Below this it counts as zero."""
    return min(1e-8 * abs(loss.first - value), 1e-6)


def _height(loss: Loss, x: Vector, value: float) -> float:
    """A change in the loss that is large, but not beyond its usual values."""
    height = max(abs(value), _negligible(loss, value) / _CLEAR_FALL)
    return height or float(abs(loss.gradient(x)) @ np.where(x == 0, 1, abs(x))) or 1


def _move(loss: Loss, result: OptimizeResult, x: Vector, value: float) -> None:
    result.update(x=x, fun=value)
    name = "grad" if "grad" in result else "jac"  # In trust-constr, jac is of the constraints.
    if name in result:
        result[name] = loss.gradient(x)

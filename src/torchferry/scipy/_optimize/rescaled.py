"""Finishes a minimisation that stopped because of the units of an unknown or of the loss.

SciPy's tolerances are absolute. An unknown of size 1e9 has a gradient of 1e-9, which passes for
zero. Newton's method, and the tests here, give the same result in any units.
"""

import numpy as np
import scipy.linalg
from scipy.optimize import Bounds, OptimizeResult

from torchferry.scipy._optimize.constraints import Constraint
from torchferry.scipy._optimize.loss import Loss
from torchferry.scipy._optimize.packing import Vector
from torchferry.scipy._optimize.region import Region

_SUSPECT = 1e-3  # A solver that has dealt with an unknown has cut its gradient by more than this.
_MAX_SUSPECTS = 12  # Each costs a product with the Hessian.
_CLEAR_FALL = 1e-4  # of what the solver achieved; its default tolerances leave far less
_CLEAR_MOVE = 1e-2  # of an unknown's own size
_MAX_ITERATIONS = 100
_MAX_CUTS = 20  # of a step, each by 4


def finish(
    loss: Loss, result: OptimizeResult, start: Vector, box: Bounds, constraints: list[Constraint]
) -> str | None:
    """Move `result` to the minimum if it is clearly short of it, or else say why it is none."""
    try:
        slope = loss.gradient(result.x)
        slope = np.where(Region(result.x, box, []).is_held(slope), 0, slope)
        with np.errstate(all="ignore"):
            left = np.nan_to_num(abs(slope / loss.first_slope))
    except (RuntimeError, ValueError):  # A method without derivatives needs no graph.
        return None
    if not (left > _SUSPECT).any():
        return None
    suspects = np.argsort(-left)[:_MAX_SUSPECTS]
    x, value = result.x, result.fun
    noise = 64 * loss.epsilon * abs(value)
    better = _newton_step(loss, x, value, Region(x, box, constraints), suspects)
    if better is None or value - better[1] <= max(_CLEAR_FALL * abs(loss.first - value), noise):
        return None
    if (abs(better[0] - x) <= _CLEAR_MOVE * np.maximum(abs(x), abs(start))).all():
        return None
    for _ in range(_MAX_ITERATIONS if len(suspects) == len(x) and not constraints else 0):
        (x, value), before = better, value
        better = _newton_step(loss, x, value, Region(x, box, []), suspects)
        if better is None or before - value <= loss.epsilon * abs(loss.first - value):
            result.update(x=x, fun=value, message=f"{result.message} Newton's method finished.")
            if "jac" in result:
                result.jac = loss.gradient(x)
            return None
    return (
        f"The solver stopped where the loss still falls, from {result.fun:.6g} to {better[1]:.6g}. "
        "Rescale the unknowns and the loss so that they are near 1, or lower tol=."
    )


def _newton_step(
    loss: Loss, x: Vector, value: float, region: Region, suspects: np.ndarray
) -> tuple[Vector, float] | None:
    """A lower point and its loss, by moving the `suspects` that no bound holds."""
    slope = loss.gradient(x)
    suspects = suspects[~region.is_held(slope)[suspects]]
    if not (slope[suspects].any() and np.isfinite(slope).all()):
        return None
    units = (np.arange(len(x)) == index for index in suspects)
    hessian = np.array([loss.hessian_product(x, unit.astype(float))[suspects] for unit in units])
    normals = region.normals()[:, suspects]
    if not (np.isfinite(hessian).all() and np.isfinite(normals).all()):
        return None
    curvature = abs(hessian.diagonal())
    sizes = np.divide(1, np.sqrt(curvature), np.zeros_like(curvature), where=curvature > 0)
    normals = normals * sizes
    normals /= np.maximum(abs(normals).max(1, keepdims=True), np.finfo(float).tiny)
    tangents = scipy.linalg.null_space(normals) if len(normals) else np.eye(len(sizes))
    values, vectors = np.linalg.eigh(tangents.T @ (hessian * sizes * sizes[:, None]) @ tangents)
    vectors = tangents @ vectors
    # Absolute eigenvalues lead downhill from a saddle too.
    along = vectors.T @ (slope[suspects] * sizes) / np.maximum(abs(values), loss.epsilon**0.5)
    step = np.zeros_like(x)
    step[suspects] = sizes * (vectors @ along)
    for _ in range(_MAX_CUTS):
        if not slope @ step > loss.epsilon * abs(value):  # The fall would be lost in rounding.
            break
        moved = region.moved(-step)
        lower = loss.fun(moved)
        if lower < value and moved is not x:
            return moved, lower
        step /= 4
    return None

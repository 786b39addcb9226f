"""Newton's method on many independent systems at once, and the test of whether a point is a root.

Arrays have a row for each system. No decision changes if an unknown or an equation is rescaled.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch

from torchferry.scipy._implicit.solution import solved

Array = np.ndarray
# Gives the values of the equations at x, and a function that gives their Jacobians there.
Equations = Callable[[Array], tuple[Array, Callable[[], Array]]]

_MAX_ITERATIONS = 100  # A double root gains one bit in each.
_SHORTEST = 1e-12  # the least fraction of a Newton step that is tried
_ULPS = 4  # the rounding of a sum of a few terms, and of x itself
# Multiples of the rounding at which to look for a change of sign. A later one is needed only where
# the moves of the unknowns happened to cancel. The last is 0.2% in float32.
_ZOOMS = (64, 1024, 16384, 16384)


class Iterate:
    """The equations and their Jacobians at `x`."""

    def __init__(self, x: Array, values: Array, jacobian: Array, epsilon: float) -> None:
        self.x, self.values, self.jacobian, self.epsilon = x, values, jacobian, epsilon

    @classmethod
    def of(cls, equations: Equations, x: Array, epsilon: float) -> "Iterate":
        values, jacobian = equations(x)
        return cls(x, values, jacobian(), epsilon)

    @functools.cached_property
    def step(self) -> Array:
        return _solved(self.jacobian, self.values)

    @functools.cached_property
    def reach(self) -> Array:
        """How far each equation would move if every unknown doubled."""
        return _times(abs(self.jacobian), abs(self.x))

    @functools.cached_property
    def is_rounding(self) -> Array:
        return np.asarray(abs(self.values) <= _ULPS * self.epsilon * self.reach)

    def replaced(self, rows: Array, other: "Iterate") -> "Iterate":
        if rows.all():
            return other
        x, values = (
            np.where(rows[:, None], new, old)
            for old, new in ((self.x, other.x), (self.values, other.values))
        )
        jacobian = np.where(rows[:, None, None], other.jacobian, self.jacobian)
        return Iterate(x, values, jacobian, self.epsilon)


def _times(matrices: Array, vectors: Array) -> Array:
    if vectors.shape[1] == 1:
        return np.asarray(matrices[:, 0] * vectors)
    return np.asarray(np.einsum("bij,bj->bi", matrices, vectors))


def _solved(matrices: Array, vectors: Array) -> Array:
    """Not finite for a singular matrix."""
    if vectors.shape[1] == 1:
        return np.asarray(vectors / matrices[:, 0])
    # NumPy's solve would raise for all, if one is singular.
    return np.asarray(solved(torch.from_numpy(matrices), torch.from_numpy(vectors)).numpy())


def iterate(equations: Equations, point: Iterate, dtype: type[np.floating]) -> Iterate:
    """Take Newton steps, shortened where they do not lower the residual, until none helps."""
    fraction = np.ones((len(point.x), 1))
    pending = np.ones(len(point.x), bool)
    for _ in range(_MAX_ITERATIONS):
        pending &= ~point.is_rounding.all(1) & np.isfinite(point.step).all(1)
        if not pending.any():
            break
        x, step = point.x, point.step
        moved = np.where(pending[:, None], x - fraction * step, x)
        moved = moved.astype(dtype, copy=False).astype(np.float64, copy=False)
        values, jacobian = equations(moved)
        lower = pending & _is_lower(values, point)
        failed = pending & ~lower
        if lower.any():
            # The rows that are done were evaluated where they are.
            point = point.replaced(~failed, Iterate(moved, values, jacobian(), point.epsilon))
        fraction = np.minimum(4 * fraction, 1)
        if failed.any():
            fraction = np.where(failed[:, None], fraction / 16, fraction)
            # A step this short is exact for smooth equations, so what it met is their noise.
            is_noise = (abs(step) <= point.epsilon**0.5 * abs(x)).all(1)
            pending &= ~(failed & (is_noise | (fraction[:, 0] < _SHORTEST)))
    return point


def _is_lower(values: Array, point: Iterate) -> Array:
    if values.shape[1] == 1:
        return np.asarray(abs(values) < abs(point.values))[:, 0]
    units = point.reach + _times(abs(point.jacobian), abs(point.step))
    units = np.where(units > 0, units, np.inf)
    new, old = (np.square(v / units).sum(1) for v in (values, point.values))
    return np.asarray(new < old)


def with_zeros(equations: Equations, point: Iterate, start: Iterate, rows: Array) -> Iterate:
    """`point`, with zero for each unknown in `rows` that has all but vanished.

    Newton's method only ever halves its distance from the root of x**2.
    """
    sizes = np.where(start.x == 0, abs(start.x).max(1, keepdims=True), abs(start.x))
    vanished = rows[:, None] & (abs(point.x) < point.epsilon**0.5 * sizes)
    if not vanished.any():
        return point
    return Iterate.of(equations, np.where(vanished, 0, point.x), point.epsilon)


def is_root(equations: Equations, point: Iterate, start: Iterate, tolerance: float) -> Array:
    """Whether each unknown is within `tolerance` of a root, relative to its own size."""
    x, values, epsilon = point.x, point.values, point.epsilon
    # A solver that has run off to 1e16 finds every residual within rounding.
    before = abs(start.values) + start.reach
    is_rounding = point.is_rounding & ((abs(values) <= epsilon**0.5 * before) | (before == 0))
    found = np.isfinite(values).all(1) & np.isfinite(x).all(1)
    step = np.zeros_like(x)
    if not is_rounding.all():
        step = _solved(point.jacobian, np.where(is_rounding, 0, values))
        step = np.where(is_rounding.all(1, keepdims=True), 0, step)
        # At a root of zero, such as that of exp(x) - 1, the noise comes from terms of size 1.
        least = _ULPS**2 * epsilon * np.maximum(abs(start.x), 1)
        found &= (abs(step) <= np.maximum(tolerance * abs(x), least)).all(1)
        step = np.where(found[:, None], step, 0)

    # A short step proves nothing at a pole, or for (x - 1e9)**2 + 1. Each equation must change by
    # far more than its residual nearby, and change its sign unless that residual is rounding.
    unproven = (values != 0) & found[:, None]
    rng = np.random.default_rng(0)
    for zoom in _ZOOMS:
        if not unproven.any():
            break
        pattern = rng.uniform(0.5, 1, x.shape[1]) * rng.choice([-1, 1], x.shape[1])
        move = zoom * (step + epsilon * pattern * x)
        right, left = equations(x + move)[0], equations(x - move)[0]
        # On one side only, at the edge of the domain.
        grows = np.fmin(abs(right - values), abs(left - values)) >= _ULPS * abs(values)
        unproven &= ~(grows & (is_rounding | (np.sign(right) * np.sign(left) < 0)))
    found &= ~unproven.any(1)

    # exp(x) has no root, but underflows to one.
    flat = (values == 0) & (start.values != 0) & ~point.jacobian.any(2)
    if flat.any():
        move = 1e-3 * np.maximum(abs(x), abs(start.x)) * rng.uniform(0.5, 1, x.shape[1])
        flat &= (equations(x + move)[0] == 0) | (equations(x - move)[0] == 0)
    return np.asarray(found & ~flat.any(1))

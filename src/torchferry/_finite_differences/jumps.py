"""Looks for the jumps that rounded values and adaptive solvers make around a point.

Such a function is smooth between its jumps, so no short probe shows its error. Arrays have a row
for each independent problem, and a column for each output element.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from torchferry._finite_differences.axes import row_min
from torchferry._finite_differences.stencils import Axis, Neighbourhood
from torchferry._finite_differences.step_search import CANCELLED, Array

_HALVINGS = 32  # after which the bump of a kink has shrunk to 2e-10, and only a jump is left
_BISECTIONS = 40  # which find the end of a flat stretch to ten digits, over 40 powers of ten
_DELIBERATE = 0.1  # A jump of this share of the value is part of the function, as in floor or mod.
_STAGES = 6  # of the line that is searched for jumps
_MAX_GROWTH = 1e4  # after which a fourth difference that was lost in rounding may be 1
_OFF_GRID = (1 + 5**0.5) / 2  # in spacings: the number that fractions approach worst
_INTERPOLATE = np.linalg.solve(np.vander(np.arange(5)).T, np.vander([_OFF_GRID], 5)[0])


class Jump(NamedTuple):
    row: int
    column: int
    size: float


def staircase(
    near: Neighbourhood,
    axis: Axis,
    reach: Array,
    flat: Array,
    precision: Array,
    order: int,
    *,
    is_far: bool = False,
) -> Jump | None:
    """The largest jump of a `flat` output whose flat stretch ends in a jump on both sides.

    Such values are rounded. Small whole numbers are taken for counts, whose slope is zero.
    A reach that `is_far` finds the ends of any window function, so there the jumps must go on.
    """
    centre = near.centre
    least = np.maximum(precision * abs(centre), CANCELLED)

    def change(distance: Array) -> Array:
        values = near.at([(axis, distance * flat.any(1, keepdims=True))])
        return np.asarray(np.nan_to_num(abs(values - centre), nan=np.inf, posinf=np.inf))

    for sign in (1, -1):
        total = change(sign * reach)
        flat = flat & (total > least)
    if order == 1:  # The rounding of 1 - cos(x) hides no slope to speak of, but all its curvature.
        least = np.maximum(least, CANCELLED * total)
    flat = flat & (np.arange(flat.shape[1]) == np.where(flat, total, 0).argmax(1)[:, None])
    width = np.zeros_like(reach)
    for sign in (1, -1):
        low, high = reach * 1e-40, reach
        for _ in range(_BISECTIONS if flat.any() else 0):
            middle = np.sqrt(low) * np.sqrt(high)
            has_changed = (flat & (change(sign * middle) != 0)).any(1, keepdims=True)
            low, high = np.where(has_changed, low, middle), np.where(has_changed, middle, high)
        # A function that sets in without a jump has changed by 1e-10 of what it does further on.
        sizes = change(sign * high)
        flat = flat & (sizes > least) & (sizes > 1e-6 * change(2 * sign * high))
        flat &= np.isfinite(sizes)
        width += high
    if is_far:
        flat &= np.minimum(change(3 * width), change(-3 * width)) > 1.5 * sizes
    is_count = (centre == centre.round()) & (sizes >= _DELIBERATE * abs(centre))
    is_count &= (sizes == sizes.round()) if is_far else (total <= abs(centre))
    return _largest(sizes, flat & ~is_count)


def small_jumps(
    near: Neighbourhood, scales: Mapping[int, Array], least: Array, rounding: Array, noise: Array
) -> Jump | None:
    """The largest jump of an output that makes small jumps on both sides of the point.

    `scales` has a size for each element of the inputs to move. Jumps are ignored that are under
    `least` of the change along the line, `rounding` of the values, or `noise` (absolute).
    An input near zero says nothing of the function's scale, so the line grows while it is smooth.
    """
    stretch, pending = np.ones((near.rows, 1)), np.isfinite(near.centre)
    smallest = [row_min(abs(scale), scale != 0) for scale in scales.values()]
    longest = 1 / np.minimum.reduce([stretch, *smallest])
    for _ in range(_STAGES):
        axis = _diagonal(scales, stretch)
        right = _zoom(near, axis, 1, pending, least, rounding, noise)
        candidates = right.is_rounding(right.size)
        left = _zoom(near, axis, -1, candidates, least, rounding, noise)
        candidates &= left.is_rounding(np.fmax(left.size, right.size))
        if candidates.any():
            return _largest(left.jump, candidates)
        # The roughness grows as the third power of the length, until it is 1%.
        growth = np.where(right.jump > 0, 8, (1e-2 / right.roughness) ** (1 / 3))
        growth = np.where(pending, np.nan_to_num(growth), np.inf).min(1, keepdims=True)
        pending = pending & (growth > 2) & (stretch < longest / 1.5)
        if not pending.any():
            break
        stretch = np.minimum(stretch * np.minimum(growth, _MAX_GROWTH), longest)
        noise = np.maximum(noise, CANCELLED)
    return None


def _largest(sizes: Array, where: Array) -> Jump | None:
    if not where.any():
        return None
    row, column = np.unravel_index(np.argmax(np.where(where, sizes, 0)), sizes.shape)
    return Jump(int(row), int(column), float(sizes[row, column]))


def _diagonal(scales: Mapping[int, Array], stretch: Array) -> Axis:
    """A line that moves each element by 5% to 25% of its scale, which is stretched up to 1."""
    moves = []
    for index, scale in scales.items():
        # Unequal shares, since a function may depend only on ratios or differences.
        shares = 0.15 + 0.1 * np.cos(np.arange(scale.shape[1]) + index)
        moves.append((index, slice(None), scale * shares * np.clip(1 / abs(scale), 1, stretch)))
    ones = np.ones_like(stretch)
    return Axis(moves, ones, ones, ones, ones)


class _Side(NamedTuple):
    jump: Array  # or zero
    size: Array  # the largest value
    change: Array  # the largest change along the line
    roughness: Array  # the fourth difference of the whole line, as a share of that change

    def is_rounding(self, size: Array) -> Array:
        """Whether the jump is small beside `size`, or is one stair of several and no count."""
        is_stair = (3 * self.jump < self.change) & (abs(self.jump - self.jump.round()) > 1e-6)
        return np.asarray((self.jump > 0) & (is_stair | (self.jump < _DELIBERATE * size)))


def _zoom(
    near: Neighbourhood,
    axis: Axis,
    sign: int,
    candidates: Array,
    least: Array,
    rounding: Array,
    noise: Array,
) -> _Side:
    """The jumps at one place of each row.

    This closes in on the largest fourth difference, which vanishes unless there is a jump.
    """
    start, spacing = np.zeros((near.rows, 1)), sign / 4
    live: Array = np.asarray(candidates.any(1, keepdims=True))
    values = np.stack([near.at([(axis, live * spacing * i)]) for i in range(5)])
    size, change = np.fmax.reduce(abs(values)), np.fmax.reduce(abs(values - near.centre))
    noise = np.maximum(rounding * size, noise)
    threshold = np.maximum(least * np.minimum(size, 4 * change), noise)
    bump = abs(np.diff(values, 4, axis=0)[0])
    roughness = np.where(bump <= noise, 0, bump / change)

    def shares(bumps: Array) -> Array:
        return np.where(candidates & (bumps > threshold) & (bumps < size), bumps / size, 0)

    for _ in range(_HALVINGS):
        bumps = shares(abs(np.diff(values, 4, axis=0)))
        quiet = live & ~np.asarray(bumps.any((0, 2)))[:, None]
        # Even stairs can meet even nodes on a straight line, but not one more point as well.
        between = near.at([(axis, quiet * (start + spacing * _OFF_GRID))])
        bumps[0] += quiet * shares(abs(between - np.tensordot(_INTERPOLATE, values[:5], 1)))
        live = np.asarray(bumps.any((0, 2)))[:, None]
        if not live.any():
            break
        window = bumps.max(2).argmax(0)[:, None]
        start, spacing = start + window * spacing, spacing / 2
        coarse = np.take_along_axis(values, window + np.arange(5)[:, None, None], 0)
        values = np.empty((9, *size.shape), values.dtype)
        values[::2] = coarse
        values[1::2] = [near.at([(axis, live * (start + spacing * i))]) for i in (1, 3, 5, 7)]
        candidates = candidates & live
    # A jump makes a bump at least as large as itself. A wave that is still too fine does not.
    jumps = abs(np.diff(values, axis=0)).max(0)
    return _Side(np.where(2 * bumps.max(0) * size > jumps, jumps, 0), size, change, roughness)

"""Looks for the jumps that rounded values and adaptive solvers make around a point.

Such a function is smooth between its jumps, so no short probe shows its error. Arrays have a row
for each independent problem, and a column for each output element.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchferry._finite_differences.stencils import Axis, Neighbourhood
from torchferry._finite_differences.step_search import CANCELLED, Array

_HALVINGS = 32  # after which the bump of a kink has shrunk to 2e-10, and only a jump is left
_BISECTIONS = 40  # which find the end of a flat stretch to ten digits, over 40 powers of ten
_DELIBERATE = 0.1  # A jump of this share of the value is part of the function, as in floor or mod.


class Jump(NamedTuple):
    row: int
    column: int
    size: float


def staircase(
    near: Neighbourhood, axis: Axis, reach: Array, flat: Array, precision: Array, order: int
) -> Jump | None:
    """The largest jump of a `flat` output whose flat stretch ends in a jump on both sides.

    Such values are rounded. Small whole numbers are taken for counts, whose slope is zero.
    """
    centre = near.centre
    least = np.maximum(precision * abs(centre), CANCELLED)

    def change(distance: Array) -> Array:
        return np.asarray(abs(near.at([(axis, distance * flat.any(1, keepdims=True))]) - centre))

    for sign in (1, -1):
        total = change(sign * reach)
        flat = flat & (total > least) & np.isfinite(total)
    if order == 1:  # The rounding of 1 - cos(x) hides no slope to speak of, but all its curvature.
        least = np.maximum(least, CANCELLED * total)
    flat = flat & (np.arange(flat.shape[1]) == np.where(flat, total, 0).argmax(1)[:, None])
    for sign in (1, -1):
        low, high = reach * 1e-40, reach
        for _ in range(_BISECTIONS if flat.any() else 0):
            middle = np.sqrt(low) * np.sqrt(high)
            has_changed = (flat & (change(sign * middle) != 0)).any(1, keepdims=True)
            low, high = np.where(has_changed, low, middle), np.where(has_changed, middle, high)
        # A function that sets in without a jump has changed by 1e-10 of what it does further on.
        sizes = change(sign * high)
        flat = flat & (sizes > least) & (sizes > 1e-6 * change(2 * sign * high))
    is_count = (centre == centre.round()) & (sizes >= _DELIBERATE * abs(centre))
    is_count &= total <= abs(centre)
    return _largest(sizes, flat & ~is_count)


def small_jumps(
    near: Neighbourhood, moved: Sequence[int], least: Array, noise: Array
) -> Jump | None:
    """The largest jump of an output that makes small jumps on both sides of the point.

    Jumps under `least` (relative) or `noise` (absolute) are ignored.
    """
    axis, candidates = _diagonal(near, moved), np.isfinite(near.centre)
    for sign in (1, -1):
        sizes, shares = _zoom(near, axis, sign, candidates, least, noise)
        candidates = (sizes > 0) & (shares < _DELIBERATE)
        if not candidates.any():
            break
    return _largest(sizes, candidates)


def _largest(sizes: Array, where: Array) -> Jump | None:
    if not where.any():
        return None
    row, column = np.unravel_index(np.argmax(np.where(where, sizes, 0)), sizes.shape)
    return Jump(int(row), int(column), float(sizes[row, column]))


def _diagonal(near: Neighbourhood, moved: Sequence[int]) -> Axis:
    """A line that moves each element by 5% to 25% of its size."""
    moves = []
    for index in moved:
        if near.arrays[index].size:
            elements = np.nan_to_num(near.elements(index), posinf=0, neginf=0)
            # Unequal shares, since a function may depend only on ratios or differences.
            shares = 0.15 + 0.1 * np.cos(np.arange(elements.shape[1]) + index)
            moves.append((index, slice(None), elements * shares))
    ones = np.ones((near.rows, 1))
    return Axis(moves, ones, ones, ones, ones)


def _zoom(
    near: Neighbourhood, axis: Axis, sign: int, candidates: Array, least: Array, noise: Array
) -> tuple[Array, Array]:
    """The jumps at one place of each row, and their shares of the values.

    This closes in on the largest fourth difference, which vanishes unless there is a jump.
    """
    start, spacing = np.zeros((near.rows, 1)), sign / 4
    live: Array = np.asarray(candidates.any(1, keepdims=True))
    values = np.stack([near.at([(axis, live * spacing * i)]) for i in range(5)])
    size = np.fmax.reduce(abs(values))
    threshold = np.maximum(least * size, noise)
    for _ in range(_HALVINGS):
        bumps = abs(np.diff(values, 4, axis=0))
        bumps = np.where(candidates & (bumps > threshold) & (bumps < size), bumps / size, 0)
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
    sizes = abs(np.diff(values, axis=0)).max(0)
    sizes = np.where(2 * bumps.max(0) * size > sizes, sizes, 0)
    return sizes, sizes / size

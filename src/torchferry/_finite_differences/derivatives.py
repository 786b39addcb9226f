"""Derivatives of any order by finite differences, with an estimate of their error, in NumPy.

`stencils` evaluates and fits the function, and `step_search` chooses the steps. This module turns
a request into axes to differentiate along, and judges the result. Inside, arrays have a row for
each independent problem, and a column for each output element.
"""

import functools
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from torchferry._finite_differences.stencils import Axis, Function, Line, Neighbourhood, mixed_probe
from torchferry._finite_differences.step_search import Array, Found, Limits, Probe, search

__all__ = ["Derivative", "Direction", "Function", "Partial", "differentiate", "require_memory"]

Partial = tuple[int, bool]  # an input, and whether by its imaginary part
Direction = Mapping[int, Array]  # a tangent for each of some inputs

_LONGEST_STEP = 1e32
_SHORTEST_STEP = 1e-40
_CANCELLED = 1e-13  # the rounding that remains when terms of ordinary size cancel
# The elements of a direction move together if their scales are within this ratio.
_BAND = 2.0**16
_MAX_BANDS = 12
_SET_NOISE = "register_finite_differences(noise=...), the relative error of its values"


class Derivative(NamedTuple):
    values: list[Array]  # one for each output
    errors: list[Array]  # absolute
    problem: str | None  # why the values may be wrong, and what to do about it


def differentiate(
    function: Function,
    arrays: Sequence[Array],
    wrt: Sequence[Partial | Direction],
    loop: int = 0,
    *,
    step: float | None = None,
    noise: float | None = None,
) -> Derivative:
    """The derivative of each output of `function` by every entry of `wrt` in turn.

    A partial derivative appends the core dimensions of its input, and a direction appends none.
    The first `loop` dimensions of the outputs, and of the inputs in `wrt`, are independent
    problems. `step` fixes the step, and `noise` is the relative error of the function's values.

    Examples
    --------
    >>> cube = lambda arrays: [arrays[0] ** 3]
    >>> print(differentiate(cube, [np.array(2.0)], [(0, False), (0, False)]).values[0].round(6))
    12.0
    """
    with np.errstate(all="ignore"):
        near = Neighbourhood(function, arrays, loop)
        cores = [near.arrays[entry[0]].shape[loop:] for entry in wrt if isinstance(entry, tuple)]
        trailing = tuple(itertools.chain(*cores))
        shape = (*near.centre.shape, math.prod(trailing))
        require_memory(math.prod(shape) * (near.centre.itemsize + 8))
        values, errors = np.zeros(shape, near.centre.dtype), np.zeros(shape)
        problem = None
        if values.size:
            moved = {i for entry in wrt for i in (entry[:1] if isinstance(entry, tuple) else entry)}
            estimator = _Estimator(near, sorted(moved), len(wrt), step, noise)
            for column, sums in enumerate(itertools.product(*map(estimator.axes, wrt))):
                for axes in itertools.product(*sums):
                    value, error = estimator.along(axes)
                    values[..., column] += value
                    errors[..., column] += error
            problem = estimator.problem()
    errors_by_output = [error.real for error in near.unflatten(errors, trailing)]
    return Derivative(near.unflatten(values, trailing), errors_by_output, problem)


def require_memory(nbytes: int) -> None:
    """Refuse a result that cannot fit. The system would grant it, and fail as it is filled."""
    if not hasattr(os, "sysconf"):  # Windows refuses the allocation itself.
        return
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if nbytes > total:
        raise MemoryError(
            f"Finite differences need {nbytes / 1e9:,.0f} GB for this Jacobian, and the machine "
            f"has {total / 1e9:,.0f} GB. Add a rule with register_vjp, use forward mode, or give "
            'an elementwise function signature="()->()".'
        )


class _AxisSurvey(NamedTuple):
    """What the function does along one axis, as a start for derivatives of higher order."""

    step: Array
    side: Array
    is_flat: Array
    is_rough: Array
    best: Probe


class _Estimator:
    """Derivatives of one order at one point, and the doubts that arose about them."""

    def __init__(
        self,
        near: Neighbourhood,
        moved: Sequence[int],
        order: int,
        step: float | None,
        noise: float | None,
    ) -> None:
        self.near, self.moved, self.order = near, moved, order
        self.step, self.declared_noise = step, noise
        inputs = max((_eps(near.arrays[index].dtype) for index in moved), default=0.0)
        eps = np.repeat([max(_eps(dtype), inputs) for dtype in near.dtypes], near.widths)
        self.precision = np.maximum(2 * eps, noise or 0)[None]
        self.goal = self.precision**0.65
        self.tolerance = np.maximum(
            1e-5 * 10 ** min(order - 1, 2), 30 * self.precision ** (4 / (4 + order))
        )
        self.relative_step = min(float(self.precision.max()) ** (1 / 6.4), 0.25)
        self.wanted = np.isfinite(near.centre)
        self.impurity = np.where(self.wanted, np.nan_to_num(abs(near.repeat() - near.centre)), 0)
        self.level = np.zeros(near.centre.shape)  # the most uncertainty that any estimate saw
        self.doubt: str | None = None
        self._partials: dict[Partial, list[list[Axis]]] = {}
        self._surveys: dict[Axis, _AxisSurvey] = {}
        self._estimates: dict[tuple[int, ...], tuple[Array, Array]] = {}

    def axes(self, entry: Partial | Direction) -> list[list[Axis]]:
        """For each element that `entry` appends, the axes whose derivatives add up to it."""
        if not isinstance(entry, tuple):
            return [_direction_axes(self.near, entry, split=self.step is None)]
        if entry not in self._partials:
            self._partials[entry] = [[axis] for axis in _partial_axes(self.near, *entry)]
        return self._partials[entry]

    def along(self, axes: Sequence[Axis]) -> tuple[Array, Array]:
        """The derivative along all of `axes`, and its error."""
        key = tuple(sorted(map(id, axes)))  # The order of differentiation does not matter.
        if key in self._estimates:
            return self._estimates[key]
        weight = functools.reduce(np.multiply, [axis.weight for axis in axes])
        wanted = self.wanted & (weight != 0)
        if len(axes) == 1:
            found, _ = self._search_line(self._line(axes[0]), 1, wanted)
            self._judge(found, [], axes, wanted)
        else:
            found = self._search_mixed(axes, wanted)
        best, unmoved = found.best, np.where(weight == 0, 0, np.nan)
        # Values that are nothing but rounding, as in sin(x)**2 + cos(x)**2 - 1, have no slope.
        is_rounding = (best.magnitude < 100 * best.level) & (best.level < _CANCELLED)
        value = np.where(is_rounding & (abs(best.value) <= best.error), 0, best.value)
        estimate = (
            np.where(wanted, value * weight, unmoved),
            np.where(wanted, best.error * weight, unmoved),
        )
        if len(axes) > 1:
            self._estimates[key] = estimate
        return estimate

    def _line(self, axis: Axis) -> Line:
        return Line(self.near, axis, self.precision, self.impurity)

    def _limits(self, axis: Axis) -> Limits:
        if self.step is not None:
            step = np.full_like(axis.size, self.step)
            return Limits(step, step * np.inf, step * 0, step * 0)
        floor = np.where(axis.size > 0, 16 * axis.resolution, _SHORTEST_STEP)
        start = self.relative_step * np.where(axis.size > 0, axis.size, axis.unit)
        ceiling = np.maximum(axis.size, _LONGEST_STEP)
        return Limits(start, floor, ceiling, self.relative_step * axis.unit)

    def _search_line(self, line: Line, order: int, wanted: Array) -> tuple[Found, Array]:
        """The derivative along a line, and the side that each row took: 0 for both."""
        limits = self._limits(line.axis)
        found = search(functools.partial(line.probe, order, None), limits, order, self.goal, wanted)
        if self.step is None:
            found = self._at_a_small_scale(line, order, found, wanted & (line.axis.size == 0))
        sides = np.zeros_like(limits.start)
        # At the edge of the domain, only a step away from the edge can be long enough.
        cramped = wanted & found.left_domain & ~(found.best.level < self.goal * found.best.signal)
        for sign in (1.0, -1.0) if cramped.any() else ():
            probe = functools.partial(line.probe, order, np.full_like(sides, sign))
            other = search(probe, limits, order, self.goal, cramped)
            best = found.best
            better = (10 * other.best.error < best.error) & other.best.agrees_with(best)
            better = cramped & np.isfinite(other.best.residual) & (better | np.isinf(best.residual))
            found = _merged(found, better, other)
            sides = np.where(better.any(1, keepdims=True), sign, sides)
        return found, sides

    def _at_a_small_scale(self, line: Line, order: int, found: Found, at_zero: Array) -> Found:
        """Try far shorter steps at zero, where the input says nothing of the function's scale.

        A polynomial fits at any step, and its highest term then rounds the rest away. With
        t = x / 1e-20, that hides the slope of t + t**2 and the sine in t + sin(t).
        """
        probe = functools.partial(line.probe, order, None)
        best, hidden = found.best, at_zero
        while hidden.any():
            hidden = hidden & (best.signal > best.magnitude / 2) & (best.step > 1e-30)
            hidden &= best.error > 100 * self.goal * abs(best.value)
            if hidden.any():
                start = np.where(hidden, best.step, 0).max(1, keepdims=True) * 1e-9
                other = search(
                    probe, Limits(start, start, start * 1e6, start * 0), order, self.goal, hidden
                )
                best = other.best
                hidden &= best.agrees_with(found.best) & (best.error < found.best.error)
                found = _merged(found, hidden & (best.error < abs(best.value) / 10), other)
        # A search that found no signal ended at a huge step, so its first probe must tell.
        best = found.best
        missed = at_zero & (np.where(best.shows(best.signal), best.missed, found.first.missed) > 0)
        if not missed.any():
            return found
        limits = self._limits(line.axis)
        limits = Limits(line.close, limits.floor, limits.start, limits.start * 0)
        other = search(probe, limits, order, self.goal, missed)
        # Without curvature, it was rounding that hid a term at the short step.
        return _merged(found, missed & (other.best.level < 1e-3 * other.best.curvature), other)

    def _survey(self, axis: Axis) -> _AxisSurvey:
        if axis in self._surveys:
            return self._surveys[axis]
        line, limits = self._line(axis), self._limits(axis)
        wanted = self.wanted & (axis.weight != 0)
        found, side = self._search_line(line, 2, wanted)
        best = found.best
        curved, sloped = wanted & best.shows(best.curvature), wanted & best.shows(best.spread)
        step = _row_min(best.step, curved)
        straight = sloped & np.isinf(step)
        if straight.any():
            # The search for curvature ended at a huge step, which would swamp the other axes.
            slope = self._search_line(line, 1, straight)[0].best
            modest = np.minimum(np.maximum(slope.step, axis.unit / 16), found.longest)
            step = np.minimum(step, _row_min(modest, straight))
            best = best.replaced(straight, slope._replace(signal=best.signal * 0))
        is_flat = np.isinf(step)
        usual = np.minimum(
            np.maximum(limits.start, limits.ordinary), _row_min(found.longest, wanted)
        )
        step = np.where(is_flat, usual, step)
        self._surveys[axis] = _AxisSurvey(step, side, is_flat, self._is_rough(found), best)
        return self._surveys[axis]

    def _search_mixed(self, axes: Sequence[Axis], wanted: Array) -> Found:
        """Scale the steps that suit each axis by a common factor."""
        surveys = {axis: self._survey(axis) for axis in axes}
        sides = {axis: survey.side for axis, survey in surveys.items()}
        fits = [survey.best for survey in surveys.values()]
        # The part of an axis's uncertainty that does not grow with the function's values.
        noise = functools.reduce(np.maximum, [_excess(fit, self.precision) for fit in fits])

        def run(scaled: dict[Axis, Array], start: float, ceiling: float, wanted: Array) -> Found:
            def probe(scale: Array) -> Probe:
                steps = {
                    axis: survey.step * np.where(scaled[axis], scale, scale > 0)
                    for axis, survey in surveys.items()
                }
                return mixed_probe(self.near, axes, steps, sides, self.precision, noise, scale)

            floors = [self._limits(a).floor / s.step * scaled[a] for a, s in surveys.items()]
            ones = np.ones_like(floors[0])
            floor = functools.reduce(np.fmax, floors)
            limits = Limits(start * ones, floor, ceiling * ones, 0 * ones)
            return search(probe, limits, len(axes), self.goal, wanted)

        everywhere = dict.fromkeys(surveys, np.array(True))
        if self.step is not None:
            found = run(everywhere, 1, 0, wanted)
        else:
            # A higher order divides by a higher power of the step, so it needs a longer one.
            start = float(self.precision.max()) ** (1 / (len(axes) + 4) - 1 / 6)
            found = run(everywhere, start, 16 * start, wanted)
            # An axis along which nothing changed has not shown its scale: x in y * f(x) at y = 0.
            changes = {axis: s.best.spread.max(1, keepdims=True) for axis, s in surveys.items()}
            slight = 1e-6 * functools.reduce(np.maximum, changes.values())
            flat = {
                axis: survey.is_flat | ((axis.size == 0) & (changes[axis] < slight))
                for axis, survey in surveys.items()
            }
            accurate = found.best.level < np.sqrt(self.goal) * found.best.signal
            unsure = wanted & functools.reduce(np.logical_or, flat.values())
            unsure &= ~accurate.any(1, keepdims=True)
            if unsure.any() and len(surveys) > 1:
                other = run(flat, 1, _LONGEST_STEP, unsure)
                found = _merged(found, unsure & other.best.shows(other.best.signal), other)
        self._judge(found, list(surveys.values()), axes, wanted)
        return found

    def _is_rough(self, found: Found) -> Array:
        """Whether the function forced the step down so far that the error is large."""
        first = found.first
        visible = np.maximum(
            100 * self.goal * np.maximum(first.spread, first.magnitude), _CANCELLED
        )
        forced = first.residual > visible
        return np.asarray(forced & (found.best.error > self.tolerance * first.signal * first.gain))

    def _judge(
        self, found: Found, surveys: Sequence[_AxisSurvey], axes: Sequence[Axis], wanted: Array
    ) -> None:
        """Record a doubt if an estimate is poor for any reason but the rounding of the values."""
        best, fits, tolerance = found.best, [survey.best for survey in surveys], self.tolerance
        self.level = np.fmax(self.level, _excess(best, self.precision))
        # A derivative that is zero is judged against the terms of higher order.
        signal = functools.reduce(np.maximum, [fit.signal for fit in fits], best.signal)
        poor = wanted & ~(best.level <= tolerance * signal)
        if self.doubt or not poor.any():
            return
        size = functools.reduce(
            np.maximum, [np.maximum(p.spread, p.magnitude) for p in (best, *fits)]
        )
        if (poor & np.isinf(best.residual)).any():
            cause = f"raises {self.near.failure!r}" if self.near.failure else "is not finite"
            self.doubt = (
                f"finite differences give NaN, because the function {cause} on both sides of "
                "this point. Add a rule with register_vjp."
            )
            return
        noisy = (best.level > 100 * self.goal * size) & (best.level > _CANCELLED)
        rough = functools.reduce(
            np.logical_or, [s.is_rough for s in surveys], self._is_rough(found)
        )
        # A large constant term can round away a derivative of ordinary size.
        swamped = best.shows(best.signal) & (
            best.level > np.maximum(100 * tolerance * signal, 1e-9)
        )
        bad = poor & (noisy | rough | swamped)
        if bad.any():
            at = np.unravel_index(np.argmax(np.where(bad, best.error, -1)), bad.shape)
            weight = math.prod(float(axis.weight[at[0], 0]) for axis in axes)
            fix = "another step=" if self.step else _SET_NOISE
            self.doubt = (
                f"a derivative of order {self.order} by finite differences is "
                f"{best.value[at] * weight:.3g}, with an error of about "
                f"{best.error[at] * weight:.1g}. The function is noisy, not smooth at this point, "
                f"or changes too little for its precision. Add a rule with register_vjp, or pass "
                f"{fix}."
            )

    def problem(self) -> str | None:
        largest = np.where(self.wanted, abs(self.near.centre), 0).max(1, keepdims=True)
        # Sums that run on several threads differ in their last digits from call to call.
        if (self.impurity > np.maximum(1e-12, 16 * self.precision) * largest).any():
            return (
                f"the function is not pure: two calls with the same input differ by "
                f"{self.impurity.max():.2g}, so finite differences are unreliable. Fix its random "
                f"seed, or pass {_SET_NOISE}."
            )
        if self.doubt is None and self.step is None and self.declared_noise is None:
            least = np.maximum(1e-7 if self.order == 1 else 1e-9, 100 * self.precision)
            jump = _relative_jump(self.near, self.moved, least, 100 * self.level)
            if jump:
                return (
                    f"the function is noisy: it jumps by {jump:.1g} of its value on both sides of "
                    "this point, as adaptive solvers do. Finite differences give the slope between "
                    "two jumps, which may be far from the trend. Tighten the solver's tolerance, "
                    f"or pass {_SET_NOISE}."
                )
        return self.doubt


def _eps(dtype: np.dtype[np.generic]) -> float:
    return float(np.finfo(dtype.name if dtype.kind in "fc" else float).eps)


def _row_min(values: Array, where: Array) -> Array:
    return np.asarray(np.where(where, values, np.inf).min(1, keepdims=True))


def _excess(probe: Probe, precision: Array) -> Array:
    level = probe.level
    return np.where(np.isfinite(level) & (level > precision * probe.magnitude), level, 0)


def _merged(found: Found, where: Array, other: Found) -> Found:
    return Found(
        found.best.replaced(where, other.best),
        found.first.replaced(where, other.first),
        found.left_domain,
        np.where(where, other.longest, found.longest),
    )


def _partial_axes(near: Neighbourhood, index: int, imaginary: bool) -> list[Axis]:
    sizes = np.nan_to_num(abs(near.elements(index)), posinf=0)
    resolutions, sizes = np.spacing(sizes).astype(float), sizes.astype(float)
    units, ones = np.maximum(sizes, 1), np.ones((near.rows, 1))
    velocity = np.array(1j if imaginary else 1.0)
    columns = [slice(column, column + 1) for column in range(sizes.shape[1])]
    return [
        Axis([(index, at, velocity)], sizes[:, at], units[:, at], resolutions[:, at], ones)
        for at in columns
    ]


def _direction_axes(near: Neighbourhood, direction: Direction, split: bool) -> list[Axis]:
    """Axes that add up to `direction`, each of which moves elements of a similar scale.

    A step that suits a small element is lost in the rounding of a large one.
    """
    tangents = {
        index: np.broadcast_to(tangent, near.arrays[index].shape).reshape(near.rows, -1)
        for index, tangent in direction.items()
        if near.arrays[index].size
    }
    if not tangents:
        return []
    speeds = np.concatenate([abs(tangent) for tangent in tangents.values()], 1, dtype=float)
    sizes = np.concatenate([abs(near.elements(index)) for index in tangents], 1, dtype=float)
    sizes = np.nan_to_num(sizes, posinf=0)
    eps = max(_eps(near.arrays[index].dtype) for index in tangents)
    bands = [speeds != 0]
    if split:
        # Zero says nothing of an element's scale, and is often the edge of its domain.
        forward = np.concatenate([tangent.real > 0 for tangent in tangents.values()], 1)
        zero, left = bands[0] & (sizes == 0), bands[0] & (sizes != 0)
        bands = [zero & forward, zero & ~forward]
        scales = np.log(sizes) - np.log(speeds)
        width = math.log(min(_BAND, eps**-0.33))
        for _ in range(_MAX_BANDS - 1):
            bands.append(left & (scales <= _row_min(scales, left) + width))
            left = left & ~bands[-1]
            if not left.any():
                break
        bands.append(left)
    ends = np.cumsum([tangent.shape[1] for tangent in tangents.values()])[:-1]
    axes = []
    for band in filter(np.any, bands):
        weight = np.where(band, speeds, 0).max(1, keepdims=True)
        moves = [
            (index, slice(None), np.where(part, tangent / weight, 0))
            for (index, tangent), part in zip(
                tangents.items(), np.split(band, ends, 1), strict=True
            )
        ]
        reach = np.where(band, sizes * (weight / speeds), 0)
        size = np.nan_to_num(_row_min(reach, band), posinf=0)
        unit = np.nan_to_num(
            _row_min(np.maximum(sizes, 1) * (weight / speeds), band), nan=1, posinf=1
        )
        coarsest = np.fmin(reach.max(1, keepdims=True), _BAND * size)
        axes.append(
            Axis(moves, size, unit, np.spacing(coarsest) * (eps / _eps(size.dtype)), weight)
        )
    return axes


def _relative_jump(near: Neighbourhood, moved: Sequence[int], least: Array, noise: Array) -> float:
    """The size of the small jumps that an output makes on both sides of the point, or zero.

    An adaptive solver is smooth between the inputs at which it changes its number of steps, so no
    short probe shows its error. Jumps under `least` (relative) or `noise` (absolute) are ignored.
    """
    moves = []
    for index in moved:
        elements = near.elements(index) if near.arrays[index].size else np.zeros((near.rows, 0))
        shares = 0.15 + 0.1 * np.cos(np.arange(elements.shape[1]) + index)
        moves.append((index, slice(None), np.nan_to_num(elements, posinf=0, neginf=0) * shares))
    ones = np.ones((near.rows, 1))
    axis = Axis([move for move in moves if move[2].size], ones, ones, ones, ones)
    candidates, jumps = np.isfinite(near.centre), []
    for sign in (1, -1):
        # Zoom in on the largest fourth difference. It vanishes unless there is a jump.
        start, spacing = 0.0, sign / 4
        values = np.stack([near.at([(axis, ones * spacing * i)]) for i in range(5)])
        size = abs(values).max(0)
        for _ in range(32):
            bumps = abs(np.diff(values, 4, axis=0)) / size
            bumps[~(candidates & (bumps > np.maximum(least, noise / size)) & (bumps < 1))] = 0
            if not bumps.any():
                return 0.0
            window, row, column = np.unravel_index(np.argmax(bumps), bumps.shape)
            start, spacing = start + int(window) * spacing, spacing / 2
            coarse, values = values[window : window + 5], np.empty((9, *size.shape), values.dtype)
            values[::2] = coarse
            values[1::2] = [near.at([(axis, ones * (start + spacing * i))]) for i in (1, 3, 5, 7)]
        jump = abs(np.diff(values, axis=0)).max(0) / size
        candidates = bumps.any(0) & (jump < 0.1)
        jumps.append(float(jump[row, column]))
        if not candidates.any():
            return 0.0
    return max(jumps)

"""Derivatives of any order by finite differences, with an estimate of their error, in NumPy.

`stencils` evaluates and fits the function, and `step_search` chooses the steps. This module runs
them along each of the `axes` of a request, and judges the result. Inside, arrays have a row for
each independent problem, and a column for each output element.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from torchferry._finite_differences import jumps
from torchferry._finite_differences.axes import (
    Direction,
    direction_axes,
    epsilon,
    float_info,
    partial_axes,
    row_min,
)
from torchferry._finite_differences.stencils import Axis, Function, Line, Neighbourhood, mixed_probe
from torchferry._finite_differences.step_search import (
    CANCELLED,
    Array,
    Found,
    Limits,
    Probe,
    search,
)

__all__ = ["Derivative", "Direction", "Function", "Partial", "differentiate", "jacobian_too_large"]

Partial = tuple[int, bool]  # an input, and whether by its imaginary part

# An input of zero has no scale of its own. These cover the scales of physics in SI units.
_LONGEST_STEP = 1e32
_SHORTEST_STEP = 1e-40
_REACH = 0.5  # of max(|x|, 1): a move that keeps the sign and the order of size of a large input
_LEVELLED_OFF = 1e-9  # A function of ordinary size that changes by less is flat, as tanh(11) is.
_FAR_ABOVE = 100  # the margin by which an effect must exceed an estimate of rounding to be real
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
    fits_in_memory: Callable[[int], bool] = lambda nbytes: True,
) -> Derivative:
    """The derivative of each output of `function` by every entry of `wrt` in turn.

    A partial derivative appends the core dimensions of its input, and a direction appends none.
    The first `loop` dimensions of the outputs, and of the inputs in `wrt`, are independent
    problems. `step` fixes the step, and `noise` is the relative error of the function's values.
    `fits_in_memory` is asked about the size of the result, before any work is spent on it.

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
        if not fits_in_memory(nbytes := math.prod(shape) * (near.centre.itemsize + 8)):
            raise jacobian_too_large(nbytes)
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


def jacobian_too_large(nbytes: int) -> MemoryError:
    return MemoryError(
        f"Finite differences need {nbytes / 1e9:,.0f} GB for this Jacobian, which does not fit in "
        "memory. Add a rule with register_vjp, use forward mode, or give an elementwise function "
        'signature="()->()".'
    )


class _AxisSurvey(NamedTuple):
    """What the function does along one axis, as a start for derivatives of higher order."""

    step: Array
    side: Array
    is_flat: Array
    is_rough: Array
    is_level: Array  # whether the function has levelled off around the point
    is_smooth: Array  # whether the first probe fitted it to three digits
    best: Probe


class _Doubt(NamedTuple):
    error: float
    message: str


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
        self.near, self.order = near, order
        self.step, self.declared_noise = step, noise
        self.is_noisy = noise is not None and noise > CANCELLED
        inputs = max((epsilon(near.arrays[index].dtype) for index in moved), default=0.0)
        eps = np.repeat([max(epsilon(dtype), inputs) for dtype in near.dtypes], near.widths)
        self.precision = np.maximum(2 * eps, noise or 0)[None]
        # The search stops at two thirds of the digits. More would cost further probes.
        self.goal = self.precision**0.65
        # What is refused: the relative tolerance of gradcheck is 1e-3, and this is 100 times less
        # at first order. Noise allows no better than precision ** (4 / (4 + order)).
        self.tolerance = np.maximum(
            1e-5 * 10 ** min(order - 1, 2), 30 * self.precision ** (4 / (4 + order))
        )
        # Half precision has the digits for a first derivative, and for no other.
        self.is_half = np.asarray((eps > 1e-4) & (noise is None))
        self.tolerance = np.where(self.is_half, 1e-2**order, self.tolerance)
        # The residual of a function of ordinary shape meets the goal at this step.
        self.relative_step = min(float(self.precision.max()) ** (1 / 6.4), 0.25)
        self.wanted = np.isfinite(near.centre)
        self.impurity = np.where(self.wanted, np.nan_to_num(abs(near.repeat() - near.centre)), 0)
        # Numbers that underflow have fewer digits than their dtype.
        tiny = [float(float_info(dtype).smallest_subnormal) for dtype in near.dtypes]
        self.least_noise = np.maximum(self.impurity, 2 * np.repeat(tiny, near.widths))
        self.level = np.zeros(near.centre.shape)  # the most uncertainty that any estimate saw
        self.doubt: _Doubt | None = None  # about the entry with the largest error
        self.responds = np.zeros((near.rows, 1), bool)  # whether any change exceeded the noise
        self.varies = np.zeros_like(self.responds)
        # For each element of the moved inputs, the longest step that suited it.
        self._steps = {i: np.zeros(near.elements(i).shape) for i in moved if near.arrays[i].size}
        self._partials: dict[Partial, list[list[Axis]]] = {}
        self._surveys: dict[Axis, _AxisSurvey] = {}
        self._estimates: dict[tuple[int, ...], tuple[Array, Array]] = {}

    def axes(self, entry: Partial | Direction) -> list[list[Axis]]:
        """For each element that `entry` appends, the axes whose derivatives add up to it."""
        if not isinstance(entry, tuple):
            return [direction_axes(self.near, entry, split=self.step is None)]
        if entry not in self._partials:
            self._partials[entry] = [[axis] for axis in partial_axes(self.near, *entry)]
        return self._partials[entry]

    def along(self, axes: Sequence[Axis]) -> tuple[Array, Array]:
        """The derivative along all of `axes`, and its error."""
        key = tuple(sorted(map(id, axes)))  # The order of differentiation does not matter.
        if key in self._estimates:
            return self._estimates[key]
        weight = functools.reduce(np.multiply, [axis.weight for axis in axes])
        wanted = self.wanted & (weight != 0)
        if len(axes) == 1:
            line = self._line(axes[0])
            found, _ = self._search_line(line, 1, wanted)
            found = self._across_a_kink(line, found, self._is_bad(found, [], wanted))
            self._check_flat(axes[0], found, wanted)
            self._note_step(axes[0], found, wanted)
            self._judge(found, [], axes, wanted)
        else:
            found = self._search_mixed(axes, wanted)
        best, unmoved = found.best, np.where(weight == 0, 0, np.nan)
        # Values that are nothing but rounding, as in sin(x)**2 + cos(x)**2 - 1, have no slope.
        # By chance, a residual can be a hundredth of that rounding, and a value a few errors.
        is_rounding = (best.magnitude < 10 * _FAR_ABOVE * best.level) & (best.level < CANCELLED)
        value = np.where(is_rounding & (abs(best.value) <= 4 * best.error), 0, best.value)
        estimate = (
            np.where(wanted, value * weight, unmoved),
            np.where(wanted, best.error * weight, unmoved),
        )
        if len(axes) > 1:
            self._estimates[key] = estimate
        return estimate

    def _note_step(self, axis: Axis, found: Found, wanted: Array) -> None:
        step = np.nan_to_num(row_min(found.best.step, wanted), posinf=0)
        for index, elements, velocity in axis.moves:
            steps = self._steps[index][:, elements]
            np.fmax(steps, step * abs(velocity), out=steps)

    def _scales(self) -> dict[int, Array]:
        """The moved inputs. One below 1 is made larger if it took a step that is long for it."""
        scales = {}
        for index, steps in self._steps.items():
            elements = np.nan_to_num(self.near.elements(index), posinf=0, neginf=0)
            sizes = np.maximum(abs(elements), np.minimum(steps / self.relative_step, 1))
            scales[index] = sizes * np.where(elements == 0, 1, elements / abs(elements))
        return scales

    def _line(self, axis: Axis) -> Line:
        return Line(self.near, axis, self.precision, self.least_noise)

    def _limits(self, axis: Axis) -> Limits:
        if self.step is not None:
            step = np.full_like(axis.size, self.step)
            return Limits(step, step * np.inf, step * 0, step * 0, step)
        floor = np.where(axis.size > 0, 16 * axis.resolution, _SHORTEST_STEP)
        start = self.relative_step * np.where(axis.size > 0, axis.size, axis.unit)
        reach = _REACH * axis.unit
        ceiling = reach if self.is_noisy else np.maximum(axis.size, _LONGEST_STEP)
        return Limits(start, floor, ceiling, self.relative_step * axis.unit, reach)

    def _search_line(self, line: Line, order: int, wanted: Array) -> tuple[Found, Array]:
        """The derivative along a line, and the side that each row took: 0 for both."""
        limits = self._limits(line.axis)
        found = search(functools.partial(line.probe, order, None), limits, order, self.goal, wanted)
        if self.step is None:
            found = self._at_a_small_scale(line, order, found, wanted & (line.axis.size == 0))
            found = self._above_cancellation(line, order, found, wanted & (line.axis.size > 0))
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

    def _across_a_kink(self, line: Line, found: Found, bad: Array) -> Found:
        """The mean of the two slopes, where the function is smooth on each side of the point."""
        if not bad.any():
            return found
        limits, sides = self._limits(line.axis), []
        for sign in (1.0, -1.0):
            probe = functools.partial(line.probe, 1, np.full_like(limits.start, sign))
            side = search(probe, limits, 1, self.goal, bad)
            best = side.best
            is_exact = best.residual <= np.maximum(4 * best.rounding, self.goal * best.spread)
            is_exact &= best.rounding <= np.maximum(self.goal * best.magnitude, CANCELLED)
            bad = bad & is_exact & ~self._is_rough(side) & ~self._is_bad(side, [], bad)
            if not bad.any():
                return found
            sides.append(side)
        right, left = (side.best for side in sides)
        # Noise and rounded values can be smooth over a short stretch too, but then the two sides
        # are one curve.
        differ = ~right.agrees_with(left) | (right.shows(right.spread) != left.shows(left.spread))
        differ |= abs(right.value) + abs(left.value) <= right.error + left.error
        bad = bad & differ & (right.spread + left.spread > 0)
        steeper = _merged(sides[0], left.spread > right.spread, sides[1])
        mean = steeper.best._replace(value=(right.value + left.value) / 2)
        return _merged(found, bad, steeper._replace(best=mean))

    def _at_a_small_scale(self, line: Line, order: int, found: Found, at_zero: Array) -> Found:
        """Try far shorter steps at zero, where the input says nothing of the function's scale.

        A polynomial fits at any step, and its highest term then rounds the rest away. With
        t = x / 1e-20, that hides the slope of t + t**2 and the sine in t + sin(t).
        """
        probe = functools.partial(line.probe, order, None)
        best, hidden = found.best, at_zero
        while hidden.any():
            hidden = hidden & (best.signal > best.magnitude / 2) & (best.step > 1e-30)
            hidden &= best.error > _FAR_ABOVE * self.goal * abs(best.value)
            if hidden.any():
                start = np.where(hidden, best.step, 0).max(1, keepdims=True) * 1e-9
                # Each round covers six of the nine powers of ten that it went down.
                limits = Limits(start, start, start * 1e6, start * 0, start * 1e6)
                other = search(probe, limits, order, self.goal, hidden)
                best = other.best
                hidden &= best.agrees_with(found.best) & (best.error < found.best.error)
                found = _merged(found, hidden & (best.error < abs(best.value) / 10), other)
        # A search that found no signal ended at a huge step, so its first probe must tell.
        best = found.best
        missed = at_zero & (np.where(best.shows(best.signal), best.missed, found.first.missed) > 0)
        if not missed.any():
            return found
        limits = self._limits(line.axis)
        limits = Limits(line.close, limits.floor, limits.start, limits.start * 0, limits.start)
        other = search(probe, limits, order, self.goal, missed)
        # Without curvature, it was rounding that hid a term at the short step.
        return _merged(found, missed & (other.best.level < 1e-3 * other.best.curvature), other)

    def _above_cancellation(self, line: Line, order: int, found: Found, wanted: Array) -> Found:
        """Start again from the step for an input of 1, where a far shorter one is in doubt.

        Near zero, sqrt(1 + t*t) - 1 is rounded as 1 is. To a step in proportion to t, that looks
        like the shape of the function, so the search may never get past it.
        """
        best, first, limits = found.best, found.first, self._limits(line.axis)
        is_short = wanted & (np.maximum(best.step, limits.start) < limits.ordinary / 16)
        # Rounded values can fit by chance, so the first probe counts too.
        was_rough = (first.residual > self.goal * first.spread) & (first.residual < CANCELLED)
        # A straight line may be what rounding has left: exp(t) - 1 - t is exactly -t near zero.
        is_sure = best.shows(best.curvature) & first.shows(first.curvature) & ~was_rough
        doubtful = is_short & ~(is_sure & (best.level < self.tolerance / _FAR_ABOVE * best.signal))
        if self.is_noisy or not doubtful.any():
            return found
        start, probe = limits.ordinary, functools.partial(line.probe, order, None)
        limits = Limits(start, start / 256, limits.ceiling, start * 0, limits.reach)
        other = search(probe, limits, order, self.goal, doubtful)
        level = other.best.level
        is_clear = level < np.minimum(self.tolerance * other.best.signal, _LEVELLED_OFF)
        # A residual can be a tenth of the unit to which the values were rounded.
        short = best.with_noise(10 * np.maximum(level, np.where(was_rough, first.residual, 0)))
        is_better = other.best.agrees_with(short) & (other.best.error < short.error)
        return _merged(found, doubtful & is_clear & is_better, other)

    def _survey(self, axis: Axis) -> _AxisSurvey:
        if axis in self._surveys:
            return self._surveys[axis]
        line, limits = self._line(axis), self._limits(axis)
        wanted = self.wanted & (axis.weight != 0)
        found, side = self._search_line(line, 2, wanted)
        self._check_flat(axis, found, wanted)
        self._note_step(axis, found, wanted)
        best = found.best
        curved, sloped = wanted & best.shows(best.curvature), wanted & best.shows(best.spread)
        step = row_min(best.step, curved)
        straight = sloped & np.isinf(step)
        if straight.any():
            # The search for curvature ended at a huge step, which would swamp the other axes.
            slope = self._search_line(line, 1, straight)[0].best
            modest = np.minimum(np.maximum(slope.step, axis.unit / 16), found.longest)
            step = np.minimum(step, row_min(modest, straight))
            best = best.replaced(straight, slope._replace(signal=best.signal * 0))
        is_flat = np.isinf(step)
        usual = np.minimum(
            np.maximum(limits.start, limits.ordinary), row_min(found.longest, wanted)
        )
        step = np.where(is_flat, usual, step)
        first = found.first
        is_level = first.spread < _LEVELLED_OFF * np.minimum(first.magnitude, 1)
        is_smooth = first.residual <= np.maximum(first.rounding, 1e-3 * first.spread)
        self._surveys[axis] = _AxisSurvey(
            step, side, is_flat, self._is_rough(found), is_level, is_smooth, best
        )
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
            reaches = [
                np.where(scaled[a], self._limits(a).reach / s.step, np.inf)
                for a, s in surveys.items()
            ]
            reach = np.minimum(functools.reduce(np.fmin, reaches), ceiling)
            if self.is_noisy and self.step is None:
                limits = Limits(np.minimum(start, reach), floor, reach, 0 * ones, reach)
            else:
                limits = Limits(start * ones, floor, ceiling * ones, 0 * ones, reach)
            return search(probe, limits, len(axes), self.goal, wanted)

        everywhere = dict.fromkeys(surveys, np.array(True))
        if self.step is not None:
            found = run(everywhere, 1, 0, wanted)
        else:
            # A higher order divides by a higher power of the step, so it needs a longer one.
            start = float(self.precision.max()) ** (1 / (len(axes) + 4) - 1 / 6)
            # The steps of the surveys already suit a declared noise, and leave no room.
            found = run(everywhere, start, (2 if self.is_noisy else 16) * start, wanted)
            # The corners lie further out than the surveys went, and may have left the domain.
            outside = wanted & np.isinf(found.first.residual)
            if outside.any():
                nearer = start / (2 * len(axes))
                other = run(everywhere, nearer, nearer, outside)
                found = _merged(found, outside & np.isfinite(other.first.residual), other)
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
        # In the tail of a distribution, a step that is long enough to see a change sees the bulk.
        is_zero = functools.reduce(np.logical_or, [s.is_level for s in surveys.values()])
        is_zero = functools.reduce(np.logical_and, [s.is_smooth for s in surveys.values()], is_zero)
        is_zero = is_zero & (abs(found.best.value) <= 2 * found.best.error)
        found = found._replace(best=found.best._replace(value=found.best.value * ~is_zero))
        self._judge(found, list(surveys.values()), axes, wanted & ~is_zero)
        return found

    def _is_rough(self, found: Found) -> Array:
        """Whether the function forced the step down so far that the error is large."""
        first = found.first
        visible = np.maximum(
            _FAR_ABOVE * self.goal * np.maximum(first.spread, first.magnitude), CANCELLED
        )
        # Noise that is too slight to see still ruins an estimate from a far shorter step.
        forced = (first.residual > visible) | (
            (found.best.error > _FAR_ABOVE**2 * first.error) & (found.best.value != 0)
        )
        forced &= np.isfinite(first.residual)  # The edge of the domain is no roughness.
        return np.asarray(forced & (found.best.error > self.tolerance * first.signal * first.gain))

    def _is_bad(self, found: Found, surveys: Sequence[_AxisSurvey], wanted: Array) -> Array:
        """Whether an estimate is poor for any reason but the rounding of the values."""
        best, fits, tolerance = found.best, [survey.best for survey in surveys], self.tolerance
        # A derivative that is zero is judged against the terms of higher order.
        signal = functools.reduce(np.maximum, [fit.signal for fit in fits], best.signal)
        poor: Array = wanted & ~(best.level <= tolerance * signal)
        if not poor.any():
            return poor
        size = functools.reduce(
            np.maximum, [np.maximum(p.spread, p.magnitude) for p in (best, *fits)]
        )
        noisy = (best.level > _FAR_ABOVE * self.goal * size) & (best.level > CANCELLED)
        noisy |= self.is_half & (best.spread > 0)
        rough = functools.reduce(
            np.logical_or, [s.is_rough for s in surveys], self._is_rough(found)
        )
        # A large constant term can round away a derivative of ordinary size.
        swamped = best.shows(best.signal) & (
            best.level > np.maximum(_FAR_ABOVE * tolerance * signal, _LEVELLED_OFF)
        )
        return np.asarray(poor & (noisy | rough | swamped | np.isinf(best.residual)))

    def _judge(
        self, found: Found, surveys: Sequence[_AxisSurvey], axes: Sequence[Axis], wanted: Array
    ) -> None:
        """Record a doubt if an estimate is bad, and worse than those before it."""
        best = found.best
        self.level = np.fmax(self.level, _excess(best, self.precision))
        for fit in (best, *(survey.best for survey in surveys)):
            self.responds |= (wanted & fit.shows(fit.spread)).any(1, keepdims=True)
        self.varies |= (wanted & (best.value != 0)).any(1, keepdims=True)
        bad = self._is_bad(found, surveys, wanted)
        if self.step is None and self.declared_noise is None:
            # Whole numbers that step by one are counts, whose trend is not their slope.
            centre, excess = self.near.centre, _excess(best, _FAR_ABOVE * self.precision)
            bad = bad | (wanted & (centre == centre.round()) & (excess > 0.01) & (excess < 2))
        if not bad.any():
            return
        weight = functools.reduce(np.multiply, [axis.weight for axis in axes])
        # A short step can fit one smooth piece of a noisy function, far from the trend.
        errors = np.fmax(best.error, abs(best.value - found.first.value)) * weight
        row, column = map(int, np.unravel_index(np.argmax(np.where(bad, errors, -1)), bad.shape))
        error = float(errors[row, column])
        if self.doubt and self.doubt.error >= error:
            return
        by = " and ".join(self.near.axis_name(row, axis) for axis in axes)
        entry = f"the derivative of {self.near.output_name(row, column)} by {by}"
        if np.isinf(best.residual[row, column]):
            cause = f"raises {self.near.failure!r}" if self.near.failure else "is not finite"
            message = (
                f"finite differences give NaN for {entry}, because the function {cause} on both "
                "sides of this point. Add a rule with register_vjp."
            )
        else:
            message = (
                f"finite differences give {(best.value * weight)[row, column]:.3g} for {entry}, "
                f"with an error of about {error:.1g}. The function is noisy, not smooth at this "
                "point, or changes too little for its precision. Add a rule with register_vjp, or "
                f"pass {'another step=' if self.step else _SET_NOISE}."
            )
        self.doubt = _Doubt(error, message)

    def _check_flat(self, axis: Axis, found: Found, wanted: Array) -> None:
        """Record a doubt if an output that did not change is a rounded one."""
        best = found.best
        flat = wanted & (best.spread == 0)
        if self.step is not None or not flat.any():
            return
        # An output that responds has shown that the input's own size is its scale.
        has_scale = (wanted & ~flat).any(1, keepdims=True) & (axis.size > 0)
        # Short of the reach, at which a round input would meet a round threshold.
        reach = 0.9 * _REACH * np.where(has_scale, axis.size, axis.unit)
        precision = _FAR_ABOVE * self.precision
        jump = jumps.staircase(self.near, axis, reach, flat, precision, self.order)
        # The search has followed a constant as far as its first change, if it has one.
        has_ended = flat & ~has_scale & np.isfinite(found.too_long)
        if not (jump or self.is_noisy) and has_ended.any():
            far = np.maximum(row_min(found.too_long, has_ended), reach)
            reach = 16 * np.nan_to_num(far, posinf=0)  # The other end may lie further off.
            jump = jumps.staircase(
                self.near, axis, reach, has_ended, precision, self.order, is_far=True
            )
        if jump:
            error = jump.size / float(reach[jump.row, 0])
            if not self.doubt or self.doubt.error < error:
                self.doubt = _Doubt(error, self._describe(jump, axis))

    def _describe(self, jump: jumps.Jump, axis: Axis | None = None) -> str:
        along = f" along {self.near.axis_name(jump.row, axis)}" if axis else ""
        return (
            f"the function is noisy: {self.near.output_name(jump.row, jump.column)} jumps by "
            f"{jump.size:.1g} on both sides of this point{along}, as rounded values and adaptive "
            "solvers do. Finite differences give the slope between two jumps, which may be far "
            "from the trend. Add a rule with register_vjp, tighten the solver's tolerance, or pass "
            f"{_SET_NOISE}."
        )

    def problem(self) -> str | None:
        near = self.near
        largest = np.where(self.wanted, abs(near.centre), 0).max(1, keepdims=True)
        # Sums that run on several threads differ in their last digits from call to call.
        if (self.impurity > np.maximum(1e-12, 16 * self.precision) * largest).any():
            row, column = map(int, np.unravel_index(self.impurity.argmax(), self.impurity.shape))
            return (
                f"the function is not pure: two calls with the same input differ by "
                f"{self.impurity.max():.2g} in {near.output_name(row, column)}, so finite "
                f"differences are unreliable. Fix its random seed, or pass {_SET_NOISE}."
            )
        if self.doubt:
            return self.doubt.message
        if (self.declared_noise or 0) > _LEVELLED_OFF and (self.varies & ~self.responds).any():
            return (
                f"the function changes by less than noise={self.declared_noise:g} near this point, "
                "so finite differences would measure the noise. Pass a smaller noise=, or a step= "
                "over which it changes more."
            )
        if self.step is not None or self.declared_noise is not None:
            return None
        # Smaller jumps than these leave the slope between them within the tolerance.
        least = np.asarray(1e-7 if self.order == 1 else 1e-9)
        rounding, noise = _FAR_ABOVE * self.precision, _FAR_ABOVE * self.level
        jump = jumps.small_jumps(near, self._scales(), least, rounding, noise)
        return self._describe(jump) if jump else None


def _excess(probe: Probe, precision: Array) -> Array:
    level = probe.level
    return np.where(np.isfinite(level) & (level > precision * probe.magnitude), level, 0)


def _merged(found: Found, where: Array, other: Found) -> Found:
    return Found(
        found.best.replaced(where, other.best),
        found.first.replaced(where, other.first),
        found.left_domain,
        np.where(where, other.longest, found.longest),
        np.where(where, other.too_long, found.too_long),
    )

"""Finds the step of a finite difference from the behaviour of the function.

A probe fits a polynomial to a few values of the function. Its highest coefficients, the residual,
measure the error: they fall quickly with the step where the function is smooth, and stay level
where it is noisy. The search shortens the step until the residual is negligible or has stopped
falling, then lengthens it for as long as that reduces the error.

Arrays have a row for each independent problem, and a column for each output element. The elements
of a row share their probes, and each keeps the probe that was best for it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Array = np.ndarray

CANCELLED = 1e-13  # the rounding that remains when terms of ordinary size cancel

_MAX_PROBES = 24  # in each direction; enough to cross 70 powers of ten and then bisect
_MAX_GROWTH = 2.0**24  # a change that was lost in rounding stays small after this
_FIRST_GROWTH_BEYOND_REACH = 8.0  # small, since an input may be the logarithm of what matters
_NOISE_MARGIN = 4.0  # two samples of one noise seldom differ by more
_TINY = 2.0**-12  # this far below the ordinary step, a term of second order can be rounded away
_CLEAR = 1e-3  # an uncertainty this far below a term leaves no doubt that the term is real


class Probe(NamedTuple):
    """A fit at one step. All but `step`, `value` and `gain` are in the units of the output."""

    step: Array
    value: Array  # the derivative
    gain: Array  # the error of the derivative for each unit of error in the function's values
    residual: Array  # infinite if a point is outside the function's domain
    rounding: Array
    magnitude: Array  # the largest value
    spread: Array  # the size of the terms of degree 1 and up
    curvature: Array  # of degree 2 and up
    signal: Array  # of the derivative's degree and up
    missed: Array  # how far the fit is from a point very near the centre, if that is significant

    @property
    def level(self) -> Array:
        """The uncertainty of the function's values."""
        return np.asarray(np.maximum(self.residual, self.rounding))

    @property
    def error(self) -> Array:
        return np.asarray(self.level * self.gain)

    def shows(self, size: Array) -> Array:
        """Whether terms of this size stand out from the uncertainty."""
        return np.asarray(size > _NOISE_MARGIN * self.level)

    def agrees_with(self, other: "Probe") -> Array:
        return np.asarray(abs(self.value - other.value) <= 2 * (self.error + other.error))

    def with_noise(self, noise: Array) -> "Probe":
        return self._replace(rounding=np.maximum(self.rounding, noise))

    def replaced(self, where: Array, other: "Probe") -> "Probe":
        if where.all():
            return other
        return Probe(*(np.where(where, new, old) for old, new in zip(self, other, strict=True)))


class Limits(NamedTuple):
    """The steps to try, as columns."""

    start: Array
    floor: Array
    ceiling: Array
    # The start for an input of size 1. Far below it, part of a function can vanish in rounding:
    # exp(x) - 1 + x is exactly x near zero. Zero if that has been ruled out.
    ordinary: Array
    # The longest step for a noisy function. Noise hides how a function bends, so it cannot show
    # that a longer step is harmless.
    reach: Array


class Found(NamedTuple):
    best: Probe
    first: Probe
    left_domain: Array  # whether the edge of the domain is what limited the step
    longest: Array  # the longest step that was not too long
    too_long: Array  # the shortest that was, or infinity


def search(
    probe: Callable[[Array], Probe], limits: Limits, order: int, goal: Array, wanted: Array
) -> Found:
    """The best probe for each `wanted` element.

    `probe` takes a column of steps, with zero for a row that needs no probe. `goal` is the
    relative error at which to stop.
    """
    first = probe(np.where(wanted.any(1, keepdims=True), limits.start, 0))
    short, longer = _shorten(probe, first, limits.floor, goal, wanted)
    state = _Lengthening(short, limits, order, goal, wanted, may_guess=True)
    state.run(probe, longer)
    # What was taken for rounding may be the function itself, as in 1e10 + sin(x).
    unconfirmed = state.noise_is_guessed & ~(state.best.level < _CLEAR * state.best.signal)
    if unconfirmed.any():
        other = _Lengthening(short, limits, order, goal, unconfirmed, may_guess=False)
        other.run(probe, longer)
        shown, guessed = (found.best.shows(found.best.signal) for found in (other, state))
        better = unconfirmed & (shown | (~guessed & (other.best.value == 0)))
        state.best = state.best.replaced(better, other.best)
        state.low = np.where(better, other.low, state.low)
    return Found(state.best, first, state.left_domain, state.low, state.high)


def _is_settled(probe: Probe, goal: Array) -> Array:
    bound = np.maximum(_NOISE_MARGIN * probe.rounding, goal * probe.spread)
    return np.asarray(probe.residual <= bound)


def _shorten(
    probe: Callable[[Array], Probe], current: Probe, floor: Array, goal: Array, wanted: Array
) -> tuple[Probe, list[Probe]]:
    """For each element a probe with no truncation error to speak of, and the probes before it."""
    longer: list[Probe] = []
    last = current
    pending = wanted & ~_is_settled(current, goal) & (current.step > floor)
    stalled, plateau = np.zeros_like(pending), np.zeros(pending.shape)
    slight = 1e-5 * current.spread  # the error that is tolerated in the end
    while pending.any() and len(longer) < _MAX_PROBES:
        longer.append(last)
        roughness = current.residual / current.spread
        # A fit that is within 1% has a residual that falls as the fourth power of the step. A
        # worse one predicts nothing, so the cuts grow from 2**8 to 2**20.
        blind = 2.0 ** -min(5 + 3 * len(longer), 20)
        predicted = np.minimum((goal / roughness) ** 0.25 / 2, 0.25)
        factor = np.where((roughness < 1e-2) & ~stalled, predicted, blind)
        step = np.where(pending, np.maximum(current.step * factor, floor), 0)
        last = probe(step.max(1, keepdims=True))
        stalled = np.isfinite(current.residual) & (
            last.residual > current.residual * (last.step / current.step) ** 0.25
        )
        # A level residual may also be a feature narrower than the step. Only a residual that
        # rounding could explain is taken for noise before the shortest step has been tried.
        at_floor = last.step <= 2 * floor
        noisy = stalled & (at_floor | (current.residual < goal * current.magnitude))
        plateau = np.where(stalled & (current.residual < slight), current.residual, plateau)
        # The rounding inside x - sin(x) can fit by chance, but not at one more point as well.
        is_chance = (plateau > 0) & (last.missed > plateau / 100)
        noise = np.maximum(np.where(noisy, current.residual, 0), np.where(is_chance, plateau, 0))
        current = current.replaced(pending, last.with_noise(noise))
        pending &= ~(noisy | at_floor | _is_settled(current, goal))
    return current, longer


class _Lengthening:
    """Brackets the step of each element between one that is short enough and one too long."""

    def __init__(
        self, short: Probe, limits: Limits, order: int, goal: Array, wanted: Array, may_guess: bool
    ) -> None:
        self.limits, self.order, self.goal, self.may_guess = limits, order, goal, may_guess
        self.left_domain = np.isinf(short.residual)
        self.wanted = wanted & ~self.left_domain
        self.best = short
        self.noise = np.where(self.left_domain, 0, short.level)
        self.noise_is_guessed = np.zeros_like(wanted)
        self.low = np.broadcast_to(short.step, wanted.shape)
        self.high = np.full(wanted.shape, np.inf)
        self.growth = self._growth(short)

    def run(self, probe: Callable[[Array], Probe], earlier: list[Probe]) -> None:
        for longer in reversed(earlier):
            self._consider(longer)
        for _ in range(_MAX_PROBES):
            step = self._next_step()
            if not step.any():
                break
            self._consider(probe(step))

    def _growth(self, probe: Probe) -> Array:
        needed = 4 * (probe.level / (self.goal * probe.signal)) ** (1 / self.order)
        predictable = probe.shows(probe.signal) & ~self._may_hide_terms(probe)
        # Where the function is noisy, a step that is too long can pass for noise.
        limit = np.minimum(self.goal**-1.5, _MAX_GROWTH)
        return np.asarray(np.clip(np.where(predictable, needed, limit), 4, limit))

    def _may_hide_terms(self, probe: Probe) -> Array:
        tiny = probe.step < self.limits.ordinary * _TINY
        return np.asarray(~probe.shows(probe.signal) | (tiny & ~probe.shows(probe.curvature)))

    def _consider(self, probe: Probe) -> None:
        """Narrow the brackets by a probe, and keep it where it is the best so far."""
        best, residual = self.best, probe.residual
        longer = self.wanted & (probe.step > self.low)
        quiet = residual <= _NOISE_MARGIN * np.maximum(probe.rounding, self.noise)
        doubtful = self._may_hide_terms(best)
        # The first roughness above a featureless stretch may be the rounding that hid a term.
        # It is, if a longer probe finds no more of it. Single precision rounds by less than 1e-6.
        guess = longer & doubtful & ~quiet & ~self.noise_is_guessed & self.may_guess
        guess &= (residual < 1e-6 * np.maximum(best.magnitude, 1)) & (
            residual > _CLEAR * probe.curvature
        )
        self.noise = np.where(guess, residual, self.noise)
        self.noise_is_guessed |= guess
        probe = probe.with_noise(self.noise)

        # A step far too long for a bounded function also gives a small value and a small error.
        saturated = best.shows(best.spread) & (
            8 * probe.spread / probe.step < best.spread / best.step
        )
        agrees = probe.agrees_with(best) & ~saturated
        improves = agrees & (probe.error <= best.error) & (quiet | (residual < probe.signal / 10))
        reveals = (probe.level < self.goal * probe.spread) | (
            quiet & (probe.level < _CLEAR * probe.spread)
        )
        self.best = best.replaced(longer & (improves | (doubtful & reveals)), probe)

        inside = longer & (probe.step < self.high)
        short_enough = inside & (guess | (quiet & (agrees | doubtful)))
        self.low = np.where(short_enough, probe.step, self.low)
        self.growth = np.where(short_enough, self._growth(probe), self.growth)
        too_long = inside & ~short_enough
        self.high = np.where(too_long, probe.step, self.high)
        self.left_domain = np.where(too_long, np.isinf(residual), self.left_domain)

    def _next_step(self) -> Array:
        """The shortest step that an element of each row asks for, or zero."""
        best, low, high = self.best, self.low, self.high
        doubtful = self._may_hide_terms(best)
        pending = self.wanted & (doubtful | (best.level > self.goal * best.signal))
        if not pending.any():
            return np.zeros_like(self.limits.start)
        # Most elements with no signal do not depend on the input. They justify long steps only
        # while no other element of the row responds, and nothing rough has been met.
        responds = self.wanted & best.shows(best.signal)
        ordinary = self.limits.ordinary
        met_roughness = np.isfinite(high)
        idle = responds.any(1, keepdims=True) | (met_roughness & (best.level < 1e-9))
        testing_guess = self.noise_is_guessed & ~met_roughness
        pending &= responds | ~idle | testing_guess | (low < ordinary * _TINY)
        ceiling = self._ceiling()
        pending &= (high > 3 * low) & (2 * low < ceiling)
        step = np.minimum(low * self.growth, np.sqrt(low) * np.sqrt(high))
        step = np.minimum(step, np.where(4 * low < ordinary, ordinary, ceiling))
        step = np.where(pending, step, np.inf).min(1, keepdims=True)
        return np.where(np.isfinite(step), step, 0)

    def _ceiling(self) -> Array:
        """The longest step that each element may ask for next.

        Only a function that a polynomial fits to its last digits is followed beyond the reach, as
        1e20 + x must be. It gets there by stages, each the square of the last.
        """
        best, low, reach = self.best, self.low, self.limits.reach
        is_exact = best.level <= np.maximum(self.goal * best.magnitude, CANCELLED)
        is_exact = (is_exact | self.noise_is_guessed | ~self.wanted).all(1, keepdims=True)
        further = low * np.maximum(low / reach, _FIRST_GROWTH_BEYOND_REACH)
        ceiling = np.where(is_exact & (2 * low >= reach), further, reach)
        ceiling = np.where(np.isfinite(self.high), np.maximum(ceiling, self.high), ceiling)
        return np.asarray(np.minimum(ceiling, self.limits.ceiling))

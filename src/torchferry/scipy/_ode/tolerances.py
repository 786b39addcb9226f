"""Solves an ODE, to a tolerance that suits the scale of each component."""

import contextlib

import numpy as np

from torchferry.scipy._ode.dynamics import Array, Dynamics
from torchferry.scipy._ode.integrate import Failure, Settings, integrate

# A gradient is often 100 times less accurate than this, and an optimiser needs six digits.
_DEFAULT_RTOL = 1e-8
# By default a component keeps its relative accuracy until it falls to this part of its scale.
_SMALL = 1e-4
# One that falls further is solved again down to the first of these that rounding errors allow. It
# may grow again, or the user may take its logarithm. To follow it costs some calls for each decade.
_DEPTHS = (1e-50, 1e-14)
_CALLS_TO_FOLLOW = 20_000
# Such a fall is looked for at so many times, beside those that were asked for.
_LOOKS = 32


def relative_tolerance(system: Dynamics, settings: Settings) -> float:
    """The user's, or the default if `system` is accurate enough for that."""
    return settings.rtol or max(_DEFAULT_RTOL, system.noise)


def solve(
    system: Dynamics, y0: Array, p: Array, times: Array, settings: Settings
) -> tuple[Array, Array]:
    """The states at ``times[1:]``, as rows, and the absolute tolerance that they were found to."""
    rtol, rates = relative_tolerance(system, settings), system.rates(p)

    if settings.atol is not None:
        atol = np.broadcast_to(settings.atol, y0.shape).copy()
        return integrate(rates, y0, times, settings._replace(rtol=rtol, atol=atol))[0], atol
    last = times[abs(times - times[0]).argmax()]
    grid = np.concatenate([times, np.linspace(times[0], last, _LOOKS)[1:-1]])

    def run(rtol: float, atol: Array, budget: int | None = None) -> tuple[Array, int]:
        return integrate(rates, y0, grid, settings._replace(rtol=rtol, atol=atol), budget=budget)

    # A component that starts at zero shows its scale only in the solution.
    known = abs(y0[y0 != 0])
    guess = known.min() if known.size else np.abs(rates(times[0], y0.copy())).max() * np.ptp(times)
    scale = np.where(y0 != 0, abs(y0), guess if 0 < guess < np.inf else 1.0)
    atol = rtol * _SMALL * scale
    states, calls = run(rtol, atol)
    reached = abs(states).max(axis=0)
    is_smaller = (y0 == 0) & (reached > 0) & (reached < scale / 100)
    if is_smaller.any():
        # One that holds rounding errors alone differs from run to run. No tolerance could fit it.
        rough, _ = run(min(100 * rtol, 0.01), atol)
        is_smaller &= abs(rough - states).max(axis=0) < reached / 10
    if is_smaller.any():
        scale = np.where(is_smaller, reached, scale)
        atol = rtol * _SMALL * scale
        states, calls = run(rtol, atol)
    path = abs(np.vstack([y0, states])[abs(grid - times[0]).argsort(kind="stable")])
    has_fallen = ((path < _SMALL * scale) & (np.maximum.accumulate(path) > scale / 100)).any(axis=0)
    for depth in _DEPTHS if has_fallen.any() else ():
        deeper = np.where(has_fallen, rtol * depth * scale, atol)
        with contextlib.suppress(Failure):
            states, atol = run(rtol, deeper, 3 * calls + _CALLS_TO_FOLLOW)[0], deeper
            break
    return states[: len(times) - 1], atol

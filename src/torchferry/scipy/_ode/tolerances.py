"""Solves an ODE, to a tolerance that suits the scale of each component."""

import numpy as np

from torchferry.scipy._ode.dynamics import Array, Dynamics
from torchferry.scipy._ode.integrate import Settings, integrate

# A gradient is often 100 times less accurate than this, and an optimiser needs six digits.
_DEFAULT_RTOL = 1e-8
# By default a component keeps its relative accuracy until it falls to this part of its scale.
_SMALL = 1e-4


def relative_tolerance(system: Dynamics, settings: Settings) -> float:
    """The user's, or the default if `system` is accurate enough for that."""
    return settings.rtol or max(_DEFAULT_RTOL, system.noise)


def solve(
    system: Dynamics, y0: Array, p: Array, times: Array, settings: Settings
) -> tuple[Array, Array]:
    """The states at ``times[1:]``, as rows, and the absolute tolerance that they were found to."""
    rtol, rates = relative_tolerance(system, settings), system.rates(p)

    def run(rtol: float, atol: Array) -> Array:
        return integrate(rates, y0, times, settings._replace(rtol=rtol, atol=atol))

    if settings.atol is not None:
        atol = np.broadcast_to(settings.atol, y0.shape).copy()
        return run(rtol, atol), atol
    # A component that starts at zero shows its scale only in the solution.
    known = abs(y0[y0 != 0])
    guess = known.min() if known.size else np.abs(rates(times[0], y0.copy())).max() * np.ptp(times)
    scale = np.where(y0 != 0, abs(y0), guess if 0 < guess < np.inf else 1.0)
    states = run(rtol, rtol * _SMALL * scale)
    reached = abs(states).max(axis=0, initial=0)
    is_smaller = (y0 == 0) & (reached > 0) & (reached < scale / 100)
    if is_smaller.any():
        # One that holds rounding errors alone differs from run to run. No tolerance could fit it.
        rough = run(min(100 * rtol, 0.01), rtol * _SMALL * scale)
        is_smaller &= abs(rough - states).max(axis=0) < reached / 10
    if is_smaller.any():
        scale = np.where(is_smaller, reached, scale)
        states = run(rtol, rtol * _SMALL * scale)
    return states, rtol * _SMALL * scale

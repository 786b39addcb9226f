"""Runs one of SciPy's integrators, and raises unless it reaches the end."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import scipy.integrate
import scipy.sparse

from torchferry.scipy._ode.dynamics import Array, Rates

METHODS = ("RK45", "RK23", "DOP853", "Radau", "BDF", "LSODA")
STIFF = ("Radau", "BDF", "LSODA")
# After each such number of calls the pace is judged. A solve that would need more than the second
# number, which is minutes to hours, has stalled.
_PACE_CALLS, _MOST_CALLS = 50_000, 30_000_000
# Up to this size a dense LU is faster than SuperLU.
_MAX_DENSE = 100


class Settings(NamedTuple):
    """What the user chose. A tolerance of None is chosen from the problem."""

    method: str
    rtol: float | None
    atol: Array | None
    max_step: float


class Failure(RuntimeError):
    """The integrator did not reach the end."""


class Stall(Failure):
    """Its steps have become too short."""


def integrate(
    rates: Rates,
    start: Array,
    times: Array,
    settings: Settings,
    jacobian: Rates | None = None,
    blocks: int = 1,
    *,
    budget: int | None = None,
) -> tuple[Array, int]:
    """The state at each of ``times[1:]``, as rows, from `start` at ``times[0]``, and the calls.

    The state is `blocks` parts of one size, and `jacobian` stands for that of each part by itself.
    More calls than `budget` are a Failure.
    """
    sign = -1.0 if (times[1:] < times[0]).any() else 1.0
    grid, places = np.unique(sign * times, return_inverse=True)
    if len(grid) == 1:
        return np.tile(start, (len(times) - 1, 1)), 0
    if sign < 0:
        rates, jacobian = _reversed(rates), jacobian and _reversed(jacobian)
    calls, next_look, reached = 0, min(budget or _PACE_CALLS, _PACE_CALLS), grid[0]

    def paced(t: float, state: Array) -> Any:
        nonlocal calls, next_look, reached
        calls += 1
        if calls > next_look:
            is_slow = (grid[-1] - t) * _PACE_CALLS > (t - reached) * _MOST_CALLS
            if is_slow or calls > (budget or _MOST_CALLS):
                raise Stall(f"{settings.method} has almost stopped at t={sign * t:.6g}")
            next_look, reached = next_look + _PACE_CALLS, t
        return rates(t, state)

    run = _odeint if settings.method == "LSODA" else _solve_ivp
    with np.errstate(all="ignore"):  # A step that overflows is rejected, and is no fault.
        if not np.isfinite(rates(grid[0], start.copy())).all():  # SciPy would never return.
            raise Failure("fun, or its derivative, is not finite at the start")
        states = run(paced, start, grid, settings, jacobian, blocks)
    is_finite = np.isfinite(states).all(axis=1)
    if not is_finite.all():
        raise Failure(f"the solution is not finite at t={sign * grid[is_finite.argmin()]:.6g}")
    return states[places[1:]], calls


def _reversed(function: Rates) -> Rates:
    return lambda t, state: np.negative(function(-t, state))


def _solve_ivp(
    rates: Rates, start: Array, grid: Array, settings: Settings, jacobian: Rates | None, blocks: int
) -> Array:
    options: dict[str, Any] = settings._asdict()
    if jacobian is not None:
        size = len(start) // blocks
        identity = scipy.sparse.eye_array(blocks)
        if blocks == 1 or len(start) <= _MAX_DENSE:
            options["jac"] = lambda t, z: np.kron(np.eye(blocks), jacobian(t, z[:size]))
        else:
            options["jac"] = lambda t, z: scipy.sparse.kron(identity, jacobian(t, z[:size]), "csc")

    def own_rates(t: float, state: Array) -> Array:
        # These integrators keep both arrays, and the user's function may reuse either.
        return np.array(rates(t, state.copy()), np.float64)

    found = scipy.integrate.solve_ivp(own_rates, grid[[0, -1]], start, t_eval=grid, **options)
    if not found.success:
        raise Failure(f"{settings.method} stopped early: {found.message.rstrip('.')}")
    states: Array = found.y.T
    return states


def _odeint(
    rates: Rates, start: Array, grid: Array, settings: Settings, jacobian: Rates | None, blocks: int
) -> Array:
    """The same LSODA as in ``solve_ivp``, with no Python between its steps."""
    options: dict[str, Any] = {"Dfun": jacobian}
    if jacobian is not None and blocks > 1:
        size = len(start) // blocks
        rows, columns, block = np.indices((size, size, blocks))
        bands = np.zeros((2 * size - 1, blocks * size))
        places = np.ravel_multi_index(
            (rows - columns + size - 1, block * size + columns), bands.shape
        )

        def banded(t: float, state: Array) -> Array:
            bands.put(places, jacobian(t, state[:size]).repeat(blocks))
            return bands

        options = {"Dfun": banded, "ml": size - 1, "mu": size - 1}
    with warnings.catch_warnings(action="ignore", category=scipy.integrate.ODEintWarning):
        states, report = scipy.integrate.odeint(
            rates,
            start,
            grid,
            tfirst=True,
            full_output=True,
            rtol=settings.rtol,
            atol=settings.atol,
            tcrit=grid[-1:],
            hmax=0 if settings.max_step == np.inf else settings.max_step,
            mxstep=_MOST_CALLS,
            **options,
        )
    # Where the solution overflows, odeint stops short and still reports success.
    is_short = ~(report["tcur"] >= grid[1:] - 1e-12 * abs(grid).max())
    if is_short.any():
        raise Failure(f"LSODA stopped early, at |t|={abs(report['tcur'][is_short.argmax()]):.6g}")
    return np.asarray(states)

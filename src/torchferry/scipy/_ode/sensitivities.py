"""Derivatives of the solution of an ODE, from the sensitivity equations.

The derivative ``s`` along a direction ``d`` in the parameters obeys ``ds/dt = f_y s + f_p d``. It
is integrated together with the solution, so the solver's step control does not enter it.
"""

import contextlib

import numpy as np

from torchferry._rules import sizes
from torchferry.scipy._ode.dynamics import Array, Dynamics, jacobian
from torchferry.scipy._ode.integrate import STIFF, Failure, Settings, integrate
from torchferry.scipy._ode.tolerances import relative_tolerance

# The check moves the solution by up to this part of its scale, far above the solver's error.
_CHECK_MOVE = 1e-3
# The part of that move by which the prediction may miss, beside the solver's error.
_CHECK_LIMIT = 1e-3
# The arrays as long as the state that an integrator keeps. DOP853 has the most.
_WORK_ARRAYS = 30


def check_size(components: int, parameters: int, times: int, directions: int, method: str) -> None:
    """Raise MemoryError if the derivatives along so many directions would not fit."""
    each = components * (3 * times + _WORK_ARRAYS + 3 * components * (method in STIFF))
    nbytes = 8 * (directions + 1) * (each + 3 * (components + parameters + times))
    if not sizes.fits_in_memory(nbytes):
        raise MemoryError(
            f"solve_ivp: the derivatives of {components:,} components by {directions:,} inputs "
            f"need {nbytes / 1e9:,.0f} GB. Differentiate by fewer inputs, or in forward mode, or "
            "use a solver with an adjoint method."
        )


class Solved:
    """One solution, with the scales on which its derivatives are found and checked."""

    def __init__(
        self,
        system: Dynamics,
        y0: Array,
        p: Array,
        times: Array,
        states: Array,
        settings: Settings,
    ) -> None:
        """`settings` has the absolute tolerance that `states` were found to."""
        assert settings.atol is not None
        self._system, self._y0, self._p, self._times, self._states = system, y0, p, times, states
        self._atol, self._rtol = settings.atol, relative_tolerance(system, settings)
        self._settings = settings._replace(rtol=self._rtol)
        reached = np.maximum(abs(y0), abs(states).max(axis=0, initial=0))
        scale = np.maximum(reached, self._atol / self._rtol)
        self._scale = np.where(scale > 0, scale, 1.0)

    def derivatives(self, along_y0: Array, along_p: Array, along_times: Array) -> Array:
        """For each direction, given as a row of all three arguments, the change of the states."""
        rates, times = self._system.rates(self._p), self._times
        if along_times[:, 0].any():  # A later start is a start from an earlier state.
            along_y0 = along_y0 - np.outer(along_times[:, 0], rates(times[0], self._y0.copy()))
        found = np.zeros((len(along_y0), *self._states.shape))
        moves = along_y0.any(axis=1) | along_p.any(axis=1)
        if moves.any() and len(self._states):
            found[moves] = self._integrate(along_y0[moves], along_p[moves])
        for row in np.flatnonzero(along_times[:, 1:].any(axis=0)):
            slope = rates(times[row + 1], self._states[row].copy())
            found[:, row] += np.outer(along_times[:, row + 1], slope)
        return found

    def _integrate(self, along_y0: Array, along_p: Array) -> Array:
        system, scale, count = self._system, self._scale, len(along_y0)
        # Each direction is made as long as the scale of what it moves. Its derivative then has the
        # units of the solution, and takes the same tolerances.
        p_scale = self._parameter_scales(np.asarray(along_p.any(axis=0)))
        lengths = np.hstack([abs(along_y0) / scale, abs(along_p) / p_scale]).max(axis=1)[:, None]
        along_y0, along_p = along_y0 / lengths, along_p / lengths
        rtol, floor = max(self._rtol, system.derivative_noise), 1e-3 * scale
        # A derivative passes through zero, where an error must count against the scale.
        atol = np.concatenate([self._atol, np.tile(np.maximum(self._atol, rtol * scale), count)])
        rows, _ = integrate(
            system.sensitivity_rates(self._p, along_p, floor),
            np.concatenate([self._y0, along_y0.ravel()]),
            self._times,
            self._settings._replace(rtol=rtol, atol=atol),
            jacobian(system, self._p, floor) if self._settings.method in STIFF else None,
            blocks=count + 1,
        )
        again, *parts = rows.reshape(len(rows), count + 1, -1).swapaxes(0, 1)
        found = np.array(parts)
        self._check(along_y0, along_p, found, abs(again - self._states).max(axis=0))
        return np.asarray(found * lengths[:, :, None])

    def _parameter_scales(self, is_moved: Array) -> Array:
        """The size of each parameter, or more for one that is merely close to zero."""
        p, system = self._p, self._system
        rows = np.unique(np.linspace(0, len(self._states), 5).astype(int))
        states = np.vstack([self._y0, self._states])[rows]

        def rates(p: Array) -> Array:
            function = system.rates(p)
            points = zip(self._times[rows], states, strict=True)
            return np.array([np.array(function(t, y.copy())) for t, y in points])

        scales = np.where(p != 0, abs(p), 1.0)
        candidates = np.flatnonzero(is_moved & (abs(p) < 0.01))
        usual = rates(p) if len(candidates) else np.empty(0)
        for index in candidates:
            size = abs(p[index]) or 1e-18
            while size <= 1:
                moved = p.copy()
                moved[index] += np.copysign(1e-3 * size, p[index])
                with np.errstate(all="ignore"):
                    change = abs(rates(moved) - usual).max(axis=0)
                # A step of that scale would then change some rate by a hundredth.
                if (change > 1e-5 * abs(usual).max(axis=0)).any():
                    scales[index] = size
                    break
                size *= 100
        return scales

    def _check(self, along_y0: Array, along_p: Array, found: Array, error: Array) -> None:
        """Raise unless the solution moves as the derivatives say, along a blend of the directions.

        The sensitivity equations miss a jump of `f` whose time depends on the state or on a
        parameter, and whatever `f` hides from differentiation.
        """
        tolerance = self._rtol * self._scale + self._atol
        if (error > _CHECK_LIMIT * self._scale + 100 * tolerance).any():
            raise RuntimeError(
                "solve_ivp: a second solve gave another solution, so there is no derivative to "
                "trust. The system may be chaotic: pass a smaller rtol, or a shorter t_span. Or "
                "one solve stepped over a short pulse: pass max_step."
            )
        # Each direction is given the same effect, so that a strong one does not hide the others.
        effects = (abs(found) / self._scale).max(axis=(1, 2))
        weights = np.random.default_rng(0).uniform(0.5, 1, len(found)) / np.maximum(effects, 1)
        change = np.tensordot(weights, found, 1)
        weights *= (step := _CHECK_MOVE / max(1, (abs(change) / self._scale).max()))
        change *= step
        allowed = _CHECK_LIMIT * abs(change).max(axis=0) + 3 * error + 10 * tolerance
        seen = []
        for sign in (1, -1):
            y0, p = self._y0 + sign * weights @ along_y0, self._p + sign * weights @ along_p
            with contextlib.suppress(Failure):  # beyond the edge of the domain
                moved, _ = integrate(self._system.rates(p), y0, self._times, self._settings)
                seen.append(sign * (moved - self._states))
                if (abs(seen[-1] - change) <= allowed).all():
                    return
        if not seen:
            return
        # The slope lies between those of the two secants, even at a kink. One secant alone is off
        # by its curvature, which is rarely above 2% for so short a move.
        if len(seen) == 1:
            allowed += 0.02 * abs(change).max(axis=0)
        excess = abs(change - np.clip(change, np.min(seen, axis=0), np.max(seen, axis=0))) / allowed
        if excess.max() <= 1:
            return
        row, component = np.unravel_index(excess.argmax(), excess.shape)
        raise RuntimeError(
            f"solve_ivp: the derivatives of y[{component}] at t={self._times[row + 1]:.6g} predict "
            f"a change of {change[row, component]:.3g} where the solution changes by "
            f"{np.mean(seen, axis=0)[row, component]:.3g}. fun may jump at a time that depends on "
            "y or on a parameter: smooth the jump, or solve each side by itself. Or it hides a "
            "value from autograd, as item(), detach() and torch.tensor do."
        )

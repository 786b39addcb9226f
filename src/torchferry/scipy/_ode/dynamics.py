"""The right-hand side of an ODE, as the integrators need it: on flat float64 arrays."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

Array = np.ndarray
# From the time and the state to an array or a list.
Rates = Callable[[float, Array], Any]


class Dynamics(Protocol):
    """``dy/dt = f(t, y, p)``, where `p` has every parameter that a derivative may be asked by."""

    # The relative error of `f` and of its derivatives. A tighter tolerance would stall the solver.
    noise: float
    derivative_noise: float

    def rates(self, p: Array) -> Rates:
        """`f`."""

    def sensitivity_rates(self, p: Array, directions: Array, floor: Array) -> Rates:
        """The rates of `y`, and then of its derivative along each row of `directions` in `p`.

        A component of `y` counts as small once it is below `floor`.
        """


def jacobian(system: Dynamics, p: Array, floor: Array) -> Rates:
    """``df/dy``, from the derivatives along the components."""
    size = len(floor)
    rates = system.sensitivity_rates(p, np.zeros((size, len(p))), floor)
    state = np.zeros((size + 1) * size)

    def at(t: float, y: Array) -> Array:
        state[:size] = y
        state[size :: size + 1] = lengths = abs(y) + floor
        slopes: Array = np.asarray(rates(t, state)).reshape(-1, size)[1:].T / lengths
        return slopes

    return at

"""A right-hand side in NumPy or Numba, whose derivatives come from central differences of it.

Those are right for any code, where a complex step is wrong for ``abs``, comparisons and look-ups.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchferry.scipy._ode.dynamics import Array, Rates

# The relative step at which truncation and rounding errors are both near 1e-10.
_STEP = 1e-5


class Slot(NamedTuple):
    """An argument that lies in the vector of parameters."""

    start: int
    shape: tuple[int, ...]

    def of(self, p: Array) -> Any:
        return p[self.start : self.start + math.prod(self.shape)].reshape(self.shape)[()]


class Built(NamedTuple):
    """An argument, such as a dict, that is made from the vector of parameters."""

    build: Callable[[Array], object]


class NumpyDynamics:
    """The `Dynamics` of ``fun(t, y, *arguments)``, where an argument may be a `Slot` or `Built`."""

    noise = 0.0
    derivative_noise = 1e-9

    def __init__(self, fun: Callable[..., Any], arguments: Sequence[object], size: int) -> None:
        self._size = size
        numba = sys.modules.get("numba")
        self._is_compiled = numba is not None and isinstance(fun, numba.core.dispatcher.Dispatcher)
        self._is_compiled &= not any(isinstance(argument, Built) for argument in arguments)
        constants: list[object] = []
        spelled = []
        for argument in arguments:
            if isinstance(argument, Slot):
                start, shape = argument
                part = f"p[{start}:{start + math.prod(shape)}].reshape({shape})"
                spelled.append(part if shape else f"p[{start}]")
            else:
                is_built = isinstance(argument, Built)
                spelled.append(f"c[{len(constants)}]" + ".build(p)" * is_built)
                constants.append(argument)
        self._constants = tuple(constants)
        # Unpacking in a loop would take longer than most functions, and Numba could not type it.
        source = f"lambda t, y, p, c: fun(t, y, {', '.join(spelled)})"
        if self._is_compiled:
            self._code = fun, source, sys.modules["numba"].typeof(self._constants)
        else:
            self._packed = eval(source, {"fun": fun})

    def rates(self, p: Array) -> Rates:
        constants, p = self._constants, p.copy()
        if not self._is_compiled:
            packed = self._packed
            return lambda t, y: packed(t, y, p, constants)
        # To return a new array would take Numba longer than most functions do.
        out = np.empty(self._size)
        fill = _specialised(*self._code, with_slopes=False)
        return lambda t, y: fill(t, y, p, constants, out) or out

    def sensitivity_rates(self, p: Array, directions: Array, floor: Array) -> Rates:
        constants, p = self._constants, p.copy()
        if self._is_compiled:
            fill = _specialised(*self._code, with_slopes=True)
            # Numba takes as long to receive an array as to run a small function, so all are in one.
            size, width, end = len(floor), len(p), (len(directions) + 1) * len(floor)
            work = np.concatenate([np.empty(end + 3 * size + width), floor, p, directions], None)
            out = work[:end]
            return lambda t, z: fill(t, z, work, size, width, constants) or out
        packed, size, count = self._packed, len(floor), len(directions)
        # Rows: the state and the parameters, then each direction in both.
        rows = np.zeros((count + 1, size + len(p)))
        rows[0, size:], rows[1:, size:] = p, directions
        points, values = np.empty((2 * count + 1, size + len(p))), np.empty((2 * count + 1, size))
        probes = list(enumerate(zip(points[:, :size], points[:, size:], strict=True)))
        ahead, behind = slice(1, count + 1), slice(count + 1, None)

        def rates(t: float, z: Array) -> Array:
            rows[:, :size] = states = z.reshape(count + 1, size)
            reach = (abs(states[1:]) / (abs(states[0]) + floor)).max(1, keepdims=True, initial=1)
            steps = _STEP / reach
            moves = steps * rows[1:]
            points[:] = rows[0]
            points[ahead] += moves
            points[behind] -= moves
            for index, (y, q) in probes:
                values[index] = packed(t, y, q, constants)
            slopes = (values[ahead] - values[behind]) / (2 * steps)
            if (total := slopes.sum()) != total:  # One side is beyond the edge of the domain.
                sides = (values[ahead] - values[0]) / steps, (values[0] - values[behind]) / steps
                slopes = np.where(np.isnan(slopes), np.fmax(*sides), slopes)
            return np.concatenate((values[0], slopes), axis=None)

        return rates


@functools.lru_cache(maxsize=64)
def _specialised(fun: Callable[..., Any], source: str, constants: Any, with_slopes: bool) -> Any:
    """Code of `_compiled`, for `constants` of this Numba type. It does not check its arguments."""
    types = sys.modules["numba"].types
    vector = types.float64[::1]
    if with_slopes:
        signature = types.float64, vector, vector, types.intp, types.intp, constants
        return _compiled(fun, source)[1].compile(signature)
    return _compiled(fun, source)[0].compile((types.float64, vector, vector, constants, vector))


@functools.lru_cache(maxsize=32)
def _compiled(fun: Callable[..., Any], source: str) -> tuple[Any, Any]:
    """Two Numba functions that write to a given array: the rates, and the sensitivity rates."""
    njit = sys.modules["numba"].njit
    packed = njit(eval(source, {"fun": fun}))

    def probe(t: float, y: Array, p: Array, constants: Any, out: Array) -> None:
        values = packed(t, y, p, constants)
        if len(values) != len(out):
            raise ValueError("solve_ivp: fun must return a number for each component of y0.")
        for i in range(len(out)):
            out[i] = values[i]

    fill = njit(probe)

    def rates(t: float, z: Array, work: Array, size: int, count: int, constants: Any) -> None:
        """`work` has the result, room for a probe and two values, `floor`, `p` and `directions`."""
        out, rest = work[: len(z)], work[len(z) :]
        y, q, rest = rest[:size], rest[size : size + count], rest[size + count :]
        sides, floor, rest = rest[: 2 * size], rest[2 * size : 3 * size], rest[3 * size :]
        p, directions = rest[:count], rest[count:]
        for i in range(size):
            y[i] = z[i]
        for i in range(count):
            q[i] = p[i]
        fill(t, y, q, constants, out[:size])
        for k in range(len(z) // size - 1):
            first, reach = (k + 1) * size, 1.0
            for i in range(size):
                reach = max(reach, abs(z[first + i]) / (abs(z[i]) + floor[i]))
            step = _STEP / reach
            for side in range(2):
                move = step * (1 - 2 * side)
                for i in range(size):
                    y[i] = z[i] + move * z[first + i]
                for i in range(count):
                    q[i] = p[i] + move * directions[k * count + i]
                fill(t, y, q, constants, sides[side * size : (side + 1) * size])
            for i in range(size):
                slope = (sides[i] - sides[size + i]) / (2 * step)
                if np.isnan(slope):  # One side is beyond the edge of the domain.
                    slope = np.fmax(sides[i] - out[i], out[i] - sides[size + i]) / step
                out[first + i] = slope

    return fill, njit(rates)

"""One call of solve_ivp: from the user's function and a flat vector of inputs to `Dynamics`."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from torchferry import _tree
from torchferry._api import tensor, to_numpy
from torchferry._compat import wrappers
from torchferry._rules import rehearsal
from torchferry.scipy._ode import scalar_trace, sensitivities, tolerances
from torchferry.scipy._ode.dynamics import Array, Dynamics
from torchferry.scipy._ode.integrate import Failure, Settings, Stall
from torchferry.scipy._ode.numpy_dynamics import Built, NumpyDynamics, Slot
from torchferry.scipy._ode.scalar_code import ScalarDynamics
from torchferry.scipy._ode.torch_dynamics import TorchDynamics
from torchferry.scipy._parametrised import Parametrised


class InitialValueProblem(Parametrised):
    """Its inputs are `y0`, `t_span`, `t_eval` and the parameters, end to end."""

    name = "solve_ivp"

    def __init__(
        self,
        fun: Callable[..., Any],
        span: torch.Tensor,
        y0: torch.Tensor,
        times: torch.Tensor,
        args: tuple[Any, ...],
        settings: Settings,
        is_numpy: bool,
    ) -> None:
        super().__init__(fun, args)
        self._settings, self._is_numpy = settings, is_numpy
        self._like, self._rate_dtype = (y0.device, y0.dtype), y0.dtype
        if not is_numpy:
            t, y = span[0].to(y0.dtype).to(y0.device), y0.clone()
            with self.reading(t, y):
                self._rate_dtype = self._as_rates(fun(t, y, *args)).dtype
        if any(parameter.is_complex() for parameter in self.parameters):
            raise TypeError("solve_ivp: a parameter is complex. Pass its real and imaginary parts.")
        self.shape = len(times), len(y0)
        parts = [y0, span, times, *self.parameters]
        lengths = [part.numel() for part in parts]
        self._starts = [0, *itertools.accumulate(lengths[3:])][:-1]
        # The inputs that a backward pass may ask for.
        self.varied = np.flatnonzero(np.repeat([*map(_requires_grad, parts)], lengths))
        self._system: Dynamics | None = None
        self._witness: tuple[float, Array, Array, Array] | None = None

    def _split(self, inputs: Array) -> tuple[Array, Array, Array]:
        """The start, the parameters, and the first time followed by `t_eval`, on the last axis."""
        count, size = self.shape
        times = np.delete(inputs[..., size : size + 2 + count], 1, axis=-1)
        return inputs[..., :size].copy(), inputs[..., size + 2 + count :].copy(), times

    def solve(self, inputs: Array) -> tuple[Array, Array]:
        """As `tolerances.solve`."""
        y0, p, times = self._split(inputs)
        low, high = sorted(inputs[len(y0) :][:2])
        if not (np.isfinite(y0).all() and np.isfinite(times).all()):
            raise ValueError("solve_ivp: y0, the start of t_span and t_eval must be finite.")
        if rehearsal.is_on():
            return np.tile(y0, (self.shape[0], 1)), np.ones_like(y0)
        # A time in float32 may round to just outside.
        if not np.allclose(np.clip(times, low, high), times, rtol=2e-7, atol=0):
            raise ValueError(f"solve_ivp: t_eval must lie within t_span, from {low} to {high}.")
        times = np.clip(times, low, high)
        with _running():
            if self._system is None:
                self._system = self._make_system(times[0], y0, p)
            states, atol = tolerances.solve(self._system, y0, p, times, self._settings)
            t, y = (times[-1], states[-1]) if len(states) else (times[0], y0)
            self._witness = t, y.copy(), p, np.array(self._system.rates(p)(t, y.copy()))
        return states, atol

    def check_size(self, directions: int) -> None:
        """Raise MemoryError if the derivatives along so many directions would not fit."""
        count, size = self.shape
        parameters = sum(parameter.numel() for parameter in self.parameters)
        sensitivities.check_size(size, parameters, count, directions, self._settings.method)

    def derivatives(self, inputs: Array, states: Array, atol: Array, along: Array | None) -> Array:
        """The change of the states along each row of `along`, or else by each varied input."""
        assert self._system is not None and self._witness is not None
        if along is None:
            along = np.zeros((len(self.varied), len(inputs)))
            along[np.arange(len(along)), self.varied] = 1
        with _running():
            t, y, p, rates = self._witness
            function = self._system.rates(p)
            if not np.array_equal(function(t, y.copy()), rates, equal_nan=True):
                raise RuntimeError(
                    "solve_ivp: fun gives other values than it did in the solve, so the "
                    "derivatives would be of another system. Take them before you change its data."
                )
            self.check_data(lambda: function(t, y.copy()))
            settings = self._settings._replace(atol=atol)
            y0, p, times = self._split(inputs)
            times = np.clip(times, *sorted(inputs[len(y0) :][:2]))
            solved = sensitivities.Solved(self._system, y0, p, times, states, settings)
            return solved.derivatives(*self._split(along))

    def _make_system(self, t: float, y0: Array, p: Array) -> Dynamics:
        system: Dynamics
        if self._is_numpy:
            self.freeze()
            system = NumpyDynamics(self.fn, [*map(self._numpy_argument, self.args)], len(y0))
        else:
            system = TorchDynamics(self._on_tensors, self._rate_dtype)
        first, second = (np.array(system.rates(p)(t, y0.copy())) for _ in range(2))
        if first.shape != y0.shape or first.dtype.kind not in "fiu":
            raise ValueError(
                f"solve_ivp: fun returns shape {first.shape} and dtype {first.dtype}, but must "
                f"return {len(y0)} real numbers, one for each component of y0."
            )
        if not np.array_equal(first, second, equal_nan=True):
            raise ValueError(
                "solve_ivp: fun gives two results for one input. Turn dropout off with eval(), and "
                "draw any random numbers before the solve."
            )
        if self._is_numpy:
            if first.dtype.kind == "f" and first.dtype.itemsize < 8:
                raise TypeError(f"solve_ivp: fun returns {first.dtype}. Compute in float64.")
            return system
        traced = scalar_trace.trace(self._on_symbols, len(y0), len(p))
        return system if traced is None else ScalarDynamics(*traced)

    def _numpy_argument(self, argument: object) -> object:
        places = zip(self.parameters, self._starts, strict=True)
        slots = {id(x): Slot(start, tuple(x.shape)) for x, start in places}
        if id(argument) in slots:
            return slots[id(argument)]
        flat = _tree.flatten(argument)
        leaves = [
            slots[id(x)] if id(x) in slots else _as_numpy(x) if isinstance(x, torch.Tensor) else x
            for x in flat.leaves
        ]
        if not any(isinstance(leaf, Slot) for leaf in leaves):
            return flat.unflatten(leaves)
        return Built(
            lambda p: flat.unflatten([x.of(p) if isinstance(x, Slot) else x for x in leaves])
        )

    def _parts(self, p: torch.Tensor) -> list[torch.Tensor]:
        places = zip(self.parameters, self._starts, strict=True)
        return [p[start : start + x.numel()].view(x.shape) for x, start in places]

    def _on_tensors(self, t: torch.Tensor, y: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
        device, dtype = self._like
        parts = [
            new.to(old.dtype) for new, old in zip(self._parts(p), self.parameters, strict=True)
        ]
        with self.at(parts) as args:
            return self._as_rates(
                self.fn(t.to(dtype).to(device), y.to(dtype, copy=True).to(device), *args)
            )

    def _on_symbols(self, t: torch.Tensor, y: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
        with self.at(self._parts(p)) as args:
            return self._as_rates(self.fn(t, y, *args))

    @staticmethod
    def _as_rates(result: object) -> torch.Tensor:
        if isinstance(result, np.ndarray):
            raise TypeError("solve_ivp: fun returns a NumPy array. Pass numpy=True.")
        if isinstance(result, (list, tuple)) and all(isinstance(x, torch.Tensor) for x in result):
            result = torch.stack(tuple(result))
        rates = result if isinstance(result, torch.Tensor) else tensor(result, dtype=torch.float64)
        return rates if rates.is_floating_point() or rates.is_complex() else rates.double()


@contextlib.contextmanager
def _running() -> Iterator[None]:
    try:
        with torch.inference_mode(False):  # An op runs below autograd, which this turns on again.
            yield
    except Stall as stall:
        raise RuntimeError(
            f"solve_ivp: {stall}. fun may jump there, at a level of y or at a time that is a "
            'parameter: smooth the jump. Or the system is stiff, which needs method="LSODA".'
        ) from None
    except Failure as failure:
        raise RuntimeError(
            f"solve_ivp: {failure}. The solution may blow up or leave the domain of fun."
        ) from None


def _as_numpy(x: torch.Tensor) -> object:
    array = to_numpy(x, dtype=torch.float64 if x.is_floating_point() else None, copy=True)
    return array[()]


def _requires_grad(x: torch.Tensor) -> bool:
    """Whether `x` does so at any level of torch.func."""
    while not x.requires_grad and (inner := wrappers.unwrap_once(x)) is not x:
        x = inner
    return x.requires_grad

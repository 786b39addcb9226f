"""A right-hand side in torch that is run as it stands, with derivatives from torch.func."""

from collections.abc import Callable

import numpy as np
import torch

from torchferry.scipy._ode.dynamics import Array, Rates

# From the time, the state and the parameters, all float64 on the CPU, to the rates.
Flat = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class TorchDynamics:
    """The `Dynamics` of any torch function. `noise` follows from the dtype that it computes in."""

    def __init__(self, function: Flat, dtype: torch.dtype) -> None:
        self._function = function
        self.noise = self.derivative_noise = 100 * torch.finfo(dtype).eps

    def _at(self, t: float) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
        time = _tensor(t)
        return lambda y, p: self._function(time, y, p).to("cpu", torch.float64)

    def rates(self, p: Array) -> Rates:
        parameters = _tensor(p)

        def rates(t: float, y: Array) -> Array:
            with torch.enable_grad():
                values = self._at(t)(_tensor(y), parameters)
            if values.requires_grad:
                raise RuntimeError(
                    f"solve_ivp: at t={t:.6g}, fun reads a tensor that requires grad, which it did "
                    "not read at the start, so it would get no derivative. Pass it in args."
                )
            return values.numpy()

        return rates

    def sensitivity_rates(self, p: Array, directions: Array, floor: Array) -> Rates:
        parameters, along_p, size = _tensor(p), _tensor(directions), len(floor)

        def rates(t: float, z: Array) -> Array:
            function, states = self._at(t), _tensor(z).view(-1, size)
            # By rows or by directions, whichever are fewer. Forward mode costs about twice as much.
            if size <= 2 * len(along_p):
                values, pull = torch.func.vjp(function, states[0], parameters)[:2]
                by_y, by_p = torch.vmap(pull)(_tensor(np.eye(size)))
                slopes = states[1:] @ by_y.T + along_p @ by_p.T
            else:
                point = states[0], parameters
                push = torch.vmap(lambda *d: torch.func.jvp(function, point, d)[:2])
                repeated, slopes = push(states[1:], along_p)
                values = repeated[0]
            return torch.cat([values, slopes.reshape(-1)]).numpy(force=True)

        return rates


def _tensor(values: Array | float) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.float64))

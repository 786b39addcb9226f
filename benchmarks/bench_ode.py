"""The gradient of Robertson's stiff kinetics by its three rates, against diffrax."""

import time

import diffrax
import jax
import numba
import numpy as np
import torch

from benchmarks.harness import Peer, compare, format_time
from torchferry.scipy import solve_ivp

TIMES = np.logspace(-2, 3, 20)
LOG_RATES = np.log([0.04, 3e7, 1e4])
START = np.array([1.0, 0.0, 0.0])
WEIGHTS = np.array([1.0, 1e4, 0.5])  # so that each component counts
RTOL, ATOL = 1e-6, 1e-10


def robertson(stack):
    def rates(t, y, k):
        first, second, third = k[0] * y[0], k[1] * y[1] * y[1], k[2] * y[1] * y[2]
        return stack((third - first, first - second - third, second))

    return rates


def ours(fun, numpy):
    start, times, weights = map(torch.tensor, (START, TIMES, WEIGHTS))
    options = {"method": "LSODA", "rtol": RTOL, "atol": ATOL, "numpy": numpy}

    def gradient():
        logs = torch.tensor(LOG_RATES, requires_grad=True)
        y = solve_ivp(fun, (0, 1e3), start, t_eval=times, args=(logs.exp(),), **options)
        (weights @ y).square().sum().backward()
        return logs.grad.numpy()

    return gradient


def theirs():
    def loss(logs):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(robertson(jax.numpy.stack)),
            diffrax.Kvaerno5(),
            *(0, 1e3, None, jax.numpy.array(START), jax.numpy.exp(logs)),
            saveat=diffrax.SaveAt(ts=TIMES),
            stepsize_controller=diffrax.PIDController(rtol=RTOL, atol=ATOL),
        )
        return ((solution.ys @ WEIGHTS) ** 2).sum()

    gradient = jax.jit(jax.grad(loss))
    return lambda: np.asarray(gradient(LOG_RATES))


def first_call(name, run):
    start = time.perf_counter()
    run()
    print(f"the first call, {name}: {format_time(time.perf_counter() - start)}")


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    peer = theirs()
    first_call("diffrax", peer)
    for name, run, target in (
        ("torch", ours(robertson(torch.stack), False), 3),
        ("NumPy", ours(robertson(np.array), True), 1.2),
        ("Numba", ours(numba.njit(robertson(np.array)), True), 10),
    ):
        first_call(name, run)
        compare(
            f"gradient of an ODE, in {name}",
            run,
            {"diffrax": Peer(peer, target)},
            check=lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3),
            rounds=11,
        )


if __name__ == "__main__":
    main()

"""Finite differences of a numpy_op beside scipy.differentiate: relative error, and evaluations."""

import warnings

import numpy as np
import scipy.differentiate
import torch

from torchferry import numpy_op

PHASE = 2 * np.pi * 1e-5


def line(x):
    return np.exp(-((x - 6563) ** 2) / 2e-4)


# Each has a point, and its first and second derivatives in closed form.
FUNCTIONS = {
    "exp(x)": (np.exp, 1.0, np.exp, np.exp),
    "sin(x)": (np.sin, 1e4, np.cos, lambda x: -np.sin(x)),
    "1 / (1 + 25 x**2)": (
        lambda x: 1 / (1 + 25 * x**2),
        0.3,
        lambda x: -50 * x / (1 + 25 * x**2) ** 2,
        lambda x: 50 * (75 * x**2 - 1) / (1 + 25 * x**2) ** 3,
    ),
    "log(x)": (np.log, 1e30, lambda x: 1 / x, lambda x: -(x**-2)),
    "sqrt(x)": (np.sqrt, 1e-12, lambda x: x**-0.5 / 2, lambda x: -(x**-1.5) / 4),
    "arcsin(x)": (
        np.arcsin,
        0.9999,
        lambda x: (1 - x * x) ** -0.5,
        lambda x: x * (1 - x * x) ** -1.5,
    ),
    "exp(1e20 x)": (lambda x: np.exp(1e20 * x), 0.0, lambda x: 1e20, lambda x: 1e40),
    "sin(2 pi 1e-5 / x)": (
        lambda x: np.sin(PHASE / x),
        532e-9,
        lambda x: -np.cos(PHASE / x) * PHASE / x**2,
        lambda x: (2 * np.cos(PHASE / x) - np.sin(PHASE / x) * PHASE / x) * PHASE / x**3,
    ),
    "a spectral line": (
        line,
        6563.005,
        lambda x: -1e4 * (x - 6563) * line(x),
        lambda x: (1e8 * (x - 6563) ** 2 - 1e4) * line(x),
    ),
}


def ours(function, x, order):
    derivative = numpy_op(function, signature="()->()", vectorized=True, finite_differences=True)
    for _ in range(order):
        derivative = torch.func.grad(derivative)
    with warnings.catch_warnings(record=True, action="always") as caught:
        return float(derivative(torch.tensor(x, dtype=torch.float64))), bool(caught)


def theirs(function, x, order):
    """With default settings. SciPy has no second derivative of a scalar, so the calls nest."""
    inner = function if order == 1 else lambda x: scipy.differentiate.derivative(function, x).df
    with warnings.catch_warnings(action="ignore"):
        result = scipy.differentiate.derivative(inner, x)
    return float(result.df), not result.success


def measure(method, function, x, order, exact):
    evaluations = 0

    def counted(x):
        nonlocal evaluations
        evaluations += np.size(x)
        return function(x)

    value, has_doubt = method(counted, x, order)
    error = f"{abs(value / exact - 1):.0e}" + " (flagged)" * has_doubt
    return f"{error:>16} {evaluations:>6}"


def main():
    print(f"{'function':<20} {'at':>9} order {'torchferry':>23} {'scipy.differentiate':>23}")
    for name, (function, x, *derivatives) in FUNCTIONS.items():
        for order, derivative in enumerate(derivatives, 1):
            found = [measure(m, function, x, order, derivative(x)) for m in (ours, theirs)]
            print(f"{name:<20} {x:>9.7g} {order:>5}", *found)


if __name__ == "__main__":
    main()

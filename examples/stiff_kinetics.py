"""Fit the three rate constants of Robertson's stiff kinetics to noisy concentrations.

The constants span nine powers of ten, and the second species stays below 4e-5.
"""

import torch
from matplotlib.figure import Figure

from torchferry import to_numpy
from torchferry.scipy import minimize, solve_ivp

RATES = torch.tensor([0.04, 3e7, 1e4], dtype=torch.float64)
NOISE = torch.tensor([[0.02], [1e-6], [0.02]])


def robertson(t, y, k):
    first, second, third = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return torch.stack([third - first, first - second - third, second])


def concentrations(log_rates, times):
    args = (log_rates.exp(),)
    return solve_ivp(robertson, (0, 1e5), [1, 0, 0], t_eval=times, args=args, method="LSODA")


def plot(times, measured, guess, found):
    figure = Figure(figsize=(10, 3.1), layout="constrained")
    fine = torch.logspace(-4, 5, 200, dtype=torch.float64)
    curves = to_numpy([concentrations(log_rates, fine) for log_rates in (guess, found)])
    for species, axes in enumerate(figure.subplots(1, 3)):
        axes.plot(fine, curves[0][species], ":", color="grey", label="first guess")
        axes.plot(fine, curves[1][species], label="fit")
        axes.plot(times, measured[species], ".", color="black", label="measured")
        axes.set(xscale="log", xlabel="time", title=f"Species {'ABC'[species]}")
    axes.legend()
    return figure


def main(path="stiff_kinetics.png"):
    """Returns the largest relative error of a fitted constant."""
    torch.manual_seed(0)
    times = torch.logspace(-4, 5, 40, dtype=torch.float64)
    measured = concentrations(RATES.log(), times) + NOISE * torch.randn(3, len(times))

    def misfit(log_rates):
        return ((concentrations(log_rates, times) - measured) / NOISE).square().mean()

    guess = torch.tensor([0.2, 1e7, 3e3], dtype=torch.float64).log()
    result = minimize(misfit, guess, method="L-BFGS-B", bounds=(guess - 5, guess + 5), tol=1e-6)
    print(f"After {result.nit} iterations, the constants are {to_numpy(result.x.exp())}.")
    plot(times, measured, guess, result.x).savefig(path, dpi=100)
    assert result.success, result.message
    return float((result.x.exp() / RATES - 1).abs().max())


if __name__ == "__main__":
    main()

"""Recover the conductivity of a plate from noisy temperatures, through a sparse solver.

The plate is a grid of cells whose edge is held at zero. Each experiment heats one cell, and
sensors in every second row and column read the steady temperature.
"""

import torch
from matplotlib.figure import Figure

from torchferry import to_numpy
from torchferry.scipy import minimize, spsolve

SIZE = 24
NOISE = 1e-3
SMOOTHNESS = 3e-5

cells = torch.arange(SIZE * SIZE).reshape(SIZE, SIZE)
# The two cells at each inner face, and the cell at each outer one.
first = torch.cat([cells[:-1].flatten(), cells[:, :-1].flatten()])
second = torch.cat([cells[1:].flatten(), cells[:, 1:].flatten()])
edge = torch.cat([cells[0], cells[-1], cells[:, 0], cells[:, -1]])
heaters, sensors = cells[3::6, 3::6].flatten(), cells[::2, ::2].flatten()
heat = torch.nn.functional.one_hot(heaters, SIZE * SIZE).T.double()


def temperatures(log_conductivity):
    """Solve div(k grad T) = -heat by finite volumes, with a column for each experiment."""
    k = log_conductivity.exp()
    face = 2 / (1 / k[first] + 1 / k[second])
    values = torch.cat([face, face, -face, -face, 2 * k[edge]])
    rows = torch.cat([first, second, first, second, edge])
    columns = torch.cat([first, second, second, first, edge])
    return spsolve((values, (rows, columns)), heat)


def true_log_conductivity():
    """A patch that conducts well and one that insulates."""
    y, x = torch.cartesian_prod(*[torch.linspace(0, 1, SIZE, dtype=torch.float64)] * 2).T

    def patch(x0, y0):
        return torch.exp(-((x - x0) ** 2 + (y - y0) ** 2) / 0.03)

    return 1.2 * patch(0.3, 0.65) - patch(0.7, 0.3)


def plot(truth, found):
    figure = Figure(figsize=(10, 3.1), layout="constrained")
    shared = {"cmap": "RdBu_r", "vmin": -1.2, "vmax": 1.2}
    panels = [
        ("True log conductivity", truth, shared),
        ("Recovered", found, shared),
        ("Temperature and sensors", temperatures(truth)[:, 6], {"cmap": "inferno"}),
    ]
    for axes, (title, field, style) in zip(figure.subplots(1, 3), panels, strict=True):
        figure.colorbar(axes.imshow(to_numpy(field).reshape(SIZE, SIZE), **style))
        axes.set(title=title, xticks=[], yticks=[])
    axes.scatter(sensors % SIZE, sensors // SIZE, s=2, color="white")
    return figure


def main(path="heat_conductivity.png"):
    """Returns the error of the recovered field, relative to the true one."""
    torch.manual_seed(0)
    truth = true_log_conductivity()
    exact = temperatures(truth)[sensors]
    measured = exact + NOISE * torch.randn_like(exact)

    def loss(guess):
        misfit = (temperatures(guess)[sensors] - measured).square().sum()
        roughness = (guess[first] - guess[second]).square().sum()
        return (misfit + SMOOTHNESS * roughness) / NOISE**2

    result = minimize(loss, torch.zeros_like(truth), method="L-BFGS-B", tol=1e-6)
    error = float((result.x - truth).norm() / truth.norm())
    print(f"After {result.nit} iterations, the log conductivity is within {error:.0%}.")
    plot(truth, result.x).savefig(path, dpi=100)
    return error


if __name__ == "__main__":
    main()

"""minimize: unknowns of very different sizes, and searches that leave the domain of the loss."""

import math

import numpy as np
import pytest
import torch

from tests.solvers.problems import vector
from torchferry.scipy import minimize, solve_ivp


@pytest.mark.filterwarnings("ignore::RuntimeWarning:scipy")
@pytest.mark.parametrize("bounds", [None, (0, None)])
@pytest.mark.parametrize("size", [3, 20])
@pytest.mark.parametrize("seed", range(4))
def test_a_regression_in_any_units(seed, size, bounds):
    rng = np.random.default_rng(seed)
    units = torch.tensor(10.0 ** rng.integers(-9, 10, size))
    a = torch.tensor(rng.normal(0.5, 1, (3 * size, size)))
    b = a @ torch.tensor(rng.uniform(1, 2, size)) + torch.tensor(rng.normal(0, 0.1, 3 * size))
    result = minimize(
        lambda x: (a @ (x / units) - b).square().sum(), units * (seed % 2), bounds=bounds
    )
    assert result.success, result.message
    np.testing.assert_allclose(result.x / units, np.linalg.lstsq(a, b, rcond=None)[0], 2e-2)


def test_an_epidemic_whose_loss_has_first_derivatives_only():
    def rates(t, y, p):
        infections = p[0] * y[0] * y[2]
        return [-infections, infections - p[1] * y[1], p[1] * y[1] - p[2] * y[2]]

    def model(p):
        times = np.linspace(10, 150, 15)
        y = solve_ivp(rates, (0, 150), [1e7, 0, 10], t_eval=times, args=(p,), method="LSODA")
        return y[2].log()

    true = vector(4e-8, 0.2, 0.1)
    torch.manual_seed(1)
    data = model(true) + 0.05 * torch.randn(15)
    loss = lambda p: (model(p) - data).square().sum()  # noqa: E731
    result = minimize(loss, vector(3e-8, 0.25, 0.12), bounds=(0, None))
    assert result.success
    assert result.fun <= loss(true)


@pytest.mark.parametrize("kind", ["eq", "ineq"])
@pytest.mark.parametrize("units", [(1e9, 1e9), (1e6, 1e9), (1e-3, 1e6), (1, 1)])
@pytest.mark.parametrize("height", [1, 1e-9])
def test_a_curved_constraint(height, units, kind):
    units = vector(*units)
    circle = {"type": kind, "fun": lambda x: 1 - (x / units).square().sum()}
    loss = lambda x: height * (x / units - vector(3, 4)).square().sum()  # noqa: E731
    result = minimize(loss, units * vector(1, 0), constraints=circle)
    assert result.success, result.message
    np.testing.assert_allclose(result.x / units, [0.6, 0.8], 1e-2)


def test_a_loss_without_a_minimum_is_no_success():
    assert not minimize(lambda x: 1e-9 * x.sum(), vector(1, 1)).success


def fragile(x):
    if not 0 < x[0] < 1e-6:
        raise RuntimeError("no solution")
    return (1e8 * x[0] - 4) ** 2 + (x[1] - 2) ** 2


def test_an_error_at_a_trial_point_says_where_the_search_was():
    with pytest.raises(RuntimeError, match="no solution") as caught:
        minimize(fragile, vector(3e-8, 1))
    (note,) = caught.value.__notes__
    assert "trying the point [1.01" in note
    assert "bounds=" in note


@pytest.mark.filterwarnings("ignore::RuntimeWarning:scipy")
@pytest.mark.parametrize("method", ["BFGS", "L-BFGS-B"])
def test_a_loss_can_reject_a_point(method):
    def loss(x):
        try:
            return fragile(x)
        except RuntimeError:
            return math.inf

    result = minimize(loss, vector(3e-8, 1), method=method)
    assert result.success, result.message
    np.testing.assert_allclose(result.x, [4e-8, 2], 1e-3)

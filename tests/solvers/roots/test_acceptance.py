"""root returns a root or raises, in any units."""

import numpy as np
import pytest
import torch

from tests.solvers.problems import vector
from torchferry.scipy import root

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # within SciPy
METHODS = pytest.mark.parametrize("options", [{}, {"method": "hybr"}, {"method": "lm"}], ids=str)


@METHODS
@pytest.mark.parametrize(
    ("fn", "start", "expected"),
    [
        (lambda x: [x[0] - 101325, x[1].exp() - 2], [101325, -2], [101325, np.log(2)]),
        (lambda y: y - 1e9, [1], [1e9]),
        (lambda y: y - 5, [1e-12], [5]),
        (lambda x: x**2, [1], [0]),
        (lambda x: (x**2 - 2) ** 2, [1], [2**0.5]),
        (lambda x: x.exp() - 1, [0.7], [0]),
        (lambda x: x.exp() - 1 - 1e-12, [0], [1e-12]),
        (lambda x: x.float().exp() - 3, [0], [np.log(3)]),
        (lambda x: x.sqrt() - 1e-3, [1e-5], [1e-6]),
    ],
)
def test_a_root_is_found(fn, start, expected, options):
    np.testing.assert_allclose(root(fn, vector(*start), **options), expected, 1e-6, 1e-15)


@pytest.mark.parametrize("options", [{}, {"method": "lm"}, {"method": "df-sane"}], ids=str)
@pytest.mark.parametrize(
    ("fn", "start"),
    [
        (lambda x: [x[0] - 2e11, x[1] ** 2 + 1], [2e11, 1]),
        (lambda x: [x[0] - 2e11, x[0] - 2e11 + x[1] ** 2 + 1], [1, 1]),
        (lambda x: [1e12 * (x[0] - 1), 1e-9 * (x[1] ** 2 + 1)], [0, 3]),
        (lambda x: [0.1 * x[0] + 0.2 * x[1] - 1, 0.3 * x[0] + 0.6 * x[1] - 2], [0, 0]),
        (lambda x: (x - 1e9) ** 2 + 1, [1e9 + 7]),
        (lambda x: x.sin() + 2, [np.pi / 2]),
        (lambda x: 1 / (x - 1), [1 + 4e-16]),
        (lambda x: (-(x**2)).exp(), [0.01]),
        (lambda x: x.exp(), [0]),
        (lambda x: x + torch.where(x > 0, 0.1, -0.1), [1000]),
    ],
)
def test_equations_without_a_root_are_refused(fn, start, options):
    with pytest.raises(RuntimeError, match="did not converge"):
        root(fn, vector(*start), **options)


def padded(x):
    return torch.nn.functional.pad(x, (1, 1))


def helical_valley(x):
    turn = torch.atan(x[1] / x[0]) / (2 * np.pi) + (x[0] < 0) / 2
    return [10 * (x[2] - 10 * turn), 10 * (x[:2].norm() - 1), x[2]]


def boundary_value(x):
    h = 1 / (len(x) + 1)
    t = h * torch.arange(1, len(x) + 1)
    return 2 * x - padded(x)[:-2] - padded(x)[2:] + h**2 * (x + t + 1) ** 3 / 2


def chebyquad(x):
    degrees = torch.arange(1, len(x) + 1)
    polynomials = [torch.ones_like(x), 2 * x - 1]
    for _ in degrees[1:]:
        polynomials.append(2 * (2 * x - 1) * polynomials[-1] - polynomials[-2])
    integrals = [0 if k % 2 else 1 / (1 - k * k) for k in degrees.tolist()]
    return torch.stack(polynomials[1:]).mean(1) - vector(*integrals)


def broyden_banded(x):
    gap = torch.arange(len(x))[:, None] - torch.arange(len(x))
    band = ((gap >= -1) & (gap <= 5) & (gap != 0)).double()
    return x * (2 + 5 * x**2) + 1 - band @ (x * (1 + x))


# The square systems of Moré, Garbow and Hillstrom (1981), with their starts.
SYSTEMS = {
    "Rosenbrock": (lambda x: [10 * (x[1] - x[0] ** 2), 1 - x[0]], [-1.2, 1]),
    "Freudenstein and Roth": (
        lambda x: [
            -13 + x[0] + ((5 - x[1]) * x[1] - 2) * x[1],
            -29 + x[0] + ((x[1] + 1) * x[1] - 14) * x[1],
        ],
        [0.5, -2],
    ),
    "Powell badly scaled": (lambda x: [1e4 * x.prod() - 1, (-x).exp().sum() - 1.0001], [0, 1]),
    "Powell singular": (
        lambda x: [
            x[0] + 10 * x[1],
            5**0.5 * (x[2] - x[3]),
            (x[1] - 2 * x[2]) ** 2,
            10**0.5 * (x[0] - x[3]) ** 2,
        ],
        [3, -1, 0, 1],
    ),
    "helical valley": (helical_valley, [-1, 0, 0]),
    "trigonometric": (
        lambda x: len(x) - x.cos().sum() + torch.arange(1, 11) * (1 - x.cos()) - x.sin(),
        [0.1] * 10,
    ),
    "Brown almost linear": (lambda x: [x[:-1] + x.sum() - 11, x.prod() - 1], [0.5] * 10),
    "boundary value": (boundary_value, [k / 11 * (k / 11 - 1) for k in range(1, 11)]),
    "Broyden tridiagonal": (
        lambda x: (3 - 2 * x) * x - padded(x)[:-2] - 2 * padded(x)[2:] + 1,
        [-1] * 10,
    ),
    "Broyden banded": (broyden_banded, [-1] * 10),
    "Chebyquad 5": (chebyquad, [k / 6 for k in range(1, 6)]),
    "Chebyquad 8, which has no root": (chebyquad, [k / 9 for k in range(1, 9)]),
}
HARD = ("Freudenstein and Roth", "trigonometric", "Chebyquad 8, which has no root")


@pytest.mark.parametrize(
    "seed", [None, 0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]
)
@pytest.mark.parametrize("name", SYSTEMS)
def test_the_standard_systems_in_any_units(name, seed):
    system, start = SYSTEMS[name]
    powers = np.random.default_rng(seed or 0).integers(-9, 13, (2, len(start))) * (seed is not None)
    units, weights = torch.from_numpy(10.0**powers)

    def residual(x):
        return torch.hstack(list(system(x)))

    try:
        x = root(lambda x: weights * residual(x / units), units * vector(*start))
    except RuntimeError:
        assert name in HARD
    else:
        assert residual(x / units).abs().max() < 1e-12

"""A traced right-hand side has the values and derivatives that torch gives."""

import numpy as np
import pytest
import torch

from torchferry.scipy._ode.dynamics import jacobian
from torchferry.scipy._ode.scalar_code import ScalarDynamics
from torchferry.scipy._ode.scalar_trace import trace

MATRIX = torch.arange(9.0, dtype=torch.float64).view(3, 3) / 7 - 0.5


def written_in_place(t, y, p):
    out = torch.zeros_like(y)
    out[0] = y[1] * t
    out[1:] += p[1:] * y[:2]
    out[2] = 4.0
    out[:2].add_(y[2])
    return out


FUNCTIONS = {
    "arithmetic": lambda t, y, p: (2 - y) / p + 1 / y - y.add(p, alpha=3) * -t,
    "powers": lambda t, y, p: y**2 + y.abs() ** p + 2**y + y**3 + p.sqrt() + y.square(),
    "functions": lambda t, y, p: y.exp() + y.expm1() * p.log() + p.log1p() * y.sin() / y.cos(),
    "periods": lambda t, y, p: y % p + (t % 0.7 < 0.3) * y + y.floor(),
    "squashing": lambda t, y, p: y.tanh() * (p * y).sigmoid() + y.relu(),
    "bounds": lambda t, y, p: y.clamp(-0.2, 0.4) + y.clamp(min=p - 1) + y.maximum(p) * y.minimum(p),
    "a branch out of the domain": lambda t, y, p: torch.where(y > 0, y.abs().log(), p / y),
    "logic": lambda t, y, p: y * ((y > 0) & (t <= 2) | ~(p < 1)) + (y >= p).double() + (y != 0),
    "sums": lambda t, y, p: y.sum() * p + y.mean() + (y[:, None] * p).sum(0) + y.outer(p).mean(1),
    "products": lambda t, y, p: MATRIX @ y + y @ MATRIX + y.dot(p) + (y.outer(p) @ MATRIX)[1],
    "linear": lambda t, y, p: torch.nn.functional.linear(y, y.outer(p), p),
    "moves": lambda t, y, p: torch.cat([y[1:], p[:1]]) * y.roll(1) + y.flip(0) + y[[2, 2, 0]],
    "unpacking": lambda t, y, p: torch.stack([a * b for a, b in zip(y, p, strict=True)]),
    "constants": lambda t, y, p: torch.stack([MATRIX[0, 1], t, y[0].detach()]) + y.new_zeros(3),
    "written in place": written_in_place,
}


@pytest.mark.parametrize("directions", [2, 20])
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_values_and_derivatives_are_torchs(function, directions):
    system, random = ScalarDynamics(*trace(function, 3, 3)), np.random.default_rng(0)
    for _ in range(5):
        t, y, p = random.uniform(0, 3), random.normal(size=3), random.uniform(0.2, 2, 3)
        along_y, along_p = random.normal(size=(2, directions, 3))
        given = [torch.tensor(x, dtype=torch.float64) for x in (t, y, p)]
        by_y, by_p = (x.numpy() for x in torch.func.jacrev(function, (1, 2))(*given))
        expected = np.vstack([function(*given), along_y @ by_y.T + along_p @ by_p.T])
        found = system.sensitivity_rates(p, along_p, y)(t, np.vstack([y, along_y]).ravel())
        np.testing.assert_allclose(found, expected.ravel(), rtol=1e-12, atol=1e-13)
        np.testing.assert_allclose(system.rates(p)(t, y), expected[0], rtol=1e-12, atol=1e-13)
        np.testing.assert_allclose(jacobian(system, p, abs(y))(t, y), by_y, rtol=1e-12, atol=1e-13)


def test_a_value_outside_the_domain_is_nan_or_infinite_as_in_torch():
    def function(t, y, p):
        return torch.stack([y[0].log(), 1 / y[1], y[0] ** 0.5])

    y = np.array([-1.0, 0.0, 1.0])
    found = ScalarDynamics(*trace(function, 3, 0)).rates(y[:0])(0.0, y)
    np.testing.assert_array_equal(found, function(0, torch.tensor(y), None))


@pytest.mark.parametrize(
    "function",
    [
        lambda t, y, p: y if t > 1 else -y,
        lambda t, y, p: torch.tensor([y[1], y[0], 1.0]),
        lambda t, y, p: y * y.tolist()[0],
        lambda t, y, p: torch.from_numpy(y.numpy()),
        lambda t, y, p: torch.ones(3).mul_(y),
        lambda t, y, p: y.long() * 1.0,
        lambda t, y, p: y.div(2, rounding_mode="floor"),
        lambda t, y, p: torch.add(y, 1, out=y.clone()),
        lambda t, y, p: y * (y > 0).add(y < 1),
        lambda t, y, p: y + torch.rand_like(y),
        lambda t, y, p: y[y > 0],
        lambda t, y, p: (y[:, None] * torch.ones(9000)).sum(1),
    ],
)
def test_what_the_trace_cannot_follow_ends_it(function):
    assert trace(function, 3, 0) is None

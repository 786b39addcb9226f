"""minimize: bounds and constraints in every form."""

from collections import namedtuple

import numpy as np
import pytest
import scipy.optimize as so
import torch
from torch import nn

from tests.solvers.problems import bowl, vector
from torchferry.scipy import Objective, minimize

Pair = namedtuple("Pair", "a b")
CONSTRAINED = ["SLSQP", "trust-constr", "COBYLA", "COBYQA"]


def joined(x):
    parts = x.parameters() if isinstance(x, nn.Module) else x.values() if type(x) is dict else x
    return torch.cat([part.reshape(-1) for part in parts])


STARTS = {
    "vector": lambda: torch.zeros(3),
    "two": lambda: torch.zeros(2),
    "matrix": lambda: torch.zeros(3, 1),
    "dict": lambda: {"a": torch.zeros(2), "b": torch.zeros(())},
    "pair": lambda: Pair(torch.zeros(2), torch.zeros(())),
    "module": lambda: nn.Linear(2, 1),
}


@pytest.mark.parametrize(
    ("start", "bounds", "expected"),
    [
        ("vector", [(0, 1), (None, None), (4, None)], [1, 3, 4]),
        ("vector", zip([0, 0, 4], [1, 9, 9], strict=True), [1, 3, 4]),
        ("vector", np.array([[0, 1], [0, 9], [4, 9]]), [1, 3, 4]),
        ("vector", so.Bounds([0, 0, 4], [1, 9, 9]), [1, 3, 4]),
        ("vector", so.Bounds(ub=1), [1, 1, 1]),
        ("vector", [(0, 1)], [1, 1, 1]),
        ("vector", (None, torch.tensor([1.0, 9.0, 2.0])), [1, 3, 2]),
        ("vector", (2, 2), [2, 2, 2]),
        ("two", [(0, 1), (4, 5)], [1, 4]),
        ("two", (vector(0, 1), vector(4, 2)), [3, 2]),
        ("matrix", so.Bounds(0, [[1], [9], [2]]), [1, 3, 2]),
        ("dict", {"b": (4, None), "a": (0, vector(1, 9))}, [1, 3, 4]),
        ("dict", {"a": [(0, 1), (4, 5)], "b": None}, [1, 4, 3]),
        ("dict", {"a": so.Bounds([0, 0], [1, 2])}, [1, 2, 3]),
        ("dict", {"a": so.Bounds(0, 1)}, [1, 1, 3]),
        ("dict", ({"b": 4}, {"a": vector(1, 2), "b": None}), [1, 2, 4]),
        ("dict", [(0, 1), (0, 9), (4, 9)], [1, 3, 4]),
        ("dict", (0, 1), [1, 1, 1]),
        ("pair", Pair((0, 1), (4, None)), [1, 1, 4]),
        ("pair", [None, (4, None)], [3, 3, 4]),
        ("pair", (None, 1), [1, 1, 1]),
        ("module", {"weight": (4, vector(5, 6))}, [4, 4, 3]),
        ("module", [(0, 1), (4, 5)], [1, 1, 4]),
    ],
)
def test_forms_of_bounds(start, bounds, expected):
    result = minimize(lambda x: bowl(joined(x)), STARTS[start](), bounds=bounds)
    assert result.success
    np.testing.assert_allclose(joined(result.x).detach(), expected, atol=5e-3)


@pytest.mark.parametrize("method", ["Nelder-Mead", "Powell", "L-BFGS-B", "TNC", *CONSTRAINED])
def test_every_method_that_takes_bounds(method):
    x0 = {"a": vector(0.5), "b": vector(2)}
    result = minimize(lambda x: bowl(joined(x)), x0, method=method, bounds={"a": (0, 1)})
    assert result.success
    np.testing.assert_allclose(joined(result.x), [1, 3], atol=5e-3)


def test_real_bounds_hold_both_parts_of_a_complex_number():
    x0 = torch.zeros(1, dtype=torch.complex128)
    result = minimize(lambda z: (z - (3 - 3j)).abs().square().sum(), x0, bounds=(-1, 2))
    assert result.x.item() == 2 - 1j


def test_a_start_outside_the_bounds_is_moved_in_before_the_first_call():
    result = minimize(lambda x: (x - x.log()).sum(), vector(-1), bounds=(0.1, None))
    assert result.x.item() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("start", "bounds", "message"),
    [
        ("vector", [(0, 1)] * 4, "length 4"),
        ("vector", [(0, 1)] * 2, r"broadcasts to \(3,\)"),
        ("vector", so.Bounds([0, 0], [1, 1]), r"shape \(2,\)"),
        ("vector", (1, 0), "no room"),
        ("vector", (np.nan, 0), "no room"),
        ("vector", ("a", "b"), "must be None, a number"),
        ("two", (np.zeros(2), np.ones(2)), "two pairs or the two sides"),
        ("dict", {"c": (0, 1)}, r'bounds\["c"\] names nothing'),
        ("dict", {"a": 1}, r'bounds\["a"\] is an int'),
        ("module", {"wieght": (0, 1)}, "names nothing.*weight"),
    ],
)
def test_bad_bounds_are_refused(start, bounds, message):
    with pytest.raises(ValueError, match=message):
        minimize(lambda x: bowl(joined(x)), STARTS[start](), bounds=bounds)


DISC = Objective(lambda x: x @ x, vector(0, 0))
# The minimum of the bowl under each is (1, 1).
CONSTRAINTS = {
    "ineq": {"type": "ineq", "fun": lambda x: 2 - torch.dot(x, x)},
    "eq, args": {"type": "eq", "fun": lambda x, total: torch.sum(x) - total, "args": (2,)},
    "own jac": {"type": "ineq", "fun": lambda x: 2 - torch.dot(x, x), "jac": lambda x: -2 * x},
    "NumPy": {"type": "ineq", "fun": lambda x, r: r - np.sum(np.square(x)), "args": (2,)},
    "vector": so.NonlinearConstraint(lambda x: torch.exp(x)[None], -np.inf, torch.ones(1, 2).exp()),
    "linear": so.LinearConstraint([[1, 1]], ub=2),
    "Objective": so.NonlinearConstraint(DISC.fun, -np.inf, 2),
    "several": (
        {"type": "eq", "fun": lambda x: x[0] - x[1]},
        so.NonlinearConstraint(lambda x: [x[0], x[1] - 5], -np.inf, 1),
    ),
}


@pytest.mark.parametrize("form", CONSTRAINTS)
@pytest.mark.parametrize("method", CONSTRAINED)
def test_forms_of_constraints(method, form):
    result = minimize(bowl, vector(0.8, 0.6), method=method, constraints=CONSTRAINTS[form])
    assert result.success
    np.testing.assert_allclose(result.x, 1, atol=5e-3)


@pytest.mark.parametrize("method", [None, "trust-constr"])
def test_a_constraint_on_a_float32_module(method):
    model = nn.Linear(2, 1)
    nn.init.constant_(model.weight, 0.5)
    constraint = {"type": "eq", "fun": lambda m: m.weight.square().sum() - 2}
    result = minimize(lambda m: bowl(joined(m)), model, method=method, constraints=constraint)
    assert result.success
    np.testing.assert_allclose(joined(model).detach(), [1, 1, 3], atol=5e-3)


@pytest.mark.parametrize(
    ("constraint", "error", "message"),
    [
        (torch.sum, TypeError, "must be a dict"),
        ({"type": "less", "fun": torch.sum}, ValueError, '"eq" or "ineq"'),
        (so.LinearConstraint([[1, 1, 1]], 0, 1), ValueError, "2 in all"),
        ({"type": "eq", "fun": lambda x: x.detach().sum()}, ValueError, "does not depend"),
        ({"type": "eq", "fun": lambda x: x.nonsense}, AttributeError, "Tensor"),
    ],
)
def test_bad_constraints_are_refused_and_located(constraint, error, message):
    with pytest.raises(error, match=rf"(?s){message}.*constraints\[1\]"):
        minimize(bowl, vector(0, 0), constraints=[CONSTRAINTS["linear"], constraint])

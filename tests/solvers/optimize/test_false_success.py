"""minimize: problems for which SciPy alone would report a success that is none."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.solvers.problems import bowl, vector
from torchferry.scipy import minimize

OTHER = torch.ones(2, requires_grad=True)


@pytest.mark.parametrize(
    ("fn", "options", "error", "message"),
    [
        (lambda x: x**2, {}, ValueError, r"scalar, but returned shape \(2,\)"),
        (lambda x: (x.sum(), x.sum()), {}, ValueError, "scalar"),
        (lambda x: x.sum() * 1j, {}, TypeError, "complex"),
        (lambda x: None, {}, TypeError, "must return a tensor"),
        (lambda x: bowl(x).detach(), {}, ValueError, "does not depend"),
        (lambda x: bowl(x).item(), {}, ValueError, "does not depend"),
        (lambda x: bowl(OTHER), {}, ValueError, "does not depend"),
        (lambda x: bowl(OTHER), {"method": "Nelder-Mead"}, ValueError, "does not depend"),
        (lambda x: torch.zeros(()), {"method": "Powell"}, ValueError, "does not depend"),
        (lambda x: x.log().sum(), {}, ValueError, "not finite at the start"),
        (lambda x: x.log().sum(), {"method": "COBYLA"}, ValueError, "not finite at the start"),
        (lambda x: x.sqrt().sum(), {}, ValueError, "gradient at the start is not finite"),
        (bowl, {"method": "BFGS", "bounds": (0, 1)}, ValueError, "cannot handle bounds"),
        (bowl, {"method": "TNC", "constraints": {"type": "eq"}}, ValueError, "SLSQP"),
        (bowl, {"method": "Adam"}, ValueError, "unknown"),
        (bowl, {"maxiter": 3}, TypeError, "options="),
        (bowl, {"jac": "cs"}, ValueError, "not supported"),
        (bowl, {"jac": lambda x: x[:1]}, ValueError, "jac returned 1 values"),
        (bowl, {"method": "Newton-CG", "hess": "2-point"}, ValueError, "float64"),
    ],
)
def test_a_faulty_problem_is_refused(fn, options, error, message):
    with pytest.raises(error, match=message):
        minimize(fn, torch.zeros(2), **options)


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: nn.functional.dropout(x + 1),
        lambda x, rng=np.random.default_rng(0): x + rng.normal(),  # noqa: B008
    ],
)
def test_a_loss_that_is_not_deterministic_is_refused(noise):
    with pytest.raises(ValueError, match="not deterministic"):
        minimize(lambda x: bowl(noise(x)), torch.linspace(0, 1, 32))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_refused(dtype):
    with pytest.raises(TypeError, match=r"Half precision.*\.float\(\)"):
        minimize(bowl, torch.zeros(2, dtype=dtype))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("method", [None, "L-BFGS-B", "SLSQP", "trust-ncg", "Nelder-Mead"])
@pytest.mark.parametrize("seed", range(6))
def test_in_any_units_the_result_is_the_minimum_or_no_success(seed, method):
    *scales, height = 10.0 ** np.random.default_rng(seed).integers(-9, 13, 4)
    scales = vector(*scales)

    def loss(x):
        y = x / scales - vector(1, 2, 3)
        return height * ((1 + y.square()).sqrt().sum() + (y[0] - y[1]) ** 2 + y.square().sum())

    result = minimize(loss, scales * (seed % 2), method=method)
    if result.success or method is None:
        np.testing.assert_allclose(result.x / scales, [1, 2, 3], 2e-2)


@pytest.mark.filterwarnings("ignore::RuntimeWarning:scipy")
@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda x: bowl(x.round()), {}, "flat"),
        (lambda x: (x[0] * x[1] - 1) ** 2, {}, "not a minimum"),
        (lambda x: bowl(x) + torch.where(x.sum() > 0.5, torch.inf, 0), {"method": "L-BFGS-B"}, ""),
        (lambda x: nn.functional.huber_loss(x, vector(9, 9)), {"method": "Newton-CG"}, ""),
        (lambda x: 1e10 * (x - 3).square().sum(), {"method": "SLSQP"}, ""),
        (
            lambda x: 1e6 * (x - 3).square().sum(),
            {"constraints": {"type": "ineq", "fun": lambda x: 10 - x.sum()}},
            "",
        ),
        (
            lambda x: 1e10 * (x - 3).square().sum(),
            {"constraints": {"type": "eq", "fun": lambda x: x[0] - x[1]}},
            "",
        ),
    ],
    ids=["steps", "saddle", "wall", "no curvature", "scale", "scale, ineq", "scale, eq"],
)
def test_success_is_reported_only_at_a_minimum(fn, options, message):
    result = minimize(fn, vector(0, 0), **options)
    # Each can be brought below 1e-3, or never below 2. Another SciPy may get there.
    assert not result.success or result.fun < 1e-3
    assert message in result.message


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("method", ["SLSQP", "trust-constr"])
@pytest.mark.parametrize(
    "constraint",
    [{"type": "ineq", "fun": lambda x: x[0] + 1e9}, {"type": "eq", "fun": lambda x: x[0] - x[1]}],
)
def test_large_unknowns_under_a_constraint(constraint, method):
    loss = lambda x: (x / 1e9 - 1).square().sum()  # noqa: E731
    result = minimize(loss, vector(0, 0), method=method, constraints=constraint)
    assert result.success
    assert result.fun < 1e-3


def test_a_kink_in_float32_is_not_taken_for_rounding():
    def ridge(x):
        return 10 * (x[0] - x[1]).abs() + (x.sum() - 100).abs() * 0.1

    result = minimize(ridge, torch.tensor([1.0, 1.5]), options={"maxiter": 1})
    assert not result.success


@pytest.mark.parametrize("method", ["BFGS", "Nelder-Mead"])
@pytest.mark.parametrize("fn", [bowl, lambda x: (1 - x).relu().sum()], ids=["bowl", "hinge"])
def test_a_start_at_the_minimum_is_a_success(fn, method):
    result = minimize(fn, vector(3, 3), method=method)
    assert result.success
    np.testing.assert_allclose(result.x, 3, atol=1e-3)


def test_a_loose_tolerance_is_respected():
    assert minimize(bowl, vector(0, 1), tol=0.5).success


def test_a_method_without_derivatives_needs_no_graph():
    result = minimize(lambda x: bowl(x).item(), vector(1, 2), method="Nelder-Mead")
    np.testing.assert_allclose(result.x, 3, atol=1e-3)


@pytest.mark.parametrize("method", ["L-BFGS-B", "BFGS", "SLSQP", "TNC"])
@pytest.mark.parametrize("size", [2, 6])
def test_a_kink_that_is_no_minimum_is_no_success(size, method):
    def valley(x):
        return 10 * x.diff().abs().sum() + 0.1 * (x.sum() - 100).abs()

    result = minimize(valley, torch.linspace(0.5, 2, size, dtype=torch.float64), method=method)
    assert not result.success or result.fun < 0.01


def test_a_kink_that_is_the_minimum_is_a_success():
    result = minimize(lambda x: (x - 3).abs().sum(), torch.zeros(3).double(), method="L-BFGS-B")
    assert result.success and result.fun < 1e-3

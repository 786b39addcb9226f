"""minimize: every method, on tensors and on modules."""

import numpy as np
import pytest
import scipy.optimize as so
import scipy.special
import torch
from torch import nn

from tests.solvers.problems import (
    FIRST_ORDER,
    METHODS,
    SECOND_ORDER,
    Opaque,
    bowl,
    flat_parameters,
    regression,
    rosenbrock,
    snapshot,
    vector,
)
from torchferry import numpy_op
from torchferry.scipy import Objective, minimize


@pytest.mark.parametrize("method", FIRST_ORDER + SECOND_ORDER)
def test_it_follows_scipy_on_rosenbrock(method):
    x0 = vector(1.3, 1.2, 1.1)
    second = {"hess": so.rosen_hess} if method in ("dogleg", "trust-exact") else {}
    if method in SECOND_ORDER and not second:
        second = {"hessp": lambda x, p: so.rosen_hess(x) @ p}
    expected = so.minimize(so.rosen, x0.tolist(), method=method, jac=so.rosen_der, **second)
    result = minimize(rosenbrock, x0, method=method.lower())
    assert result.success == expected.success
    np.testing.assert_allclose(result.x, expected.x, atol=1e-4)
    np.testing.assert_allclose(result.x, 1, atol=1e-2)
    assert x0.tolist() == [1.3, 1.2, 1.1]


@pytest.mark.parametrize("method", [None, *METHODS])
def test_a_float32_model_converges(method):
    model, loss, solution = regression()
    result = minimize(loss, model, method=method)
    assert result.success
    assert result.x is model
    assert result.fun == loss(model).item()
    assert model.weight.dtype == torch.float32
    np.testing.assert_allclose(flat_parameters(model), solution, atol=2e-3)


def test_float32_rounding_is_not_reported_as_failure():
    result = minimize(rosenbrock, torch.tensor([1.3, 0.7, 0.8, 1.9]), method="CG")
    assert result.success
    np.testing.assert_allclose(result.x, 1, atol=1e-3)


@numpy_op(signature="()->()", vectorized=True)
def log_gamma(x):
    return scipy.special.gammaln(x)


@numpy_op(signature="()->()", vectorized=True)
def digamma(x):
    return scipy.special.digamma(x)


@numpy_op(signature="()->()", vectorized=True)
def smooth_log_gamma(x):
    return scipy.special.gammaln(x)


@numpy_op(signature="()->()", vectorized=True, finite_differences=True)
def differenced_log_gamma(x):
    return scipy.special.gammaln(x)


# The first has no second derivative, since digamma has no rule.
log_gamma.register_vjp(lambda inputs, output, grad: (grad * digamma(inputs[0]),))
smooth_log_gamma.register_vjp(lambda inputs, output, grad: (grad * torch.digamma(inputs[0]),))


@pytest.mark.parametrize("op", [log_gamma, smooth_log_gamma, differenced_log_gamma])
@pytest.mark.parametrize("method", METHODS)
def test_a_loss_with_a_numpy_op(method, op):
    result = minimize(lambda x: op(x.exp()).sum(), vector(0.2, 0.6), method=method)
    assert result.success
    np.testing.assert_allclose(result.x.exp(), 1.4616321, atol=2e-3)


@pytest.mark.parametrize("method", ["Newton-CG", "trust-exact"])
def test_newton_methods_do_without_a_second_backward(method):
    result = minimize(lambda x: (Opaque.apply(x) - 12 * x).sum(), vector(1, 3), method=method)
    np.testing.assert_allclose(result.x, 2, atol=1e-4)


def test_logistic_regression_matches_scikit_learn():
    datasets = pytest.importorskip("sklearn.datasets")
    from sklearn.linear_model import LogisticRegression

    features, labels = datasets.load_breast_cancer(return_X_y=True)
    features = (features - features.mean(0)) / features.std(0)
    expected = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(features, labels)

    def loss(model, x, y):
        fit = nn.functional.binary_cross_entropy_with_logits(model(x)[:, 0], y, reduction="sum")
        return fit + model.weight.square().sum() / 2

    model = nn.Linear(30, 1, dtype=torch.float64)
    data = torch.tensor(features), torch.tensor(labels).double()
    assert minimize(loss, model, args=data, method="trust-ncg").success
    np.testing.assert_allclose(model.weight.detach(), expected.coef_, atol=1e-4)
    np.testing.assert_allclose(model.bias.detach(), expected.intercept_, atol=1e-4)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 2, bias=False).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(1)
        self.phase = nn.Parameter(torch.zeros(2, dtype=torch.complex64))
        self.wide = nn.Parameter(vector(0))
        self.tied = self.wide
        self.unused = nn.Parameter(torch.tensor([4.0]))
        self.frozen = nn.Parameter(torch.tensor([5.0]), requires_grad=False)

    def forward(self):
        assert self.conv.weight.is_contiguous(memory_format=torch.channels_last)
        signal = torch.tensor([[-1.0], [1.0]])
        terms = [
            self.conv.weight - torch.arange(16.0).view(2, 2, 2, 2),
            self.norm(signal + 7) - (2 * signal + 1),
            (self.phase - torch.tensor([1 + 2j, -3j])),
            self.wide + self.tied - self.frozen,
        ]
        return sum((term * term.conj()).real.sum() for term in terms)


@pytest.mark.parametrize("method", ["L-BFGS-B", "SLSQP", "Newton-CG", "trust-constr"])
def test_awkward_parameters_converge_and_keep_their_form(method):
    model = Awkward()
    model.wide.grad = vector(8)
    before = snapshot(model)
    with torch.no_grad():
        assert minimize(lambda m: m(), model, method=method).success
    expected = {
        "conv.weight": torch.arange(16.0).view(2, 2, 2, 2),
        "norm.weight": torch.tensor([2.0]),
        "norm.bias": torch.tensor([1.0]),
        "phase": torch.tensor([1 + 2j, -3j]),
        "wide": vector(2.5),
        "unused": torch.tensor([4.0]),
        "frozen": torch.tensor([5.0]),
    }
    torch.testing.assert_close(dict(model.named_parameters()), expected, atol=2e-3, rtol=0)
    after = snapshot(model)
    assert [row[:5] + row[6:] for row in after] == [row[:5] + row[6:] for row in before]
    assert after[-3:] == before[-3:]  # BatchNorm's statistics
    assert model.wide.grad.item() == 8


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt, StopIteration])
@pytest.mark.parametrize("method", ["BFGS", "TNC", "trust-constr", "Nelder-Mead"])
def test_a_module_is_left_as_it_was_if_the_solver_raises(method, error):
    model = Awkward()
    before = snapshot(model)
    calls = []

    def loss(m):
        calls.append(m())
        if len(calls) == 7:
            raise error
        return calls[-1]

    with pytest.raises(error):
        minimize(loss, model, method=method, callback=lambda m: None)
    assert snapshot(model) == before


def test_a_structure_comes_back_under_inference_mode():
    with torch.inference_mode():
        x0 = {"a": torch.zeros(2, 1), "b": (vector(0)[0], "name")}
        result = minimize(lambda p, k: k * (bowl(p["a"]) + bowl(p["b"][0])), x0, args=2.0)
    assert result.x["b"][1] == "name"
    torch.testing.assert_close(result.x["a"], torch.full((2, 1), 3.0), atol=1e-4, rtol=0)
    torch.testing.assert_close(result.x["b"][0], vector(3)[0], atol=1e-4, rtol=0)


def test_a_loss_may_close_over_the_module_and_use_autograd_itself():
    model = nn.Linear(1, 1, bias=False)

    def loss(_):
        x = torch.ones(1, requires_grad=True)
        return bowl(torch.autograd.grad(model(x), x, create_graph=True)[0])

    minimize(loss, model)
    assert model.weight.item() == pytest.approx(3, abs=1e-3)


BUFFER = torch.zeros(2, dtype=torch.float64)


@pytest.mark.parametrize(
    "options",
    [
        {"jac": lambda x: torch.sinh(x - 3)},
        {"jac": lambda x: torch.sinh(x - 3, out=BUFFER)},
        {"jac": lambda x: np.sinh(x.astype(float) - 3)},
        {"jac": Objective(bowl, vector(0, 0)).jac},
        {"jac": True},
        {"jac": "3-point"},
        {"method": "dogleg", "hess": lambda x: torch.diag(torch.cosh(x - 3))},
        {"method": "Newton-CG", "hessp": lambda x, p: torch.cosh(x - 3) * p},
        {"method": "Newton-CG", "hess": "2-point"},
        {"method": "trust-constr", "hess": so.SR1()},
        {"method": lambda fun, x0, jac, **_: so.minimize(fun, x0, jac=jac)},
    ],
)
def test_derivatives_of_the_callers_choice(options):
    result = minimize(bowl, vector(2, 5), **options)
    assert result.success
    np.testing.assert_allclose(result.x, 3, atol=1e-4)


def test_a_loss_that_returns_its_own_gradient_by_name():
    def both(p, centre):
        a, b = p["a"].detach(), p["b"].detach()
        return ((a - centre) ** 2 + b**2).sum(), {"b": 2 * b, "a": 2 * (a - centre)}

    result = minimize(both, {"a": vector(0), "b": vector(1)}, jac=True, args=(4,))
    torch.testing.assert_close(result.x, {"a": vector(4), "b": vector(0)}, atol=1e-5, rtol=0)


@pytest.mark.parametrize("jac", [False, "2-point", "3-point"])
@pytest.mark.parametrize("method", ["BFGS", "L-BFGS-B", "SLSQP"])
def test_finite_differences_take_steps_that_float32_can_see(method, jac):
    model, loss, solution = regression()
    minimize(loss, model, method=method, jac=jac)
    np.testing.assert_allclose(flat_parameters(model), solution, atol=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["L-BFGS-B", "trust-exact"])
def test_each_parameter_stays_on_its_device(method):
    model = nn.ParameterList([torch.zeros(2, device="cuda"), torch.zeros(2)])
    assert minimize(lambda m: bowl(m[0]) + bowl(m[1]), model, method=method).success
    assert [p.device.type for p in model] == ["cuda", "cpu"]
    np.testing.assert_allclose([p.tolist() for p in model], 3, atol=1e-2)


def test_scipy_gets_no_bfloat16_from_the_caller():
    def hess(x):
        return (2 * torch.eye(2)).bfloat16().to_sparse()

    limits = torch.zeros(2, dtype=torch.bfloat16), torch.tensor([1, 5], dtype=torch.bfloat16)
    result = minimize(
        lambda x: (x - 2).square().sum(),
        torch.full((2,), 0.5, dtype=torch.float64),
        method="trust-constr",
        jac=lambda x: [(2 * x[0] - 4).bfloat16(), (2 * x[1] - 4).half()],
        hess=hess,
        bounds=limits,
    )
    assert result.x.tolist() == pytest.approx([1, 2], abs=1e-2)

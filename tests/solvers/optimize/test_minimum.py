"""The derivatives of minimize(...).x, against closed forms."""

import gc
import weakref

import pytest
import scipy.optimize
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, vmap

from tests.solvers.problems import Opaque, vector
from torchferry.scipy import minimize


def leaf(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


def shrunk(w, lam):
    """Least at 1 / (1 + lam)."""
    return ((w - 1) ** 2 + lam * w**2).sum()


def by_args(lam, **options):
    return minimize(shrunk, torch.zeros_like(lam), args=(lam,), **options).x


def by_closure(lam, **options):
    return minimize(lambda p: shrunk(p["w"], lam), {"w": torch.zeros_like(lam)}, **options).x["w"]


FORMS = pytest.mark.parametrize("solve", [by_args, by_closure])


@FORMS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("method", [None, "L-BFGS-B", "trust-ncg", "Nelder-Mead"])
def test_autograd(solve, method, dtype):
    lam = torch.tensor(1.0, dtype=dtype, requires_grad=True)
    (slope,) = torch.autograd.grad(solve(lam, method=method) + lam, lam, create_graph=True)
    assert slope.item() == pytest.approx(0.75, 1e-3)
    assert torch.autograd.grad(slope, lam)[0].item() == pytest.approx(0.25, 1e-3)


@FORMS
@pytest.mark.parametrize(
    "transform", [jacrev, jacfwd, hessian, vmap, lambda f: vmap(grad(grad(f)))]
)
def test_transforms(solve, transform):
    lam = vector(1, 3)
    expected = transform(lambda lam: 1 / (1 + lam))(lam)
    torch.testing.assert_close(transform(solve)(lam), expected, atol=1e-5, rtol=0)


@FORMS
def test_dual_numbers(solve):
    with forward_ad.dual_level():
        x = solve(forward_ad.make_dual(vector(1), vector(1)))
        assert forward_ad.unpack_dual(x).tangent.item() == pytest.approx(-0.25, 1e-4)


@pytest.mark.parametrize("method", ["L-BFGS-B", "SLSQP", "TNC"])
@pytest.mark.parametrize("derive", [torch.autograd.functional.jacobian, lambda f, a: jacrev(f)(a)])
def test_an_active_bound_holds_its_unknown(derive, method):
    def solve(a):
        loss = lambda x: (x - a).square().sum() + (x[0] - x[1]) ** 2  # noqa: E731
        return minimize(loss, vector(1, 1), bounds=(0, None), method=method).x

    # x0 = 0 and x1 = a1 / 2
    torch.testing.assert_close(derive(solve, vector(-3, 2)), torch.diag(vector(0, 0.5)))


BOUNDED = ["L-BFGS-B", "SLSQP", "TNC", "trust-constr", "Powell", "Nelder-Mead", "COBYLA", "COBYQA"]


@pytest.mark.parametrize("method", BOUNDED)
@pytest.mark.parametrize("gap", [-1e-3, -1e-6, 1e-3])
def test_a_minimum_near_a_bound(gap, method):
    a = vector(gap, 2).requires_grad_()
    loss = lambda w: 1 + (w - a).square().sum()  # noqa: E731
    x = minimize(loss, vector(1, 1), bounds=(0, None), method=method).x
    torch.testing.assert_close(torch.autograd.grad(x.sum(), a)[0], vector(gap > 0, 1))


@pytest.mark.parametrize("method", ["L-BFGS-B", "SLSQP", "trust-constr"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bounded_ridge_regression(dtype, method):
    torch.manual_seed(0)
    a = torch.randn(30, 6, dtype=dtype)
    b = a @ a.new_tensor([1, -1, 2, -2, 0.5, -1]) + 0.3 * torch.randn(30)

    def ours(lam):
        loss = lambda w: (a @ w - b).square().sum() + lam * w @ w  # noqa: E731
        return minimize(loss, a.new_ones(6), bounds=(0, None), method=method).x

    lam = a.new_tensor(2.0)
    stacked = torch.cat([a, lam.sqrt() * torch.eye(6)]), torch.cat([b, torch.zeros(6)])
    w = a.new_tensor(scipy.optimize.nnls(*stacked)[0])
    free, expected = a[:, w > 0], torch.zeros_like(w)
    expected[w > 0] = -torch.linalg.solve(free.T @ free + lam * torch.eye(free.shape[1]), w[w > 0])
    torch.testing.assert_close(jacrev(ours)(lam), expected, rtol=1e-3, atol=1e-6)


def test_a_small_unknown_beside_a_large_one_is_not_taken_to_be_on_its_bound():
    units = vector(1e-9, 1e9)

    def solve(a):
        return minimize(lambda w: (w / units - a).cosh().sum(), units, bounds=(0, None)).x / units

    torch.testing.assert_close(jacrev(solve)(vector(2, 3)), torch.eye(2).double())


def test_tuning_a_regulariser():
    torch.manual_seed(0)
    a, b, y, z = torch.randn(20, 5), torch.randn(9, 5), torch.randn(20), torch.randn(9)
    log_lam = torch.tensor(0.5, requires_grad=True)
    lam = log_lam.exp()
    ours = minimize(lambda w: (a @ w - y).square().sum() + lam * w @ w, torch.zeros(5)).x
    exact = torch.linalg.solve(a.T @ a + log_lam.exp() * torch.eye(5), a.T @ y)
    slopes = [torch.autograd.grad((b @ w - z).square().sum(), log_lam) for w in (ours, exact)]
    torch.testing.assert_close(*slopes, rtol=1e-3, atol=0)


def test_a_plain_fit_has_no_graph():
    lam = leaf(1.0)

    def loss(w):
        with torch.no_grad():
            constant = lam * 1
        return shrunk(w, constant + lam.detach())

    assert not minimize(loss, vector(0)).x.requires_grad
    with torch.no_grad():
        assert not by_closure(lam).requires_grad


def test_the_graph_is_freed():
    x = by_closure(lam := leaf(1.0) * 1)
    reference = weakref.ref(lam)
    del x, lam
    gc.collect()
    assert reference() is None


POSITIVE = {"type": "ineq", "fun": lambda w: w}


@pytest.mark.parametrize(
    ("solve", "message"),
    [
        (lambda a: by_closure(a) * 0 + by_args(a, constraints=POSITIVE), "under constraints"),
        (
            lambda a: by_args(vector(0), constraints={"type": "eq", "fun": lambda w: w - a}),
            "under constraints",
        ),
        (lambda a: by_args(vector(0), bounds=(2 * a, None)), "bounds require grad"),
        (lambda a: minimize(lambda w: (w.sum() - a) ** 2, vector(0, 0)).x, "singular"),
        (lambda a: minimize(lambda w: (w.prod() - a) ** 2, vector(2, 3)).x, "singular"),
        (lambda a: minimize(lambda w: (w - a).pow(4).sum(), vector(0)).x, "singular|not zero"),
        (lambda a: minimize(lambda w: (w**4 - a * w**2).sum(), vector(0)).x, "no minimum"),
        (lambda a: by_args(a, options={"maxiter": 0}), "not zero"),
        (lambda a: minimize(lambda w: shrunk(w, Opaque.apply(a)), vector(0)).x, "through args="),
    ],
)
def test_a_derivative_that_is_not_there_is_refused(solve, message):
    a = leaf(1.0)
    x = solve(a)
    with pytest.raises(RuntimeError, match=message):
        torch.autograd.grad(x.sum() + a, a)


def test_a_module_refuses_a_backward_pass_until_it_changes():
    lam, model = leaf(1.0), torch.nn.Linear(1, 1, bias=False)
    for _ in range(2):
        assert minimize(lambda m: shrunk(m.weight, lam), model).success
    with pytest.raises(RuntimeError, match="x0 is a module"):
        (model.weight.sum() + lam).backward()
    with torch.no_grad():
        minimize(lambda m: shrunk(m.weight, lam), model)
    model.weight.sum().backward()
    minimize(lambda m: shrunk(m.weight, lam), model)
    torch.nn.init.ones_(model.weight)
    model.weight.sum().backward()
    assert model.weight.grad.item() == 2
    with pytest.raises(RuntimeError, match="x0 is a module"):
        grad(lambda lam: minimize(lambda m: shrunk(m.weight, lam), model).x.weight.sum())(lam)

"""Objective: values and derivatives on flat vectors."""

import contextlib
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.optimize as so
import torch
from torch import nn

from tests.solvers.problems import Opaque, flat_parameters, regression, rosenbrock, snapshot, vector
from torchferry.scipy import Objective

X = np.array([0.5, -1.0, 2.0, 0.3])
P = np.array([1, 0, -2, 1], np.int8)


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Parameter(vector(0, 0, 0))
        self.frozen = nn.Parameter(vector(9), requires_grad=False)
        self.b = nn.Parameter(vector(0)[0])


KINDS = {
    "tensor": lambda: (rosenbrock, vector(0, 0, 0, 0)),
    "transposed": lambda: (lambda x: rosenbrock(x.flatten()), vector(0, 0, 0, 0).view(2, 2).T),
    "structure": lambda: (
        lambda p: rosenbrock(torch.cat([p["a"], p["b"][0][None], p["b"][2]])),
        {"a": vector(0, 0, 0), "b": (vector(0)[0], "note", vector())},
    ),
    "complex": lambda: (
        lambda z: rosenbrock(torch.view_as_real(z.conj().resolve_conj().conj().clone()).flatten()),
        torch.zeros(2, dtype=torch.complex128),
    ),
    "module": lambda: (lambda m: rosenbrock(torch.cat([m.a, m.b[None]])), Holder()),
}


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", KINDS)
def test_every_derivative_matches_scipys_rosenbrock(kind, context):
    fn, x0 = KINDS[kind]()
    with context():
        objective = Objective(fn, x0)
        pairs = [
            (objective.x0, np.zeros(4)),
            (objective.fun(X), so.rosen(X)),
            (objective.jac(X), so.rosen_der(X)),
            (objective.hessp(X, P), so.rosen_hess(X) @ P),
            (objective.hess(X), so.rosen_hess(X)),
            *zip(objective.fun_and_jac(X + 1), (so.rosen(X + 1), so.rosen_der(X + 1)), strict=True),
        ]
    for ours, expected in pairs:
        np.testing.assert_allclose(ours, expected, rtol=1e-12)
        assert (ours.dtype, ours.shape) == (np.float64, expected.shape)


def test_mixed_dtypes_reach_fn_and_come_back_from_unravel():
    x0 = [torch.zeros(1), vector(0), torch.zeros(1, dtype=torch.complex64)]

    def fn(p):
        assert [t.dtype for t in p] == [t.dtype for t in x0]
        return p[0][0] + 2 * p[1][0] + (p[2][0].conj() * (3 + 4j)).real

    objective = Objective(fn, x0)
    assert objective.jac(X).tolist() == [1, 2, 3, 4]
    assert not objective.hess(X).any()
    expected = [torch.tensor([0.5]), vector(-1), torch.tensor([2 + 0.3j])]
    torch.testing.assert_close(objective.unravel(X), expected)


def test_a_tensor_that_appears_twice_is_one_variable():
    shared = vector(3)
    objective = Objective(lambda p: (p[0] * p[1]).sum(), [shared, shared])
    assert objective.jac(objective.x0).tolist() == [6]


@pytest.mark.parametrize("kind", ["tensor", "module"])
def test_results_are_fresh_and_x_may_be_mutated(kind):
    objective = Objective(*KINDS[kind]())
    x = X.copy()
    objective.x0[:] = 5
    objective.fun(x)
    x += 1
    first, kept = objective.jac(x), objective.unravel(x)
    x += 1
    objective.jac(x)[:] = 0
    np.testing.assert_allclose(first, so.rosen_der(X + 1))
    np.testing.assert_allclose(objective.jac(x), so.rosen_der(X + 2))
    assert not objective.x0.any()
    assert (kept if kind == "tensor" else kept.a)[0].item() == 1.5


@pytest.mark.parametrize("fn", [rosenbrock, torch.sin, lambda x: torch.outer(x, x)])
def test_fun_and_jac_at_one_point_share_a_forward_pass(fn):
    calls = []
    objective = Objective(lambda x: calls.append(1) or fn(x), vector(0, 0, 0, 0))
    objective.fun(X), objective.jac(X.copy())
    assert len(calls) == 1
    objective.jac(X + 1), objective.fun(X + 1)
    assert len(calls) == 2


def test_hessian_products_at_one_point_share_a_forward_pass():
    calls = []
    objective = Objective(lambda x: calls.append(1) or rosenbrock(x), vector(0, 0, 0, 0))
    np.testing.assert_allclose([objective.hessp(X, p) for p in np.eye(4)], so.rosen_hess(X))
    assert len(calls) == 1


def test_asking_again_sees_changed_data():
    scale = vector(1)
    objective = Objective(lambda x, s: (s * x).sum(), vector(0), args=(scale,))
    assert objective.fun_and_jac([2]) == (2, 1)
    scale += 1
    assert (objective.fun([2]), objective.jac([2])) == (4, 2)


@pytest.mark.parametrize(
    ("rows", "columns"), [(1, 3), (3, 3), (70, 2), (2, 70), (40, 35), (35, 40)]
)
@pytest.mark.parametrize("cube", [lambda x: x**3, Opaque.apply], ids=["torch", "opaque"])
def test_jacobians_of_any_shape(rows, columns, cube):
    rng = np.random.default_rng(0)
    matrix, x = rng.normal(size=(rows, columns)), rng.normal(size=columns)
    objective = Objective(lambda x: torch.tensor(matrix) @ (cube(x) + x), torch.tensor(x))
    np.testing.assert_allclose(objective.fun(x), matrix @ (x**3 + x))
    np.testing.assert_allclose(objective.jac(x), matrix * (3 * x**2 + 1))


@pytest.mark.parametrize(("rows", "columns"), [(5000, 2), (2, 5000)])
def test_the_jacobian_takes_the_cheaper_mode(rows, columns):
    passes = []

    def fn(x):
        y = x.sum().expand(rows) * 2
        y.register_hook(lambda _: passes.append(1))
        return y

    assert (Objective(fn, torch.zeros(columns)).jac(np.zeros(columns)) == 2).all()
    assert len(passes) <= 2


def test_it_serves_least_squares_root_and_constraints():
    t = torch.linspace(0, 1, 20, dtype=torch.float64)
    fit = Objective(lambda p: p[0] * (p[1] * t).exp() - 2 * (-t).exp(), list(vector(1, 0)))
    np.testing.assert_allclose(so.least_squares(fit.fun, fit.x0, fit.jac).x, [2, -1])
    square = Objective(lambda z: z * z + 4, torch.tensor([1 + 1j], dtype=torch.complex128))
    np.testing.assert_allclose(
        so.root(square.fun_and_jac, square.x0, jac=True).x, [0, 2], atol=1e-9
    )
    disc = Objective(lambda x: (x @ x)[None], vector(0.1, 0))
    result = so.minimize(
        np.sum,
        disc.x0,
        jac=np.ones_like,
        hess=lambda x: np.zeros((2, 2)),
        method="trust-constr",
        constraints=so.NonlinearConstraint(disc.fun, 2, 2, disc.jac, disc.hess),
    )
    np.testing.assert_allclose(np.abs(result.x), 1, atol=1e-6)


def test_a_module_is_left_as_it_was_until_unravel():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.register_buffer("calls", torch.zeros(()))
    inputs = torch.randn(8, 2)

    def loss(m):
        m.calls = m.calls + 1
        return m(inputs).pow(4).sum() * m.calls

    pending = model(inputs).pow(4).sum()
    model[0].bias.grad = torch.ones(2)
    before = snapshot(model)
    objective = Objective(loss, model)
    x = objective.x0 + 1
    objective.fun(x), objective.jac(x), objective.hess(x)
    assert objective.fun(objective.x0) == pending.item()
    assert snapshot(model) == before
    assert model[0].bias.grad.tolist() == [1, 1]
    pending.backward()  # An earlier graph is still valid.
    assert objective.unravel(x) is model
    np.testing.assert_allclose(flat_parameters(model), x, rtol=1e-6)


def test_autocast_does_not_serve_stale_weights():
    model = nn.Linear(1, 1, bias=False)
    objective = Objective(lambda m: m(torch.ones(1, 1)).sum(), model)
    with torch.autocast("cpu"):
        assert [objective.fun([w]) for w in (1, 2)] == [1, 2]


def test_sparse_gradients():
    objective = Objective(lambda m: m(torch.tensor([1, 1])).sum(), nn.Embedding(3, 1, sparse=True))
    assert objective.jac(objective.x0).tolist() == [0, 2, 0]


def test_it_can_be_pickled_and_shared_between_threads():
    objective = Objective(rosenbrock, vector(1, 2, 3, 4))
    objective.fun(X)
    assert pickle.loads(pickle.dumps(objective.fun))(X) == pytest.approx(so.rosen(X))
    model, loss, _ = regression()
    objective = Objective(loss, model)
    points = np.random.default_rng(0).normal(size=(50, 3))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(objective.fun, points)) == list(map(objective.fun, points))


@pytest.mark.parametrize("x", [np.zeros(3), np.zeros((2, 2)), 0.0])
def test_a_vector_of_the_wrong_length_is_refused(x):
    objective = Objective(rosenbrock, vector(0, 0, 0, 0))
    for call in (objective.fun, objective.unravel, lambda p: objective.hessp(X, p)):
        with pytest.raises(ValueError, match="length 4"):
            call(x)
    with pytest.raises(TypeError, match="real"):
        objective.fun(X + 1j)


class OnlyOnce(Opaque):
    backward = staticmethod(torch.autograd.function.once_differentiable(Opaque.backward))


@pytest.mark.parametrize("cube", [Opaque.apply, OnlyOnce.apply])
def test_a_missing_second_derivative_is_an_error_and_not_zero(cube):
    with pytest.raises(RuntimeError, match="no second derivative"):
        Objective(lambda x: (cube(x) + x**2).sum(), vector(1, 2)).hess([1, 2])


def aliased_parameters():
    first = nn.Parameter(torch.ones(2))
    return nn.ParameterList([first, nn.Parameter(first.data)])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: {"a": [vector(1, np.nan)]}, ValueError, r'not finite.*x0\["a"\]\[0\]'),
        (lambda: {"a": torch.tensor([1])}, TypeError, r'x0\["a"\] has dtype torch.int64'),
        (lambda: [1.0, 2.0], ValueError, "nothing to optimise"),
        (lambda: nn.Linear(1, 1).requires_grad_(False), ValueError, "nothing to optimise"),
        (lambda: [nn.Linear(1, 1)], TypeError, "ModuleList"),
        (lambda: nn.LazyLinear(1), ValueError, "not initialised"),
        (lambda: torch.eye(2).to_sparse(), TypeError, "dense"),
        (aliased_parameters, ValueError, "same memory"),
    ],
)
def test_a_bad_start_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        Objective(rosenbrock, make())


def test_a_lambda_is_pickled_and_copied():
    objective = Objective(lambda x: x @ x, vector(1, 2))
    for clone in (pickle.loads(pickle.dumps(objective)), copy.deepcopy(objective)):
        assert clone.fun(clone.x0) == 5


def test_dropout_is_refused():
    objective = Objective(lambda x: nn.functional.dropout(x).sum(), torch.rand(64))
    with pytest.raises(ValueError, match=r"not deterministic.*\.eval\(\)"):
        objective.fun(objective.x0)

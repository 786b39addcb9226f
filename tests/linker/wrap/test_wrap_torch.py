"""Torch functions and modules as PyTensor Ops, against plain torch."""

import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from pytensor.compile.mode import Mode
from pytensor.graph.replace import vectorize_graph
from torch import nn

from tests.linker.oracle import normal, table, versions
from tests.platforms import needs_compiler
from torchferry.pytensor import fallbacks, mode, wrap_torch

EAGER = mode(compile=False, fallback="raise")
TENSORS = mode(coerce_to_numpy=False, compile=False, fallback="raise")
BACKENDS = {"python": Mode("py", "fast_compile"), "ours": EAGER}
X, V = pt.dvector("x"), normal(3)


@pytest.fixture(autouse=True)
def no_c():
    with pytensor.config.change_flags(cxx=""):
        yield


@pytest.fixture(params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]


def network(dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).to(dtype)


class Cube(torch.autograd.Function):
    """Has no setup_context, so torch.func refuses it."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, cotangent):
        return 3 * ctx.saved_tensors[0] ** 2 * cotangent


NETWORK = network()
FUNCTIONS = {
    "function": lambda x: torch.sin(x).cumsum(0) ** 3,
    "module": NETWORK,
    "closure": lambda x: NETWORK(x * 2),
    "branches on values": lambda x: x.exp() if x.sum() > 0 else x.sin(),
    "shape from values": lambda x: x[x < 0.6] ** 4,
    "writes to its input": lambda x: x.mul_(2).sin(),
    "custom function": Cube.apply,
    "refuses made-up values": lambda x: torch.linalg.cholesky(torch.diag((x - 0.5) ** 2)).exp(),
    "linear": lambda x: x,
}


@pytest.mark.parametrize("fn", **table(FUNCTIONS))
def test_value_and_three_derivatives(fn, backend):
    x = torch.tensor(V, requires_grad=True)
    symbolic, expected = [wrap_torch(fn)(X)], [fn(x.clone())]
    for _ in range(3):
        symbolic.append(pytensor.grad(pt.sin(symbolic[-1]).sum(), X))
        expected.append(torch.autograd.grad(expected[-1].sin().sum(), x, create_graph=True)[0])
    given = V.copy()
    results = pytensor.function([X], symbolic, mode=backend)(given)
    for result, want in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, want.detach().numpy(), rtol=1e-9, strict=True)
    np.testing.assert_array_equal(given, V)


def test_containers_keywords_and_integers(backend):
    def fn(pair, scale, *, index, power):
        a, b = pair
        return {"picked": a[index] ** power * scale, "rest": (b.sum(), None, a.argmax())}

    index = pt.lvector()
    result = wrap_torch(fn)([X, X * 2], np.array([1.0, 10, 100]), index=index, power=2)
    total, nothing, largest = result["rest"]
    outputs = [result["picked"], total, largest, pytensor.grad(result["picked"].sum(), X)]
    f = pytensor.function([X, index], outputs, mode=backend)
    assert nothing is None
    assert [y.tolist() for y in f([1.0, 3, 2], [1, 1, 0])] == [[9, 90, 100], 12, 1, [200, 66, 0]]


@pytest.mark.parametrize("name", ["function", "module", "branches on values"])
def test_vectorizing_a_value_and_differentiating_the_batch(name, backend):
    fn, batch, values = FUNCTIONS[name], pt.dtensor3(), normal(2, 4, 3)
    result = vectorize_graph(wrap_torch(fn)(X), {X: batch})
    found = pytensor.function([batch], [result, pytensor.grad(result.sum(), batch)], mode=backend)
    x = torch.tensor(values, requires_grad=True)
    expected = torch.stack([torch.stack([fn(row) for row in rows]) for rows in x])
    np.testing.assert_allclose(found(values)[0], expected.detach())
    np.testing.assert_allclose(found(values)[1], torch.autograd.grad(expected.sum(), x)[0])


def test_batch_axes_broadcast(backend):
    y, columns, rows = pt.dvector(), pt.tensor(shape=(None, 1, 3)), pt.dmatrix()
    result = vectorize_graph(wrap_torch(torch.dot)(X, y), {X: columns, y: rows})
    f = pytensor.function(
        [columns, rows], [result, pytensor.grad(result.sum(), rows)], mode=backend
    )
    a, b = normal(2, 1, 3), normal(4, 3)
    np.testing.assert_allclose(f(a, b)[0], (a * b).sum(-1))
    np.testing.assert_allclose(f(a, b)[1], np.broadcast_to(a.sum(0), (4, 3)))


def test_params_replace_weights_and_leave_the_module_alone(backend):
    layer, weight = nn.Linear(3, 2), pt.dmatrix()
    original = layer.weight
    y = wrap_torch(layer)(X, params={"weight": weight})
    f = pytensor.function([X, weight], [y, pytensor.grad(y[0], weight)], mode=backend)
    value, gradient = f(V, normal(2, 3))
    np.testing.assert_allclose(value, normal(2, 3) @ V + layer.bias.detach().numpy(), strict=True)
    np.testing.assert_allclose(gradient, [V, 0 * V])
    assert layer.weight is original


def test_a_module_that_needs_its_own_dtype(backend):
    class Fixed(nn.Linear):
        def forward(self, x):
            return super().forward(x) @ torch.ones(2, 2)

    layer = Fixed(3, 2)
    result = pytensor.function([X], wrap_torch(layer)(X), mode=backend)(V)
    np.testing.assert_allclose(result, layer(torch.tensor(V).float()).detach().numpy(), strict=True)


def test_static_shapes():
    f = wrap_torch(NETWORK)
    assert f(pt.tensor(shape=(5, 3))).type.shape == (5, 1)
    assert f(pytensor.shared(normal(5, 3))).type.shape == (None, 1)
    assert wrap_torch(torch.unique)(pt.tensor(shape=(5,))).type.shape == (None,)


@pytest.mark.parametrize(
    ("fn", "ndims"),
    [
        (lambda u: u[1:-1], [1]),
        (lambda u: u[::10], [1]),
        (lambda u, v: (u + v).diff(n=2), [1, 1]),
        (lambda rows, v: (NETWORK(rows)[:, 0] + v)[2:], [2, 1]),
        (lambda u: torch.linalg.cholesky(torch.diag((u - 0.5) ** 2))[2:, 0], [1]),
    ],
)
def test_a_length_that_is_one_by_chance_is_not_static(fn, ndims, backend):
    inputs = [pt.tensor(shape=(None,) * ndim) for ndim in ndims]
    values = [normal(*(25, 3)[:ndim]) for ndim in ndims]
    found = pytensor.function(inputs, wrap_torch(fn)(*inputs), mode=backend)(*values)
    np.testing.assert_allclose(found, fn(*map(torch.tensor, values)).detach(), strict=True)


def test_a_length_that_is_always_one_broadcasts():
    assert wrap_torch(lambda u: u.sum(0, keepdim=True))(X).type.shape == (1,)
    assert wrap_torch(NETWORK)(pt.dmatrix()).type.shape == (None, 1)


def test_integers_are_connected_as_in_pytensors_own_ops(backend):
    n = pt.lvector("n")

    def gradients(argmax, multiply, take):
        costs = [(argmax(X) * 2.0, X), (multiply(X, n).sum(), n), (take(X, argmax(X)) ** 2, X)]
        f = pytensor.function([X, n], [pytensor.grad(*cost) for cost in costs], mode=backend)
        return [result.tolist() for result in f(V, [1, 2, 3])]

    wrapped = map(wrap_torch, (torch.argmax, torch.mul, torch.take))
    assert gradients(*wrapped) == gradients(pt.argmax, pt.mul, lambda x, i: x[i])


@needs_compiler
def test_compiled_code_follows_the_weights():
    net = network(torch.float32)
    y = wrap_torch(lambda x: net(x.float()))(X).sum()
    f = pytensor.function([X], [y, pytensor.grad(y, X)], mode=mode(compile=True))
    x = torch.tensor(V, requires_grad=True)
    for _ in range(4):
        value, gradient = f(V)
        expected = net(x.float()).sum()
        np.testing.assert_allclose(value, expected.detach(), rtol=1e-5)
        np.testing.assert_allclose(gradient, torch.autograd.grad(expected, x)[0], rtol=1e-4)
        net[2].bias.data += 1
        net[0].weight.data = net[0].weight.data * 0.5
    assert fallbacks(f) == []
    assert versions(f) == 1


@pytest.mark.parametrize("place", ["alone", "in a scan", "untraceable"])
@pytest.mark.parametrize("batched", [False, True])
def test_torch_gradients_reach_the_weights(place, batched):
    net, rows = network(), pt.dmatrix()
    fn = (
        (lambda x: net(x) * len(str(NETWORK[0].bias.tolist())[:1]))
        if place == "untraceable"
        else net
    )
    if place == "in a scan":
        y = pytensor.scan(
            lambda r, s: wrap_torch(fn)(r + 0 * s)[0] + s,
            [rows],
            [pt.zeros(())],
            return_updates=False,
        )[-1]
    else:
        y = wrap_torch(fn)(rows).sum()
    f, x = pytensor.function([rows], y, mode=TENSORS), torch.tensor(normal(2, 2, 3))
    total = torch.vmap(f)(x).sum() if batched else f(x[0]) + f(x[1])
    weights = list(net.parameters())
    expected = torch.autograd.grad(net(x).sum(), weights)
    torch.testing.assert_close(torch.autograd.grad(total, weights), expected)


def test_a_function_pickles_and_runs_in_inference_mode(backend):
    y = wrap_torch(NETWORK)(X).sum()
    f = pickle.loads(pickle.dumps(pytensor.function([X], pytensor.grad(y, X), mode=backend)))
    expected = torch.func.grad(lambda x: NETWORK(x).sum())(torch.tensor(V)).detach()
    with torch.inference_mode():
        np.testing.assert_allclose(f(V), expected)


def test_a_result_is_not_a_view_of_a_weight(backend):
    weight = torch.ones(3, dtype=torch.float64)
    pytensor.function([X], wrap_torch(lambda x: weight)(X), mode=backend)(V)[:] = 5
    assert weight.tolist() == [1, 1, 1]


TIED = nn.Sequential(*[nn.Linear(3, 3)] * 2)


@pytest.mark.parametrize(
    ("fn", "params", "error", "message"),
    [
        (3, None, TypeError, "cannot be called"),
        (lambda x: x.sum().item(), None, TypeError, "Return tensors"),
        (lambda x: None, None, TypeError, "no tensor"),
        (nn.Dropout(), None, ValueError, r"random.*eval\(\)"),
        (lambda x: x + np.random.default_rng().normal(), None, ValueError, "two results"),
        (lambda x, t=torch.zeros(()): t.add_(1), None, ValueError, "two results"),  # noqa: B008
        (nn.BatchNorm1d(3), None, ValueError, r"training mode.*eval\(\)"),
        (torch.sin, {"weight": X}, TypeError, "Module"),
        (NETWORK, {"weight": X}, ValueError, "0.weight"),
        (NETWORK, {"0.weight": X}, ValueError, r"\(4, 3\)"),
        (NETWORK, {"0.bias": np.ones(1)}, ValueError, r"\(4,\)"),
        (TIED, {"0.bias": X, "1.bias": X}, ValueError, "one weight"),
        (lambda x: x.tolist()[100], None, IndexError, "specify_shape"),
    ],
)
def test_bad_calls(fn, params, error, message):
    with pytest.raises(error, match=message):
        wrap_torch(fn)(X, params=params)


@pytest.mark.gpu
def test_draws_on_a_device_are_refused():
    module = nn.Sequential(nn.Linear(3, 3), nn.Dropout()).cuda()
    with pytest.raises(ValueError, match="random"):
        wrap_torch(module)(X)


def test_a_result_is_held_to_its_type(backend):
    f = pytensor.function([X], wrap_torch(torch.squeeze)(X), mode=backend)
    with pytest.raises(ValueError, match="declared"):
        f([1.0])

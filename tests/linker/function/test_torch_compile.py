"""Linked functions inside the user's torch.compile, against plain torch."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from pytensor.gradient import zero_grad
from pytensor.raise_op import Assert

from tests.linker.ops import Cbrt, SmoothCbrt
from tests.linker.oracle import table
from tests.platforms import needs_compiler
from tests.versions import needs_torch_2_12
from torchferry.pytensor import mode, register_lowering, wrap_torch

TENSORS = mode(coerce_to_numpy=False, compile=False)
X = pt.dvector("x")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    # From torch 2.10, fullgraph=True sets this.
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=torch.__version__ < "2.10"):
        yield


def compiled(fn, **options):
    return torch.compile(fn, **{"fullgraph": True, "backend": "aot_eager", **options})


def leaf(*values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def assert_same_value_and_gradient(fn, plain, x, *weights):
    found, expected = fn(x), plain(x)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), [x, *weights]) for y in (found, expected))
    )


CASES = {
    "scalar": (pt.sin(X).sum(), lambda x: x.sin().sum()),
    "vector": (pt.concatenate([X, X[1:] ** 2]), lambda x: torch.cat([x, x[1:] ** 2])),
    "own gradient": (X * zero_grad(X), lambda x: x * x.detach()),
    "fallback": (SmoothCbrt()(X) * X, lambda x: x ** (4 / 3)),
    "scan": (
        pytensor.scan(lambda u, p: u * p, [X], [pt.ones(())], return_updates=False),
        lambda x: x.cumprod(0),
    ),
    "shape from values": (X[X > 1.5] ** 2, lambda x: x[x > 1.5] ** 2),
}


@pytest.mark.parametrize("case", **table(CASES))
def test_value_and_gradient(case):
    output, plain = case
    f = pytensor.function([X], output, mode=TENSORS)
    fn = compiled(lambda x: f(x + 1) * 2)
    for x in (leaf(0.1, 1, 2), leaf(1, 2, 3), leaf(1, 2, 3, 4)):
        assert_same_value_and_gradient(fn, lambda x: plain(x + 1) * 2, x)


@pytest.mark.parametrize(
    "backend", ["eager", pytest.param("inductor", marks=[needs_compiler, pytest.mark.slow])]
)
@needs_torch_2_12
def test_one_caller_tells_two_functions_apart(backend):
    fn = compiled(lambda f, x: f(x=x) + 1, backend=backend)
    for name in ("sin", "cos"):
        f = pytensor.function([X], getattr(pt, name)(X), mode=TENSORS)
        assert_same_value_and_gradient(
            lambda x, f=f: fn(f, x), lambda x, name=name: getattr(x, name)() + 1, leaf(1, 2)
        )


@pytest.mark.parametrize(
    "transform",
    [
        torch.vmap,
        lambda f: torch.vmap(torch.func.grad(f)),
        lambda f: torch.func.jacrev(torch.vmap(f)),
    ],
    ids=["vmap", "vmap of grad", "jacrev of vmap"],
)
def test_transforms_inside(transform):
    f = pytensor.function([X], (X**3).sum(), mode=TENSORS)
    x = leaf([1, 2], [3, 4], [5, 6]).detach()
    found = compiled(transform(lambda x: f(x)))(x)
    torch.testing.assert_close(found, transform(lambda x: (x**3).sum())(x))


def test_state_numbers_and_arrays():
    total, scale, shift = pytensor.shared(np.zeros(2)), pt.dscalar(), pt.dvector()
    updates = {total: total + X}
    f = pytensor.function([X, scale, shift], total * scale + shift, updates=updates, mode=TENSORS)
    fixed = np.array([0.5, 0.5])
    fn = compiled(lambda x: f(x, 10.0, fixed))
    assert [fn(leaf(1, 2)).tolist() for _ in range(2)] == [[0.5, 0.5], [10.5, 20.5]]
    assert total.get_value().tolist() == [2, 4]
    total.set_value(np.ones(2))
    assert fn(leaf(1, 2)).tolist() == [10.5, 10.5]


def test_gradients_reach_the_weights_of_a_wrapped_module():
    layer = torch.nn.Linear(2, 3).double()
    f = pytensor.function([X], wrap_torch(layer)(X) ** 2, mode=TENSORS)
    fn = compiled(lambda x: f(x))
    assert_same_value_and_gradient(fn, lambda x: layer(x) ** 2, leaf(1, 2), *layer.parameters())


def test_a_weight_that_is_replaced_is_never_served_stale():
    layer = torch.nn.Linear(2, 3).double()
    f = pytensor.function([X], wrap_torch(layer)(X), mode=TENSORS)
    fn = compiled(lambda x: f(x))
    layer.bias = torch.nn.Parameter(layer.bias + 1)
    assert_same_value_and_gradient(fn, layer, leaf(1, 2), *layer.parameters())
    layer.weight = torch.nn.Parameter(2 * layer.weight)
    with pytest.raises(RuntimeError, match="was replaced"):
        fn(leaf(1, 2))
    assert_same_value_and_gradient(fn, layer, leaf(1, 2), *layer.parameters())


def test_a_weight_that_the_graph_cannot_see_is_refused():
    class Scaled(Cbrt):
        pass

    weight = leaf(2.0)
    register_lowering(Scaled)(lambda node, context: lambda x: x * weight)
    f = pytensor.function([X], Scaled()(X), mode=TENSORS)
    with pytest.raises(RuntimeError, match="requires grad"):
        compiled(lambda x: f(x))(leaf(1, 2))


def test_a_check_raises_its_own_error():
    f = pytensor.function([X], Assert("too large")(X, X[0] < 9), mode=TENSORS)
    fn = compiled(lambda x: f(x))
    assert fn(leaf(1, 2)).tolist() == [1, 2]
    with pytest.raises(AssertionError, match="too large"):
        fn(leaf(10, 2))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it after a break.
def test_a_function_that_gives_arrays_runs_between_graphs():
    f = pytensor.function([X], X * 2, mode=mode(compile=False))

    def fn(x):
        return torch.from_numpy(f(x + 1)) + torch.from_numpy(f([1.0, 1.0]))

    assert compiled(fn, fullgraph=False)(leaf(1, 2)).tolist() == [6, 8]
    torch.compiler.reset()
    with pytest.raises(Exception, match="coerce_to_numpy=False"):
        compiled(fn)(leaf(1, 2))


@needs_compiler
def test_a_write_to_an_array_does_not_reach_a_pending_gradient():
    given, state, data = np.array([1.0, 2.0]), np.array([10.0, 20.0]), pt.dvector()
    weights = data + pytensor.shared(state, borrow=True)
    f = pytensor.function([X, data], (X * weights).sum(), mode=TENSORS)
    x = leaf(1, 1)
    total = compiled(lambda x, given: f(x, given), backend="inductor")(x, given)
    given[:], state[:] = 0, 0
    total.backward()
    assert x.grad.tolist() == [11, 22]

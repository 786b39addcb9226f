"""A wrapped JAX function behaves as the same function written in torch."""

import gc
import io
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from tests.modules import Calls
from torchferry import to_numpy
from torchferry.jax import wrap_jax


def model(xp, params, x, scale=1.0, power=2):
    hidden = xp.tanh(params["w"] @ x + params["b"][0])
    return {"loss": (scale * hidden**power).sum(), "best": hidden.argmax(), "rest": (hidden, None)}


def jax_model(params, x, scale=1.0, power=2):
    return model(jnp, params, x, scale, power)


WRAPPED = wrap_jax(jax_model)
W, X = torch.linspace(-1, 1, 6).view(2, 3), torch.tensor([0.3, -0.2, 0.5])


def ours(x):
    result = WRAPPED({"w": W * x, "b": [x[:2]]}, x, 0.5, power=3)
    return result["loss"] + result["rest"][0][1] * result["best"]


def theirs(x):
    result = model(torch, {"w": W * x, "b": [x[:2]]}, x, 0.5, power=3)
    return result["loss"] + result["rest"][0][1] * result["best"]


def backward(f):
    return lambda x: torch.autograd.grad(f(x := x.clone().requires_grad_()), x)[0]


def exported(f):
    file = io.BytesIO()
    torch.export.save(torch.export.export(Calls(f), (X,)), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def batch_of(f):
    return lambda x: f(torch.stack([x, 2 * x]))


TRANSFORMS = {
    "plain": lambda f: f,
    "backward": backward,
    "backward twice": lambda f: lambda x: torch.autograd.functional.hessian(f, x),
    "batched gradients": lambda f: (
        lambda x: torch.autograd.functional.hessian(f, x, vectorize=True)
    ),
    "jacfwd": jacfwd,
    "hessian": hessian,
    "third order": lambda f: jacrev(jacrev(grad(f))),
    "forward twice": lambda f: jacfwd(jacfwd(f)),
    "vmap of grad": lambda f: batch_of(vmap(grad(f))),
    "vmap twice": lambda f: batch_of(batch_of(vmap(vmap(f)))),
    "empty vmap": lambda f: lambda x: vmap(f)(x[None][:0]),
    "functionalize": functionalize,
    "make_fx": lambda f: make_fx(grad(f))(X),
    "compile": lambda f: backward(torch.compile(f, fullgraph=True, backend="aot_eager")),
    "export": lambda f: backward(exported(f)),
}


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")  # torch 2.9's export.load
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_each_transform_agrees_with_torch(transform):
    assert_close(transform(ours)(X), transform(theirs)(X), rtol=1e-4, atol=1e-5)


def test_vmap_over_one_argument_calls_jax_on_the_whole_batch():
    shapes = []
    product = wrap_jax(
        lambda w, x: jax.debug.callback(lambda w: shapes.append(w.shape), w) or w @ x
    )
    xs = torch.stack([X, -X, 2 * X])
    assert_close(vmap(product, (None, 0))(W, xs), xs @ W.T)
    assert shapes == [W.shape]


@jax.tree_util.register_pytree_node_class
class Weights:
    def __init__(self, array):
        self.array = array

    def tree_flatten(self):
        return [self.array], None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


@pytest.mark.parametrize("batch", [(3,), (2,), (3, 3), (0,)])
@pytest.mark.parametrize("way", ["keyword", "pytree"])
def test_vmap_does_not_map_over_a_static_array(way, batch):
    weights = np.array([1, 2, 3], np.float32)
    dot = wrap_jax(lambda x, w: (x * x * getattr(w, "array", w)).sum())

    def f(x):
        return dot(x, w=weights) if way == "keyword" else dot(x, Weights(weights))

    value, gradient = f, grad(f)
    for _ in batch:
        value, gradient = vmap(value), vmap(gradient)
    xs = torch.rand(*batch, 3, generator=torch.Generator().manual_seed(0))
    assert_close(value(xs), xs**2 @ torch.tensor(weights))
    assert_close(gradient(xs), 2 * xs * torch.tensor(weights))


@pytest.mark.parametrize("transform", [lambda f: f, vmap], ids=["plain", "vmap"])
@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        (np.ma.array([1, 2, 3], np.float32, mask=[0, 1, 0]), ValueError, "masked"),
        ({1, 2, 3}, TypeError, "no array, and cannot be static .*'set'"),
    ],
)
def test_a_keyword_that_jax_cannot_take_is_refused(transform, weights, error, message):
    dot = wrap_jax(lambda x, w: (x * w).sum())
    with pytest.raises(error, match=message):
        transform(lambda x: dot(x, w=weights))(W)


def test_complex_gradients_follow_torchs_convention():
    z = torch.tensor([0.3 + 0.4j, -1j], dtype=torch.complex128, requires_grad=True)
    with jax.enable_x64():
        function = wrap_jax(lambda z: (jnp.sin(z) * z.conj(), jnp.abs(z)))
        assert torch.autograd.gradcheck(function, z, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, z)


def test_nothing_is_narrowed_in_silence():
    double = wrap_jax(lambda x: 2 * x)
    with pytest.raises(TypeError, match="float64, which JAX would narrow to float32"):
        double(X.double())
    with pytest.raises(OverflowError, match="beyond int32"):
        double(torch.tensor([2**31]))
    assert double(torch.tensor([3])).tolist() == [6]
    with jax.enable_x64():
        assert double(torch.tensor(1 + 1e-12, dtype=torch.float64)).item() == 2 + 2e-12


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_arguments_may_be_jax_arrays_keys_and_modules(make_key):
    layer = pytest.importorskip("equinox").nn.Linear(3, 2, key=make_key(0))

    def noisy(x, layer, key, factor, *, shift):
        return (factor * layer(x) * jax.random.normal(key, (2,)) + shift).sum()

    wrapped = wrap_jax(noisy)
    for seed in (1, 2):
        rest, shift = (layer, make_key(seed), np.sqrt(2)), jnp.full(2, seed)
        value, slopes = jax.value_and_grad(noisy)(jnp.asarray(X.numpy()), *rest, shift=shift)
        function = lambda x: wrapped(x, *rest, shift=shift)  # noqa: B023, E731
        assert_close(vmap(function)(X[None])[0], torch.tensor(np.array(value)))
        assert_close(backward(function)(X), torch.tensor(np.array(slopes)))


def test_bfloat16_stays_bfloat16():
    x = X.bfloat16()
    assert_close(grad(lambda x: wrap_jax(jnp.sin)(x).sum())(x), x.cos())


@pytest.mark.parametrize("size", [3, 2_000_000], ids=["compiled", "too much to watch"])
def test_results_follow_what_the_function_reads(size):
    factor, table = 2.0, np.ones(size, np.float32)
    scaled = wrap_jax(lambda x: (factor * table[:3] * x).sum())
    for factor, table[0] in [(2.0, 1), (3.0, 1), (3.0, 5)]:
        for gradient in (grad, backward):
            assert_close(gradient(scaled)(X), factor * torch.tensor(table[:3]))
        assert_close(vmap(scaled)(X[None])[0], (factor * torch.tensor(table[:3]) * X).sum())


def test_a_new_float_needs_no_new_trace_and_a_new_integer_does():
    traces = []
    power = wrap_jax(lambda x, a, n: traces.append(n) or a * x**n)
    for a, n in [(1.0, 2), (2.5, 2), (2.5, 3), (1.0, 2)]:
        assert_close(power(X, a, n), a * X**n)
    assert traces == [2, 3]


@wrap_jax
def decorated(x):
    return x * x


def test_it_pickles_by_name_or_by_value():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    for function in (wrap_jax(lambda x: x * x), wrap_jax(jnp.square)):
        pickled = pickle.dumps(function)
        assert b"torchferry.jax._" not in pickled
        assert_close(jacrev(pickle.loads(pickled))(X), torch.diag(2 * X))


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")  # torch 2.9's export.load
def test_a_saved_program_refuses_another_function():
    def saved(function):
        file = io.BytesIO()
        torch.export.save(torch.export.export(Calls(wrap_jax(function, name="edited")), (X,)), file)
        return file.getvalue()

    program = saved(lambda x: 2 * x)
    gc.collect()
    other = wrap_jax(lambda x: 3 * x, name="edited")
    with pytest.raises(RuntimeError, match="version"):
        torch.export.load(io.BytesIO(program)).module()(X)
    same = wrap_jax(lambda x: 2 * x, name="edited")
    assert_close(torch.export.load(io.BytesIO(program)).module()(X), same(X))
    assert_close(other(X), 3 * X)


def test_what_the_function_holds_is_freed():
    def use(table):
        grad(wrap_jax(lambda x: (x * table.sum()).sum()))(X)
        return weakref.ref(table)

    alive = use(np.ones(3, np.float32))
    gc.collect()
    assert alive() is None


class Scaled:
    def __init__(self, scale, size):
        self.scale, self.table = scale, np.zeros(size, np.float32)

    def __call__(self, x):
        return (self.scale * x**2).sum() + self.table[0]


@pytest.mark.parametrize("make", [float, jnp.float32])
@pytest.mark.parametrize("way", ["create_graph", "vjp", "op by op", "second order"])
def test_a_derivative_that_would_read_a_rebound_variable_raises(way, make):
    fn = Scaled(make(2), 2**21 if way == "op by op" else 1)
    wrapped, x = wrap_jax(fn), torch.ones((), requires_grad=True)

    def start():
        if way == "vjp":
            pull = torch.func.vjp(wrapped, x.detach())[1]
            return lambda: pull(torch.ones(()))[0]
        y = wrapped(x)
        if way == "second order":
            (y,) = torch.autograd.grad(y, x, create_graph=True)
        return lambda: torch.autograd.grad(y, x, create_graph=way != "op by op")[0]

    finish = start()
    fn.scale = make(5)
    with pytest.raises(RuntimeError, match="self.scale has been given another value"):
        finish()
    assert start()() == 10


def test_a_compiled_backward_pass_keeps_the_values_of_its_forward_pass():
    fn, x = Scaled(2.0, 1), torch.ones((), requires_grad=True)
    y = wrap_jax(fn)(x)
    fn.scale = 5.0
    assert torch.autograd.grad(y, x)[0] == 4


def finisher(way, wrapped):
    """Runs the forward pass at 1, and gives the function that takes the derivative."""
    x = torch.ones((), requires_grad=True)
    if way == "vjp":
        pull = torch.func.vjp(wrapped, x.detach())[1]
        return lambda: pull(torch.ones(()))[0]
    y = wrapped(x)
    return lambda: torch.autograd.grad(y, x, create_graph=way == "create_graph")[0]


@pytest.mark.parametrize("way", ["compiled", "create_graph", "vjp", "op by op"])
def test_a_write_to_an_array_between_the_passes_raises(way):
    table = np.full(2**21 if way == "op by op" else 3, 2, np.float32)
    wrapped = wrap_jax(jax.checkpoint(lambda x: (x * table)[1] * x))
    finish = finisher(way, wrapped)
    table[1] = 5
    with pytest.raises(RuntimeError, match="table has been given another value"):
        finish()
    table[1] = 2
    assert finisher(way, wrapped)() == 4


@pytest.mark.parametrize("way", ["create_graph", "vjp"])
def test_so_does_a_rebound_dict_that_is_passed_whole(way):
    def layer(params, x):
        return params["k"] * x**2

    params = {"k": jnp.float32(2)}
    wrapped = wrap_jax(lambda x: layer(params, x))
    finish = finisher(way, wrapped)
    params = {"k": jnp.float32(5)}
    with pytest.raises(RuntimeError, match=r"params\['k'\] has been given another value"):
        finish()
    assert finisher(way, wrapped)() == 10


@pytest.mark.parametrize("read", [torch.Tensor.numpy, torch.Tensor.tolist, np.asarray, to_numpy])
def test_a_tensor_that_the_function_reads_is_followed_as_an_array_is(read):
    table = torch.ones(1)
    wrapped = wrap_jax(lambda x: (x * jnp.asarray(read(table)))[0] * x)
    for value in (2, 3):
        table.fill_(value)
        assert finisher("compiled", wrapped)() == 2 * value
    finish = finisher("compiled", wrapped)
    table.fill_(4)
    with pytest.raises(RuntimeError, match="table has been given another value"):
        finish()

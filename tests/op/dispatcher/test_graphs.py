"""A traced op follows what its function and rules read, and lives as long as something needs it."""

import gc
import io
import types
import weakref

import numpy as np
import pytest
import torch
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from tests.modules import Calls
from tests.op.subjects import expm, sample
from torchferry import debug_callback, numpy_op

X = torch.tensor([1.0, 2.0])
GAIN = 2.0


def compiled(f, backend="aot_eager"):
    return torch.compile(lambda x: f(x), backend=backend, fullgraph=True)


def exported(f, **options):
    return torch.export.export(Calls(f), (X,), **options)


def compiled_export(f):
    # With torch 2.9, Dynamo cannot take the module of an exported program into one graph.
    return torch.compile(exported(f).module(), backend="aot_eager")


def backward(f):
    def run(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(f(x).sum(), x)[0]

    return run


def total(f):
    return lambda x: f(x).sum()


@pytest.mark.parametrize(
    ("differentiate", "expected"),
    [
        (lambda f: backward(compiled(f)), 2 * X),
        (lambda f: backward(compiled_export(f)), 2 * X),
        (lambda f: compiled(vmap(grad(f))), 2 * X),
        (lambda f: compiled(jacfwd(total(f))), 2 * X),
        (lambda f: compiled(hessian(total(f))), 2 * torch.eye(2)),
        (lambda f: backward(compiled(grad(total(f)))), torch.full((2,), 2.0)),
    ],
    ids=["backward", "export", "vmap(grad)", "jacfwd", "hessian", "backward of grad"],
)
def test_compiled_derivative_follows_what_the_rule_reads(differentiate, expected, monkeypatch):
    settings, array, tensor = types.SimpleNamespace(gain=1.0), np.ones(1), torch.ones(())

    def gain():
        return GAIN * settings.gain * float(array[0])

    op = numpy_op(lambda x: gain() * tensor.item() * x * x, name="follows")
    op.register_vjp(lambda x, y, g: 2 * gain() * tensor * x[0] * g)
    f = differentiate(lambda x: op(x))
    assert_close(f(X), 2 * expected)
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    settings.gain, array[0], tensor[()] = 2.0, 3.0, 7.0
    assert_close(f(X), 210 * expected)


def test_compiled_second_derivatives_of_core_slices():
    def second(f):
        return vmap(jacrev(grad(lambda a: f(a).sin().sum())))

    a = sample(0, 2, 2, 2)
    assert_close(compiled(second(expm))(a), second(torch.linalg.matrix_exp)(a))


def test_compiled_rule_may_branch_on_values():
    op = numpy_op(lambda x: abs(x), signature="()->()")
    op.register_vjp(lambda x, y, g: g if x[0] > 0 else -g)
    assert compiled(vmap(grad(lambda x: op(x))))(X - 1.5).tolist() == [-1, 1]


class Wrapping(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 3.0
        self.op = numpy_op(self.scale, finite_differences=True)

    def scale(self, x):
        return self.gain * x

    def forward(self, x):
        return self.op(x)


class Decorating(torch.nn.Module):
    gain = 3.0

    @numpy_op(finite_differences=True)
    def scale(self, x):
        return self.gain * x

    def forward(self, x):
        return self.scale(x)


class Logging(torch.nn.Module):
    def log(self, value):
        assert value.shape == (2,)

    def forward(self, x):
        debug_callback(self.log, x)
        debug_callback(lambda value: self.log(value), x)
        return 3 * x


TRACERS = {
    "compile": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    "export": lambda model: torch.export.export(model, (X,)).module(),
    "decomposed": lambda model: torch.export.export(model, (X,)).run_decompositions().module(),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("trace", TRACERS)
@pytest.mark.parametrize("make", [Wrapping, Decorating, Logging])
def test_a_model_lives_as_long_as_its_graph(make, trace):
    model = make()
    alive, traced = weakref.ref(model), TRACERS[trace](model)
    del model
    gc.collect()
    assert_close(backward(traced)(X), torch.full((2,), 3.0))
    del traced
    if trace == "decomposed":  # torch holds the fake mode of its last decomposition
        TRACERS[trace](torch.nn.Identity())
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("make", [Wrapping, Decorating])
def test_backward_pass_outlives_a_compiled_model(make):
    x = X.clone().requires_grad_()
    y = TRACERS["compile"](make())(x).sum()
    gc.collect()
    assert_close(torch.autograd.grad(y, x)[0], torch.full((2,), 3.0))


def test_backward_pass_outlives_a_static_argument():
    op = numpy_op(lambda x, *, weights: x * weights)
    op.register_vjp(lambda x, y, g, *, weights: g * weights, numpy=True)
    f = torch.compile(lambda x, w: op(x, weights=w).sum(), backend="aot_eager", fullgraph=True)
    x = X.clone().requires_grad_()
    y = f(x, np.array([3.0, 4.0]))
    gc.collect()
    assert torch.autograd.grad(y, x)[0].tolist() == [3, 4]


@pytest.mark.parametrize("mode", ["real", "fake"])
def test_a_graph_of_make_fx_keeps_its_op(mode):
    graph = make_fx(Wrapping(), tracing_mode=mode)(X)
    gc.collect()
    assert graph(X).tolist() == [3, 6]


def test_a_new_rule_recompiles_nothing():
    graphs = []
    other = torch.compile(lambda x: x + 1, backend=lambda g, _: graphs.append(g) or g)
    op = numpy_op(lambda x: 2 * x, name="new_rule")
    op.register_vjp(lambda x, y, g: 2 * g)
    tag, f = torch.compiler.config.cache_key_tag, backward(compiled_export(op))
    assert (f(X).tolist(), other(X).tolist()) == ([2, 2], [2, 3])
    op.register_vjp(lambda x, y, g: g)
    assert (f(X).tolist(), other(X).tolist()) == ([1, 1], [2, 3])
    assert (len(graphs), torch.compiler.config.cache_key_tag) == (1, tag)


def test_out_leaves_torch_as_it_was():
    module = torch._library.fake_impl
    getter = module.global_ctx_getter
    numpy_op(np.sin, out=torch.empty_like)(X)
    assert module.global_ctx_getter is getter is module.get_none


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_any_number_of_ops_load_and_no_other_name_is_claimed():
    ops = [numpy_op(np.negative, name=f"many_{number}") for number in range(140)]
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(lambda x: ops[-1](x), X), file)
    file.seek(0)
    assert torch.jit.load(file)(X).tolist() == [-1, -2]
    assert hasattr(torch.ops.torchferry, "numpy_many_138")
    assert not hasattr(torch.ops.torchferry, "numpy_many_140")

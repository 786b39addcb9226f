"""A tensor that needs a derivative must be an argument. A function that closes over one raises."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jvp, vmap

from tests.modules import Calls
from torchferry import numpy_op, to_numpy, to_torch

X = torch.tensor([1.0, 3.0])

READS = {
    "numpy": lambda w: w.numpy(),
    "numpy(force=True)": lambda w: w.numpy(force=True),
    "asarray": np.asarray,
    "to_numpy": to_numpy,
    "to_numpy of a structure": lambda w: to_numpy({"w": w}, dtype="float64")["w"],
    "item": lambda w: w.item(),
    "tolist": lambda w: w.tolist(),
    "torch ops": lambda w: (w * 1).detach().numpy(),
    "a list of tensors": lambda w: torch.stack([w]).detach().numpy(),
    "a moved tensor": lambda w: to_numpy(w.cpu()),
}


def scale(read, w, **options):
    op = numpy_op(lambda x: x * read(w), name="scale", **options)
    op.register_vjp(lambda x, y, g: 2 * g)
    return op


def weight():
    return torch.nn.Parameter(torch.tensor(2.0))


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_reading_a_weight_raises_only_in_grad_mode(read, requires_grad):
    op, x = scale(READS[read], weight()), X.clone().requires_grad_(requires_grad)
    with pytest.raises(RuntimeError, match="scale: .* not one of its arguments"):
        op(x)
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert op(x).tolist() == [2, 6]


def compiled(f, backend="aot_eager"):
    return torch.compile(lambda x: f(x), backend=backend, fullgraph=True)


def exported(f):
    return torch.export.export(Calls(f), (X,)).module()


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        vmap,
        lambda f: grad(lambda x: f(x).sum()),
        lambda f: compiled(f, "eager"),
        compiled,
        exported,
        lambda f: torch.compile(exported(f), backend="aot_eager"),
    ],
    ids=["vmap", "grad", "dynamo", "compile", "export", "compiled export"],
)
def test_it_raises_under_transforms(wrap, requires_grad):
    w = weight()
    f = wrap(scale(to_numpy, w, signature="()->()", workers=2))
    with pytest.raises(RuntimeError, match="not one of its arguments"):
        f(X.clone().requires_grad_(requires_grad))
    w.requires_grad_(False)
    f(X)


@pytest.mark.parametrize("wrap", [vmap, compiled, exported])
def test_no_grad_holds_under_transforms_and_in_workers(wrap):
    f = wrap(scale(to_numpy, weight(), signature="()->()", workers=2))
    with torch.no_grad():
        assert f(X).tolist() == [2, 6]


def dual(f):
    with forward_ad.dual_level():
        f(forward_ad.make_dual(X[0], X[0]))


@pytest.mark.parametrize("grad_enabled", [False, True])
@pytest.mark.parametrize(
    "differentiate", [lambda f: grad(f)(X[0]), lambda f: jvp(f, (X[0],), (X[0],)), dual]
)
def test_closing_over_what_is_being_differentiated_raises(differentiate, grad_enabled):
    with torch.set_grad_enabled(grad_enabled), pytest.raises(RuntimeError, match="not one of its"):
        differentiate(lambda w: scale(to_numpy, w)(X).sum())


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 2)

    @numpy_op
    def forward(self, x):
        return self.linear(to_torch(x))


def test_parameters_of_a_module_raise_unless_frozen():
    model = Model()
    with pytest.raises(RuntimeError, match=r"shape \(2, 2\)"):
        model(X)
    torch.testing.assert_close(model.requires_grad_(False)(X), model.linear(X))


def under_no_grad(w):
    with torch.no_grad():
        return (w * 1).numpy()


def with_own_autograd(w):
    x = torch.ones(()).requires_grad_()
    own = torch.nn.Linear(1, 1)
    return torch.autograd.grad(x * x + 0 * own(x[None]).sum(), x)[0].item()


@pytest.mark.parametrize(
    "read",
    [
        lambda w: w.detach().numpy(),
        lambda w: to_numpy(w.data),
        under_no_grad,
        lambda w: 2 + w.ndim + torch.zeros_like(w).to(w).item(),
        with_own_autograd,
    ],
)
def test_what_is_stated_to_be_constant_may_be_read(read):
    assert scale(read, weight())(X.clone().requires_grad_()).tolist() == [2, 6]


def test_a_weight_in_a_static_argument_raises():
    op = numpy_op(lambda x, *, layer: x * layer.bias.tolist())
    with pytest.raises(RuntimeError, match="not one of its arguments"):
        op(X, layer=torch.nn.Linear(2, 2))


def test_returning_a_weight_raises():
    w = weight()
    with pytest.raises(RuntimeError, match="not one of its arguments"):
        numpy_op(lambda x: w)(X[0])

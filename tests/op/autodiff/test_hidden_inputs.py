"""A torch rule that takes a tensor out of autograd is right at first order, and raises beyond."""

import numpy as np
import pytest
import torch
from torch.func import grad, hessian, jacfwd, vmap
from torch.testing import assert_close

from torchferry import numpy_op, to_numpy, to_torch

X = torch.tensor(0.5, dtype=torch.float64)


def under(context):
    def slope(x):
        with context():
            square = x * x
        return 3 * square.clone()

    return slope


def by_autograd(x):
    with torch.enable_grad():
        leaf = x if x.requires_grad else x.clone().requires_grad_()
        return torch.autograd.grad(leaf**3, leaf)[0]


HIDING = {
    "to_numpy": lambda x: to_torch(np.asarray(3 * to_numpy(x) ** 2)),
    "detach": lambda x: 3 * x * x.detach(),
    "torch.detach": lambda x: 3 * x * torch.detach(x),
    "item": lambda x: 3 * x * x.item(),
    "data": lambda x: 3 * x * x.data,
    "no_grad": under(torch.no_grad),
}


def cube(mode, slope):
    op = numpy_op(lambda x: x**3, name="cube")
    if mode == "vjp":
        op.register_vjp(lambda x, y, g: g * slope(x[0]))
    else:
        op.register_jvp(lambda x, y, t: t[0] * slope(x[0]))
    return op


def double_backward(f):
    def run(x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(f(x), x, create_graph=True)
        return torch.autograd.grad(slope, x)[0]

    return run


SECOND = [hessian, lambda f: grad(grad(f)), double_backward]


@pytest.mark.parametrize("how", HIDING)
@pytest.mark.parametrize("mode", ["vjp", "jvp"])
def test_second_derivative_raises(how, mode):
    op = cube(mode, HIDING[how])
    assert_close((grad(op)(X), jacfwd(op)(X)), (3 * X**2, 3 * X**2))
    for second in SECOND:
        with pytest.raises(NotImplementedError, match="cube has no .* numpy=True"):
            second(op)(X)


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(
    "slope",
    [
        under(torch.inference_mode),
        by_autograd,
        lambda x: 3 * x * torch.tensor(x),
        lambda x: 3 * x * x[None].tolist()[0],
    ],
)
def test_other_ways_out_of_autograd_raise(slope):
    with pytest.raises(NotImplementedError, match="out of autograd"):
        double_backward(cube("vjp", slope))(X)


def test_hidden_output_raises_under_vmap_and_compile():
    op = numpy_op(lambda x: np.exp(x), signature="()->()")
    op.register_vjp(lambda x, y, g: g * y.detach())
    second = vmap(grad(grad(lambda x: op(x))))
    for f in (second, torch.compile(second, backend="aot_eager", fullgraph=True)):
        with pytest.raises(NotImplementedError, match="out of autograd"):
            f(X.repeat(2))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.detach() ** 2

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def with_a_mask(x):
    with torch.no_grad():
        mask, one = x > 0, torch.ones_like(x)
    return 3 * x * x * mask * one


@pytest.mark.parametrize(
    "slope", [with_a_mask, lambda x: 3 * Square.apply(x), grad(lambda x: x**3)]
)
def test_rule_that_hides_nothing_has_a_second_derivative(slope):
    assert_close(double_backward(cube("vjp", slope))(X), 6 * X)


def test_derivative_by_something_else_needs_no_hidden_tensor():
    x, weight = X.clone().requires_grad_(), X.clone().requires_grad_()
    op = cube("vjp", HIDING["detach"])
    (slope,) = torch.autograd.grad(weight * op(x), x, create_graph=True)
    assert_close(torch.autograd.grad(slope, weight)[0], 3 * X**2)


def by_dual_numbers(f):
    def run(x):
        with torch.autograd.forward_ad.dual_level():
            x = torch.autograd.forward_ad.make_dual(x.clone().requires_grad_(), torch.ones_like(x))
            (slope,) = torch.autograd.grad(f(x), x)
            return torch.autograd.forward_ad.unpack_dual(slope).tangent

    return run


UNLISTED = {
    "as_tensor": lambda x: 3 * x * torch.as_tensor([x])[0],
    "asarray": lambda x: 3 * x * torch.asarray([1 * x])[0],
    "Parameter": lambda x: 3 * x * torch.nn.Parameter(x),
    "Parameter of a result": lambda x: x * torch.nn.Parameter(3 * x, requires_grad=False),
    "linspace": lambda x: 3 * x * torch.linspace(x, x, 1, dtype=x.dtype)[0],
    "as a number": lambda x: 3 * x * torch.full((), x, dtype=x.dtype),
}
EVERY_SECOND = [*SECOND, lambda f: jacfwd(jacfwd(f)), by_dual_numbers]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("how", UNLISTED)
@pytest.mark.parametrize("mode", ["vjp", "jvp"])
def test_any_call_whose_result_leaves_autograd_is_right_or_raises(how, mode):
    for second in EVERY_SECOND:
        try:
            found = second(cube(mode, UNLISTED[how]))(X)
        except (RuntimeError, TypeError):  # ours, or torch's own refusal
            continue
        assert_close(found, 6 * X)


@pytest.mark.parametrize("mode", ["vjp", "jvp"])
def test_views_constants_and_steps_hide_nothing(mode):
    def slope(x):
        one = x.sign() * x.new_ones(()) * (x > 0).to(x) * torch.full_like(x, 1)
        return 3 * one * torch.stack([x, x]).contiguous()[0] * vmap(lambda x: x)(x[None])[0]

    for second in EVERY_SECOND:
        assert_close(second(cube(mode, slope))(X), 6 * X)

"""Torch's gradients through a call, against finite differences, torch and pytensor.grad."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from pytensor import sparse
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.compile.ops import ViewOp
from pytensor.gradient import disconnected_grad, grad_clip, grad_scale, undefined_grad, zero_grad
from pytensor.graph.op import Op
from torch.autograd import forward_ad

from tests.linker.ops import Cbrt, SmoothCbrt
from tests.linker.oracle import normal, positive_definite, symbols, table
from torchferry.pytensor import mode, register_lowering

TENSORS = mode(coerce_to_numpy=False)
V, UNIT, P = normal(4), np.array([0.2, 0.7]), positive_definite(3)


def linked(build, *values):
    inputs = symbols(values)
    f = pytensor.function(inputs, build(*inputs), mode=TENSORS)
    return f, [torch.tensor(value, requires_grad=True) for value in values]


class Power(Op):
    """Its gradient exists only for a constant exponent."""

    itypes, otypes = (pt.dvector, pt.dscalar), (pt.dvector,)

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0] ** inputs[1]

    def pullback(self, inputs, outputs, cotangents):
        x, exponent = inputs
        return [cotangents[0] * exponent.data * outputs[0] / x, exponent.zeros_like()]

    if not hasattr(Op, "pullback"):
        L_op = pullback


CASES = {
    "elementwise": (lambda x: pt.softplus(x) * pt.erf(x) + pt.gammaln(x**2), V),
    "at a seam": (lambda x: pt.softplus(x) + pt.log1mexp(x - np.log(2)), np.zeros(2)),
    "branch that is NaN": (
        lambda x: pt.switch(x > 0, pt.sqrt(x) * x.sum(), 0),
        np.array([2.0, -1]),
    ),
    "branch that is infinite": (
        lambda x: pt.switch(np.array([0, 1]), x * pt.log(np.array([0, 2.0])), 0),
        UNIT,
    ),
    "repeated indices": (lambda x: x[[0, 0, 3]].set(x[1:] ** 2)[[0, 0]].inc(x[:2]), V),
    "one triangle": (lambda a: pt.linalg.cholesky(a) + pt.linalg.solve(a, a, assume_a="pos"), P),
    "stack": (pt.linalg.cholesky, np.stack([P, P + 1])),
    "scan": (
        lambda x: pytensor.scan(lambda u, p: pt.sin(p) * u, [x], [x[0]], return_updates=False),
        V,
    ),
    "branch": (lambda x: pytensor.ifelse(x[0] < 9, x**3, x), V),
    "no derivative in torch": (
        lambda x: pt.j0(x) + pt.gammainc(x + 1, x) + pt.betainc(x + 2, 3, x),
        UNIT,
    ),
    "fallback": (lambda x: SmoothCbrt()(x * 2) * x, V),
    "fallback with a constant": (lambda x: Power()(x, pt.constant(np.float64(3))), UNIT),
    "fallback that is only compared": (lambda x: pt.switch(Cbrt()(x) > 0, x**2, pt.exp(x) * 3), V),
    "fallback beside the path": (lambda x: x * Cbrt()(x.shape.astype("float64"))[0], V),
}


@pytest.mark.parametrize("case", **table(CASES))
def test_gradient(case):
    assert torch.autograd.gradcheck(*linked(*case))


@pytest.mark.parametrize("name", ["elementwise", "fallback", "one triangle"])
def test_second_derivative(name):
    assert torch.autograd.gradgradcheck(*linked(*CASES[name]))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: Cbrt()(x) + x,
        lambda x: pt.random.RandomStream(0).normal(x) + x,
        lambda x: pt.arange(x[0], 5.0),
        lambda x: sparse.sp_sum(sparse.csr_from_dense(pt.outer(x, x))),
    ],
    ids=["no gradient", "draw", "bound", "sparse"],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning:pytensor.tensor.random.utils")
@pytest.mark.filterwarnings("ignore:RandomStream is deprecated", "ignore:RandomVariable Ops")
def test_a_gradient_is_never_dropped(build):
    f, (x,) = linked(build, UNIT)
    assert f(x.detach()).isfinite().all()
    with pytest.raises(NotImplementedError, match="[dD]etach"):
        f(x).sum().backward()


class OpaqueGradient(Cbrt):
    """Its gradient is an Op with no gradient, as that of a black box usually is."""

    class Pullback(Op):
        itypes, otypes = (pt.dvector, pt.dvector), (pt.dvector,)

        def perform(self, node, inputs, outputs):
            outputs[0][0] = inputs[1] / (3 * inputs[0] ** 2)

    def pullback(self, inputs, outputs, cotangents):
        return [self.Pullback()(outputs[0], cotangents[0])]

    if not hasattr(Op, "pullback"):
        L_op = pullback


func = torch.func
FIRST_ORDER = {
    "vmap": lambda f: lambda x: func.vmap(f, 1)(torch.stack([x, 2 * x, 3 * x], 1)),
    "empty vmap": lambda f: lambda x: func.vmap(f)(x[None][:0]),
    "jacfwd": func.jacfwd,
    "jacrev": func.jacrev,
    "vmap of jacrev": lambda f: lambda x: func.vmap(func.jacrev(f))(torch.stack([x, 2 * x])),
    "jacrev of vmap": lambda f: lambda x: func.jacrev(func.vmap(f))(torch.stack([x, 2 * x])),
    "jacfwd of vmap": lambda f: lambda x: func.jacfwd(func.vmap(f))(torch.stack([x, 2 * x])),
    "dual": lambda f: lambda x: with_dual(f, x),
}
SECOND_ORDER = {
    f"{outer.__name__} of {inner.__name__}": lambda f, outer=outer, inner=inner: outer(inner(f))
    for outer in (func.jacfwd, func.jacrev)
    for inner in (func.jacfwd, func.jacrev)
}


def with_dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x + 1))).tangent


def cube_root(x):
    return (2 * x) ** (1 / 3) * x


@pytest.fixture(scope="module")
def through():
    ops = (SmoothCbrt, OpaqueGradient)
    return {op: linked(lambda x, op=op: op()(2 * x) * x, UNIT)[0] for op in ops}


@pytest.mark.parametrize(
    ("op", "name"),
    [(SmoothCbrt, name) for name in FIRST_ORDER | SECOND_ORDER]
    + [(OpaqueGradient, name) for name in FIRST_ORDER],
)
def test_a_fallback_under_transforms(through, op, name):
    transform, x = (FIRST_ORDER | SECOND_ORDER)[name], torch.tensor(UNIT)
    torch.testing.assert_close(transform(through[op])(x), transform(cube_root)(x))


def test_forward_mode_through_an_op_with_no_gradient_raises():
    f, (x,) = linked(Cbrt(), UNIT)
    with pytest.raises(NotImplementedError, match="no gradient"):
        torch.func.jvp(f, (x,), (x,))


def overridden(inline):
    y = pt.dvector()
    name = "pullback" if hasattr(Op, "pullback") else "lop_overrides"
    rule = {name: lambda inputs, outputs, cotangents: [cotangents[0] * inputs[0] * 7]}
    return OpFromGraph([y], [pt.sin(y)], inline=inline, **rule)


def recurrence(x, step=pt.sin, **options):
    return pytensor.scan(
        lambda u, past, a: step(past) * a + pt.exp(u),
        [x],
        [x[0]],
        [x[1]],
        return_updates=False,
        **options,
    )


class Reversed(ViewOp):
    def pullback(self, inputs, outputs, cotangents):
        return [-cotangents[0]]

    if not hasattr(Op, "pullback"):
        L_op = pullback


DECLARED = {
    "zero_grad": lambda x: x * zero_grad(x),
    "only zero_grad": lambda x: zero_grad(x**2),
    "disconnected_grad": lambda x: x * disconnected_grad(x),
    "disconnected from an Op with no gradient": lambda x: x * disconnected_grad(Cbrt()(x * 2) + 1),
    "grad_clip": lambda x: grad_clip(x, -0.3, 0.3) ** 2,
    "two clips of one value": lambda x: grad_clip(x, -1, 1) * 5 + grad_clip(x, -2, 2) * 5,
    "grad_scale": lambda x: pt.log(grad_scale(pt.exp(x), 3.0)),
    "a user's view": lambda x: Reversed()(x) ** 2,
    "override": lambda x: overridden(False)(x) * x,
    "inlined override": lambda x: overridden(True)(x) * x,
    "inside an OpFromGraph": lambda x: OpFromGraph([x], [x * zero_grad(x)], inline=True)(x),
    "inside a branch": lambda x: pytensor.ifelse(x[0] < 9, x * zero_grad(x), x),
    "inside a scan": lambda x: recurrence(x, lambda past: grad_scale(past, 0.5)),
    "truncate_gradient": lambda x: recurrence(x, truncate_gradient=2)[-1],
    "branch that is NaN": lambda x: pt.switch(x > 0, pt.sqrt(x), 0),
}


@pytest.mark.parametrize("build", **table(DECLARED))
def test_torch_gives_the_gradient_that_pytensor_gives(build):
    x, values = pt.dvector(), np.array([[3.0, -2, 0.1, 1], [-1, 0.5, 2, 0.1]])
    cost = build(x).sum()
    with pytensor.config.change_flags(cxx=""), np.errstate(invalid="ignore"):
        reference = pytensor.function(
            [x], pytensor.grad(cost, x), mode=Mode("py", "fast_run").excluding("fusion")
        )
        expected = torch.tensor(np.stack([reference(row) for row in values]))
    f, batch = pytensor.function([x], cost, mode=TENSORS), torch.tensor(values, requires_grad=True)
    for gradient in (
        torch.autograd.grad(f(batch[0]) + f(batch[1]), batch)[0],
        torch.autograd.grad(torch.vmap(f)(batch).sum(), batch)[0],
        torch.vmap(torch.func.grad(f))(batch),
    ):
        torch.testing.assert_close(gradient, expected)


def test_higher_and_forward_derivatives_respect_zero_grad():
    f, (x,) = linked(lambda x: (x**2 * zero_grad(x)).sum(), UNIT)
    torch.testing.assert_close(torch.func.jacfwd(f)(x), 2 * x * x)
    torch.testing.assert_close(torch.func.jacfwd(torch.vmap(f))(x[None])[0, 0], 2 * x * x)
    for transform in SECOND_ORDER.values():
        torch.testing.assert_close(transform(f)(x), torch.diag(2 * x))


def test_an_undefined_gradient_raises():
    f, (x,) = linked(lambda x: undefined_grad(x).sum(), UNIT)
    with pytest.raises(NotImplementedError, match="no gradient"):
        f(x).backward()


@pytest.mark.parametrize("name", ["branch", "scan", "no derivative in torch"])
def test_vmap_over_code_that_branches_on_values(name):
    f, (x,) = linked(*CASES[name])
    batch = torch.stack([x, x / 2 + (10 if name == "branch" else 0)])
    torch.testing.assert_close(torch.vmap(f)(batch), torch.stack([f(row) for row in batch]))
    assert torch.autograd.gradcheck(torch.vmap(f), batch, fast_mode=True)


def test_a_lowering_may_close_over_a_weight():
    class Scaled(Cbrt):
        pass

    weight = torch.tensor(2.0, requires_grad=True)
    register_lowering(Scaled)(lambda node, context: lambda x: x * weight)
    f, (x,) = linked(Scaled(), UNIT)
    for result in (f(x), torch.vmap(f)(x[None])):
        assert torch.autograd.grad(result.sum(), weight)[0] == pytest.approx(0.9)


def test_transforms():
    f, (x,) = linked(lambda x: (pt.exp(x)[x.argsort()] * x.sort()).sum(), V)

    def plain(x):
        return (x.exp() * x).sum()

    for transform in (
        torch.func.grad,
        torch.func.jacfwd,
        torch.func.hessian,
        torch.func.functionalize,
    ):
        torch.testing.assert_close(transform(f)(x), transform(plain)(x))
    batch = torch.stack([x, -x])
    torch.testing.assert_close(torch.vmap(f)(batch), torch.vmap(plain)(batch))


@pytest.mark.parametrize("index", [0, np.s_[:1], np.s_[::2]], ids=str)
def test_a_write_clears_only_its_own_part_of_a_sliding_cotangent(index):
    f, (x,) = linked(lambda x: x[index].set(0), P)
    cotangent = torch.tensor(normal(5)).unfold(0, 3, 1)
    expected = cotangent.contiguous()
    expected[index] = 0
    torch.testing.assert_close(torch.autograd.grad(f(x), x, cotangent)[0], expected)

"""Torch's gradients through a call, against finite differences."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from pytensor import sparse

from tests.linker.ops import Cbrt, SmoothCbrt
from tests.linker.oracle import normal, positive_definite, symbols, table
from torchferry.pytensor import mode

TENSORS = mode(coerce_to_numpy=False)
V, UNIT, P = normal(4), np.array([0.2, 0.7]), positive_definite(3)


def linked(build, *values):
    inputs = symbols(values)
    f = pytensor.function(inputs, build(*inputs), mode=TENSORS)
    return f, [torch.tensor(value, requires_grad=True) for value in values]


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
    "fallback with a constant": (lambda x: pt.jv(0.5, x), UNIT),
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


def test_forward_mode_through_a_fallback_raises():
    f, (x,) = linked(SmoothCbrt(), UNIT)
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(f, (x,), (x,))


def test_transforms():
    f, (x,) = linked(lambda x: (pt.exp(x)[x.argsort()] * x.sort()).sum(), V)

    def plain(x):
        return (x.exp() * x).sum()

    for transform in (torch.func.grad, torch.func.jacfwd, torch.func.hessian):
        torch.testing.assert_close(transform(f)(x), transform(plain)(x))
    batch = torch.stack([x, -x])
    torch.testing.assert_close(torch.vmap(f)(batch), torch.vmap(plain)(batch))

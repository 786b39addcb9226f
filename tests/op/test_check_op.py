import itertools

import numpy as np
import pytest
import torch

from tests.op.subjects import assignment, expm, jv, logsumexp, sample, solve
from torchferry import numpy_op
from torchferry.testing import check_op

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("op", "inputs", "kwargs"),
    [
        (jv, (torch.tensor(1.0), sample(0, 2).float()), {}),
        (expm, (sample(0, 2, 2, dtype=torch.complex128),), {}),
        (assignment, (sample(0),), {}),
        (solve, ({"a": sample(0, 2, 2), "b": sample(1, 2).numpy()},), {"shift": 2.0}),
        (logsumexp, (sample(0, 2, 2),), {}),
        (numpy_op(np.sin, dtype="float32", finite_differences=True), (sample(0, 2),), {}),
    ],
)
def test_right_ops_pass(op, inputs, kwargs):
    state = torch.get_rng_state()
    check_op(op, *inputs, kwargs=kwargs)
    assert torch.equal(torch.get_rng_state(), state)


def sin_with(vjp=None, jvp=None):
    op = numpy_op(np.sin)
    op.register_vjp(vjp or (lambda x, y, g: g * x[0].cos()))
    op.register_jvp(jvp or (lambda x, y, t: t[0] * x[0].cos()))
    return op


def drifting():
    counter = itertools.count()
    return numpy_op(lambda x: x + next(counter))


@pytest.mark.parametrize(
    ("op", "failed", "passed"),
    [
        (sin_with(vjp=lambda x, y, g: 1.001 * g * x[0].cos()), "backward", "forward AD"),
        (sin_with(jvp=lambda x, y, t: t[0] * y), "forward AD", "backward"),
        (sin_with(vjp=lambda x, y, g: g * x[0].detach().cos()), "double backward", "backward"),
        (sin_with(vjp=lambda x, y, g: g * x[0].cos() if y.sum() > 0 else g), "vmap(grad)", "grad"),
        (numpy_op(lambda x: x - x.mean(), signature="(n)->(n)", vectorized=True), "vmap", "repeat"),
        (drifting(), "compile", "backward"),
        (drifting(), "repeat", "backward"),
    ],
)
def test_wrong_ops_fail_by_name(op, failed, passed):
    skip = {"compile", "export"} - {failed}
    with pytest.raises(AssertionError, match="check_op: .* failed: ") as caught:
        check_op(op, sample(0, 3), skip=skip)
    names = str(caught.value).splitlines()[0].partition("failed: ")[2].split(", ")
    assert failed in names
    assert passed not in names


def test_an_input_that_requires_grad_must_have_a_derivative():
    with pytest.raises(AssertionError, match="(?s)backward.*register_vjp"):
        check_op(numpy_op(np.sin), sample(0, 2).requires_grad_(), skip=["compile", "export"])


def test_unknown_check_is_refused():
    with pytest.raises(ValueError, match="'compiled'"):
        check_op(jv, 1, sample(0), skip="compiled")

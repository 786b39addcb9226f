"""Ops around real SciPy functions, each with a twin in pure torch."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.special
import torch
from torch.func import grad, jvp, vjp
from torch.testing import assert_close

from torchferry import numpy_op


@numpy_op(signature="(),()->()", vectorized=True)
def jv(order, x):
    return scipy.special.jv(order, x)


@jv.register_vjp
def _(inputs, output, grad_output):
    order, x = inputs
    return None, grad_output * (jv(order - 1, x) - jv(order + 1, x)) / 2


def jv_twin(order, x):
    """The power series. torch's own Bessel functions have no derivative."""
    total = 0
    for k in reversed(range(10)):
        total = total * (-x * x / 4) + 1 / (math.factorial(k) * math.factorial(k + order))
    return total * (x / 2) ** order


@numpy_op(signature="(n,n)->(n,n)")
def expm(a):
    return scipy.linalg.expm(a)


def frechet(exponential, a, da):
    block = torch.cat([torch.cat([a, da], 1), torch.cat([torch.zeros_like(a), a], 1)])
    return exponential(block)[: a.shape[0], a.shape[0] :]


expm.register_jvp(lambda inputs, output, tangents: frechet(expm, inputs[0], tangents[0]))
expm.register_vjp(lambda inputs, output, grad_output: frechet(expm, inputs[0].mH, grad_output))


@numpy_op(signature="(n,n)->(n),(n)", dtype=torch.int64)
def assignment(cost):
    return scipy.optimize.linear_sum_assignment(cost)


def assignment_twin(cost):
    orders = torch.tensor(list(itertools.permutations(range(3))), device=cost.device)
    rows = torch.arange(3, device=cost.device)
    return rows, orders.index_select(0, cost[rows, orders].sum(1).argmin(0, keepdim=True))[0]


def assigned_cost(solve, cost):
    rows, columns = solve(cost)
    return cost[rows, columns].sin()


@numpy_op(out=lambda system: {"x": torch.empty_like(system["b"])})
def solve(system, *, shift=0.0):
    a = system["a"] + shift * np.eye(len(system["a"]))
    return {"x": scipy.linalg.solve(a, system["b"])}


@solve.register_vjp
def _(inputs, output, grad_output, *, shift):
    db = solve({"a": inputs[0]["a"].mH, "b": grad_output["x"]}, shift=shift)["x"]
    return {"a": -torch.outer(db, output["x"].conj()), "b": db}


def solve_twin(a, b):
    return torch.linalg.inv(a + 4 * torch.eye(len(b), dtype=a.dtype, device=a.device)) @ b


@numpy_op(signature="(n)->()", vectorized=True, finite_differences=True)
def logsumexp(x):
    return scipy.special.logsumexp(x, axis=-1)


@numpy_op(signature="(n,n),(n)->(n)", state=True, finite_differences=True)
def lu_solve(a, b):
    factors = scipy.linalg.lu_factor(a + 4 * np.eye(len(b)))
    return scipy.linalg.lu_solve(factors, b), factors


@lu_solve.register_vjp(numpy=True)
def _(inputs, output, grad_output, state):
    db = scipy.linalg.lu_solve(state, grad_output, trans=2)
    return -np.outer(db, output.conj()), db


class Subject(NamedTuple):
    """Two functions of one 3 x 3 matrix that should agree."""

    ours: Callable
    twin: Callable
    tolerance: float = 1e-9


SUBJECTS = {
    "jv": Subject(lambda x: jv(2, x), lambda x: jv_twin(2, x)),
    "expm": Subject(lambda x: expm(x), lambda x: torch.linalg.matrix_exp(x.contiguous())),
    "linear_sum_assignment": Subject(
        lambda x: assigned_cost(assignment, x), lambda x: assigned_cost(assignment_twin, x)
    ),
    "solve": Subject(
        lambda x: solve({"a": x, "b": x[0]}, shift=4.0)["x"], lambda x: solve_twin(x, x[0])
    ),
    "logsumexp": Subject(lambda x: logsumexp(x), lambda x: x.exp().sum(-1).log(), 2e-5),
    "lu_solve": Subject(lambda x: lu_solve(x, x[0]), lambda x: solve_twin(x, x[0]), 2e-5),
}


def sample(seed, *shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(shape or (3, 3), dtype=dtype, generator=generator) + 0.1


def assert_same_derivatives(ours, twin, left, right, dtypes):
    """Compare both modes and a second derivative, on arguments of shapes `left` and `right`."""
    point = sample(0, *left, dtype=dtypes[0]), sample(1, *right, dtype=dtypes[1])
    tangents = sample(2, *left, dtype=dtypes[0]), sample(3, *right, dtype=dtypes[1])

    def derivatives(f):
        output, pull_back = vjp(f, *point)
        gradient = grad(lambda a, b: f(a, b).sin().real.sum(), (0, 1))
        return pull_back(output), jvp(f, point, tangents), jvp(gradient, point, tangents)

    assert_close(derivatives(ours), derivatives(twin), rtol=1e-5, atol=1e-5)

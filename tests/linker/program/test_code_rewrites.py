"""The rewrites that make compiled code fast keep its values."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.special
import torch

from tests.linker.oracle import function, normal, reference
from tests.platforms import needs_compiler
from torchferry.pytensor import mode
from torchferry.pytensor._inductor import series
from torchferry.pytensor._inductor.decompositions import decompositions

aten = torch.ops.aten
COMPILED = mode(compile=True)


def digamma(x):
    # SciPy's own reflection loses digits near the poles.
    reflected = scipy.special.digamma(1 - x) - np.pi / np.tan(np.pi * (x - x.round()))
    return np.where((x < 0) & (x != x.round()), reflected, scipy.special.digamma(x))


SIZES = np.concatenate([np.logspace(-300, 300, 601), np.arange(0, 30, 1 / 16), [np.inf, np.nan]])
NEAR_ROOTS = np.add.outer([1, 2], np.logspace(-15, -1, 29) * np.array([[1], [-1]])).ravel()
SPECIAL = {
    "erfcx": (aten.special_erfcx.default, scipy.special.erfcx),
    "log1p": (aten.log1p.default, np.log1p),
    "lgamma": (aten.lgamma.default, lambda x: torch.lgamma(torch.tensor(x)).numpy()),
    "digamma": (aten.digamma.default, digamma),
}


@pytest.mark.parametrize("name", SPECIAL)
def test_a_series_has_the_digits_of_its_function(name):
    op, expected = SPECIAL[name]
    positive = np.concatenate([SIZES, NEAR_ROOTS, np.abs(normal(2000)) * 5])
    for x in (positive, -positive):
        # Around these roots, torch's own functions too are right only in absolute terms.
        has_roots = name == "digamma" or (name == "lgamma" and x is not positive)
        with np.errstate(all="ignore"):
            want = expected(x)
        result = series.replaced(op)(torch.tensor(x))
        np.testing.assert_allclose(result, want, rtol=2e-14, atol=1e-14 * has_roots)


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("size", [1, 3, 6])
def test_tiny_factorisations_and_solves_match_lapack(size, upper):
    table, a = decompositions(), torch.tensor(normal(4, size, size))
    # The other triangle is not read, and the last matrix is not positive definite.
    square = a @ a.mT + torch.eye(size) + (a.tril(-1) if upper else a.triu(1))
    square[-1, -1, -1] = -1
    factor, info = table[aten.linalg_cholesky_ex.default](square, upper=upper)
    expected = torch.linalg.cholesky_ex(square, upper=upper)
    torch.testing.assert_close(factor[:-1], expected.L[:-1])
    torch.testing.assert_close(info, expected.info)
    for unit in (False, True):
        b, options = torch.tensor(normal(size, 5)), {"upper": upper, "unitriangular": unit}
        result = table[aten.linalg_solve_triangular.default](a, b, **options)
        torch.testing.assert_close(result, torch.linalg.solve_triangular(a, b, **options))


@needs_compiler
def test_tall_tensors_known_indices_and_near_duplicates():
    x, w = pt.dmatrix(), pt.dvector()
    design, group = normal(41, 3, seed=5), np.arange(41) ** 2 % 7 - 2
    tall = pt.concatenate([x * w + design, pt.exp(x[:, :1])], axis=1)
    outputs = [
        tall.reshape((-1,)),
        tall.max(1) + tall.cumsum(1)[:, 2] + tall.cumprod(1)[:, 1],
        (x[:, None, :] * x[:, :2, None]).sum((0, 2)),
        design.T @ (design @ w),
        pt.zeros(8)[group].inc(x[:, 0] * w[group % 3]),
        pt.outer(w, w)[[0, 2], [1, 2]].set(w[:2]),
        pt.outer(w, w)[[0, 0, -3], [1, 1, 1]].set(w),
        pt.exp(w[1]) * x - pt.exp(w[1:2].reshape((1,))) * x[::-1] + pt.exp(w[2]),
        pt.exp(w[:, None]) + pt.exp(w[None, :]) * 2,
    ]
    f = function([x, w], outputs, COMPILED)
    for seed in range(3):
        values = [normal(41, 3, seed=seed), normal(3, seed=seed + 7)]
        for result, want in zip(f(*values), reference([x, w], outputs, values), strict=True):
            np.testing.assert_allclose(result, want, rtol=1e-12, atol=1e-14, strict=True)


def test_a_costly_branch_is_computed_only_where_a_constant_mask_takes_it():
    x, mask = pt.tensor(shape=(60,)), np.arange(60) % 3 == 1
    shared = pt.exp(x)
    cost = pt.switch(mask, pt.gammaln(shared) * np.arange(60), pt.erfc(shared * 2)).sum()
    outputs = [cost, pytensor.grad(cost, x)]
    f, values = function([x], outputs, mode(False, compile=False)), normal(60)
    expected = reference([x], outputs, [values])
    leaf = torch.tensor(values, requires_grad=True)
    value, gradient = f(leaf)
    value.backward()
    np.testing.assert_allclose(value.item(), expected[0], rtol=1e-12)
    for result in (gradient.detach(), leaf.grad):
        np.testing.assert_allclose(result, expected[1], rtol=1e-7)
    shapes = {str(node.op): node.outputs[0].type.shape for node in f.maker.fgraph.apply_nodes}
    assert (shapes["Gammaln"], shapes["Erfc"]) == ((20,), (40,))

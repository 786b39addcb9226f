"""Linear algebra and Blockwise, against the Python backend."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.sparse
from pytensor import sparse
from pytensor.raise_op import Assert
from pytensor.tensor import linalg

from tests.linker.oracle import check, function, normal, plain, positive_definite, table
from torchferry.pytensor import fallbacks, mode

A, P, TALL, B, V = normal(4, 4), positive_definite(4), normal(5, 3), normal(4, 2), normal(4)
# Only the triangle that an Op is told to read makes sense.
LOWER = np.tril(P) + np.triu(A, 1)
STACK = np.stack([P, P @ P, P + 1])


def up_to_sign(factors):
    return [abs(factor) for factor in factors]


def sylvester(a, b, c):
    return linalg.solve_sylvester(pt.specify_shape(a, (4, 4)), pt.specify_shape(b, (2, 2)), c)


CASES = {
    "dot": (lambda a, b, v: [a @ b, a @ v, v @ a, v @ v, pt.outer(v, v)], A, B, V),
    "dot of mixed dtypes": (pt.dot, (A * 9).astype("int64"), B.astype("float32")),
    "dot of nothing": (pt.dot, np.zeros((2, 0)), np.zeros((0, 3))),
    "batched dot": (lambda s, b: [s @ b, s @ s, pt.blas.BatchedDot()(s, s)], STACK, B),
    "einsum": (lambda s, b: [pt.einsum("bij,jk,ik->b", s, b, b), pt.tensordot(s, b, 1)], STACK, B),
    "kron and block_diag": (lambda a, b: [linalg.kron(a, b), linalg.block_diag(a, b, a)], A, B),
    "cholesky": (lambda a: [linalg.cholesky(a), linalg.cholesky(a.T, lower=False)], LOWER),
    "cholesky fails": (linalg.cholesky, -P),
    "cholesky of integers": (linalg.cholesky, [[4, 1], [1, 3]]),
    "cholesky of float32": (linalg.cholesky, P.astype("float32")),
    "solve": (lambda a, b, v: [linalg.solve(a, b), linalg.solve(a, v)], A, B, V),
    "solve by structure": (
        lambda a, b: [
            linalg.solve(a, b, assume_a=k, lower=True) for k in ("sym", "her", "pos", "tridiagonal")
        ],
        LOWER,
        B,
    ),
    "solve a singular system": (linalg.solve, np.ones((4, 4)), A),
    "solve_triangular": (
        lambda a, v: [
            linalg.solve_triangular(a, v, lower=low, unit_diagonal=unit, trans=t)
            for low, unit, t in ((True, False, 0), (False, True, 1))
        ],
        A,
        V,
    ),
    "solve_triangular fails": (linalg.solve_triangular, A * (1 - np.eye(4)), B),
    "cho_solve": (lambda a, b: [linalg.cho_solve((a, low), b) for low in (True, False)], LOWER, B),
    "inverse": (lambda a, t: [linalg.inv(a), linalg.pinv(t), linalg.matrix_power(a, -2)], A, TALL),
    "tensor inverse": (lambda a: linalg.tensorinv(a, 2), A.reshape(2, 2, 2, 2)),
    "determinant": (
        lambda a: (
            [linalg.det(a), *linalg.slogdet(a), *linalg.SLogDet()(a)]
            if hasattr(linalg, "SLogDet")
            else [linalg.det(a), *linalg.slogdet(a)]
        ),
        A,
    ),
    "expm": (linalg.expm, A),
    "lu": (
        lambda a: [*linalg.lu(a), *linalg.lu(a, permute_l=True), *linalg.lu(a, p_indices=True)],
        A,
    ),
    "lu_solve": (
        lambda a, b: [
            *linalg.lu_factor(a),
            *(linalg.lu_solve(linalg.lu_factor(a), b, trans=t) for t in (0, 1)),
        ],
        A,
        B,
    ),
    "qr": (
        lambda a: [
            *linalg.qr(a, "full"),
            *linalg.qr(a, "economic"),
            linalg.qr(a, "r"),
            *linalg.qr(a, "raw"),
        ],
        TALL,
    ),
    "svd": (lambda a: up_to_sign([*linalg.svd(a, False), linalg.svd(a, compute_uv=False)]), TALL),
    "eig": (lambda a: pt.sort(abs(linalg.eig(a)[0])), A),
    "eigh": (lambda a: up_to_sign(linalg.eigh(a)), LOWER),
    "eigvalsh": (lambda a, p: linalg.eigvalsh(a, p), LOWER, P @ P),
    "norms": (lambda a: [linalg.norm(a, order) for order in (None, 1, 2, "nuc")], TALL),
    "sylvester": (sylvester, A, normal(2, 2), B),
    "gradient of eigh": (
        lambda a: pytensor.grad((linalg.eigh(a)[1][0] ** 4 * linalg.eigh(a)[0]).sum(), a),
        LOWER,
    ),
    "gradient of eigvalsh": (
        lambda a, p: pytensor.grad(linalg.eigvalsh(a, p)[1], [a, p]),
        LOWER,
        P @ P,
    ),
    "gradient of cholesky": (lambda a: pytensor.grad(linalg.cholesky(a).sum(), a), P),
    "stack of factors": (lambda s: [linalg.cholesky(s), linalg.det(s), linalg.inv(s)], STACK),
    "one failure in a stack": (linalg.cholesky, STACK * np.array([1, -1, 1])[:, None, None]),
    "stacks that broadcast": (lambda s, v: linalg.solve(s, v, b_ndim=1), STACK, normal(2, 1, 4)),
    "stack of one": (linalg.cholesky, P[None]),
    "vectorised indexing": (
        pt.vectorize(lambda x, i: x[i].set(0.0) + x[i], "(n),()->(n)"),
        A,
        [3, 0, -1, 1],
    ),
    "vectorised slices": (pt.vectorize(lambda x, i: x[i : i + 2], "(n),()->(m)"), A, [2, 0, 1, 1]),
    "vectorised diagonal": (pt.vectorize(pt.diag, "(n)->(n,n)"), A),
}


@pytest.mark.parametrize("case", **table(CASES))
def test_op(case):
    check(*case, rtol=1e-9 if case[1:] and np.asarray(case[1]).dtype != "float32" else None)


def test_empty_stack():
    x = pt.dtensor3()
    assert function([x], linalg.inv(x), plain())(np.zeros((0, 2, 2)))[0].shape == (0, 2, 2)


def test_a_check_inside_a_stack_raises():
    x = pt.dmatrix()
    f = function([x], pt.vectorize(lambda v: Assert("low")(v, v[0] > 0), "(n)->(n)")(x), plain())
    np.testing.assert_array_equal(f(np.abs(A))[0], np.abs(A))
    with pytest.raises(AssertionError, match="low"):
        f(np.abs(A) * [[1], [1], [-1], [1]])


def test_what_torch_lacks_falls_back():
    f = check(linalg.solve_continuous_lyapunov, A, P, mode=mode(compile=False), rtol=1e-9)
    assert "Schur" in {type(op).__name__ for op in fallbacks(f)}


def test_products_with_a_sparse_matrix():
    matrix = sparse.as_sparse_variable(scipy.sparse.csr_matrix(A * (A > 0)))
    check(
        lambda b, v: [
            sparse.structured_dot(matrix, b),
            sparse.dot(b.T, matrix),
            sparse.dot(matrix, v),
        ],
        B,
        V,
    )


COMPLEX = TALL + 1j * normal(5, 3, seed=1)


@pytest.mark.parametrize("backend", [plain(), mode(compile=False)], ids=["plain", "rewritten"])
@pytest.mark.parametrize("a", [np.array([[1j]]), COMPLEX, np.stack([COMPLEX, 2j * COMPLEX])])
def test_complex_factors_keep_their_imaginary_parts(a, backend):
    x = pt.tensor(dtype="complex128", shape=[None] * a.ndim)
    q, r = linalg.qr(x, "economic")
    product, *factors = function([x], [q @ r, q, r], backend)(a)
    np.testing.assert_allclose([product, np.matmul(*factors)], [a, a])
    if a.ndim == 2:
        w, v = function([x], linalg.eigh(x.T.conj() @ x), backend)(a)
        np.testing.assert_allclose(v * w @ v.conj().T, a.conj().T @ a)

"""spsolve, against torch.linalg.solve."""

import mmap
import threading
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch
from torch.func import grad, hessian, jacfwd, jacrev, vmap

from tests.platforms import needs_linux
from tests.versions import needs_torch_2_10
from torchferry.scipy import spsolve
from torchferry.testing import check_op

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CS. tensor support|invariant checks)")

INDICES = torch.tensor([[0, 0, 1, 1, 2, 2], [0, 2, 0, 1, 1, 2]])
VALUES = torch.tensor([4.0, 1.0, -2.0, 3.0, 0.5, 5.0], dtype=torch.float64)
B = torch.tensor([1.0, 2.0, -1.0], dtype=torch.float64)
STARTS = torch.tensor([0, 2, 4, 6])
LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]


def dense(values):
    return values.new_zeros(3, 3).index_put(tuple(INDICES), values)


def coo(values):
    return torch.sparse_coo_tensor(INDICES, values, (3, 3), check_invariants=False)


def repeated(values):
    indices = torch.cat([INDICES, INDICES], 1).flip(1)
    return torch.sparse_coo_tensor(indices, torch.cat([values / 4, values * 0.75]).flip(0), (3, 3))


BUILDERS = {
    "coo": coo,
    "coalesced": lambda v: coo(v).coalesce(),
    "repeated": repeated,
    "sum": lambda v: coo(v / 4) + 0.75 * repeated(v),
    "coo to csr": lambda v: coo(v).to_sparse_csr(),
    "csr": lambda v: torch.sparse_csr_tensor(STARTS, INDICES[1], v, (3, 3)),
    "csc": lambda v: torch.sparse_csc_tensor(
        STARTS, torch.tensor([0, 1, 1, 2, 0, 2]), v[[0, 2, 3, 4, 1, 5]], (3, 3)
    ),
    "from dense": lambda v: dense(v).to_sparse(),
    "triplet": lambda v: (v, tuple(INDICES)),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_derivatives_to_the_third_order(name):
    values, b = VALUES.clone().requires_grad_(), B.clone().requires_grad_()
    ours = [spsolve(BUILDERS[name](values), b)]
    exact = [torch.linalg.solve(dense(values), b)]
    for _ in range(3):
        ours, exact = (
            torch.autograd.grad(torch.cat(y).sin().sum(), (values, b), create_graph=True)
            for y in (ours, exact)
        )
        torch.testing.assert_close(ours, exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gradient_is_sparse(layout, dtype):
    full = dense(VALUES + 1j * VALUES.flip(0) if dtype.is_complex else VALUES).to(dtype)
    a, b = full.to_sparse(layout=layout).requires_grad_(), torch.stack([B, B**2], 1).float()
    x, exact = spsolve(a, b), torch.linalg.solve(full.requires_grad_(), b.to(dtype))
    torch.testing.assert_close(x, exact)
    ours, expected = torch.autograd.grad([x.abs().sum(), exact.abs().sum()], (a, full))
    assert ours.layout == layout
    torch.testing.assert_close(ours.to_dense(), expected * (full != 0))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("transform", [jacrev, jacfwd, hessian, lambda f: vmap(jacrev(f))])
def test_transforms_of_the_right_side(layout, transform):
    a, b = dense(VALUES).to_sparse(layout=layout), torch.outer(B, B + 3)
    expected = transform(lambda b: torch.linalg.solve(dense(VALUES), b) ** 2)(b)
    torch.testing.assert_close(transform(lambda b: spsolve(a, b) ** 2)(b), expected)


@needs_torch_2_10
def test_nested_func_grad_through_a_constructor():
    def second(f):
        return grad(lambda v: grad(lambda v: f(v).sum())(v).square().sum())(VALUES)

    expected = second(lambda v: torch.linalg.solve(dense(v), B))
    torch.testing.assert_close(second(lambda v: spsolve(coo(v), B)), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_check_op_on_a_triplet(dtype):
    values = VALUES + 1j * VALUES.flip(0) if dtype.is_complex else VALUES
    check_op(lambda values, b: spsolve((values, INDICES), b), values, B.to(dtype))


def test_the_matrix_is_factored_once(monkeypatch):
    factored, splu = [], scipy.sparse.linalg.splu
    monkeypatch.setattr(scipy.sparse.linalg, "splu", lambda a: factored.append(1) or splu(a))
    values = (VALUES * 1.25).requires_grad_()
    a = coo(values)
    x = vmap(lambda b: spsolve(a, b))(torch.outer(B, B))
    torch.autograd.grad(x.sum(), values, create_graph=True)[0].sum().backward()
    assert len(factored) == 1
    spsolve((values, INDICES), B)
    assert len(factored) == 2  # The backward pass freed the factors.


def test_a_matrix_that_changes_in_place_is_factored_again():
    values = VALUES.clone()
    first = spsolve((values, INDICES), B.clone().requires_grad_())
    torch.testing.assert_close(spsolve((values.mul_(2), INDICES), B), first / 2)


def laplacian(size, ends=2.0):
    matrix = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size))
    matrix = matrix.tolil()
    matrix[0, 0] = matrix[-1, -1] = ends
    return matrix.tocoo()


def test_a_large_system_stays_sparse():
    size, matrix = 100_000, laplacian(100_000)
    values = torch.tensor(matrix.data, requires_grad=True)
    x = spsolve(torch.sparse_coo_tensor(np.stack(matrix.coords), values), torch.ones(size))
    position = np.arange(1, size + 1)
    exact = position * (size + 1 - position) / 2
    x.sum().backward()
    np.testing.assert_allclose(x.detach(), exact, 1e-6)
    np.testing.assert_allclose(values.grad, -exact[matrix.row] * exact[matrix.col], 1e-6)


def test_equations_in_different_units_are_solved():
    scale = torch.tensor([1e30, 1.0, 1e-20], dtype=torch.float64)
    b = torch.tensor([0.0, 1.0, 0.0], dtype=torch.float64)
    x = spsolve((scale[:, None] * dense(VALUES / 7)).to_sparse(), b)
    torch.testing.assert_close(x, torch.linalg.solve(dense(VALUES / 7), b))


@pytest.mark.parametrize(
    "a",
    [
        torch.ones(3, 3).to_sparse(),
        torch.zeros(3, 3).to_sparse(),
        dense(VALUES * torch.nan).to_sparse(),
        torch.tensor([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6], [0.7, 0.8, 0.9]], dtype=float).to_sparse(),
        laplacian(3, ends=1.0) / 3,
    ],
)
def test_a_solve_that_fails_raises(a):
    with pytest.raises(torch.linalg.LinAlgError, match="singular|NaN"):
        spsolve(a, B)


def test_other_inputs():
    assert spsolve(laplacian(2), np.array([1, 1])).tolist() == [1, 1]
    assert spsolve(torch.tensor([[2]]).to_sparse(), torch.tensor([1])).tolist() == [0.5]
    assert spsolve(torch.zeros(0, 0).to_sparse(), torch.zeros(0)).shape == (0,)
    assert spsolve(coo(VALUES), B * torch.nan).isnan().all()
    half = spsolve((VALUES.bfloat16(), INDICES), B.bfloat16())
    torch.testing.assert_close(half, torch.linalg.solve(dense(VALUES), B).bfloat16())


def test_a_sparse_tensor_breaks_a_compiled_graph():
    x = torch.compile(lambda a, b: spsolve(a, 2 * b), backend="eager")(coo(VALUES), B)
    torch.testing.assert_close(x, torch.linalg.solve(dense(VALUES), 2 * B))


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (dense(VALUES), B, "to_sparse"),
        (dense(VALUES).to_sparse(), B[:2], "b has 2 rows"),
        (dense(VALUES).to_sparse(), B.to_sparse(), "dense vector or matrix"),
        (dense(VALUES).to_sparse(), [1.0, 2.0, 3.0], "b is a list"),
        ((VALUES, *INDICES), B, r"\(values, \(rows, columns\)\)"),
        ((VALUES[1:], INDICES), B, "one length"),
        ((VALUES, INDICES + 1), B, "exceeds"),
        ((VALUES, INDICES - 1), B, "negative"),
    ],
)
def test_bad_input(a, b, message):
    with pytest.raises((TypeError, ValueError), match=message):
        spsolve(a, b)


@pytest.mark.gpu
def test_on_a_device():
    values, on_host = VALUES.cuda().requires_grad_(), VALUES.clone().requires_grad_()
    spsolve((values, INDICES.cuda()), B.cuda()).sum().backward()
    torch.linalg.solve(dense(on_host), B).sum().backward()
    torch.testing.assert_close(values.grad, on_host.grad.cuda())


def test_the_example_recovers_the_conductivity(tmp_path):
    pytest.importorskip("matplotlib")
    from examples import heat_conductivity

    assert heat_conductivity.main(tmp_path / "plot.png") < 0.15


def free_grid(size, weights, dtype=torch.float64):
    """Of a square grid, with no boundary condition."""
    ids = torch.arange(size * size).view(size, size)
    i = torch.cat([ids[1:].flatten(), ids[:, 1:].flatten()])
    j = torch.cat([ids[:-1].flatten(), ids[:, :-1].flatten()])
    w = weights(len(i), dtype=dtype)
    indices = torch.stack([torch.cat([i, j, i, j]), torch.cat([i, j, j, i])])
    return torch.sparse_coo_tensor(indices, torch.cat([w, w, -w, -w]), check_invariants=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("weights", [torch.ones, torch.rand])
@pytest.mark.parametrize("mean", [0, 1e-4])
def test_a_missing_boundary_condition_is_refused(mean, weights, dtype):
    torch.manual_seed(0)
    b = torch.randn(2500, dtype=dtype)
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        spsolve(free_grid(50, weights, dtype), b - b.mean() + mean)


@pytest.mark.parametrize("seed", range(10))
def test_the_solution_scales_with_its_units(seed):
    torch.manual_seed(seed)
    a = free_grid(5, torch.rand).to_dense() + torch.eye(25) / 10
    rows, columns = 10.0 ** torch.randint(-9, 13, (2, 25)).double()
    x = torch.rand(25).double() + 1
    found = spsolve((rows[:, None] * a / columns).to_sparse(), rows * (a @ x))
    torch.testing.assert_close(found / columns, x)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_leaf_accumulates_its_gradient(layout):
    if layout is torch.sparse_csr and not torch.backends.mkl.is_available():
        pytest.skip("torch adds two CSR gradients only with MKL, which Arm lacks")
    dense = torch.tensor([[2.0, 0.0], [1.0, 4.0]], requires_grad=True)
    a = dense.detach().to_sparse(layout=layout).requires_grad_()
    for _ in range(2):
        spsolve(a, torch.ones(2)).sum().backward()
        torch.linalg.solve(dense, torch.ones(2)).sum().backward()
        torch.testing.assert_close(a.grad.to_dense(), dense.grad.tril())


@needs_linux
def test_factors_are_freed_when_the_backward_pass_runs_on_another_thread():
    a = (free_grid(60, torch.ones) + torch.eye(3600).to_sparse()).coalesce()

    def resident_after(steps):
        for step in range(steps):
            b = torch.ones(3600, requires_grad=True)
            thread = threading.Thread(target=spsolve(a * (step + 1), b).sum().backward)
            thread.start()
            thread.join()
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    before = resident_after(10)
    assert resident_after(40) - before < 30e6  # Each set of factors has more than 2 MB.

"""Linear systems, inverses and determinants."""

import math
from collections.abc import Callable

import numpy as np
import torch

from torchferry.pytensor._core import checks
from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.registry import Kernel, lowers
from torchferry.pytensor._core.types import Node
from torchferry.pytensor._lowerings.aliases import KernelFunction
from torchferry.pytensor._lowerings.linalg.matrices import (
    check_square,
    in_lapack_dtype,
    mirrored,
    nan_unless,
)

# The Sylvester equation is solved as one dense system, with up to this many unknowns.
_LARGEST_SYLVESTER = 1024


def _solver(node: Node, solve: Callable[..., torch.Tensor]) -> KernelFunction:
    def run(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        check_square(a, b)
        return solve(a, b[:, None])[:, 0] if b.ndim == 1 else solve(a, b)

    return in_lapack_dtype(node, run)


def _solve_general(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    x, info = torch.linalg.solve_ex(a, b)
    return nan_unless(info == 0, x)


def _solve_triangular(
    a: torch.Tensor, b: torch.Tensor, lower: bool, unit: bool = False
) -> torch.Tensor:
    x: torch.Tensor = torch.linalg.solve_triangular(a, b, upper=not lower, unitriangular=unit)
    return x


def _solve_factored(factor: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return _solve_triangular(factor.mH, _solve_triangular(factor, b, lower=True), lower=False)


@lowers("tensor.Solve")
def _solve(node: Node, context: Context) -> KernelFunction:
    kind, lower = node.op.assume_a, node.op.lower

    def solve(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if kind == "pos":
            factor, info = torch.linalg.cholesky_ex(mirrored(a, lower))
            return nan_unless(info == 0, _solve_factored(factor, b))
        if kind in ("sym", "her"):
            a = mirrored(a, lower, conjugate=kind == "her")
        elif kind == "tridiagonal":
            a = a.tril(1).triu(-1)
        return _solve_general(a, b)

    return _solver(node, solve)


@lowers("tensor.SolveTriangular")
def _triangular(node: Node, context: Context) -> KernelFunction:
    lower, unit = node.op.lower, bool(node.op.unit_diagonal)

    def solve(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        x = _solve_triangular(a, b, lower, unit)
        return x if unit else nan_unless((a.diagonal() != 0).all(), x)

    return _solver(node, solve)


@lowers("tensor.CholeskySolve")
def _cholesky_solve(node: Node, context: Context) -> KernelFunction:
    return _solver(node, lambda c, b: _solve_factored(c if node.op.lower else c.mH, b))


@lowers("tensor.SolveSylvester")
def _sylvester(node: Node, context: Context) -> KernelFunction | None:
    # The scalable method needs a Schur form, which torch lacks.
    shape = node.inputs[0].type.shape[0], node.inputs[1].type.shape[0]
    if None in shape or math.prod(shape) > _LARGEST_SYLVESTER:
        return None

    def solve(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
        check_square(a, c)
        check_square(b, c.T)
        left, right = (torch.eye(size, dtype=c.dtype, device=c.device) for size in c.shape)
        system = torch.einsum("ik,jl->ijkl", a, right) + torch.einsum("ik,lj->ijkl", left, b)
        return _solve_general(system.reshape(c.numel(), -1), c.reshape(-1, 1)).reshape(c.shape)

    return in_lapack_dtype(node, solve)


def _inverse(a: torch.Tensor) -> torch.Tensor:
    check_square(a)
    inverse: torch.Tensor
    inverse, info = torch.linalg.inv_ex(a)
    checks.require(info == 0, lambda: np.linalg.LinAlgError("Singular matrix"))
    return inverse


@lowers("tensor.MatrixInverse")
def _matrix_inverse(node: Node, context: Context) -> KernelFunction:
    return in_lapack_dtype(node, _inverse)


@lowers("tensor.TensorInv")
def _tensor_inverse(node: Node, context: Context) -> KernelFunction:
    def invert(a: torch.Tensor) -> torch.Tensor:
        rows, columns = a.shape[: node.op.ind], a.shape[node.op.ind :]
        return _inverse(a.reshape(math.prod(rows), -1)).reshape(columns + rows)

    return in_lapack_dtype(node, invert)


@lowers("tensor.TensorSolve")
def _tensor_solve(node: Node, context: Context) -> Kernel | None:
    # PyTensor declares a matrix, whatever the number of dimensions of the solution.
    if node.inputs[0].type.ndim - node.inputs[1].type.ndim != node.outputs[0].type.ndim:
        return None
    run = in_lapack_dtype(node, lambda a, b: torch.linalg.tensorsolve(a, b, node.op.axes))
    return Kernel(run, traceable=False)


@lowers("tensor.MatrixPinv")
def _pinv(node: Node, context: Context) -> KernelFunction:
    # NumPy's cutoff.
    return in_lapack_dtype(
        node, lambda a: torch.linalg.pinv(a, rtol=1e-15, hermitian=node.op.hermitian)
    )


@lowers("tensor.Det")
def _det(node: Node, context: Context) -> KernelFunction:
    return in_lapack_dtype(node, torch.linalg.det)


@lowers("tensor.SLogDet")
def _slogdet(node: Node, context: Context) -> KernelFunction:
    return in_lapack_dtype(node, torch.linalg.slogdet)


@lowers("tensor.Expm")
def _expm(node: Node, context: Context) -> KernelFunction:
    return in_lapack_dtype(node, lambda a: torch.linalg.matrix_exp(a.contiguous()))

"""Matrix factorisations, and the Ops that PyTensor 2 has for their gradients."""

import math

import torch

from torchferry.pytensor._core import forms
from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.registry import Kernel, lowers
from torchferry.pytensor._core.types import Node
from torchferry.pytensor._graph.complex_factors import refuse_misdeclared
from torchferry.pytensor._lowerings import validation
from torchferry.pytensor._lowerings.aliases import KernelFunction, Tensors
from torchferry.pytensor._lowerings.linalg.matrices import (
    check_square,
    in_lapack_dtype,
    mirrored,
    nan_unless,
)


@lowers("tensor.Cholesky")
def _cholesky(node: Node, context: Context) -> KernelFunction:
    lower = node.op.lower

    def cholesky(a: torch.Tensor) -> torch.Tensor:
        check_square(a)
        a = mirrored(a, lower) if context.differentiable else a
        factor, info = torch.linalg.cholesky_ex(a, upper=not lower)
        return nan_unless(info == 0, factor)

    return in_lapack_dtype(node, cholesky)


@lowers("tensor.LU")
def _lu(node: Node, context: Context) -> KernelFunction:
    def lu(a: torch.Tensor) -> tuple[torch.Tensor, ...]:
        permutation, lower, upper = torch.linalg.lu(a)
        if node.op.permute_l:
            return permutation @ lower, upper
        if a.numel() == 0:
            permutation = permutation[:0, :0]
        if node.op.p_indices:
            permutation = permutation.real.argmax(1) if a.numel() else permutation.reshape(0)
        return permutation, lower, upper

    return in_lapack_dtype(node, lu)


@lowers("tensor.LUFactor")
def _lu_factor(node: Node, context: Context) -> KernelFunction:
    def factor(a: torch.Tensor) -> tuple[torch.Tensor, ...]:
        packed, pivots, info = torch.linalg.lu_factor_ex(a)
        return nan_unless(info == 0, packed), pivots - 1

    return in_lapack_dtype(node, factor)


@lowers("tensor.PivotToPermutations")
def _pivots(node: Node, context: Context) -> KernelFunction:
    check = validation.bounds_check(node.inputs[0])

    def permutation(pivots: torch.Tensor) -> torch.Tensor:
        size = len(pivots)
        swaps = check(pivots, size).int() + 1
        matrix = torch.lu_unpack(swaps.new_zeros((size, size)).float(), swaps, unpack_data=False)[0]
        return matrix.argmax(0 if node.op.inverse else 1) if size else pivots

    return permutation


@lowers("tensor.QR")
def _qr(node: Node, context: Context) -> Kernel | None:
    refuse_misdeclared(node)
    mode = node.op.mode
    if node.op.pivoting:
        return None

    def qr(a: torch.Tensor) -> Tensors:
        if mode == "raw":
            packed, tau = torch.geqrf(a)
            return packed, tau, packed[: a.shape[1]].triu()
        q, r = torch.linalg.qr(a, mode="reduced" if mode == "economic" else "complete")
        return r if mode == "r" else (q, r)

    return Kernel(in_lapack_dtype(node, qr), autograd=mode == "economic")


@lowers("tensor.SVD")
def _svd(node: Node, context: Context) -> KernelFunction:
    if not node.op.compute_uv:
        return in_lapack_dtype(node, torch.linalg.svdvals)
    return in_lapack_dtype(node, lambda a: torch.linalg.svd(a, bool(node.op.full_matrices)))


@lowers("tensor.Eig")
def _eig(node: Node, context: Context) -> KernelFunction:
    return in_lapack_dtype(node, torch.linalg.eig)


def _reads_lower(node: Node) -> bool:
    return bool(node.op.UPLO == "L" if hasattr(node.op, "UPLO") else node.op.lower)


def _eigenpairs(lower: bool, a: torch.Tensor, b: torch.Tensor | None = None) -> Tensors:
    """The solutions of a v = w b v, where b is positive definite."""
    check_square(a, b)
    a = mirrored(a, lower)
    if b is None:
        return tuple(torch.linalg.eigh(a))
    factor = torch.linalg.cholesky(mirrored(b, lower))
    half = torch.linalg.solve_triangular(factor, a, upper=False)
    values, vectors = torch.linalg.eigh(torch.linalg.solve_triangular(factor, half.mH, upper=False))
    return values, torch.linalg.solve_triangular(factor.mH, vectors, upper=True)


@lowers("tensor.Eigh", "tensor.Eigvalsh")
def _eigh(node: Node, context: Context) -> KernelFunction:
    refuse_misdeclared(node)
    lower, count = _reads_lower(node), sum(map(forms.is_dense, node.inputs))
    run = in_lapack_dtype(node, lambda *matrices: _eigenpairs(lower, *matrices))
    return lambda *inputs: tuple(run(*inputs[:count]))[: len(node.outputs)]


def _folded(gradient: torch.Tensor, lower: bool) -> torch.Tensor:
    """The gradient for the one triangle that stands for a symmetric matrix."""
    if lower:
        return gradient.tril() + gradient.triu(1).mT
    return gradient.triu() + gradient.tril(-1).mT


@lowers("tensor.EighGrad")
def _eigh_grad(node: Node, context: Context) -> KernelFunction:
    def gradient(*inputs: torch.Tensor) -> torch.Tensor:
        _, w, v, grad_w, grad_v = inputs
        diagonal = torch.eye(len(w), dtype=torch.bool, device=w.device)
        gaps = torch.where(diagonal, math.inf, w[:, None] - w)
        inner = torch.diag(grad_w) + (grad_v.mT @ v) / gaps
        return _folded(v @ inner @ v.mT, _reads_lower(node))

    return in_lapack_dtype(node, gradient)


@lowers("tensor.EigvalshGrad")
def _eigvalsh_grad(node: Node, context: Context) -> KernelFunction:
    lower = node.op.lower

    def gradient(a: torch.Tensor, b: torch.Tensor, grad_w: torch.Tensor) -> list[torch.Tensor]:
        w, v = _eigenpairs(lower, a, b)
        return [_folded((v * weights) @ v.mT, lower) for weights in (grad_w, -grad_w * w)]

    return in_lapack_dtype(node, gradient)

"""What the lowerings of linear algebra have in common."""

import math

import torch

from torchferry.pytensor._core import forms
from torchferry.pytensor._core.types import Node
from torchferry.pytensor._lowerings import casts
from torchferry.pytensor._lowerings.aliases import KernelFunction


def in_lapack_dtype(node: Node, run: KernelFunction) -> KernelFunction:
    """`run` on inputs cast to a dtype that LAPACK has, and that holds the node's result."""
    dtypes = [variable.type.dtype for variable in node.inputs if forms.is_dense(variable)]
    real = torch.promote_types(forms.dtype_of(node.outputs[0]), torch.float32).to_real()
    return casts.casting(run, torch.promote_types(casts.working_dtype(*dtypes, "float32"), real))


def check_square(a: torch.Tensor, b: torch.Tensor | None = None) -> None:
    if a.shape[0] != a.shape[1]:
        raise ValueError(f"expected a square matrix, but its shape is {tuple(a.shape)}.")
    if b is not None and len(b) != len(a):
        raise ValueError(f"incompatible dimensions: {tuple(a.shape)} and {tuple(b.shape)}.")


def mirrored(a: torch.Tensor, lower: bool, *, conjugate: bool = True) -> torch.Tensor:
    """The symmetric matrix that one triangle of `a` stands for.

    LAPACK reads one triangle, but torch's gradients assume that the other matches it.
    """
    half, strict = (a.tril(), a.tril(-1)) if lower else (a.triu(), a.triu(1))
    return half + (strict.mH if conjugate else strict.mT)


def nan_unless(succeeded: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """PyTensor answers a failed factorisation with NaN, so that a sampler can reject the point."""
    return torch.where(succeeded, result, math.nan)

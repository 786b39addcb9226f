"""The Ops that PyMC adds to log-densities."""

import torch

from torchferry.pytensor._core import forms
from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.registry import lowers
from torchferry.pytensor._core.types import Node
from torchferry.pytensor._lowerings.aliases import KernelFunction
from torchferry.pytensor._lowerings.linalg.matrices import in_lapack_dtype


@lowers("pymc.LogDet")
def _logdet(node: Node, context: Context) -> KernelFunction:
    return in_lapack_dtype(node, lambda a: torch.linalg.svdvals(a).log().sum())


@lowers("pymc.BatchedDiag")
def _batched_diag(node: Node, context: Context) -> KernelFunction:
    return torch.diag_embed


@lowers("pymc.PosDefMatrix")
def _is_positive_definite(node: Node, context: Context) -> KernelFunction:
    return in_lapack_dtype(node, lambda a: torch.linalg.cholesky_ex(a, upper=True).info == 0)


@lowers("pymc.SplineWrapper")
def _spline(node: Node, context: Context) -> KernelFunction | None:
    # `Interpolated` makes a linear spline that is zero outside its knots, and its derivative.
    spline = node.op.spline
    knots, heights = spline.get_knots(), spline.get_coeffs()
    degree = len(heights) - len(knots) + 1
    if degree > 1 or spline.ext != 1:
        return None
    knots, heights = (forms.as_tensor(v, torch.float64, context.device) for v in (knots, heights))
    slopes = heights.diff() / knots.diff() if degree else torch.zeros_like(heights)

    def evaluate(x: torch.Tensor) -> torch.Tensor:
        x = x.double()
        points = x.reshape(-1).contiguous()
        piece = (torch.searchsorted(knots, points, right=True) - 1).clamp(0, len(knots) - 2)
        inside = heights[piece] + slopes[piece] * (points - knots[piece])
        return torch.where((points < knots[0]) | (points > knots[-1]), 0, inside).reshape(x.shape)

    return evaluate

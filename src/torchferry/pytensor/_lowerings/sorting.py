"""Sorting, searching and unique values."""

import math

import torch

from torchferry.pytensor._core import forms
from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.registry import Kernel, lowers
from torchferry.pytensor._core.types import Node
from torchferry.pytensor._lowerings import casts, shapes, validation
from torchferry.pytensor._lowerings.aliases import KernelFunction


@lowers("tensor.SortOp", "tensor.ArgSortOp")
def _sort(node: Node, context: Context) -> Kernel | None:
    if not casts.is_ordered(node.inputs[0]):
        return None
    wanted = 1 if type(node.op).__name__ == "ArgSortOp" else 0
    return shapes.with_axis(
        node, lambda axis, x: torch.sort(casts.movable(x), dim=axis, stable=True)[wanted], 1
    )


@lowers("tensor.SearchsortedOp")
def _searchsorted(node: Node, context: Context) -> KernelFunction | None:
    if not casts.is_ordered(*node.inputs[:2]):
        return None
    dtype = casts.working_dtype(node.inputs[0].type.dtype, node.inputs[1].type.dtype, "uint8")
    side, check = node.op.side, validation.bounds_check(node.inputs[-1])

    def search(
        x: torch.Tensor, v: torch.Tensor, sorter: torch.Tensor | None = None
    ) -> torch.Tensor:
        if sorter is not None:
            validation.check_same_shape(x, sorter)
        x, v = forms.cast(x, dtype), forms.cast(v, dtype).contiguous()
        x = x.contiguous() if sorter is None else x[check(sorter, len(x))]
        if not dtype.is_floating_point:
            return torch.searchsorted(x, v, side=side)
        # NumPy sorts NaN last. In torch it would mislead the bisection.
        numbers = len(x) - x.isnan().sum()
        found = torch.searchsorted(x.where(~x.isnan(), math.inf), v, side=side).minimum(numbers)
        return torch.where(v.isnan(), numbers if side == "left" else len(x), found)

    return search


@lowers("tensor.Unique")
def _unique(node: Node, context: Context) -> Kernel | None:
    if not casts.is_ordered(node.inputs[0]):
        return None
    op = node.op
    wanted = (True, op.return_index, op.return_inverse, op.return_counts)

    def unique(x: torch.Tensor) -> list[torch.Tensor]:
        x, axis = (x.reshape(-1), 0) if op.axis is None else (x, op.axis)
        x = casts.movable(x)
        rows = x.movedim(axis, 0).reshape(x.shape[axis], -1 if x.numel() else 0)
        # A stable sort by each column, last first, orders the rows and keeps equal ones in place.
        order = torch.arange(len(rows), device=x.device)
        for column in reversed(rows.unbind(1)):
            order = order[column[order].argsort(stable=True)]
        rows = rows[order]
        differs = rows[1:] != rows[:-1]
        if x.ndim == 1:
            differs &= ~(rows[1:].isnan() & rows[:-1].isnan())
        is_first = torch.cat([differs.new_ones(min(len(rows), 1)), differs.any(1)])
        groups = is_first.cumsum(0) - 1
        first = order[is_first]
        results = x.index_select(axis, first), first, groups[order.argsort()], groups.bincount()
        return [result for result, keep in zip(results, wanted, strict=True) if keep]

    return Kernel(unique, traceable=False)

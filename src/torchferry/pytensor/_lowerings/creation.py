"""Ops that make a tensor from sizes and scalars, or fill a diagonal."""

import math

import numpy as np
import torch

from torchferry.pytensor._core import forms
from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.registry import Kernel, lowers
from torchferry.pytensor._core.types import Node
from torchferry.pytensor._lowerings import casts, validation
from torchferry.pytensor._lowerings.aliases import Host, KernelFunction


@lowers("tensor.Alloc")
def _alloc(node: Node, context: Context) -> Kernel:
    def alloc(value: torch.Tensor, *sizes: Host) -> torch.Tensor:
        shape = validation.as_sizes(sizes)
        validation.forbid_runtime_broadcast(node.inputs[0], value, shape)
        return validation.broadcast_to(value, shape)

    return Kernel(alloc, host_inputs=range(1, len(node.inputs)))


@lowers("tensor.AllocEmpty")
def _alloc_empty(node: Node, context: Context) -> Kernel:
    # Zeros, so that runs agree and no stray NaN reaches a gradient. As a view they cost nothing.
    dtype = forms.dtype_of(node.outputs[0])
    return Kernel(
        lambda *sizes: torch.zeros((), dtype=dtype, device=context.device).expand(
            validation.as_sizes(sizes)
        ),
        host_inputs=range(len(node.inputs)),
    )


@lowers("tensor.MakeVector")
def _make_vector(node: Node, context: Context) -> KernelFunction:
    if not node.inputs:
        return lambda: torch.zeros(0, device=context.device)
    return casts.in_output_dtype(node, lambda *items: torch.stack(items))


@lowers("tensor.ARange")
def _arange(node: Node, context: Context) -> Kernel:
    dtype = casts.working_dtype(node.op.dtype)

    def arange(*bounds: Host) -> torch.Tensor:
        start, stop, step = (bound.item() for bound in bounds)
        count = max(0, math.ceil((stop - start) / step))
        steps = torch.arange(count, device=context.device).to(dtype)
        # NumPy rounds the first two elements to the dtype, and steps by their difference.
        first, second = np.array([start, start + step]).astype(node.op.dtype).tolist()
        result: torch.Tensor = steps * (second - first) + first
        return result

    return Kernel(arange, host_inputs=range(3))


def _diagonal_mask(
    rows: int, columns: int, offset: Host | int, device: torch.device
) -> torch.Tensor:
    row, column = torch.arange(rows, device=device), torch.arange(columns, device=device)
    return column - row[:, None] == int(offset)


@lowers("tensor.Eye")
def _eye(node: Node, context: Context) -> Kernel:
    def eye(n: Host, m: Host, k: Host) -> torch.Tensor:
        rows, columns = validation.as_sizes([n, m])
        return _diagonal_mask(rows, columns, k, context.device)

    return Kernel(eye, host_inputs=range(3))


@lowers("tensor.Bartlett")
def _bartlett(node: Node, context: Context) -> Kernel:
    return Kernel(
        lambda size: torch.bartlett_window(
            max(int(size), 0), periodic=False, dtype=torch.float64, device=context.device
        ),
        host_inputs=[0],
    )


@lowers("tensor.FillDiagonal", "tensor.FillDiagonalOffset")
def _fill_diagonal(node: Node, context: Context) -> Kernel:
    def fill(x: torch.Tensor, value: torch.Tensor, offset: Host | int = 0) -> torch.Tensor:
        if x.ndim > 2 and len(set(x.shape)) > 1:
            raise ValueError(f"All dimensions must be of equal length, not {tuple(x.shape)}.")
        mask = square = _diagonal_mask(x.shape[0], x.shape[1], offset, x.device)
        for _ in range(x.ndim - 2):
            mask = mask[..., None] & square
        x = casts.movable(x)
        return torch.where(mask, forms.cast(value, x.dtype), x)

    return Kernel(fill, host_inputs=[2])


@lowers("tensor.BlockDiagonal")
def _block_diagonal(node: Node, context: Context) -> KernelFunction:
    def block_diagonal(*blocks: torch.Tensor) -> torch.Tensor:
        rows, left, width = [], 0, sum(block.shape[1] for block in blocks)
        for block in blocks:
            rows.append(torch.nn.functional.pad(block, (left, width - left - block.shape[1])))
            left += block.shape[1]
        return torch.cat(rows)

    return casts.in_output_dtype(node, block_diagonal)

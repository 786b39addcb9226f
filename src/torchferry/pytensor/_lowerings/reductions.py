"""Reductions, running totals and softmax."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from torchferry._rules import dtypes
from torchferry.pytensor._core import forms, registry
from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.registry import Kernel, lowers
from torchferry.pytensor._core.types import Node
from torchferry.pytensor._lowerings import casts, validation
from torchferry.pytensor._lowerings.aliases import KernelFunction, TensorFunction
from torchferry.pytensor._lowerings.elemwise import lower_scalar_op

Reduce = Callable[[torch.Tensor, list[int]], torch.Tensor]


def _axes(node: Node) -> list[int]:
    ndim, axis = node.inputs[0].type.ndim, node.op.axis
    return list(range(ndim)) if axis is None else sorted(int(a) % ndim for a in np.ravel(axis))


def _merged_last(x: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [*(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in axes)]
    return x.permute([*kept, *axes]).reshape(shape)


def _check_not_empty(x: torch.Tensor, axes: Sequence[int]) -> None:
    if any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(f"cannot take an extreme of shape {tuple(x.shape)} over axes {axes}.")


def _extreme(function: Reduce) -> Reduce:
    def reduce(x: torch.Tensor, axes: list[int]) -> torch.Tensor:
        _check_not_empty(x, axes)
        return function(x, axes)

    return reduce


_REDUCTIONS: dict[str, Reduce] = {
    "scalar.Add": torch.sum,
    "scalar.Mul": lambda x, axes: _merged_last(x, axes).prod(-1),
    "scalar.Maximum": _extreme(torch.amax),
    "scalar.Minimum": _extreme(torch.amin),
}
_LOGICAL: dict[str, Reduce] = {"scalar.AND": torch.all, "scalar.OR": torch.any}


def _by_halving(binary: TensorFunction, identity: float) -> Reduce:
    def reduce(x: torch.Tensor, axes: list[int]) -> torch.Tensor:
        x = _merged_last(x, axes)
        if x.shape[-1] == 0:
            return x.new_full(x.shape[:-1], identity)
        while (half := x.shape[-1] // 2) > 0:
            x = torch.cat([binary(x[..., :half], x[..., half : 2 * half]), x[..., 2 * half :]], -1)
        return x[..., 0]

    return reduce


@lowers("tensor.CAReduce", "tensor.NonZeroDimsCAReduce")
def _careduce(node: Node, context: Context) -> KernelFunction | None:
    scalar_op, axes = node.op.scalar_op, _axes(node)
    accumulator = node.op.acc_dtype or node.outputs[0].type.dtype
    dtype = casts.working_dtype(accumulator)
    if dtypes.on_device(dtype, context.device) is not dtype:
        # PyTensor accumulates float32 in float64.
        accumulator = node.outputs[0].type.dtype
        dtype = casts.working_dtype(accumulator)
    if not axes:
        return lambda x: x
    pairwise = lower_scalar_op(scalar_op, [accumulator] * 2, context)
    if pairwise is None:
        return None
    table = _REDUCTIONS | _LOGICAL if dtype is torch.bool else _REDUCTIONS
    reduce = registry.find(type(scalar_op), table)
    if reduce is None:
        if not (pairwise.traceable and pairwise.autograd and hasattr(scalar_op, "identity")):
            return None
        reduce = _by_halving(pairwise.run, scalar_op.identity)
    initial = node.op.initial_value(accumulator) if getattr(node.op, "initial", False) else None

    def run(x: torch.Tensor) -> torch.Tensor:
        x = forms.cast(x, dtype)
        if initial is not None and x.numel() == 0:
            return x.new_full(_merged_last(x, axes).shape[:-1], initial)
        return reduce(x, axes)

    return run


@lowers("tensor.Argmax")
def _argmax(node: Node, context: Context) -> KernelFunction | None:
    if not casts.is_ordered(*node.inputs):
        return None
    axes = _axes(node)

    def argmax(x: torch.Tensor) -> torch.Tensor:
        _check_not_empty(x, axes)
        return _merged_last(x, axes).argmax(-1)

    dtype = node.inputs[0].type.dtype
    return casts.casting(argmax, casts.working_dtype(dtype, "uint8" if dtype == "bool" else dtype))


@lowers("tensor.CumOp")
def _cumulative(node: Node, context: Context) -> KernelFunction:
    function = torch.cumsum if node.op.mode == "add" else torch.cumprod
    axis = node.op.axis
    return casts.in_output_dtype(
        node, lambda x: function(x.reshape(-1), 0) if axis is None else function(x, axis)
    )


def _over_axes(function: Callable[[torch.Tensor, int], torch.Tensor]) -> registry.Lowering:
    def lowering(node: Node, context: Context) -> Kernel:
        axes = _axes(node)
        order = [axis for axis in range(node.inputs[0].type.ndim) if axis not in axes] + axes

        def run(x: torch.Tensor) -> torch.Tensor:
            if len(axes) == 1:
                return function(x, axes[0])
            result = function(_merged_last(x, axes), -1).reshape([x.shape[a] for a in order])
            return result.permute(np.argsort(order).tolist())

        return Kernel(casts.in_output_dtype(node, run))

    return lowering


lowers("tensor.Softmax")(_over_axes(torch.softmax))
lowers("tensor.LogSoftmax")(_over_axes(torch.log_softmax))


@lowers("tensor.SoftmaxGrad")
def _softmax_grad(node: Node, context: Context) -> KernelFunction:
    axes = _axes(node)

    def gradient(dy: torch.Tensor, sm: torch.Tensor) -> torch.Tensor:
        weighted = validation.broadcast_to(dy, sm.shape) * sm
        return weighted - weighted.sum(axes, keepdim=True) * sm

    return casts.in_output_dtype(node, gradient)

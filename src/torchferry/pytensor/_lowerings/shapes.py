"""Ops that rearrange a tensor, check it, or pass it on."""

import copy
import functools
import math
from collections.abc import Iterable, Sequence
from typing import SupportsInt

import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_index

from torchferry.pytensor._core import checks, forms
from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.registry import Kernel, lowers
from torchferry.pytensor._core.types import Node, Value
from torchferry.pytensor._lowerings import casts, validation
from torchferry.pytensor._lowerings.aliases import Host, KernelFunction


@lowers(
    "compile.TypeCastingOp",
    "tensor.CpuContiguous",
    "tensor.ScalarFromTensor",
    "tensor.TensorFromScalar",
)
def _identity(node: Node, context: Context) -> KernelFunction | None:
    if forms.is_dense(node.inputs[0]) != forms.is_dense(node.outputs[0]):
        return None
    return lambda x: x


@lowers("compile.DeepCopyOp")
def _deep_copy(node: Node, context: Context) -> KernelFunction:
    # No step writes to a tensor, and the function's outputs are copied anyway.
    return (lambda x: x) if forms.is_dense(node.inputs[0]) else copy.deepcopy


@lowers("raise_op.CheckAndRaise")
def _check_and_raise(node: Node, context: Context) -> Kernel:
    def error() -> Exception:
        raised: Exception = node.op.exc_type(node.op.msg)
        return raised

    def check(value: Value, *conditions: torch.Tensor | Host) -> Value:
        for condition in conditions:
            if isinstance(condition, torch.Tensor):
                checks.require(forms.cast(condition, torch.bool), error)
            elif not condition:
                raise error()
        return value

    return Kernel(check, static_inputs=range(1, len(node.inputs)))


@lowers("tensor.SpecifyShape")
def _specify_shape(node: Node, context: Context) -> Kernel:
    def specify(x: Value, *sizes: Host | None) -> Value:
        wanted = tuple(None if size is None else int(size) for size in sizes)
        if any(want not in (None, have) for want, have in zip(wanted, x.shape, strict=True)):
            raise AssertionError(f"SpecifyShape: Got shape {tuple(x.shape)}, expected {wanted}.")
        return x

    return Kernel(specify, host_inputs=range(1, len(node.inputs)))


@lowers("tensor.DimShuffle")
def _dimshuffle(node: Node, context: Context) -> KernelFunction:
    order = node.op.new_order
    kept = [axis for axis in order if axis != "x"]
    dropped = [axis for axis in range(node.inputs[0].type.ndim) if axis not in kept]
    transposes = kept != sorted(kept)

    def dimshuffle(x: torch.Tensor) -> torch.Tensor:
        if any(x.shape[axis] != 1 for axis in dropped):
            raise ValueError(f"Cannot drop axes {dropped} of shape {tuple(x.shape)}.")
        shape = [1 if axis == "x" else x.shape[axis] for axis in order]
        return (x.permute(kept + dropped) if transposes else x).reshape(shape)

    return dimshuffle


def _reshaped(x: torch.Tensor, shape: Iterable[SupportsInt]) -> torch.Tensor:
    sizes = [max(int(size), -1) for size in shape]
    known = math.prod(size for size in sizes if size >= 0)
    unknown = sizes.count(-1)
    if not (
        known == x.numel() if unknown == 0 else unknown == 1 and known and x.numel() % known == 0
    ):
        raise ValueError(f"cannot reshape array of size {x.numel()} into shape {tuple(sizes)}")
    return x.reshape(sizes)


@lowers("tensor.Reshape")
def _reshape(node: Node, context: Context) -> Kernel:
    def reshape(x: torch.Tensor, shape: Host) -> torch.Tensor:
        if len(shape) != node.op.ndim:
            raise ValueError(f"Reshape needs {node.op.ndim} sizes, but the shape is {shape}.")
        return _reshaped(x, shape)

    return Kernel(reshape, host_inputs=[1])


@lowers("tensor.JoinDims")
def _join_dims(node: Node, context: Context) -> KernelFunction:
    start, stop = node.op.start_axis, node.op.start_axis + node.op.n_axes
    return lambda x: x.reshape([*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]])


@lowers("tensor.SplitDims")
def _split_dims(node: Node, context: Context) -> Kernel:
    axis = node.op.axis
    return Kernel(
        lambda x, shape: _reshaped(x, [*x.shape[:axis], *shape, *x.shape[axis + 1 :]]),
        host_inputs=[1],
    )


def with_axis(
    node: Node, run: KernelFunction, position: int, host_inputs: Sequence[int] = ()
) -> Kernel:
    """A kernel that calls ``run(axis, *other_inputs)``.

    PyTensor 3.4 keeps the axis in the Op, and 2.38 has it as the input at `position`.
    `host_inputs` count from the end.
    """
    on_host = [len(node.inputs) + i for i in host_inputs]
    if hasattr(node.op, "axis"):
        return Kernel(functools.partial(run, node.op.axis), host_inputs=on_host)
    return Kernel(
        lambda *inputs: run(int(inputs[position]), *inputs[:position], *inputs[position + 1 :]),
        host_inputs=[position, *on_host],
    )


@lowers("tensor.Join")
def _join(node: Node, context: Context) -> Kernel:
    dtype = forms.dtype_of(node.outputs[0])

    def join(axis: int, *parts: torch.Tensor) -> torch.Tensor:
        axis = normalize_axis_index(axis, parts[0].ndim)
        if len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) > 1:
            shapes = [tuple(part.shape) for part in parts]
            raise ValueError(f"cannot join shapes {shapes} along axis {axis}.")
        return torch.cat([forms.cast(part, dtype) for part in parts], axis)

    return with_axis(node, join, 0)


@lowers("tensor.Split")
def _split(node: Node, context: Context) -> Kernel:
    def split(axis: int, x: torch.Tensor, lengths: Host) -> Sequence[torch.Tensor]:
        sizes = validation.as_sizes(lengths)
        if len(sizes) != node.op.len_splits or sum(sizes) != x.shape[axis]:
            raise ValueError(
                f"Split sizes {sizes} do not cut an axis of {x.shape[axis]} "
                f"into {node.op.len_splits} parts."
            )
        return torch.split(x, sizes, axis)

    return with_axis(node, split, 1, host_inputs=[-1])


@lowers("tensor.Repeat")
def _repeat(node: Node, context: Context) -> Kernel:
    axis = node.op.axis

    def repeat(x: torch.Tensor, repeats: Host) -> torch.Tensor:
        x, along = (x.reshape(-1), 0) if axis is None else (x, axis)
        # NumPy checks the counts, and the result's length is known without asking the device.
        sources = np.repeat(np.arange(x.shape[along]), repeats)
        return casts.movable(x).index_select(along, forms.literal(sources, torch.int64, x.device))

    return Kernel(repeat, host_inputs=[1])


@lowers("tensor.ExtractDiag")
def _extract_diag(node: Node, context: Context) -> KernelFunction:
    op = node.op
    return lambda x: torch.diagonal(x, op.offset, op.axis1, op.axis2)

"""Casts and checks that several kinds of lowering need."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from pytensor.graph.basic import Constant

from torchferry._rules import dtypes as _dtypes
from torchferry.pytensor import _checks, _tensors
from torchferry.pytensor._registry import Kernel


def working_dtype(*dtypes: str) -> torch.dtype:
    """The dtype in which torch gets NumPy's result for operands of `dtypes`.

    Wide unsigned integers become int64, which wraps as they do but does not order uint64.
    """
    name = np.result_type(*dtypes).name
    return torch.int64 if name in _tensors.WIDE_UNSIGNED else _dtypes.torch_dtype(name)


def casting(run: Callable[..., Any], dtype: torch.dtype) -> Callable[..., Any]:
    """`run`, with every argument cast to `dtype` first."""
    return lambda *inputs: run(*[_tensors.cast(x, dtype) for x in inputs])


def in_output_dtype(node: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    return casting(run, working_dtype(node.outputs[0].type.dtype))


def is_ordered(*variables: Any) -> bool:
    """Whether torch can compare the values of `variables` in their working dtype."""
    dtype = np.result_type(*[variable.type.dtype for variable in variables])
    return dtype.kind != "c" and dtype != np.uint64


def movable(x: torch.Tensor) -> torch.Tensor:
    """`x`, in a dtype that torch can flip, gather and scatter."""
    return x.long() if x.dtype in (torch.uint16, torch.uint32, torch.uint64) else x


def with_axis(
    node: Any, run: Callable[..., Any], position: int, host_inputs: Sequence[int] = ()
) -> Kernel:
    """A kernel that calls ``run(axis, *other_inputs)``.

    Recent PyTensors keep the axis in the Op, and older ones have it as the input at `position`.
    `host_inputs` count from the end.
    """
    on_host = [len(node.inputs) + i for i in host_inputs]
    if hasattr(node.op, "axis"):
        return Kernel(functools.partial(run, node.op.axis), host_inputs=on_host)
    return Kernel(
        lambda *inputs: run(int(inputs[position]), *inputs[:position], *inputs[position + 1 :]),
        host_inputs=[position, *on_host],
    )


def as_sizes(values: Sequence[Any]) -> list[int]:
    sizes = [int(value) for value in values]
    if any(size < 0 for size in sizes):
        raise ValueError(f"negative dimensions are not allowed, but the shape is {tuple(sizes)}")
    return sizes


def broadcast_to(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """`x` as NumPy would broadcast it for an assignment into `shape`."""
    while x.ndim > len(shape) and x.shape[0] == 1:
        x = x[0]
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or any(have not in (1, want) for have, want in pairs):
        raise ValueError(f"could not broadcast shape {tuple(x.shape)} into {tuple(shape)}")
    return x.expand(tuple(shape))


def forbid_runtime_broadcast(variable: Any, x: torch.Tensor, shape: Sequence[int]) -> None:
    """PyTensor's gradients are right only for broadcasting that the types declare."""
    for declared, have, want in zip(
        variable.type.shape[::-1], x.shape[::-1], shape[::-1], strict=False
    ):
        if declared != 1 and have == 1 and want != 1:
            raise ValueError(
                f"Runtime broadcasting not allowed: {variable} has shape {tuple(x.shape)}, "
                f"and {tuple(shape)} is needed. Use specify_broadcastable to allow it."
            )


def bounds_check(variable: Any) -> Callable[[torch.Tensor, int], torch.Tensor]:
    """A function that checks the indices in `variable` against a size, and wraps negative ones.

    torch's own check may end the process, in compiled code and on a GPU.
    """
    known = None
    if isinstance(variable, Constant) and variable.type.dtype != "bool" and np.size(variable.data):
        known = int(np.min(variable.data)), int(np.max(variable.data))

    def check(index: torch.Tensor, size: int) -> torch.Tensor:
        error = functools.partial(IndexError, f"index is out of bounds for an axis of size {size}")
        index = _tensors.cast(index, torch.int64)
        if known is not None:
            if known[0] < -size or known[1] >= size:
                raise error()
            return index if known[0] >= 0 else torch.where(index < 0, index + size, index)
        if size == 0 and index.numel():
            raise error()
        index = torch.where(index < 0, index + size, index)
        inside = index.clamp(0, size - 1)
        _checks.require(inside == index, error)
        return inside

    return check

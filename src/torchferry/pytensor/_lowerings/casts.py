"""The dtypes in which lowerings compute."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from torchferry._rules import dtypes as _dtypes
from torchferry.pytensor import _tensors
from torchferry.pytensor._types import Node, Var

Result = TypeVar("Result")

_SINGLE = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def working_dtype(*dtypes: str) -> torch.dtype:
    """The dtype in which torch gets NumPy's result for operands of `dtypes`.

    Wide unsigned integers become int64, which wraps as they do but does not order uint64.
    """
    name = np.result_type(*dtypes).name
    return torch.int64 if name in _tensors.WIDE_UNSIGNED else _dtypes.torch_dtype(name)


def supported(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """`dtype`, or its single-precision form on a device that has no float64, such as MPS."""
    if dtype not in _SINGLE:
        return dtype
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return _SINGLE[dtype]
    return dtype


def casting(run: Callable[..., Result], dtype: torch.dtype) -> Callable[..., Result]:
    """`run`, with every argument cast to `dtype` first."""
    return lambda *inputs: run(*[_tensors.cast(x, dtype) for x in inputs])


def in_output_dtype(node: Node, run: Callable[..., Result]) -> Callable[..., Result]:
    return casting(run, working_dtype(node.outputs[0].type.dtype))


def is_ordered(*variables: Var) -> bool:
    """Whether torch can compare the values of `variables` in their working dtype."""
    dtype = np.result_type(*[variable.type.dtype for variable in variables])
    return dtype.kind != "c" and dtype != np.uint64


def movable(x: torch.Tensor) -> torch.Tensor:
    """`x`, in a dtype that torch can flip, gather and scatter."""
    return x.long() if x.dtype in (torch.uint16, torch.uint32, torch.uint64) else x

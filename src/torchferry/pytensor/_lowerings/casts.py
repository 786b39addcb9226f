"""The dtypes in which lowerings compute."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from torchferry._rules import dtypes as _dtypes
from torchferry.pytensor._core import forms
from torchferry.pytensor._core.types import Node, Var

Result = TypeVar("Result")


def working_dtype(*dtypes: str) -> torch.dtype:
    """The dtype in which torch gets NumPy's result for operands of `dtypes`.

    Wide unsigned integers become int64, which wraps as they do but does not order uint64.
    """
    dtype = _dtypes.torch_dtype(np.result_type(*dtypes))
    return torch.int64 if dtype in _dtypes.WIDE_UNSIGNED else dtype


def casting(run: Callable[..., Result], dtype: torch.dtype) -> Callable[..., Result]:
    """`run`, with every argument cast to `dtype` first."""
    return lambda *inputs: run(*[forms.cast(x, dtype) for x in inputs])


def in_output_dtype(node: Node, run: Callable[..., Result]) -> Callable[..., Result]:
    return casting(run, working_dtype(node.outputs[0].type.dtype))


def is_ordered(*variables: Var) -> bool:
    """Whether torch can compare the values of `variables` in their working dtype."""
    dtype = np.result_type(*[variable.type.dtype for variable in variables])
    return dtype.kind != "c" and dtype != np.uint64


def movable(x: torch.Tensor) -> torch.Tensor:
    """`x`, in a dtype that torch can flip, gather and scatter."""
    return x.long() if x.dtype in _dtypes.WIDE_UNSIGNED else x

"""Letting tensors past the filter that a PyTensor function applies to its arguments."""

from typing import Any

import numpy as np
import torch
from pytensor.scalar.basic import ScalarType
from pytensor.tensor.type import TensorType
from torch.compiler import is_dynamo_compiling

from torchferry._compat.modes import is_dynamo_waiting
from torchferry._rules import dtypes
from torchferry.pytensor._core import forms
from torchferry.pytensor._core.types import Value


class AcceptsTensors:
    """Wraps the type of an input container, and applies its checks to tensors too."""

    def __init__(self, declared: TensorType | ScalarType) -> None:
        self.declared = declared
        self._dtype = np.dtype(declared.dtype)
        self._shape: tuple[int | None, ...] = getattr(declared, "shape", ())
        self._passed_shape: tuple[int, ...] | None = None
        self.torch_dtype = dtypes.TO_TORCH[self._dtype]
        # The type of Python number that this dtype always holds, if there is one.
        self.exact_number: type | None = {"float64": float, "int64": int}.get(declared.dtype)
        self._safe_sources = tuple(
            source for source, dtype in dtypes.TO_NUMPY.items() if np.can_cast(dtype, self._dtype)
        )

    def __getattr__(self, name: str) -> object:
        # Unpickling looks for special methods before `declared` is there.
        if name.startswith("_") or name == "declared":
            raise AttributeError(name)
        return getattr(self.declared, name)

    def may_share_memory(self, a: object, b: object) -> bool:
        return False

    def filter(
        self, data: Value, strict: bool = False, allow_downcast: bool | None = None
    ) -> Value:
        if is_dynamo_compiling() or is_dynamo_waiting():
            from torchferry.pytensor._function import dynamo

            return dynamo.filter_input(self, data, strict, allow_downcast)
        if (
            type(data) is np.ndarray
            and data.shape == self._passed_shape
            and data.dtype == self._dtype
        ):
            return data
        if isinstance(data, torch.Tensor):
            return self.filter_tensor(data, strict, allow_downcast)
        data = self.declared.filter(data, strict=strict, allow_downcast=allow_downcast)
        self._passed_shape = np.shape(data)
        return data

    def filter_inplace(self, data: Value, old: Value, **options: Any) -> Value:
        # PyTensor calls this for keyword arguments.
        return self.filter(data, **options)

    def filter_tensor(
        self, data: torch.Tensor, strict: bool, allow_downcast: bool | None
    ) -> torch.Tensor:
        """`data` in the declared dtype. Raises TypeError if it does not fit the type."""
        if data.layout is not torch.strided or data.is_nested:
            raise TypeError(f"{self.declared} expected a dense tensor. Call .to_dense() first.")
        shape, dtype = self._shape, self.torch_dtype
        if data.ndim != len(shape):
            raise TypeError(
                f"Wrong number of dimensions: expected {len(shape)}, got {data.ndim} "
                f"with shape {tuple(data.shape)}."
            )
        if shape and not forms.fits(data.shape, shape):
            raise TypeError(f"The type's shape is {shape}, and the tensor's {tuple(data.shape)}.")
        if data.dtype is dtype:
            return data
        if strict or not (allow_downcast or data.dtype in self._safe_sources):
            raise TypeError(
                f"{self.declared} cannot take a tensor of {data.dtype}. Cast it to {dtype}"
                + ("." if strict else ", or pass allow_input_downcast=True to function.")
            )
        return forms.cast(data, dtype)

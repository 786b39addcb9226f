"""Letting tensors past the filter that a PyTensor function applies to its arguments."""

from typing import Any

import numpy as np
import torch
from pytensor.scalar.basic import ScalarType
from pytensor.tensor.type import TensorType

from torchferry._rules import dtypes
from torchferry.pytensor import _tensors
from torchferry.pytensor._types import Value


class AcceptsTensors:
    """Wraps the type of an input container, and applies its checks to tensors too."""

    def __init__(self, declared: TensorType | ScalarType) -> None:
        self.declared = declared
        self._dtype = np.dtype(declared.dtype)
        self._passed_shape: tuple[int, ...] | None = None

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
        if (
            type(data) is np.ndarray
            and data.shape == self._passed_shape
            and data.dtype == self._dtype
        ):
            return data
        if isinstance(data, torch.Tensor):
            return self._filter_tensor(data, strict, allow_downcast)
        data = self.declared.filter(data, strict=strict, allow_downcast=allow_downcast)
        self._passed_shape = np.shape(data)
        return data

    def filter_inplace(self, data: Value, old: Value, **options: Any) -> Value:
        # PyTensor calls this for keyword arguments.
        return self.filter(data, **options)

    def _filter_tensor(
        self, data: torch.Tensor, strict: bool, allow_downcast: bool | None
    ) -> torch.Tensor:
        if data.layout is not torch.strided or data.is_nested:
            raise TypeError(f"{self.declared} expected a dense tensor. Call .to_dense() first.")
        shape = getattr(self.declared, "shape", ())
        if data.ndim != len(shape):
            raise TypeError(
                f"Wrong number of dimensions: expected {len(shape)}, got {data.ndim} "
                f"with shape {tuple(data.shape)}."
            )
        if any(size not in (None, found) for size, found in zip(shape, data.shape, strict=True)):
            raise TypeError(f"The type's shape is {shape}, and the tensor's {tuple(data.shape)}.")
        dtype = dtypes.TO_TORCH[self._dtype]
        if data.dtype is not dtype and (strict or not (allow_downcast or self._holds(data.dtype))):
            raise TypeError(
                f"{self.declared} cannot take a tensor of {data.dtype}. Cast it to {dtype}"
                + ("." if strict else ", or pass allow_input_downcast=True to function.")
            )
        return _tensors.cast(data, dtype)

    def _holds(self, dtype: torch.dtype) -> bool:
        return dtype in dtypes.TO_NUMPY and np.can_cast(dtypes.TO_NUMPY[dtype], self._dtype)

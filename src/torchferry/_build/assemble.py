"""Builds a tensor with torch ops, so that autograd, transforms and tracers can follow.

This is the Python twin of the C core's filling. Dynamo traces it.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchferry._build.numbers import is_symbol, number_types, symbol_positions
from torchferry._build.options import Options
from torchferry._rules import dtypes
from torchferry._rules.promotion import is_integer

# Makes a CPU tensor from an array, or from a flat list of numbers.
Constant = Callable[[Any, torch.dtype], torch.Tensor]


def torch_constant(data: Any, dtype: torch.dtype) -> torch.Tensor:
    """A constant made without the C core."""
    if isinstance(data, np.ndarray):
        return dtypes.view_as_tensor(data.astype(data.dtype.str, order="C")).to(dtype)
    if is_integer(dtype) and float in number_types(data):
        data = [int(x) for x in data]  # torch refuses some that fit once truncated
    return torch.tensor(data, dtype=dtype, device="cpu")


class Assembly:
    """The elements of the output in order, as few tensors as possible.

    Each run of numbers becomes one constant, and each run of tensors one stack.
    `options` has its dtype and device set.
    """

    def __init__(self, options: Options, constant: Constant) -> None:
        assert options.dtype is not None
        self._options = options
        self._dtype = options.dtype
        self._constant = constant
        self._pieces: list[torch.Tensor] = []
        self._numbers: list[Any] = []
        self._tensors: list[torch.Tensor] = []

    def build(self, data: Any, shape: tuple[int, ...]) -> torch.Tensor:
        """The tensor for simplified `data` of `shape`."""
        if self._options.jagged:
            for row in data:
                self._add(row, (row_length(row), *shape[2:]))
            shape = (sum(row_length(row) for row in data), *shape[2:])
        else:
            self._add(data, shape)
        if self._tensors and not self._pieces and not self._options.jagged:
            return self._stack_all(shape)
        self._end_run()
        if not self._pieces:
            return torch.empty(shape, dtype=self._dtype, device=self._options.device)
        out = self._output(shape, self._pieces)
        flat = [piece.reshape(-1) for piece in self._pieces]
        if out is None:
            return _reshape(torch.cat(flat), shape)
        torch.cat(flat, out=out.view(-1))
        return out

    def _stack_all(self, shape: tuple[int, ...]) -> torch.Tensor:
        out = self._output(shape, self._tensors)
        if out is None:
            return _reshape(torch.stack(self._tensors), shape)
        torch.stack(self._tensors, out=out.view(len(self._tensors), *self._tensors[0].shape))
        return out

    def _output(self, shape: tuple[int, ...], parts: list[torch.Tensor]) -> torch.Tensor | None:
        empty = self._options.empty
        if empty is None or not all(is_plain(part) for part in parts):
            return None
        return empty(shape, dtype=self._dtype, device=self._options.device)

    def _add(self, x: Any, shape: tuple[int, ...]) -> None:
        if isinstance(x, list):
            inner = shape[1:]
            if number_types(x):
                self._add_row(x)
            else:
                for item in x:
                    self._add(item, inner)
            if self._options.pad is not None:
                self._add_padding((shape[0] - len(x)) * math.prod(inner))
        elif isinstance(x, torch.Tensor):
            self._add_tensor(x, shape)
        elif isinstance(x, np.ndarray):
            self._add_tensor(self._constant(x, self._dtype), shape)
        else:
            self._add_row([x])

    def _add_row(self, row: list[Any]) -> None:
        start = 0
        for position in symbol_positions(row):
            self._add_numbers(row[start:position])
            symbol = torch.scalar_tensor(row[position], dtype=self._dtype, device="cpu")
            self._add_tensor(symbol, ())
            start = position + 1
        self._add_numbers(row[start:])

    def _add_numbers(self, numbers: list[Any]) -> None:
        if numbers and self._tensors:
            self._end_run()
        self._numbers.extend(numbers)

    def _add_tensor(self, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
        if self._numbers or (self._tensors and self._ends_stack(shape)):
            self._end_run()
        if tensor.dtype != self._dtype or tensor.device != self._options.device:
            tensor = tensor.to(device=self._options.device, dtype=self._dtype)
        if self._options.pad is not None and shape:
            missing = [(0, full - own) for full, own in zip(shape, tensor.shape, strict=True)]
            widths = [width for pair in missing[::-1] for width in pair]
            if any(is_symbol(width) or width for width in widths):
                tensor = torch.constant_pad_nd(tensor, widths, self._options.pad)
        self._tensors.append(tensor)

    def _ends_stack(self, shape: tuple[int, ...]) -> bool:
        # Tensors at one depth have one shape, so no size, which may be a symbol, is compared.
        return self._options.jagged or self._tensors[0].ndim != len(shape)

    def _add_padding(self, count: int) -> None:
        pad, device = self._options.pad, self._options.device
        if is_symbol(count) or is_symbol(pad):
            self._end_run()
            self._pieces.append(torch.full((count,), pad, dtype=self._dtype, device=device))
        else:
            self._add_numbers([pad] * count)

    def _end_run(self) -> None:
        if self._numbers:
            self._pieces.append(self._constant(self._numbers, self._dtype).to(self._options.device))
        elif self._tensors:
            lone = len(self._tensors) == 1
            self._pieces.append(self._tensors[0] if lone else torch.stack(self._tensors))
        self._numbers, self._tensors = [], []


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether an op on `tensor` can write its result into CPU memory of our choice."""
    return type(tensor) is torch.Tensor and tensor.is_cpu and not tensor.requires_grad


def row_length(row: Any) -> int:
    """len(row), except that a symbolic size stays symbolic."""
    return row.shape[0] if isinstance(row, torch.Tensor) else len(row)


def _reshape(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return tensor if tensor.ndim == len(shape) == 1 else tensor.reshape(shape)

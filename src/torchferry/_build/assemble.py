"""Writes surveyed data with torch ops, so that autograd, transforms and tracers can follow."""

import math
from typing import Any

import torch

from torchferry._build.eager import Eager
from torchferry._build.elements import Constant, number_types
from torchferry._build.survey import Stack
from torchferry._errors import Refusal
from torchferry._rules import casts, dtypes, promotion
from torchferry._rules.options import Options


class Assembly:
    """The elements of the output in order, as few tensors as possible.

    Each run of numbers becomes one constant, and each run of tensors one stack.
    `options` has its dtype and device set. `is_promoted` says that the caller did not ask for
    that dtype, which must then hold each integer exactly.
    """

    def __init__(self, options: Options, steps: Eager, is_promoted: bool = False) -> None:
        assert isinstance(options.dtype, torch.dtype)
        self._options = options
        self._dtype = options.dtype
        self._steps = steps
        self._arrays_must_be_exact = is_promoted and dtypes.number_kind(self._dtype) in ("f", "c")
        # As torch.tensor does, `tensor` rounds single numbers to the default dtype.
        defaults = [promotion.dtype_of_number(c, options.real_dtype()) for c in (float, complex)]
        rounds_numbers = options.real is None and self._dtype in defaults
        self._numbers_must_be_exact = self._arrays_must_be_exact and not rounds_numbers
        self._pieces: list[torch.Tensor] = []
        self._numbers: list[Any] = []
        self._tensors: list[torch.Tensor] = []

    def build(self, data: Any, shape: tuple[int, ...], result: tuple[int, ...]) -> torch.Tensor:
        """The tensor of shape `result` for `data` of `shape`. They differ if it is jagged."""
        if not self._options.jagged or isinstance(data, (Constant, torch.Tensor)):
            self._add(data, shape)
        else:
            self._add_items(data, None, shape[2:])
        if self._tensors and not self._pieces and not self._options.jagged:
            return self._stack_all(result)
        self._end_run()
        if not self._pieces:
            return torch.empty(result, dtype=self._dtype, device=self._options.device)
        out = self._output(result, self._pieces)
        flat = [piece.reshape(-1) for piece in self._pieces]
        if out is None:
            return _reshape(torch.cat(flat), result)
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
        if empty is None or not all(_is_plain(part) for part in parts):
            return None
        return empty(shape, dtype=self._dtype, device=self._options.device)

    def _add(self, x: Any, shape: tuple[int, ...]) -> None:
        if isinstance(x, list):
            if isinstance(x, Stack) and self._suits(x[0], shape[1:]):
                self._add_tensor(x[0], shape[1:])
                self._tensors.extend(x[1:])
            elif number_types(x):
                self._add_row(x)
            else:
                self._add_items(x, shape[1:], ())
            if self._options.pad is not None:
                self._add_copies(self._options.pad, (shape[0] - len(x)) * math.prod(shape[1:]))
        elif isinstance(x, torch.Tensor):
            self._add_tensor(self._promoted(x, self._arrays_must_be_exact), shape)
        elif isinstance(x, Constant):
            self._add_tensor(self._constant(x), shape)
        elif x is None:
            self._add_copies(self._options.fill_value, math.prod(shape))
        else:
            self._check_number(x)
            self._add_row([x])

    def _promoted(self, tensor: torch.Tensor, must_be_exact: bool) -> torch.Tensor:
        if tensor.dtype != self._dtype and self._steps.is_empty(tensor.shape):
            return torch.real(tensor)  # so that it goes into any dtype
        if must_be_exact and promotion.may_round(tensor.dtype, self._dtype):
            return self._steps.promote(tensor, self._dtype, self._options)
        return tensor

    def _constant(self, constant: Constant) -> torch.Tensor:
        if 0 in constant.shape:
            return torch.empty(constant.shape, dtype=self._dtype, device="cpu")
        must_be_exact = (
            self._arrays_must_be_exact if constant.shape else self._numbers_must_be_exact
        )
        if must_be_exact and promotion.may_round(constant.dtype, self._dtype):
            values = constant.array
            if values is None:
                values = constant.write(dtypes.holder(constant.dtype))
            promotion.check_exact(values, self._dtype, self._options.keywords)
        return self._steps.constant(constant, self._dtype, is_kept=False)

    def _add_items(
        self, items: list[Any], shape: tuple[int, ...] | None, inner: tuple[int, ...]
    ) -> None:
        """Add items of `shape` or, if that is None, rows of their own lengths around `inner`."""
        for index, item in enumerate(items):
            try:
                self._add(item, (row_length(item), *inner) if shape is None else shape)
            except Refusal as refusal:
                refusal.inside(index)
                raise

    def _suits(self, tensor: torch.Tensor, shape: tuple[int, ...]) -> bool:
        """Whether `tensor` goes into the output as it is."""
        is_there = tensor.dtype == self._dtype and tensor.device == self._options.device
        return is_there and tensor.shape == shape and not self._options.nan_is_missing

    def _add_row(self, row: list[Any]) -> None:
        symbols = self._steps.symbol_positions(row)
        if not _plainly_fits(row, set(symbols), self._dtype, self._numbers_must_be_exact):
            for index, number in enumerate(row):
                try:
                    self._check_number(number)
                except Refusal as refusal:
                    refusal.inside(index)
                    raise
        start = 0
        for position in symbols:
            self._add_numbers(row[start:position])
            own = promotion.dtype_of_number(type(row[position]), torch.float64)
            symbol = torch.scalar_tensor(row[position], dtype=own, device="cpu")
            self._add_tensor(self._promoted(symbol, self._numbers_must_be_exact), ())
            start = position + 1
        self._add_numbers(row[start:])

    def _check_number(self, number: object) -> None:
        if self._steps.is_symbol(number):
            return
        casts.check_number(number, self._dtype)
        must_be_exact = self._numbers_must_be_exact
        if (
            must_be_exact
            and isinstance(number, int)
            and not promotion.is_exact(number, self._dtype)
        ):
            raise promotion.rounding(number, self._dtype, self._options.keywords)

    def _add_numbers(self, numbers: list[Any]) -> None:
        if numbers and self._tensors:
            self._end_run()
        self._numbers.extend(numbers)

    def _add_tensor(self, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
        if self._numbers or (self._tensors and self._ends_stack(shape)):
            self._end_run()
        tensor = self._steps.move(tensor, self._options)
        if tensor.ndim < len(shape):  # an empty vector, among rows with further axes
            tensor = tensor.reshape(0, *shape[1:])
        if self._options.pad is not None and shape:
            missing = [(0, full - own) for full, own in zip(shape, tensor.shape, strict=True)]
            widths = [width for pair in missing[::-1] for width in pair]
            if self._steps.is_empty(shape):
                tensor = tensor.reshape(shape)  # torch 2.9 cannot pad to an empty shape
            elif any(self._steps.is_symbol(width) or width for width in widths):
                tensor = torch.constant_pad_nd(tensor, widths, self._options.pad)
        self._tensors.append(tensor)

    def _ends_stack(self, shape: tuple[int, ...]) -> bool:
        # Tensors at one depth have one shape, so no size, which may be a symbol, is compared.
        return self._options.jagged or self._tensors[0].ndim != len(shape)

    def _add_copies(self, value: Any, count: int) -> None:
        if self._steps.symbol_positions([value, count]):
            self._end_run()
            device = self._options.device
            self._pieces.append(torch.full((count,), value, dtype=self._dtype, device=device))
        else:
            self._add_numbers([value] * count)

    def _end_run(self) -> None:
        if self._numbers:
            numbers = self._steps.numbers(self._numbers, self._dtype)
            self._pieces.append(numbers.to(self._options.device))
        elif self._tensors:
            lone = len(self._tensors) == 1
            self._pieces.append(self._tensors[0] if lone else torch.stack(self._tensors))
        self._numbers, self._tensors = [], []


def _plainly_fits(row: list[Any], symbols: set[int], dtype: torch.dtype, is_exact: bool) -> bool:
    """A quick yes for most rows of numbers. Dynamo takes a millisecond to follow one call."""
    if complex in number_types(row):
        return False
    is_integer = dtypes.number_kind(dtype) == "i"
    low, high = casts.limits(dtype if is_integer else torch.int64)
    if is_exact:
        low, high = -promotion.exact_limit(dtype), promotion.exact_limit(dtype)
    risky = (int, float) if is_integer else (int,)
    values = [x for i, x in enumerate(row) if type(x) in risky and i not in symbols]
    return not [x for x in values if not low <= x <= high]


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether an op on `tensor` can write its result into CPU memory of our choice."""
    if type(tensor) is not torch.Tensor or torch.func.debug_unwrap(tensor) is not tensor:
        return False
    return tensor.is_cpu and not tensor.requires_grad


def row_length(row: Any) -> int:
    """len(row), except that a symbolic size stays symbolic."""
    return row.shape[0] if isinstance(row, (torch.Tensor, Constant)) else len(row)


def _reshape(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return tensor if tensor.ndim == len(shape) == 1 else tensor.reshape(shape)

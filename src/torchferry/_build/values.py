"""Finds the value that a dtype cannot hold, where torch would wrap it or make garbage."""

import math
from typing import Any

import numpy as np
import torch

from torchferry._build.numbers import NUMBERS, is_symbol, number_types, symbol_positions
from torchferry._compat import modes
from torchferry._errors import Refusal
from torchferry._rules import dtypes
from torchferry._rules.promotion import is_integer

_LARGEST_FLOAT = 2**1024 - 2**970  # the first int that rounds to infinity


def check_values(x: Any, dtype: torch.dtype, seen: set[int]) -> None:
    """Refuse simplified data unless `dtype` holds all its values that can be read."""
    if isinstance(x, list):
        if not torch.compiler.is_dynamo_compiling():
            if id(x) in seen:
                return
            seen.add(id(x))
        if _plainly_fits(x, dtype):
            return
        for index, item in enumerate(x):
            try:
                check_values(item, dtype, seen)
            except Refusal as refusal:
                refusal.inside(index)
                raise
    elif isinstance(x, torch.Tensor):
        _check_tensor(x, dtype)
    elif isinstance(x, np.ndarray):
        _check_array(x, dtype)
    elif type(x) in NUMBERS and not is_symbol(x):
        _check_number(x, dtype)


def check_pad(pad: Any, dtype: torch.dtype) -> None:
    """Refuse a pad value that would not be stored as itself."""
    if pad is None or is_symbol(pad):
        return
    if isinstance(pad, complex) and not dtype.is_complex:
        fits = False
    elif dtype.is_floating_point or dtype.is_complex:
        parts = [pad.real, pad.imag] if isinstance(pad, complex) else [pad]
        fits = not any(torch.finfo(dtype).max < abs(part) < math.inf for part in parts)
    else:
        low, high = (0, 1) if dtype == torch.bool else _limits(dtype)
        fits = low <= pad <= high and pad == int(pad)
    if not fits:
        raise Refusal(
            ValueError,
            f"has dtype {dtype}, which cannot hold pad={pad!r}. "
            "Pass another pad=, or a dtype= that holds it.",
        )


def _plainly_fits(row: list[Any], dtype: torch.dtype) -> bool:
    """A quick yes for most rows of numbers. After a no, each item is looked at."""
    classes = number_types(row)
    if not classes or complex in classes:
        return False
    low, high = _limits(dtype if is_integer(dtype) else torch.int64)
    symbols = set(symbol_positions(row))
    risky = (int, float) if is_integer(dtype) else (int,)
    values = [x for i, x in enumerate(row) if type(x) in risky and i not in symbols]
    return not [x for x in values if not low <= x <= high]


def _limits(dtype: torch.dtype) -> tuple[int, int]:
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def _check_complex(dtype: torch.dtype) -> None:
    if not dtype.is_complex and dtype != torch.bool:
        raise Refusal(
            TypeError,
            f"is complex, and {dtype} would drop its imaginary part. "
            "Pass a complex dtype=, or take the real part first.",
        )


def _check_number(x: Any, dtype: torch.dtype) -> None:
    if isinstance(x, complex):
        _check_complex(dtype)
    elif not is_integer(dtype):
        if isinstance(x, int) and abs(x) >= _LARGEST_FLOAT:
            raise Refusal(OverflowError, "is an int too large for any dtype. Scale it first.")
    elif isinstance(x, float) and not math.isfinite(x):
        raise Refusal(
            ValueError, f"is {x}, which {dtype} cannot hold. Pass a floating-point dtype=."
        )
    elif not _limits(dtype)[0] <= int(x) <= _limits(dtype)[1]:
        found = f"{x}" if abs(x) < 2**200 else f"a number of {int(x).bit_length()} bits"
        wider = "int64" if -(2**63) <= x < 2**63 else "uint64" if 0 <= x < 2**64 else "float64"
        raise Refusal(
            OverflowError, f"is {found}, which {dtype} cannot hold. Pass dtype=torch.{wider}."
        )


def _check_array(array: np.ndarray[Any, Any], dtype: torch.dtype) -> None:
    if array.dtype.kind == "c":
        _check_complex(dtype)
    elif is_integer(dtype):
        dtypes.check_cast(array, dtypes.TO_NUMPY[dtype])


def _check_tensor(tensor: torch.Tensor, dtype: torch.dtype) -> None:
    if tensor.is_complex():
        _check_complex(dtype)
    elif is_integer(dtype) and tensor.dtype != dtype and _is_readable(tensor):
        narrow = tensor.is_floating_point() and tensor.itemsize < 4
        _check_array((tensor.float() if narrow else tensor).numpy(force=True), dtype)


def _is_readable(tensor: torch.Tensor) -> bool:
    if torch.compiler.is_dynamo_compiling() or modes.is_intercepted():
        return False
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta

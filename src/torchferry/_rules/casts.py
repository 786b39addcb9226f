"""Which casts are sound.

A cast may round a float, or cut off its fraction, as in torch. It may not wrap an integer, make
an integer of NaN or infinity, or drop an imaginary part.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch

from torchferry._errors import Refusal
from torchferry._rules import dtypes
from torchferry._rules.dtypes import DType, number_kind

_BEYOND_FLOATS = 2**1024 - 2**970  # the first int that rounds to infinity


def limits_of_cast(source: DType, target: DType) -> tuple[int, int] | None:
    """The range that values must lie in for a cast to be sound, or None if it always is."""
    kind, target_kind = number_kind(source), number_kind(target)
    if kind == "c" and target_kind not in ("c", "b"):
        raise Refusal(
            TypeError,
            f"is {dtypes.name(source)}, and a cast to {dtypes.name(target)} would drop its "
            "imaginary part. Take its real part first, or pass a complex dtype=.",
        )
    if target_kind != "i" or kind == "b":
        return None
    low, high = limits(target)
    if kind == "i" and low <= limits(source)[0] and limits(source)[1] <= high:
        return None
    return low, high


def limits(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer dtype."""
    if isinstance(dtype, torch.dtype):
        return torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return _numpy_limits(dtype)


@functools.lru_cache(maxsize=64)
def _numpy_limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    info = ml_dtypes.iinfo(dtypes.native(dtype))  # type: ignore[no-untyped-call]
    return int(info.min), int(info.max)


def check_number(value: Any, target: DType) -> None:
    """Refuse a number of any class that `target` cannot hold."""
    if isinstance(value, complex):
        limits_of_cast(torch.complex128, target)
    elif number_kind(target) != "i":
        if isinstance(value, int) and abs(value) >= _BEYOND_FLOATS:
            raise Refusal(OverflowError, "is an int too large for any dtype. Scale it first.")
    elif not _is_finite(value):
        raise Refusal(
            ValueError,
            f"is {value}, which {dtypes.name(target)} cannot hold. Pass a floating-point dtype=.",
        )
    elif not _is_within(value, limits(target)):
        low, high = limits(target)
        bits = int(value).bit_length()
        wider = "int64" if bits < 64 else "uint64" if bits == 64 and value > 0 else "float64"
        raise Refusal(
            OverflowError,
            f"is {value if bits < 200 else f'a number of {bits} bits'}, which is outside the range "
            f"of {dtypes.name(target)} ({low} to {high}). Pass a wider dtype=, for example "
            f"dtype=torch.{wider}.",
        )


def check_array(
    values: np.ndarray, target: DType, place: Callable[[int], Sequence[int]] | None = None
) -> None:
    """Refuse an array with a value that `target` cannot hold, by the index of the first one.

    Where `values` is a part of something larger, `place` turns a flat position in `values` into
    that index.
    """
    bounds = limits_of_cast(values.dtype, target)
    if bounds is None or values.size == 0 or _all_within(values, bounds):
        return
    start, stop = 0, values.size
    while stop - start > 1:  # in steps, so that no temporary has the size of the input
        middle = start + min((stop - start) // 2, 1 << 16)
        if _all_within(values.flat[start:middle], bounds):
            start = middle
        else:
            stop = middle
    try:
        check_number(values.item(start), target)
    except Refusal as refusal:
        index = place(start) if place else np.unravel_index(start, values.shape)
        refusal.inside(*map(int, index))
        raise


def _all_within(values: np.ndarray, bounds: tuple[int, int]) -> bool:
    if values.dtype.kind == "O":
        extremes = list(values.flat)  # min and max pass over a NaN among objects
    else:
        with np.errstate(invalid="ignore"):
            extremes = [values.min().item(), values.max().item()]
    return all(_is_finite(value) and _is_within(value, bounds) for value in extremes)


def _is_finite(value: Any) -> bool:
    return isinstance(value, int) or math.isfinite(value)


def _is_within(value: Any, bounds: tuple[int, int]) -> bool:
    return bounds[0] <= int(value) <= bounds[1]

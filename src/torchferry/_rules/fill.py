"""Which values may stand in for missing elements and for padding.

Data may be truncated or overflow to infinity on request. Such a value never may, since code
finds it again by comparing.
"""

import cmath
import functools
import numbers
from typing import Any

import numpy as np
import torch

from torchferry._errors import Refusal, a_type
from torchferry._rules import casts, dtypes
from torchferry._rules.dtypes import DType

Number = bool | int | float | complex


class NoneError(ValueError, TypeError):
    """None among numbers: a ValueError as for any missing value, a TypeError as in torch.tensor."""


class MissingValues(Refusal):
    """The refusal of missing values, for callers that have a remedy of their own."""


def as_number(function: str, argument: str, value: Any) -> Number:
    """The `argument` of `function` as a Python number."""
    if isinstance(value, (np.generic, np.ndarray, torch.Tensor)) and value.ndim == 0:
        value = (value if isinstance(value, torch.Tensor) else dtypes.canonical(value)).item()
    if isinstance(value, (int, float, complex)):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if value % 1 == 0 else float(value)  # type: ignore[call-overload]
    raise TypeError(
        f"{function}: {argument} must be a number, such as {argument}=0, not {a_type(value)}."
    )


def holds(dtype: DType, value: object) -> bool:
    """Whether `dtype` stores `value` as itself, but for the rounding of a float."""
    if not isinstance(value, (int, float, complex)):
        return False
    return _holds(dtypes.holder(dtype) if isinstance(dtype, torch.dtype) else dtype, value)


@functools.lru_cache(maxsize=256, typed=True)
def _holds(dtype: np.dtype[Any], value: Number) -> bool:
    kind = dtypes.number_kind(dtype)
    if not kind or isinstance(value, complex):
        if kind not in ("", "c"):
            return False
    elif kind in "bi":
        low, high = (0, 1) if kind == "b" else casts.limits(dtype)
        return low <= value <= high and value == int(value)
    try:
        given = complex(value)
    except OverflowError:
        return False
    with np.errstate(all="ignore"):
        kept = complex(np.array(given if kind == "c" else given.real).astype(dtype).item())
    # Rounding to float8 changes a value by up to an eighth.
    return cmath.isnan(kept) if cmath.isnan(given) else cmath.isclose(kept, given, rel_tol=1 / 8)


def check(argument: str, value: object, dtype: DType) -> None:
    """Refuse `value`, given as ``pad=`` or ``fill_value=``, unless `dtype` holds it."""
    if not holds(dtype, value):
        raise misfit(argument, value, dtype)


def misfit(argument: str, value: object, dtype: DType) -> Refusal:
    """The refusal of a `value` that `dtype` does not hold."""
    need = "is to be padded" if argument == "pad" else "has missing values"
    return Refusal(
        ValueError,
        f"{need}, and {dtypes.name(dtype)} cannot hold {argument}={value!r}. "
        f'Pass another {argument}=, or a dtype= that holds it, such as dtype="float64".',
    )


def missing_values(count: int, first: tuple[int, ...], dtype: DType, can_fill: bool) -> Refusal:
    """The refusal of missing values. `can_fill` says whether the function has ``fill_value=``."""
    found = f"has {count} missing value{'s' * (count != 1)}"
    if first:
        found += f" (first at row {first[0]})" if len(first) == 1 else f" (first at index {first})"
    example = 'float("nan")' if dtypes.number_kind(dtype) in ("f", "c") else "0"
    remedy = (
        f"a tensor cannot hold them. Pass fill_value=, for example fill_value={example}."
        if can_fill
        else "an array cannot hold them. Fill them first, or use to_torch and its fill_value=."
    )
    return MissingValues(ValueError, f"{found}, and {remedy}")

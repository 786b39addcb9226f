"""The dtypes that torch and NumPy share, which casts are sound, and views across the two."""

import functools
import importlib
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from torchferry._errors import Refusal

_BUILT_IN = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "
    "float16 float32 float64 complex64 complex128"
)
# NumPy has these through ml_dtypes, whose older versions lack complex32.
_EXTENDED = (
    "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu complex32"
)
_BY_NAME: dict[str, torch.dtype] = {
    name: getattr(torch, name) for name in f"{_BUILT_IN} {_EXTENDED}".split()
}
# The integer type of each width, as which the bits of any other type can cross.
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Torch's own bridge refuses the ml_dtypes types.
_CARRIERS = {_BY_NAME[name]: BITS[_BY_NAME[name].itemsize] for name in _EXTENDED.split()}

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class _Table(dict[_Key, _Value]):
    """A table that gains the ml_dtypes types when first asked for one: that import is slow."""

    def __missing__(self, key: _Key) -> _Value:
        if key not in self:
            raise KeyError(key)
        return self[key]

    def __contains__(self, key: object) -> bool:
        if dict.__contains__(self, key):
            return True
        if key in _CARRIERS or _is_extended(key):
            load_extended()
        return dict.__contains__(self, key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


TO_NUMPY: dict[torch.dtype, np.dtype[Any]] = _Table(
    {_BY_NAME[name]: np.dtype(name) for name in _BUILT_IN.split()}
)
TO_TORCH: dict[np.dtype[Any], torch.dtype] = _Table({v: k for k, v in TO_NUMPY.items()})


@functools.cache
def load_extended() -> None:
    """Complete the two tables. Only code that iterates over them has to call this."""
    ml_dtypes = importlib.import_module("ml_dtypes")
    for name in _EXTENDED.split():
        if hasattr(ml_dtypes, name):
            dtype = np.dtype(getattr(ml_dtypes, name))
            TO_TORCH[dtype] = _BY_NAME[name]
            TO_NUMPY[_BY_NAME[name]] = dtype


def _is_extended(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.type.__module__.startswith("ml_dtypes")


def numpy_dtype(spec: Any) -> np.dtype[Any] | None:
    """The NumPy dtype that a torch dtype, a NumPy dtype or a name stands for, if any."""
    if isinstance(spec, str):
        spec = _BY_NAME.get(spec.removeprefix("torch."), spec)
    try:
        if isinstance(spec, torch.dtype):
            return TO_NUMPY[spec]
        return None if spec is None else np.dtype(spec)  # NumPy reads None as float64
    except (KeyError, SyntaxError, TypeError, ValueError):
        return None


def torch_dtype(spec: Any) -> torch.dtype:
    """The torch dtype that a torch dtype, a NumPy dtype or a name stands for."""
    if isinstance(spec, torch.dtype):
        return spec
    if isinstance(spec, str) and spec in _BY_NAME:
        return _BY_NAME[spec]
    dtype = numpy_dtype(spec)
    if dtype is None or native(dtype) not in TO_TORCH:
        raise TypeError(f"dtype={spec!r} is not a dtype that a tensor can have.")
    return TO_TORCH[native(dtype)]


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """`dtype` in the byte order of this machine."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def view_as_tensor(array: np.ndarray) -> torch.Tensor:
    """A tensor on the memory of a writable array whose layout torch can hold."""
    dtype = TO_TORCH[array.dtype]
    carrier = _CARRIERS.get(dtype)
    if carrier is None:
        # NumPy has two names for a 64-bit unsigned integer, and torch knows one of them.
        return torch.from_numpy(array.view(np.uint64) if dtype is torch.uint64 else array)
    return torch.from_numpy(array.view(TO_NUMPY[carrier])).view(dtype)


def view_as_array(tensor: torch.Tensor) -> np.ndarray:
    """An array on the memory of a plain, dense, detached CPU tensor."""
    carrier = _CARRIERS.get(tensor.dtype)
    if carrier is None:
        return tensor.numpy()
    return tensor.view(carrier).numpy().view(TO_NUMPY[tensor.dtype])


@functools.lru_cache(maxsize=256)
def number_kind(dtype: np.dtype[Any]) -> str:
    """``"b"``, ``"i"``, ``"f"`` or ``"c"`` for a dtype of numbers, and ``""`` for any other."""
    if _is_extended(dtype):  # their `kind` tells nothing
        return "i" if "int" in dtype.name else "c" if "complex" in dtype.name else "f"
    return "i" if dtype.kind == "u" else dtype.kind if dtype.kind in "bifc" else ""


@functools.lru_cache(maxsize=1024)
def limits_of_cast(source: np.dtype[Any], target: np.dtype[Any]) -> tuple[int, int] | None:
    """The range that values must lie in for a cast to be sound, or None if it always is.

    A cast from complex to real never is, and is refused.
    """
    if number_kind(source) == "c" and number_kind(target) != "c":
        raise Refusal(
            TypeError,
            f"is {source.name}, and a cast to {target.name} would drop its imaginary part. "
            "Take its real part first, or pass a complex dtype=.",
        )
    if number_kind(target) != "i" or number_kind(source) == "b":
        return None
    low, high = _limits(target)
    if number_kind(source) == "i" and all(low <= limit <= high for limit in _limits(source)):
        return None
    return low, high


def _limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    info = (sys.modules["ml_dtypes"] if _is_extended(dtype) else np).iinfo(dtype)
    return int(info.min), int(info.max)


def check_cast(
    values: np.ndarray,
    target: np.dtype[Any],
    place: Callable[[int], Sequence[int]] | None = None,
) -> None:
    """Refuse a cast that would wrap, make an integer of NaN or drop an imaginary part.

    A float may lose its fraction or its precision, as in torch. The Refusal has
    the index of the first bad value. Where `values` is a part of something larger,
    `place` turns a flat position in `values` into that index.
    """
    limits = limits_of_cast(values.dtype, target)
    if limits is None or values.size == 0 or _all_within(values, limits):
        return
    start, stop = 0, values.size
    while stop - start > 1:  # in steps, so that no temporary has the size of the input
        middle = start + min((stop - start) // 2, 1 << 16)
        if _all_within(values.flat[start:middle], limits):
            start = middle
        else:
            stop = middle
    index = place(start) if place else np.unravel_index(start, values.shape)
    raise _misfit(values.flat[start], target, limits).inside(*map(int, index))


def _all_within(values: np.ndarray, limits: tuple[int, int]) -> bool:
    if values.dtype.kind == "O":
        extremes = list(values.flat)  # min and max pass over a NaN among objects
    else:
        with np.errstate(invalid="ignore"):
            extremes = [values.min().item(), values.max().item()]
    return all(_is_finite(v) and limits[0] <= int(v) <= limits[1] for v in extremes)


def _is_finite(value: Any) -> bool:
    return isinstance(value, int) or math.isfinite(value)


def _misfit(value: Any, target: np.dtype[Any], limits: tuple[int, int]) -> Refusal:
    if not _is_finite(value):
        return Refusal(
            ValueError,
            f"is {value}, which {target.name} cannot hold. Pass a floating-point dtype=.",
        )
    return Refusal(
        OverflowError,
        f"is {value}, which is outside the range of {target.name} ({limits[0]} to {limits[1]}). "
        "Pass a wider dtype=.",
    )

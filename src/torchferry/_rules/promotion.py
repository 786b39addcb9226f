"""The dtype of a tensor whose elements have several.

An empty row has no say in it, unless all rows are empty. It may not round an integer.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from torchferry._errors import Refusal
from torchferry._rules import casts
from torchferry._rules.dtypes import TO_TORCH, WIDE_UNSIGNED, DType, name, native, number_kind

_SIGNED_HOLDER = {torch.uint16: torch.int32, torch.uint32: torch.int64}


def promote(a: torch.dtype, b: torch.dtype) -> torch.dtype | None:
    """torch's promotion, extended where that refuses a pair that one dtype does hold."""
    if a == b:
        return a
    if a.itemsize == b.itemsize == 1 and (a.is_floating_point or b.is_floating_point):
        return torch.float32
    a, b = _widen_float8(a), _widen_float8(b)
    if b in WIDE_UNSIGNED:
        a, b = b, a
    if a not in WIDE_UNSIGNED:
        return torch.promote_types(a, b)
    if b.is_floating_point or b.is_complex:
        return b
    if b in (torch.bool, torch.uint8, *WIDE_UNSIGNED):
        return a if a.itemsize > b.itemsize else b
    return torch.promote_types(_SIGNED_HOLDER[a], b) if a in _SIGNED_HOLDER else None


def _widen_float8(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize == 1 else dtype


def common_dtype(dtypes: Sequence[torch.dtype], otherwise: torch.dtype) -> torch.dtype:
    """The promotion of all `dtypes`, or `otherwise` if there are none."""
    # Inexact types go first: with one of them, uint64 and int64 need not agree.
    inexact = [dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    ordered = [*inexact, *dtypes]
    common = ordered[0] if ordered else otherwise
    for dtype in ordered:
        promoted = promote(common, dtype)
        if promoted is None:
            raise Refusal(
                TypeError,
                f"mixes {common} and {dtype}, and no integer dtype holds both. "
                "Pass dtype=, for example dtype=torch.uint64.",
            )
        common = promoted
    return common


def common_column_dtype(columns: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    """NumPy's promotion, as in ``DataFrame.to_numpy``. Torch's would put int64 ids in float32.

    It may still round 64-bit integers, which `first_rounded` finds.
    """
    distinct = set(columns)
    try:
        return native(np.result_type(*distinct))
    except TypeError:  # such as bfloat16 with float16
        is_complex = any(number_kind(dtype) == "c" for dtype in distinct)
        return np.dtype(np.complex128 if is_complex else np.float64)


def may_round(source: DType, target: DType) -> bool:
    """Whether promotion to `target` would round some integer of dtype `source`."""
    if number_kind(source) != "i" or number_kind(target) not in ("f", "c"):
        return False
    return casts.limits(source)[1] > exact_limit(target)


def exact_limit(dtype: DType) -> int:
    """The size up to which a dtype of floats or complex numbers holds every integer."""
    return int(2 / float(_finfo(dtype).eps))


def _finfo(dtype: DType) -> Any:
    own: Any = dtype if isinstance(dtype, torch.dtype) else TO_TORCH.get(dtype, dtype)
    return torch.finfo(own) if isinstance(own, torch.dtype) else np.finfo(own)


def is_exact(value: int, dtype: DType) -> bool:
    """Whether a dtype of floats or complex numbers holds the integer `value`."""
    size, limit = abs(value), exact_limit(dtype)
    return size <= limit or (size <= _finfo(dtype).max and size // (size & -size) < limit)


def first_rounded(values: np.ndarray, dtype: DType) -> int | None:
    """The flat position of the first integer that promotion to `dtype` would round, if any.

    `values` has any dtype of numbers, or holds Python ints.
    """
    source = np.dtype(np.int64) if values.dtype.kind == "O" else values.dtype
    if not may_round(source, dtype) or values.size == 0:
        return None
    if max(-int(values.min()), int(values.max())) <= exact_limit(dtype):
        return None
    integers = enumerate(map(int, values.flat))
    return next((i for i, v in integers if v.bit_length() > 64 or not is_exact(v, dtype)), None)


def check_exact(values: np.ndarray, dtype: DType, keywords: Sequence[str] = ()) -> None:
    """Refuse integers that promotion to `dtype` would round, by the index of the first."""
    if (position := first_rounded(values, dtype)) is not None:
        index = map(int, np.unravel_index(position, values.shape))
        raise rounding(int(values.flat[position]), dtype, keywords).inside(*index)


def rounding(value: int, dtype: DType, keywords: Sequence[str]) -> Refusal:
    """The refusal of an integer that promotion would round, by a function with `keywords`."""
    return Refusal(
        ValueError,
        f"is {value}, which {name(dtype)}, the common dtype of the items, would round. "
        f"Give them one dtype first{', or pass dtype=' if 'dtype' in keywords else ''}.",
    )


def dtype_of_number(cls: type, real: torch.dtype) -> torch.dtype:
    """The dtype of a Python number or a symbol of class `cls`, where a float stands for `real`."""
    if cls is bool or cls is torch.SymBool:
        return torch.bool
    if issubclass(cls, int) or cls is torch.SymInt:
        return torch.int64
    if not issubclass(cls, complex):
        return real
    return torch.complex128 if real == torch.float64 else torch.complex64


def kind_rank(dtype: DType) -> int:
    """0 for bool, 1 for integers, 2 for floats, 3 for complex numbers and 4 for anything else."""
    return ["b", "i", "f", "c", ""].index(number_kind(dtype))


def dtype_of_operands(arrays: Sequence[torch.dtype], numbers: Sequence[torch.dtype]) -> torch.dtype:
    """The dtype of a function of `arrays` and `numbers`. As in torch, a number has only a kind.

    Unlike torch.result_type this ignores the number of dimensions, which vmap changes.
    """
    rank = max(map(kind_rank, numbers), default=0)
    if rank > max(map(kind_rank, arrays), default=0):
        has_floats = any(dtype.is_floating_point for dtype in arrays)
        real = torch.float32 if has_floats else torch.get_default_dtype()
        arrays = [*arrays, dtype_of_number((int, float, complex)[rank - 1], real)]
    return common_dtype(arrays, torch.bool)

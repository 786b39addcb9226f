"""The dtype of a tensor whose elements have several."""

from collections.abc import Sequence

import torch

from torchferry._errors import Refusal

# torch.promote_types refuses these beside any other integer type.
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_SIGNED_HOLDER = {torch.uint16: torch.int32, torch.uint32: torch.int64}


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def promote(a: torch.dtype, b: torch.dtype) -> torch.dtype | None:
    """torch's promotion, extended where that refuses a pair that one dtype does hold."""
    if a == b:
        return a
    if a.itemsize == b.itemsize == 1 and (a.is_floating_point or b.is_floating_point):
        return torch.float32
    a, b = _widen_float8(a), _widen_float8(b)
    if b in _WIDE_UNSIGNED:
        a, b = b, a
    if a not in _WIDE_UNSIGNED:
        return torch.promote_types(a, b)
    if b.is_floating_point or b.is_complex:
        return b
    if b in (torch.bool, torch.uint8, *_WIDE_UNSIGNED):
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

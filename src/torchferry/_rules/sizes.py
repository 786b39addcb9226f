"""Refuses an output that is too large, before any work is spent on it."""

import math
from collections.abc import Sequence

from torchferry._errors import Refusal
from torchferry._native import core as native


def fits_in_memory(nbytes: int) -> bool:
    """Whether this process could allocate and fill `nbytes`. The system may grant more."""
    return nbytes < 2**62 and native.can_allocate(nbytes)


def check_size(shape: Sequence[int], itemsize: int) -> None:
    """Refuse `shape` unless this process could allocate it. Symbolic sizes pass."""
    for length in shape:
        if type(length) is not int:
            return
    count = math.prod(shape)
    # Even a tensor with no elements needs strides, which torch keeps in 64 bits.
    reach = count or math.prod(length for length in shape if length)
    if reach >= 2**62 or not fits_in_memory(count * itemsize):
        raise Refusal(
            MemoryError,
            f"has shape {tuple(shape)}, and its {count * itemsize:,} bytes are too large to "
            "allocate. Convert a part of it at a time.",
        )

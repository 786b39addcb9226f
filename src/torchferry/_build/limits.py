"""Refuses an output that is too large, before any work is spent on it."""

import math
from collections.abc import Sequence

import torch

from torchferry._errors import Refusal
from torchferry._native import core as native


def check_size(shape: Sequence[int], itemsize: int) -> None:
    """Refuse `shape` unless this process could allocate it."""
    if torch.compiler.is_dynamo_compiling() or not all(type(n) is int for n in shape):
        return
    size = math.prod(shape) * itemsize
    # Even a tensor with no elements needs strides, which torch keeps in 64 bits.
    if math.prod(n for n in shape if n) >= 2**62 or not native.can_allocate(size):
        raise Refusal(
            MemoryError,
            f"describes a tensor of shape {tuple(shape)} ({size:,} bytes), which is too large "
            "to allocate. Build it in parts.",
        )

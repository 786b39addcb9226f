"""Share read-only memory with torch, copy on write.

There are two mechanisms. `file_map` has the kernel copy single pages of a mapped
file. `write_hook` has torch copy a whole storage, and serves any memory.
"""

import numpy as np
import torch

from torchferry._memory import file_map, loans, write_hook
from torchferry._memory.loans import ACTIVE, shared_view
from torchferry._memory.support import Unavailable
from torchferry._rules import dtypes

__all__ = ["ACTIVE", "mechanisms", "share", "shared_view", "worth_sharing"]

# Up to this size a copy is as cheap as any wrapper.
_SMALL = 64 << 10
# Below this size the hook's whole copy is cheaper than a new mapping and its page faults.
_WORTH_MAPPING = 1 << 20
# The hook copies the gaps between elements too. It may copy this many times the data.
_MAX_SPREAD = 16


def share(array: np.ndarray) -> torch.Tensor | str:
    """A writable tensor that shares a read-only array, or the reason why there is none.

    The dtype, alignment and strides of `array` must be ones that torch can hold.
    """
    if array.size == 0:
        return dtypes.view_as_tensor(array.copy())
    span = loans.span_of(array)
    order = [write_hook, file_map]
    if span.size >= _WORTH_MAPPING and file_map.is_stored_file(array, span):
        order.reverse()
    reasons = []
    for mechanism in order:
        try:
            tensor: torch.Tensor = mechanism.share(array, span)
            return tensor
        except Unavailable as error:
            reasons.append(f"{mechanism.NAME}: {error}")
    return f"no copy-on-write mechanism can share it ({'; '.join(reasons)})"


def worth_sharing(array: np.ndarray) -> bool:
    """Whether sharing a read-only array serves its user better than a copy."""
    if array.nbytes <= _SMALL:
        return False
    if array.flags.forc:
        return True
    # Where elements share an address, torch refuses a write or applies it to them all.
    if _may_overlap(array):
        return False
    span = loans.span_of(array)
    return span.size <= _MAX_SPREAD * array.nbytes or file_map.is_stored_file(array, span)


def _may_overlap(array: np.ndarray) -> bool:
    covered = array.itemsize
    for stride, length in sorted(zip(array.strides, array.shape, strict=True)):
        if length > 1 and stride < covered:
            return True
        covered += (length - 1) * stride
    return False


def mechanisms() -> dict[str, str | None]:
    """For each mechanism, the reason why it is inactive, or None if it is active."""
    reasons: dict[str, str | None] = {}
    for mechanism in (file_map, write_hook):
        try:
            mechanism.check()
            reasons[mechanism.NAME] = None
        except Unavailable as error:
            reasons[mechanism.NAME] = str(error)
    return reasons

"""Whether an array is worth sharing with torch, and by which mechanism."""

from collections.abc import Callable

import numpy as np
import torch

from torchferry._memory import sources
from torchferry._memory.linux import Unavailable
from torchferry._memory.readonly import file_map, leases, spawning, write_hook
from torchferry._memory.sources import check_source
from torchferry._rules import dtypes

# Up to this size a copy is as cheap as any wrapper.
_SMALL = 64 << 10
# The hook copies the gaps between elements too. It may copy this many times the data.
_MAX_SPREAD = 16
# Building the hook takes seconds. It pays for one array of the first size, or once arrays of
# the second size in all have been copied for lack of it.
_WORTH_BUILDING, _WORTH_BUILDING_IN_ALL = 64_000_000, 1_000_000_000
_copied_without_hook = 0


def share(array: np.ndarray, *, optional: bool = False) -> torch.Tensor | str:
    """A writable tensor that shares a read-only array, or the reason why there is none.

    The dtype, alignment and strides of `array` must be ones that torch can hold. `optional`
    says that the caller will copy instead, so the hook is built only where that pays.
    """
    global _copied_without_hook
    if array.size == 0:
        return dtypes.view_as_tensor(array.copy())
    check_source(array)
    total = _copied_without_hook + array.nbytes
    build = not optional or array.nbytes >= _WORTH_BUILDING or total >= _WORTH_BUILDING_IN_ALL
    could_be_lost = leases.could_be_lost(array)
    hooks = [lambda: write_hook.load(build=False), *([write_hook.load] if build else [])]
    attempts: list[tuple[str, Callable[[], torch.Tensor]]] = [
        (write_hook.NAME, lambda load=load: load().share(array)) for load in hooks
    ]
    # Only a mapping of our own can have a lease, so the hook would leave such a file unprotected.
    if could_be_lost and optional and leases.can_spare(array.nbytes):
        attempts.clear()
    mapped = file_map.NAME, lambda: file_map.share(array, may_copy=optional)
    attempts.insert(0 if could_be_lost or file_map.is_stored_file(array) else 1, mapped)
    reasons = {}
    for name, attempt in attempts:
        try:
            return attempt()
        except Unavailable as error:
            reasons[name] = str(error)
    if not could_be_lost:
        _copied_without_hook = total
    listed = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
    return f"no copy-on-write mechanism can share it ({listed})"


def share_writable(array: np.ndarray, *, optional: bool = False) -> torch.Tensor | str:
    """A tensor on a writable array that torch can hold, or the reason why it is better copied.

    A map under it stays open and shared. `optional` says that the caller would copy.
    """
    kept = sources.keep_mapped(array)
    if kept is array:
        return dtypes.view_as_tensor(array)
    try:
        return spawning.marked(dtypes.view_as_tensor(leases.protect_array(kept, may_copy=optional)))
    except Unavailable as error:
        return str(error)


def worth_sharing(array: np.ndarray) -> bool:
    """Whether sharing a read-only array serves its user better than a copy."""
    if array.nbytes <= _SMALL:
        return False
    if array.flags.forc:
        return True
    # Where elements share an address, torch refuses a write or applies it to them all.
    if _may_overlap(array):
        return False
    is_dense = sources.span_of(array).size <= _MAX_SPREAD * array.nbytes
    return is_dense or file_map.is_stored_file(array)


def _may_overlap(array: np.ndarray) -> bool:
    covered = array.itemsize
    for stride, length in sorted(zip(array.strides, array.shape, strict=True)):
        if length > 1 and stride < covered:
            return True
        covered += (length - 1) * stride
    return False

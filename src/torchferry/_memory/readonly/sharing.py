"""Whether an array is worth sharing with torch, and by which mechanism."""

import functools
from collections.abc import Callable

import numpy as np
import torch

from torchferry._memory import sources
from torchferry._memory.readonly import file_map, leases, spawning, write_hook
from torchferry._memory.sources import check_source
from torchferry._memory.switches import Unavailable
from torchferry._memory.system import IS_WINDOWS, room
from torchferry._rules import dtypes

# Up to this size a copy is as cheap as any wrapper.
_SMALL = 64 << 10
# The hook copies the gaps between elements too. It may copy this many times the data.
_MAX_SPREAD = 16

_Attempt = tuple[str, Callable[[np.ndarray], torch.Tensor]]


def share(array: np.ndarray, *, optional: bool = False) -> torch.Tensor | str:
    """A writable tensor that shares a read-only array, or the reason why there is none.

    The dtype, alignment and strides of `array` must be ones that torch can hold. `optional`
    says that the caller will copy instead.
    """
    if array.size == 0:
        return dtypes.view_as_tensor(array.copy())
    check_source(array)
    reasons = {}
    for name, attempt in _attempts(array, optional):
        try:
            return attempt(array)
        except Unavailable as error:
            reasons[name] = str(error)
    listed = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
    return f"no copy-on-write mechanism can share it ({listed})"


def _attempts(array: np.ndarray, optional: bool) -> list[_Attempt]:
    """The mechanisms that may share `array`, best first."""
    by_map = file_map.NAME, functools.partial(file_map.share, may_copy=optional)
    could_be_lost = leases.could_be_lost(array)
    if not (could_be_lost or file_map.is_stored_file(array)):
        return [(write_hook.NAME, write_hook.share), by_map]
    by_hook: _Attempt = write_hook.NAME, lambda array: spawning.marked(write_hook.share(array))
    # Only a mapping of our own can be protected, so the hook would leave such a file exposed.
    if could_be_lost and optional and room.can_spare(array.nbytes):
        return [by_map]
    # Windows refuses to save over a file while it is mapped. The hook lets go of the file at
    # the first write, so a tensor can be loaded, edited and saved as on other systems.
    if IS_WINDOWS and optional and _is_dense(array) and room.can_spare(array.nbytes):
        return [by_hook, by_map]
    return [by_map, by_hook]


def share_writable(array: np.ndarray, *, optional: bool = False) -> torch.Tensor | str:
    """A tensor on a writable array that torch can hold, or the reason why it is better copied.

    A map under it stays open and shared. `optional` says that the caller would copy.
    """
    kept = sources.keep_mapped(array)
    if kept is array:
        return dtypes.view_as_tensor(array)
    may_be_shared = not sources.is_in_copied_file(array)
    try:
        protected = leases.protect_array(kept, may_copy=optional, may_be_shared=may_be_shared)
    except Unavailable as error:
        return str(error)
    return spawning.marked(dtypes.view_as_tensor(protected), writes_in_place=True)


def worth_sharing(array: np.ndarray) -> bool:
    """Whether sharing a read-only array serves its user better than a copy."""
    if array.nbytes <= _SMALL:
        return False
    if array.flags.forc:
        return True
    # Where elements share an address, torch refuses a write or applies it to them all.
    if _may_overlap(array):
        return False
    return _is_dense(array) or file_map.is_stored_file(array)


def _is_dense(array: np.ndarray) -> bool:
    return sources.span_of(array).size <= _MAX_SPREAD * array.nbytes


def _may_overlap(array: np.ndarray) -> bool:
    covered = array.itemsize
    for stride, length in sorted(zip(array.strides, array.shape, strict=True)):
        if length > 1 and stride < covered:
            return True
        covered += (length - 1) * stride
    return False

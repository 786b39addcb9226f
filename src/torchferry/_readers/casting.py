"""Copying numbers from one array into another, by whichever library does it best."""

import multiprocessing
import os

import numpy as np
import torch

from torchferry._readers.model import BLOCK, tiles
from torchferry._rules import dtypes, sharing, transforms

_IMPORTED_IN = os.getpid()


def cast_into(out: np.ndarray, values: np.ndarray) -> None:
    """``out[...] = values``, with no warning. A float that is too large becomes inf."""
    if out.size > 4 * BLOCK and _threads_are_safe() and _copied_by_torch(out, values):
        return
    if values.dtype == out.dtype:
        out[...] = values
    elif out.itemsize <= 2 and dtypes.number_kind(out.dtype) == "f":
        _round_as_torch(out, values)
    else:
        _assign(out, values)


def _assign(out: np.ndarray, values: np.ndarray) -> None:
    with np.errstate(all="ignore"):
        out[...] = values


def _threads_are_safe() -> bool:
    """Whether torch can use its thread pool, which hangs in a process that was forked."""
    is_child = os.getpid() != _IMPORTED_IN or multiprocessing.parent_process() is not None
    return not is_child or torch.get_num_threads() == 1


def _copied_by_torch(out: np.ndarray, values: np.ndarray) -> bool:
    if values.dtype not in dtypes.TO_TORCH or out.dtype not in dtypes.TO_TORCH:
        return False
    view = sharing.holdable(values)
    if isinstance(view, str):
        return False
    with transforms.suspended():
        dtypes.view_as_tensor(out).copy_(sharing.borrow(view))
    return True


def _round_as_torch(out: np.ndarray, values: np.ndarray) -> None:
    """NumPy and ml_dtypes round and overflow differently in the narrow float types."""
    dtype = dtypes.native(values.dtype)
    for tile in tiles(values.shape):
        part = values[tile]
        if not _copied_by_torch(out[tile], part):
            staged = np.empty(part.shape, dtype if dtype in dtypes.TO_TORCH else np.float64)
            _assign(staged, part)
            if not _copied_by_torch(out[tile], staged):
                _assign(out[tile], staged)

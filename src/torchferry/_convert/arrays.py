"""From dense elements to an array or a tensor, on the same memory where that is safe."""

from typing import Any

import numpy as np
import torch

from torchferry import _memory
from torchferry._convert import write
from torchferry._readers.source import Dense
from torchferry._rules import dtypes, sharing
from torchferry._rules.options import CPU, Options


def as_array(source: Dense, dtype: np.dtype[Any], options: Options) -> np.ndarray:
    """An array of `dtype` for `source`. With the dtype of `source`, it need not hold numbers."""
    if source.reason:
        options.allow_copy(source.reason)
    options.allow_cast(source.dtype, dtype)
    if source.array is None or source.dtype != dtype:
        return write.dense(source, dtype, options)
    return source.array.copy(order="K") if options.copy and not source.reason else source.array


def as_tensor(source: Dense, dtype: np.dtype[Any], options: Options) -> torch.Tensor:
    """A CPU tensor of `dtype` for numbers.

    If ``options.device`` is not the CPU, only the transfer will read the result, so it shares
    what it can without regard to writes.
    """
    if source.reason:
        options.allow_copy(source.reason)
        options = options.copied()
    if source.array is None:
        return dtypes.view_as_tensor(write.dense(source, dtype, options))
    return array_to_tensor(source.array, dtype, options)


def array_to_tensor(array: np.ndarray, dtype: np.dtype[Any], options: Options) -> torch.Tensor:
    """As `as_tensor`, for an array that belongs to the input."""
    if array.dtype != dtype and dtypes.native(array.dtype) != dtype:
        options.allow_cast(array.dtype, dtype)
    elif _may_share(array, options):
        shared = _share(array, options)
        if not isinstance(shared, str):
            return shared
        options.allow_copy(shared)
    return dtypes.view_as_tensor(write.copy_array(array, dtype))


def _may_share(array: np.ndarray, options: Options) -> bool:
    if options.copy is False or _only_in_transit(options):
        return True
    return not options.copy and (sharing.is_writable(array) or _memory.worth_sharing(array))


def _only_in_transit(options: Options) -> bool:
    return options.device is not None and options.device is not CPU


def _share(array: np.ndarray, options: Options) -> torch.Tensor | str:
    view = sharing.holdable(array)
    if isinstance(view, str):
        return view
    if sharing.is_writable(view):
        return _memory.share_writable(view, optional=options.copy is not False)
    if _only_in_transit(options):
        return sharing.borrow(view)
    shared = _memory.share(sharing.read_only(view), optional=options.copy is not False)
    return f"is read-only, and {shared}" if isinstance(shared, str) else shared

"""Arrays on the memory of a tensor, which stay valid whatever happens to the tensor.

_native/memory/holds.c keeps the memory. This module serves the tensors that the C core does not
read, and the storages in shared memory, which need more care.
"""

import functools
import weakref
from typing import Any

import numpy as np
import torch

from torchferry._compat import storage as compat_storage
from torchferry._memory.switches import Unavailable, is_turned_off
from torchferry._native import core as native
from torchferry._rules import dtypes

NAME = "hold"


def check() -> None:
    """Raise Unavailable unless an array can keep the memory of a tensor."""
    if not native.can_hold():
        raise Unavailable(
            "TORCHFERRY_DISABLE turns it off"
            if is_turned_off(NAME)
            else f"its self-test failed with torch {torch.__version__}"
        )


def storage_layout() -> compat_storage.Layout | None:
    """What the C core asks for, once, before its first hold."""
    return None if is_turned_off(NAME) else compat_storage.find_layout()


def view(tensor: torch.Tensor, *, readonly: bool) -> np.ndarray:
    """An array on a checked, dense CPU tensor. `check` must have passed."""
    dtype = dtypes.TO_NUMPY[tensor.dtype]
    if tensor.numel() == 0:
        array = np.empty(tensor.shape, dtype)
        array.setflags(write=not readonly)
        return array
    tensor.data_ptr()  # A lazy clone gets memory of its own now, and not under the array.
    offset = int(tensor.storage_offset()) * dtype.itemsize
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    storage = tensor.untyped_storage()
    return native.view_storage(storage, dtype, tensor.shape, strides, offset, readonly)


def watch_if_shared(storage: torch.UntypedStorage) -> bool:
    """If `storage` is in shared memory, have its memory held just before it next moves.

    To hold it now would turn ``is_shared()`` false. Such a storage cannot be resized, and moves
    only when it is shared in torch's other way, after ``set_sharing_strategy``.
    """
    if not storage.is_shared():
        return False
    method = compat_storage.method_that_moves(storage)
    # torch keeps a storage's attributes for as long as any tensor or array has it.
    if method not in vars(storage):
        vars(storage)[method] = functools.partial(_hold_and_move, weakref.ref(storage), method)
    return True


def _hold_and_move(reference: weakref.ref[torch.UntypedStorage], method: str) -> Any:
    storage = reference()
    assert storage is not None
    vars(storage).pop(method, None)
    # The arrays have the storage, and reach the old memory through it.
    vars(storage).setdefault("_torchferry_kept", []).append(native.take_memory(storage))
    return getattr(storage, method)()

"""Which storage a tensor has, who else holds it, and whether it was written to."""

import functools
from collections.abc import Callable

import torch

from torchferry._compat.names import PrivateNames, optional

_torch = PrivateNames("sharing read-only memory", storage_id="torch._C:_storage_id")
_count = PrivateNames("numpy_function", holders="torch._C:_storage_Use_Count")
_new_shared: Callable[[int], torch.UntypedStorage] = optional(
    "torch:UntypedStorage._new_shared", lambda size: torch.UntypedStorage(size).share_memory_()
)


def storage_impl_getter() -> Callable[[torch.Tensor], int]:
    """A function that gives the address of a tensor's ``c10::StorageImpl``."""
    getter: Callable[[torch.Tensor], int] = _torch.storage_id
    return getter


def write_count(tensor: torch.Tensor) -> int:
    """How many in-place ops autograd has seen on `tensor` and its views."""
    return tensor._version


def holder_count(tensor: torch.Tensor) -> int:
    """How many tensors hold the storage of `tensor`, itself included."""
    return reference_count(tensor.untyped_storage()) - 1


def reference_count(storage: torch.UntypedStorage) -> int:
    """How many references C++ has to `storage`. Its Python object is one."""
    return int(_count.holders(storage._cdata))


@functools.cache
def can_count_references() -> bool:
    """Whether this torch has what `reference_count` needs."""
    try:
        _count.require()
    except RuntimeError:
        return False
    return True


def new_shared_storage(size: int) -> torch.UntypedStorage:
    """`size` bytes that reach another process with no copy."""
    return _new_shared(size)

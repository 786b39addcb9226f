"""Which storage a tensor has, who else holds it, and whether it was written to."""

import functools
from collections.abc import Callable

import torch

from torchferry._compat.names import PrivateNames, optional

_sharing = PrivateNames(
    "sharing read-only memory", storage_id="torch._C:_storage_id", version="torch:Tensor._version"
)
_counting = PrivateNames(
    "numpy_function", use_count="torch._C:_storage_Use_Count", impl="torch:UntypedStorage._cdata"
)

# A storage of so many bytes that reaches another process with no copy.
new_shared_storage: Callable[[int], torch.UntypedStorage] = optional(
    "torch:UntypedStorage._new_shared", lambda size: torch.UntypedStorage(size).share_memory_()
)


def storage_impl_getter() -> Callable[[torch.Tensor], int]:
    """A function that gives the address of a tensor's ``c10::StorageImpl``."""
    getter: Callable[[torch.Tensor], int] = _sharing.storage_id
    return getter


def write_count(tensor: torch.Tensor) -> int:
    """How many in-place ops autograd has seen on `tensor` and its views."""
    return int(_sharing.version.__get__(tensor))


def holder_count(tensor: torch.Tensor) -> int:
    """How many tensors hold the storage of `tensor`, itself included."""
    return reference_count(tensor.untyped_storage()) - 1


def reference_count(storage: torch.UntypedStorage) -> int:
    """How many references C++ has to `storage`. Its Python object is one."""
    return int(_counting.use_count(_counting.impl.__get__(storage)))


@functools.cache
def can_count_references() -> bool:
    """Whether this torch has what `reference_count` needs."""
    try:
        _counting.require()
    except RuntimeError:
        return False
    return True

"""Which storage a tensor has, who else holds it, whether it was written to, and its layout."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch

from torchferry._compat import libtorch
from torchferry._compat.libtorch import WORD, words_at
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

# Where there is a write hook, data_ptr() sets it off.
data_address = getattr(torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr)

_impl_address = optional("torch:UntypedStorage._cdata", None)
_shared_descriptor = optional("torch:UntypedStorage._get_shared_fd", None)
_lazy_clone = optional("torch:_lazy_clone", None)


class Layout(NamedTuple):
    """Where a storage keeps its memory, in bytes, for _native/memory/holds.c."""

    impl: int  # the pointer to the c10::StorageImpl, in the Python object
    data: int  # the three fields of its c10::DataPtr, in the StorageImpl
    context: int
    deleter: int
    usual_deleter: int  # the address of the CPU allocator's
    scratch: torch.UntypedStorage  # for the self-test


def find_layout() -> Layout | None:
    """The layout of this torch's storages, or None if they do not look as expected.

    The CPU allocator's context is the address of the data. The standard library decides whether
    it comes before or after the deleter.
    """
    if _impl_address is None or _shared_descriptor is None:
        return None
    found = set()
    for storage in [torch.UntypedStorage(64, device="cpu") for _ in range(2)]:
        impl, data = _impl_address.__get__(storage), storage.data_ptr()
        # A StorageImpl has at least 11 words, and its DataPtr comes after 2 or 3 of them.
        outer, inner = (
            words_at(id(storage), object.__basicsize__ // WORD + 2),
            words_at(impl, 8),
        )
        if impl not in outer or inner.count(data) != 2:
            return None
        first = inner.index(data)
        context = inner.index(data, first + 1)
        deleter = {first + 1: first + 2, first + 2: first + 1}.get(context, len(inner))
        if deleter >= len(inner):
            return None
        offsets = (WORD * word for word in (outer.index(impl), first, context, deleter))
        found.add((*offsets, inner[deleter]))
    return Layout._make((*found.pop(), storage)) if len(found) == 1 else None


class HookLayout(NamedTuple):
    """What _native/memory/write_hook.c needs: two offsets in a StorageImpl, and two functions."""

    has_check: int  # of the flag that makes torch look at the materializer
    materializer: int
    allocate: int
    release: int


def find_hook_layout(layout: Layout) -> HookLayout | None:
    """The layout for the write hook, or None if this torch has no materializers, as before 2.13.

    A lazy clone sets the flag, and then torch's own materializer, whose name spells out its type.
    """
    functions = libtorch.addresses(
        "c10::impl::cow::materialize_cow", "c10::alloc_cpu", "c10::free_cpu"
    )
    if functions is None or _lazy_clone is None:
        return None
    materializer, allocate, release = functions
    tensor = torch.empty(1, device="cpu")
    impl = _impl_address.__get__(tensor.untyped_storage())
    # After three words of the DataPtr come its device, the size, the flags and the materializer.
    start, size = layout.data + 3 * WORD, 4 * WORD
    before = ctypes.string_at(impl + start, size)
    _lazy_clone(tensor)
    after = ctypes.string_at(impl + start, size)
    changed = [i for i in range(size - WORD) if before[i] != after[i]]
    if len(changed) != 1 or (before[changed[0]], after[changed[0]]) != (0, 1):
        return None
    if any(before[-WORD:]) or int.from_bytes(after[-WORD:], sys.byteorder) != materializer:
        return None
    return HookLayout(start + changed[0], start + size - WORD, allocate, release)


def method_that_moves(storage: torch.UntypedStorage) -> str:
    """Of the two methods that share a storage, the one that gives this shared one new memory."""
    try:
        _shared_descriptor(storage)
    except RuntimeError:
        return "_share_fd_cpu_"
    return "_share_filename_cpu_"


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

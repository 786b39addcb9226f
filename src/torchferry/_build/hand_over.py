"""Memory for the tensors of a batch, and their way from a DataLoader worker to its loader.

torch sends each storage in a new shared-memory file, which takes most of a loader's time. In a
worker, `allocator` replaces that: small storages travel inside the message, and large ones are
built in recycled segments. Each storage is handled when it is pickled, so whatever a wrapping
``collate_fn`` has made of the batch is what arrives. The receiving process is not changed.
"""

import ctypes
import functools
import multiprocessing
import os
from collections.abc import Callable
from multiprocessing import reduction

import torch
from torch.multiprocessing.reductions import reduce_storage, reduce_tensor
from torch.utils.data import get_worker_info

from torchferry._compat import storage as compat_storage
from torchferry._memory import linux, pool, segments

# Below this size a tensor is allocated as usual, and is sent inside the message.
_SMALL_BYTES = 32 << 10
# Up to this size, so is one for which there is no segment. With torch it would hold a descriptor.
_MAX_INLINE_BYTES = 1 << 20
# A larger storage that collate did not make is more likely a whole dataset than a batch.
_MAX_COPIED_BYTES = 512 << 20

_Reduced = tuple[Callable[..., object], tuple[object, ...]]

_in_torchs_shared_memory = pool.Allocator(compat_storage.new_shared_storage, 1)


def allocator() -> pool.Allocator:
    """What stands in for torch.empty in one call of collate."""
    if get_worker_info() is None:
        return pool.empty
    ring = _ring_of_worker(os.getpid())
    if ring is None:
        return _in_torchs_shared_memory
    ring.start_batch()
    return pool.Allocator(ring.take, _SMALL_BYTES)


@functools.lru_cache(maxsize=1)
def _ring_of_worker(process: int) -> segments.Ring | None:
    """Set up a worker, once. A process that the worker forks gets a ring of its own."""
    if multiprocessing.parent_process() is None:  # A worker that is a thread sends nothing.
        return None
    try:
        ring = segments.Ring()
    except linux.Unavailable:
        return None
    reduction.register(torch.UntypedStorage, _reduce_storage)
    reduction.register(torch.Tensor, _reduce_tensor)
    # A worker frees all the samples of a batch at once, and then allocates as many again.
    linux.keep_freed_heap()
    return ring


def _reduce_storage(storage: torch.UntypedStorage) -> _Reduced:
    ring, size = _ring_of_worker(os.getpid()), storage.nbytes()
    if ring is not None and size and storage.device.type == "cpu" and not storage.is_shared():
        ring.has_sent = True
        if size < _SMALL_BYTES:
            return _inline(storage)
        # One that is sent again is a lasting one, which torch moves to shared memory just once.
        if not getattr(storage, "_torchferry_sent", False):
            vars(storage)["_torchferry_sent"] = True
            if ticket := segments.ticket_for(storage) or _ticket_for_copy(storage, ring):
                return segments.receive, tuple(ticket)
            if size <= _MAX_INLINE_BYTES:
                return _inline(storage)
    reduced: _Reduced = reduce_storage(storage)
    return reduced


def _inline(storage: torch.UntypedStorage) -> _Reduced:
    return segments.storage_of_bytes, (ctypes.string_at(storage.data_ptr(), storage.nbytes()),)


def _ticket_for_copy(storage: torch.UntypedStorage, ring: segments.Ring) -> segments.Ticket | None:
    size = storage.nbytes()
    copy = ring.take(size) if size <= _MAX_COPIED_BYTES else None
    if copy is None:
        return None
    ctypes.memmove(copy.data_ptr(), storage.data_ptr(), size)
    return segments.ticket_for(copy)


def _reduce_tensor(tensor: torch.Tensor) -> _Reduced:
    """As torch's, but faster for the tensors that a batch usually has."""
    if (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
    ):
        tensor = tensor.resolve_conj().resolve_neg()  # torch's own drops these two flags.
        layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return _rebuild_tensor, (tensor.untyped_storage(), tensor.dtype, *layout)
    reduced: _Reduced = reduce_tensor(tensor)
    return reduced


def _rebuild_tensor(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)

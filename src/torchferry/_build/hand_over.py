"""Memory for the tensors of a batch, and their way from a DataLoader worker to its loader.

torch sends each storage in a new shared-memory file, which takes most of a loader's time. In a
worker, `allocator` replaces that: large storages are built in recycled segments, and the small
ones of a message share one. Each storage is handled when it is pickled, so whatever a wrapping
``collate_fn`` has made of the batch is what arrives. The receiving process is not changed.
"""

import ctypes
import functools
import multiprocessing
import os
from multiprocessing import reduction

import torch
from torch.multiprocessing.reductions import reduce_storage, reduce_tensor
from torch.utils.data import get_worker_info

from torchferry._compat import storage as compat_storage
from torchferry._memory import linux, pool, segments
from torchferry._memory.segments import Reduced

# Below this size, copying a tensor on its way is as fast as mapping it.
_MAPPED_BYTES = 256 << 10
# A larger storage that collate did not make is more likely a whole dataset than a batch.
_MAX_COPIED_BYTES = 512 << 20

_in_torchs_shared_memory = pool.Allocator(compat_storage.new_shared_storage, 1)


def allocator() -> pool.Allocator:
    """What stands in for torch.empty in one call of collate."""
    if get_worker_info() is None:
        return pool.empty
    ring = _ring_of_worker(os.getpid())
    if ring is None:
        return _in_torchs_shared_memory
    ring.start_batch()
    return pool.Allocator(ring.take, _MAPPED_BYTES)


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


def _reduce_storage(storage: torch.UntypedStorage) -> Reduced:
    ring, size = _ring_of_worker(os.getpid()), storage.nbytes()
    reduced = None
    if ring is not None and size and storage.device.type == "cpu" and not storage.is_shared():
        if size < _MAPPED_BYTES:
            reduced = ring.pack(storage)
        # One that is sent again is a lasting one, which torch moves to shared memory just once.
        elif not getattr(storage, "_torchferry_sent", False):
            vars(storage)["_torchferry_sent"] = True
            reduced = ring.send(storage) or _send_copy(storage, ring) or ring.pack(storage)
    return reduced or reduce_storage(storage)


def _send_copy(storage: torch.UntypedStorage, ring: segments.Ring) -> Reduced | None:
    size = storage.nbytes()
    copy = ring.take(size) if size <= _MAX_COPIED_BYTES else None
    if copy is None:
        return None
    ctypes.memmove(copy.data_ptr(), storage.data_ptr(), size)
    return ring.send(copy)


def _reduce_tensor(tensor: torch.Tensor) -> Reduced:
    """As torch's, but faster for the tensors that a batch usually has."""
    if (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
    ):
        if tensor.dtype.is_complex or tensor.is_neg():  # torch's own drops these two flags.
            tensor = tensor.resolve_conj().resolve_neg()
        layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return _rebuild_tensor, (tensor.untyped_storage(), tensor.dtype, *layout)
    reduced: Reduced = reduce_tensor(tensor)
    return reduced


def _rebuild_tensor(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)

"""Memory for the tensors of a batch, and their way from a DataLoader worker to its loader.

torch sends each storage in a new shared-memory file, which takes most of a loader's time. In a
worker, `allocator` replaces that: large storages are built in recycled segments, and the small
ones of a message share one. Each storage is handled when the worker sends its batch, so whatever a
wrapping ``collate_fn`` has made of the batch is what arrives. Only the worker's queue of results is
changed. Its other queues, and the receiving process, work as in torch.
"""

import contextlib
import ctypes
import functools
import io
import multiprocessing
import os
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import TypeVar

import torch
from torch.multiprocessing.reductions import reduce_storage, reduce_tensor
from torch.utils.data import get_worker_info

from torchferry._compat import storage as compat_storage
from torchferry._compat import workers
from torchferry._memory.batches import pool
from torchferry._memory.batches.ring import PARCEL_BYTES, Parcel, Reduced, Ring
from torchferry._memory.switches import Unavailable
from torchferry._memory.system import IS_LINUX, linux

# Below this size, copying a tensor on its way is as fast as mapping it.
_MAPPED_BYTES = 256 << 10
# A larger storage that collate did not make is more likely a whole dataset than a batch.
_MAX_COPIED_BYTES = 512 << 20
# A pipe takes 4,096 bytes in one piece. That leaves room for what wraps a pickle of this size.
_MAX_PIPED_BYTES = 3900
# How long a killed worker may take to end, while the system frees its memory.
_SECONDS_TO_END = 5

_Batch = TypeVar("_Batch")

_in_torchs_shared_memory = pool.Allocator(compat_storage.new_shared_storage, 1)
# By process, since one that a worker forks must not use the worker's ring.
_rings: dict[int, Ring | None] = {}


def hand_over(batch: _Batch, /) -> _Batch:
    """Give a batch that `collate` did not make the same fast way out of a DataLoader's worker.

    Use it as the `collate_fn` of a dataset that gives whole batches, or at the end of your own.
    Outside a worker it does nothing.

    Parameters
    ----------
    batch
        Anything that a worker can send.

    Returns
    -------
    Any
        `batch` itself.

    Examples
    --------
    >>> import torch, torchferry
    >>> batches = [{"x": torch.ones(2, 3)}]
    >>> loader = torch.utils.data.DataLoader(batches, None, collate_fn=torchferry.hand_over)
    >>> next(iter(loader))["x"].shape
    torch.Size([2, 3])
    """
    allocator()
    return batch


def allocator() -> pool.Allocator:
    """What stands in for torch.empty in one call of collate."""
    if get_worker_info() is None:
        return pool.empty
    ring = _ring_of_worker()
    if ring is None:
        return _in_torchs_shared_memory
    ring.start_batch()
    return pool.Allocator(ring.take, _MAPPED_BYTES)


def _ring_of_worker() -> Ring | None:
    """Set up a worker, once."""
    process = os.getpid()
    if process not in _rings and (queue := workers.result_queue()) is not None:
        _rings[process] = None
        with contextlib.suppress(Unavailable):
            ring = _rings[process] = Ring()
            vars(queue)["put"] = functools.partial(_put, queue.put, ring)
            # A worker frees all the samples of a batch at once, and then allocates as many again.
            if IS_LINUX:
                linux.keep_freed_heap()
    return _rings.get(process)


def _put(put: Callable[[object], None], ring: Ring, message: object) -> None:
    pickled = _Packer(ring).dumps(message)
    # A receiver waits for ever if the sender is killed halfway through a long message.
    if len(pickled) > _MAX_PIPED_BYTES:
        storage = torch.frombuffer(pickled, dtype=torch.uint8).untyped_storage()
        pickled = _Packer(ring).dumps(_OnArrival(_load_storage, storage))
    put(_OnArrival(_load, bytes(pickled), os.getpid()))


class _OnArrival:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Reduced:
        return self._call


def _load_storage(storage: torch.UntypedStorage) -> object:
    return pickle.loads(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy().data)


def _load(pickled: bytes, sender: int) -> object:
    try:
        return pickle.loads(pickled)
    except (OSError, EOFError):
        # torch reports a killed worker in place of this error, but only once the worker has ended.
        for child in multiprocessing.active_children():
            if child.pid == sender:
                child.join(_SECONDS_TO_END)
        raise


class _Packer:
    """Pickles one message, with its storages in the segments of a ring."""

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._parcel: Parcel | None = None

    def dumps(self, message: object) -> memoryview:
        file = io.BytesIO()
        pickler = ForkingPickler(file)
        pickler.dispatch_table |= {
            torch.UntypedStorage: self._reduce_storage,
            torch.Tensor: _reduce_tensor,
        }
        pickler.dump(message)
        return file.getbuffer()

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Reduced:
        ring, size = self._ring, storage.nbytes()
        reduced = None
        if size and storage.device.type == "cpu" and not storage.is_shared():
            if size < _MAPPED_BYTES:
                reduced = self._pack(storage, size)
            # One that is sent again is a lasting one, which torch moves to shared memory just once.
            elif not getattr(storage, "_torchferry_sent", False):
                vars(storage)["_torchferry_sent"] = True
                reduced = (
                    ring.send(storage) or _send_copy(storage, ring) or self._pack(storage, size)
                )
        return reduced or reduce_storage(storage)

    def _pack(self, storage: torch.UntypedStorage, size: int) -> Reduced | None:
        if size > PARCEL_BYTES:
            return None
        try:
            if self._parcel is None or self._parcel.room < size:
                self._parcel = self._ring.new_parcel()
            return self._parcel.add(storage, size)
        except OSError:
            return None


def _send_copy(storage: torch.UntypedStorage, ring: Ring) -> Reduced | None:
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

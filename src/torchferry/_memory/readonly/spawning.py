"""Lets a spawned process map a tensor's file, where torch would copy it all to shared memory."""

import contextlib
import copy
import mmap
import os
from collections.abc import Callable
from multiprocessing import context, reduction

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_storage

from torchferry._compat import modes
from torchferry._memory import linux
from torchferry._memory.readonly import leases
from torchferry._memory.readonly.loans import Loan
from torchferry._memory.sources import Bytes, Span

_Reduced = tuple[Callable[..., object], tuple[object, ...]]


def marked(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, whose new storage may lie in a mapped file, now set to be sent as that file."""
    plain = torch.func.debug_unwrap(tensor)
    if type(plain) is torch.Tensor and not modes.has_dispatch_modes():
        # torch keeps this one Python object for as long as any tensor has the storage. A class
        # of our own leaves the pickling of all other storages as it is.
        storage = plain.untyped_storage()
        vars(storage)["_address"] = storage.data_ptr()
        storage.__class__ = _FileStorage
        reduction.register(_FileStorage, _send)
    return tensor


class _FileStorage(torch.UntypedStorage):
    _address = 0  # Slices have this class too, and are left to torch.

    def __new__(cls, *args: object, **kwargs: object) -> torch.UntypedStorage:  # type: ignore[misc]
        """Copies, which torch makes with ``type(storage)(size)``, are ordinary storages."""
        return torch.UntypedStorage(*args, **kwargs)

    def __reduce__(self) -> _Reduced:
        # torch.save knows a bare storage by its exact class.
        return copy.copy, (copy.copy(self),)


def _send(storage: _FileStorage) -> _Reduced:
    address, size = storage.data_ptr(), storage.nbytes()
    # A queue makes a tensor's writes visible on both sides, so that is left to torch.
    if context.get_spawning_popen() is not None and address == storage._address:
        with contextlib.suppress(OSError):
            region = linux.region_at(address)
            path = region.path()
            if (
                address + size <= region.end
                and os.path.isfile(path)
                and os.stat(path).st_ino == region.inode
                and (region.shared or not linux.has_private_pages(address, size))
            ):
                return _receive, (path, *region.file_position(address)[1:], size, region.shared)
    rebuild, arguments = reduce_storage(storage)
    return rebuild, (torch.UntypedStorage, *arguments[1:])


def _receive(path: str, inode: int, offset: int, size: int, shared: bool) -> torch.UntypedStorage:
    lead = offset % mmap.PAGESIZE
    with open(path, "r+b" if shared else "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        if status.st_ino != inode or status.st_size < offset + size:
            raise OSError(f"{path} was replaced or cut while a process that shares it started.")
        mapping = linux.Mapping(file.fileno(), offset - lead, lead + size, shared=shared)
    span = Span(mapping.address + lead, size, mapping)
    if not shared:
        span = leases.protected(span, may_copy=False)
    array = np.asarray(Bytes(span, readonly=False))
    tensor = torch.from_numpy(array) if shared else Loan(span).tensor(array)
    return marked(tensor).untyped_storage()

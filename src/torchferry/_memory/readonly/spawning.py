"""Sends memory that lies in a mapped file to another process by the name of that file.

torch would copy a storage to shared memory, and pickle would copy an array into its stream.
"""

import contextlib
import copy
import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from multiprocessing import context, reduction
from typing import Any, BinaryIO

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_storage

from torchferry._compat import modes
from torchferry._compat.storage import data_address
from torchferry._memory import sources
from torchferry._memory.readonly import leases
from torchferry._memory.readonly.loans import Loan
from torchferry._memory.sources import Bytes, Span
from torchferry._memory.system.mappings import Mapping
from torchferry._memory.system.regions import (
    Region,
    differs_from_file,
    read_would_fault,
    region_at,
    status_of,
)

_Reduced = tuple[Callable[..., object], tuple[object, ...]]

# The arrays of one file share one map.
_maps: weakref.WeakValueDictionary[tuple[str, int, int], mmap.mmap] = weakref.WeakValueDictionary()


class MappedFiles:
    """Finds the files that arrays lie in. It remembers each region, so it serves one walk."""

    def __init__(self) -> None:
        self._regions: list[Region] = []
        self._path_of = functools.cache(lambda region: _path_of(region, region.start, region.end))

    def _region_of(self, array: np.ndarray) -> Region:
        address = array.ctypes.data
        region = next((r for r in self._regions if r.start <= address < r.end), None)
        if region is None:
            self._regions.append(region := sources.region_of(array))
        return region

    def may_hold(self, array: np.ndarray) -> bool:
        """Whether `array` may lie in a file."""
        if array.size == 0 or sources.is_on_heap(array):
            return False
        with contextlib.suppress(OSError):
            return bool(self._region_of(array).inode)
        return True

    def reduce(self, array: np.ndarray) -> _Reduced | None:
        """The call that maps `array` again, if a file holds what it shows."""
        if not self.may_hold(array):
            return None
        with contextlib.suppress(OSError):
            region = self._region_of(array)
            if (path := self._path_of(region)) is not None:
                status, offset = status_of(path), region.file_position(array.ctypes.data)[2]
                file = path, status.st_ino, status.st_size
                layout = offset, array.dtype, array.shape, array.strides
                # A process that starts now is to see what this one sees. A stored pickle must
                # notice that its file was saved over, which keeps the inode and may keep the size.
                if context.get_spawning_popen() is not None:
                    return map_array, (*file, *layout)
                # Writes through a writable map change the time too, and are to be seen.
                stamp = _header_at(region) if region.writable else status.st_mtime_ns
                return map_array, (*file, *layout, stamp)
        return None


def _path_of(region: Region, start: int, end: int) -> str | None:
    """The file that holds what `region` shows from `start` to `end`, if there is one."""
    with contextlib.suppress(OSError):
        path = region.path()
        if end <= region.end and os.path.isfile(path) and status_of(path).st_ino == region.inode:
            # A private map differs from its file once it is written to.
            may_differ = region.writable and not region.shared
            return None if may_differ and differs_from_file(region, start, end - start) else path
    return None


def _header_at(region: Region) -> bytes:
    """The header of the .npy file whose start `region` shows. Any other file has none."""
    if region.offset != 0 or read_would_fault(region.start):
        return b""
    start = ctypes.string_at(region.start, mmap.PAGESIZE)
    return start.partition(b"}")[0] if start.startswith(np.lib.format.MAGIC_PREFIX) else b""


@contextlib.contextmanager
def _open_unchanged(
    path: str, mode: str, inode: int, size: int, stamp: int | bytes | None = None
) -> Iterator[BinaryIO]:
    with open(path, mode, buffering=0) as file:
        status = os.fstat(file.fileno())
        if isinstance(stamp, bytes):
            is_same = status.st_size == size and file.read(len(stamp)) == stamp
        else:
            is_same = status.st_size >= size and stamp in (None, status.st_mtime_ns)
        if status.st_ino != inode or not is_same:
            raise OSError(f"{path} was replaced or changed after it was mapped. Load it again.")
        yield file  # type: ignore[misc]


def map_array(
    path: str,
    inode: int,
    size: int,
    offset: int,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    stamp: int | bytes | None = None,
) -> np.ndarray:
    """A read-only array in the file that had this inode, size and `stamp`.

    That is the time of its last change, or the header of a file that may be written in place.
    """
    with _open_unchanged(path, "rb", inode, size, stamp) as file:
        memory = _maps.get((path, inode, size))
        if memory is None:
            memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
            _maps[path, inode, size] = memory
    return np.ndarray(shape, dtype, memory, offset, strides)


def marked(tensor: torch.Tensor, *, writes_in_place: bool = False) -> torch.Tensor:
    """`tensor`, whose new storage may lie in a mapped file, now set to be sent as that file.

    `writes_in_place` says that its writes go to the map that its source array has.
    """
    plain = torch.func.debug_unwrap(tensor)
    if type(plain) is torch.Tensor and not modes.has_dispatch_modes():
        # torch keeps this one Python object for as long as any tensor has the storage. A class
        # of our own leaves the pickling of all other storages as it is.
        storage = plain.untyped_storage()
        vars(storage).update(_address=data_address(plain), _writes_in_place=writes_in_place)
        storage.__class__ = _FileStorage
        reduction.register(_FileStorage, _send)
    return tensor


class _FileStorage(torch.UntypedStorage):
    _address = 0  # Slices have this class too, and are left to torch.
    _writes_in_place = False

    def __new__(cls, *args: object, **kwargs: object) -> torch.UntypedStorage:  # type: ignore[misc]
        """Copies, which torch makes with ``type(storage)(size)``, are ordinary storages."""
        return torch.UntypedStorage(*args, **kwargs)

    def __reduce__(self) -> _Reduced:
        # torch.save knows a bare storage by its exact class.
        return copy.copy, (copy.copy(self),)


def _send(storage: _FileStorage) -> _Reduced:
    whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    address, size = data_address(whole), storage.nbytes()
    # A queue makes a tensor's writes visible on both sides, so that is left to torch.
    if context.get_spawning_popen() is not None and address == storage._address:
        with contextlib.suppress(OSError):
            region = region_at(address)
            if (path := _path_of(region, address, address + size)) is not None:
                shared = region.shared and storage._writes_in_place
                return _receive, (path, *region.file_position(address)[1:], size, shared)
    rebuild, arguments = reduce_storage(storage)
    return rebuild, (torch.UntypedStorage, *arguments[1:])


def _receive(path: str, inode: int, offset: int, size: int, shared: bool) -> torch.UntypedStorage:
    lead = offset % mmap.ALLOCATIONGRANULARITY
    with _open_unchanged(path, "r+b" if shared else "rb", inode, offset + size) as file:
        mapping = Mapping(file.fileno(), offset - lead, lead + size, shared=shared)
    span = Span(mapping.address + lead, size, mapping)
    if not shared:
        span = leases.protected(span, may_copy=False)
    array = np.asarray(Bytes(span, readonly=False))
    tensor = torch.from_numpy(array) if shared else Loan(span).tensor(array)
    return marked(tensor, writes_in_place=shared).untyped_storage()

"""Keeps a private mapping of a file whole when the file is written over, as ``np.save`` does.

_native/memory/leases.c moves the mapping into ordinary memory when any process opens the file
for writing. That needs Linux. Windows refuses such a save by itself, and macOS has `clones`.
"""

import contextlib
import errno
import mmap
import os
import sys
import tempfile
import weakref
from pathlib import Path

import numpy as np

from torchferry._memory import sources
from torchferry._memory.sources import Bytes, Span
from torchferry._memory.switches import Unavailable, require_enabled
from torchferry._memory.system import IS_LINUX, IS_WINDOWS, room
from torchferry._memory.system.mappings import Mapping, list_while_alive
from torchferry._memory.system.regions import Region, region_at
from torchferry._native import core as native

NAME = "lease"

_REASONS = {
    errno.EAGAIN: "the file is open for writing",
    errno.EACCES: "the file belongs to another user",
    errno.ENOSYS: "it needs Linux 5.9",
}


def _require_leases() -> None:
    if IS_WINDOWS:
        raise Unavailable("Windows needs none, as it refuses to truncate a mapped file")
    if not IS_LINUX:
        raise Unavailable(f"leases need Linux, and this is {sys.platform}")
    require_enabled(NAME)


class Lease:
    """Protects the pages of a span in a private, writable mapping of a file, while it lives."""

    def __init__(self, span: Span, region: Region) -> None:
        """`region` shows the same file as `span`. Raises Unavailable."""
        _require_leases()
        self._owner = span.owner
        self.start = span.address - span.address % mmap.PAGESIZE
        self._size = span.address + span.size - self.start
        try:
            self.take(region)
        except OSError as error:
            reason = _REASONS.get(error.errno or 0, f"the file takes no lease ({error.strerror})")
            raise Unavailable(reason) from error
        list_while_alive(_live, id(self), self)

    def take(self, region: Region) -> None:
        """Take the lease for this process. Raises OSError."""
        path = os.fsencode(region.path())
        status = os.stat(path)
        if status.st_ino != region.inode:
            raise OSError(errno.ESTALE, "it has been replaced")
        file = path, status.st_dev, status.st_ino
        limit = room.memory_limit()
        self._taken = native.take_lease(*file, self.start, self._size, limit, self._owner)


_live: dict[int, weakref.ref[Lease]] = {}


def _take_all_again() -> None:
    for reference in list(_live.values()):
        with contextlib.suppress(OSError):  # The pages have been moved, or the file is gone.
            if (lease := reference()) is not None:
                lease.take(region_at(lease.start))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_take_all_again)


def protected(span: Span, *, may_copy: bool, may_be_shared: bool = False) -> Span:
    """A writable `span`, with a lease if a save over its file would discard its pages.

    If no lease can be had, it raises Unavailable where the caller may copy and has the room.
    A shared mapping is the file itself, and is left alone so that writes go on reaching that.
    """
    try:
        region = _exposed_region(span.address)
        if region is not None and not region.shared:
            return span._replace(owner=Lease(span, region))
        return span
    except OSError as error:
        if may_be_shared:
            return span
        reason = f"the mapping cannot be examined ({error})"
    except Unavailable as error:
        reason = str(error)
    if may_copy and room.can_spare(span.size):
        raise Unavailable(reason)
    return span


def protect_array(array: np.ndarray, *, may_copy: bool, may_be_shared: bool) -> np.ndarray:
    """As `protected`, for a non-empty array without negative strides."""
    span = sources.span_of(array)
    leased = protected(span, may_copy=may_copy, may_be_shared=may_be_shared)
    if leased is span:
        return array
    memory = np.asarray(Bytes(leased, readonly=False))
    return np.ndarray(array.shape, array.dtype, memory, 0, array.strides)


def could_be_lost(array: np.ndarray) -> bool:
    """Whether `array` has no lease, and lies in a file that this process could save over."""
    if sources.is_on_heap(array) or isinstance(sources.span_of(array).owner, Lease):
        return False
    try:
        return _exposed_region(array.ctypes.data) is not None
    except OSError:
        return sources.is_in_python_map(array)


def _exposed_region(address: int) -> Region | None:
    """The region at `address`, if this process could truncate its file. Raises OSError."""
    if IS_WINDOWS or (region := region_at(address)).inode == 0:
        return None
    path = region.path()
    # A segment of multiprocessing.shared_memory has a name, but nobody saves to it.
    is_segment = region.shared and region.writable and path.startswith("/dev/shm/")
    return region if not is_segment and os.access(path, os.W_OK) else None


def check() -> None:
    """Raise Unavailable unless this process can lease a file of its own."""
    _require_leases()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        path.write_bytes(b".")
        with path.open("rb") as file:
            mapping = Mapping(file.fileno(), 0, 1)
        Lease(Span(mapping.address, 1, mapping), region_at(mapping.address))

"""Recycled shared memory, which one process fills and another receives.

A segment is an anonymous file. Its last byte is a flag that says "sent, and not yet
received". The receiver opens the file through /proc, takes a shared lock, maps it, clears the
flag and closes it. Linux keeps that lock until the last such mapping is gone, in the receiver
and in any process that it forked, however they end. So the sender may fill a segment again
when the flag is clear and the lock is free, and the receiver holds no descriptor and no state.
"""

import contextlib
import ctypes
import mmap
import os
import threading
import weakref
from typing import NamedTuple

import numpy as np
import torch

from torchferry._memory import linux
from torchferry._memory.linux import Mapping, Unavailable
from torchferry._memory.sources import Bytes, Span

NAME = "hand-over"

# Each holds a descriptor in the sender.
MAX_SEGMENTS = 64
# The sender gives up a segment that it has not used while it sent this many batches.
MAX_AGE = 8
# Up to this size the receiver copies. That is as fast as a mapping, of which it has only so many.
_COPY_UP_TO = 256 << 10


class Ticket(NamedTuple):
    """What another process needs to receive the bytes of a segment."""

    path: str
    inode: int
    size: int


class _Segment:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.last_used = 0
        self._lease: weakref.ref[_Lease] | None = None
        self._allocated = 0
        self._descriptor = linux.anonymous_file("torchferry-batch")
        weakref.finalize(self, os.close, self._descriptor)
        os.ftruncate(self._descriptor, capacity + 1)
        self._mapping = Mapping(self._descriptor, 0, capacity + 1, shared=True)
        self._path = f"/proc/{os.readlink('/proc/self')}/fd/{self._descriptor}"
        self._inode = os.fstat(self._descriptor).st_ino
        self.in_transit = ctypes.c_bool.from_address(self._mapping.address + capacity)

    def is_needed(self) -> bool:
        """Whether this process still has the bytes, or the receiver has yet to open the file."""
        # In this order, because a segment is sent while its lease lives.
        return (self._lease is not None and self._lease() is not None) or self.in_transit.value

    def is_free(self) -> bool:
        """Whether no process has the bytes."""
        import fcntl  # Windows has none.

        if self.is_needed():
            return False
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        return True

    def lend(self, size: int) -> torch.UntypedStorage:
        if size > self._allocated:
            linux.allocate(self._descriptor, self._mapping.address, self._allocated, size)
            self._allocated = size
        lease = _Lease(self, Ticket(self._path, self._inode, size), self._mapping.address)
        self._lease = weakref.ref(lease)
        return _storage_on(Span(lease.address, size, lease))


class _Lease:
    """One use of a segment. It lives as long as the storage, and can be sent once."""

    def __init__(self, segment: _Segment, ticket: Ticket, address: int) -> None:
        self.segment = segment
        self.address = address
        self.unsent = {os.getpid(): ticket}


class Ring:
    """The segments of one sending process."""

    def __init__(self) -> None:
        """Raises Unavailable unless this process can hand segments to its parent."""
        linux.require_enabled(NAME)
        self._segments: list[_Segment] = []  # the most recently used first
        self._batches = 0
        # The sender sets this. It may start many batches for each one that it sends.
        self.has_sent = False
        self._lock = threading.Lock()
        try:
            _self_test()
        except (AttributeError, OSError) as error:
            raise Unavailable(f"its self-test failed: {error}") from error

    def start_batch(self) -> None:
        """Give up the segments that the receiver has kept, and those no longer called for."""
        if not (self.has_sent and self._segments):
            return
        with self._lock:
            self.has_sent = False
            self._batches += 1
            for segment in self._segments:
                if segment.in_transit.value:
                    segment.last_used = self._batches
            oldest = self._batches - MAX_AGE
            self._segments = [s for s in self._segments if s.last_used > oldest or s.is_needed()]

    def take(self, size: int) -> torch.UntypedStorage | None:
        """A storage of `size` bytes that `ticket_for` can send, or None if there is no room."""
        # Pages that were never used cost nothing, so sizes are rounded up to serve more requests.
        capacity = 1 << (size - 1).bit_length()
        with self._lock, contextlib.suppress(OSError):
            fitting = (s for s in self._segments if s.capacity == capacity and s.is_free())
            segment = next(fitting, None)
            if segment is not None:
                self._segments.remove(segment)
            elif self._make_room():
                segment = _Segment(capacity)
            else:
                return None
            segment.last_used = self._batches
            self._segments.insert(0, segment)
            return segment.lend(size)
        return None

    def _make_room(self) -> bool:
        if len(self._segments) < MAX_SEGMENTS:
            return True
        spare = next((s for s in reversed(self._segments) if not s.is_needed()), None)
        if spare is not None:
            self._segments.remove(spare)
        return spare is not None


def ticket_for(storage: torch.UntypedStorage) -> Ticket | None:
    """The ticket that sends `storage`, if a ring lent it and it was not moved or sent before."""
    lease = getattr(storage, "_torchferry_owner", None)
    if not isinstance(lease, _Lease) or storage.data_ptr() != lease.address:
        return None
    ticket = lease.unsent.pop(os.getpid(), None)
    if ticket is not None:
        lease.segment.in_transit.value = True
    return ticket


def receive(path: str, inode: int, size: int) -> torch.UntypedStorage:
    """The storage for a ticket. As with torch's own sharing, the sender must still be alive."""
    with open(path, "r+b", buffering=0) as file:
        status = os.fstat(file.fileno())
        if status.st_ino != inode:
            raise FileNotFoundError("The process that sent this tensor has ended.")
        try:
            if size > _COPY_UP_TO:
                with contextlib.suppress(OSError):
                    return _map_locked(file.fileno(), size)
            content = np.empty(size, np.uint8)
            done = 0
            while done < size:  # One read gives at most 2 GB.
                done += file.readinto(content.data[done:])
            return _storage_on(Span(content.ctypes.data, size, content))
        finally:
            os.pwrite(file.fileno(), b"\0", status.st_size - 1)


def _map_locked(descriptor: int, size: int) -> torch.UntypedStorage:
    import fcntl  # Windows has none.

    fcntl.flock(descriptor, fcntl.LOCK_SH)
    mapping = Mapping(descriptor, 0, size, shared=True)
    return _storage_on(Span(mapping.address, size, mapping))


def storage_of_bytes(content: bytes) -> torch.UntypedStorage:
    """A storage with a copy of `content`, which must not be empty."""
    memory = bytearray(content)
    return _keeping(torch.frombuffer(memory, dtype=torch.uint8), memory)


def _storage_on(span: Span) -> torch.UntypedStorage:
    return _keeping(torch.from_numpy(np.asarray(Bytes(span, readonly=False))), span.owner)


def _keeping(tensor: torch.Tensor, owner: object) -> torch.UntypedStorage:
    # share_memory_() moves a storage and frees its old memory, even under an array that views
    # it. torch keeps a storage's attributes for as long as any tensor or array has it.
    storage = tensor.untyped_storage()
    vars(storage)["_torchferry_owner"] = owner
    return storage


def _self_test() -> None:
    """Raises Unavailable or OSError unless files and locks behave as this module needs."""
    if not linux.shows_descriptors():
        raise Unavailable("other processes may not open this one's descriptors")
    segment = _Segment(mmap.PAGESIZE)
    ticket = ticket_for(segment.lend(mmap.PAGESIZE))
    assert ticket is not None
    segment.in_transit.value = False
    with open(ticket.path, "r+b", buffering=0) as file:
        received = _map_locked(file.fileno(), ticket.size)
    was_free = segment.is_free()
    del received
    if was_free or not segment.is_free():
        raise Unavailable("a lock does not last as long as a mapping, as it does on Linux")

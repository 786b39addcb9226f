"""Recycled shared memory, which one process fills and another receives.

A segment is an anonymous file. Its last byte is a flag that is not zero while it is sent and
not yet received. The receiver opens the file through /proc, takes a shared lock, clears the flag,
maps or reads the file, and closes it. Linux keeps that lock until the last such mapping is
gone, in the receiver and in any process that it forked, however they end. So the sender may
fill a segment again when the flag is clear and the lock is free, and the receiver holds no
descriptor and no state.

A large storage has a segment to itself, which the receiver maps privately, so that a process which
it forks shares no writes with it, as with any tensor that is not in shared memory. The small
storages of one message are copied into one segment, a parcel, and out of it again.
"""

import contextlib
import ctypes
import io
import mmap
import os
import threading
import weakref
from collections.abc import Callable

import numpy as np
import torch

from torchferry._memory import linux
from torchferry._memory.linux import Mapping, Unavailable
from torchferry._memory.sources import Bytes, Span

NAME = "hand-over"

# Each holds a descriptor in the sender. Only parcels that are on their way go beyond this.
MAX_SEGMENTS = 64
# The sender gives up a segment that it has not used while it sent this many batches.
MAX_AGE = 8
# Not a power of two, so a parcel never takes the segment of a large storage.
PARCEL_BYTES = (16 << 20) - 1

# What pickle makes of an object: a function, and the arguments that it is called with on arrival.
Reduced = tuple[Callable[..., object], tuple[object, ...]]


class _File(io.FileIO):
    """Closes itself with no warning, and with no Python code: see `linux.list_while_alive`."""

    __del__ = io.FileIO.close


class _Segment:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.last_used = 0
        self.user: Callable[[], object] = lambda: None  # then a weak reference
        self._allocated = 0
        self._sendings = 0
        self._descriptor = linux.anonymous_file("torchferry-batch")
        self._file = _File(self._descriptor, "r+")
        os.ftruncate(self._descriptor, capacity + 1)
        os.posix_fallocate(self._descriptor, capacity, 1)
        self._mapping = Mapping(self._descriptor, 0, capacity + 1, shared=True)
        self.address = self._mapping.address
        self._path = f"/proc/{os.readlink('/proc/self')}/fd/{self._descriptor}"
        self._inode = os.fstat(self._descriptor).st_ino
        self.in_transit = ctypes.c_uint8.from_address(self.address + capacity)

    def is_needed(self) -> bool:
        """Whether this process still has the bytes, or the receiver has yet to open the file."""
        # In this order, because a segment is sent while its user lives.
        return self.user() is not None or self.in_transit.value != 0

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

    def reserve(self, size: int) -> None:
        """Give memory to the first `size` bytes. Raises OSError."""
        if size > self._allocated:
            linux.allocate(self._descriptor, self.address, self._allocated, size)
            self._allocated = size

    def send(self) -> tuple[str, int, int]:
        """The arguments with which the receiver opens this segment, once."""
        self._sendings += 1
        flag = self.in_transit.value = 1 + self._sendings % 255
        return self._path, self._inode, flag


class _Booking:
    """The use of a segment by one storage. It lives as long as that, and can be sent once."""

    def __init__(self, segment: _Segment) -> None:
        segment.user = weakref.ref(self)
        self.segment = segment
        self.unsent = {os.getpid(): segment}


class Parcel:
    """The use of a segment by one message. It lives as long as the pickler of that."""

    def __init__(self, segment: _Segment) -> None:
        segment.user = weakref.ref(self)
        self._segment = segment
        self._used = 0
        self.room = segment.capacity

    def add(self, storage: torch.UntypedStorage, size: int) -> Reduced:
        """Pickle `storage` as a copy in this parcel. Raises OSError."""
        offset = self._used
        self._segment.reserve(offset + size)
        ctypes.memmove(self._segment.address + offset, storage.data_ptr(), size)
        self._used += size
        self.room -= size
        return _read, (self, offset, size)

    def __reduce__(self) -> Reduced:
        return _Received, self._segment.send()


class Ring:
    """The segments of one sending process."""

    def __init__(self) -> None:
        """Raises Unavailable unless this process can hand segments to its parent."""
        linux.require_enabled(NAME)
        self._segments: list[_Segment] = []  # the most recently used first
        self._batches = 0
        self._has_sent = False
        self._lock = threading.Lock()
        try:
            _self_test()
        except (AttributeError, OSError) as error:
            raise Unavailable(f"its self-test failed: {error}") from error

    def start_batch(self) -> None:
        """Give up the segments that the receiver has kept, and those no longer called for."""
        if not self._has_sent:  # A dataset may start many batches for each one that is sent.
            return
        with self._lock:
            self._has_sent = False
            self._batches += 1
            for segment in self._segments:
                if segment.in_transit.value:
                    segment.last_used = self._batches
            oldest = self._batches - MAX_AGE
            self._segments = [s for s in self._segments if s.last_used > oldest or s.is_needed()]

    def take(self, size: int) -> torch.UntypedStorage | None:
        """A storage of `size` bytes that `send` needs no copy for, or None if there is no room."""
        # Pages that were never used cost nothing, so sizes are rounded up to serve more requests.
        capacity = 1 << (size - 1).bit_length()
        with contextlib.suppress(OSError):
            with self._lock:
                segment = self._recycled(capacity)
                if segment is None and not self._make_room():
                    return None
                booking = _Booking(self._use(segment or _Segment(capacity)))
            booking.segment.reserve(size)
            return _storage_on(Span(booking.segment.address, size, booking))
        return None

    def send(self, storage: torch.UntypedStorage) -> Reduced | None:
        """Pickle `storage` as its segment, if `take` gave it and it was not moved or sent."""
        booking = getattr(storage, "_torchferry_owner", None)
        if not isinstance(booking, _Booking) or storage.data_ptr() != booking.segment.address:
            return None
        segment = booking.unsent.pop(os.getpid(), None)
        if segment is None:
            return None
        self._has_sent = True
        return _receive, (*segment.send(), storage.nbytes())

    def new_parcel(self) -> Parcel:
        """An empty parcel. Raises OSError."""
        with self._lock:
            self._has_sent = True
            return Parcel(self._use(self._recycled(PARCEL_BYTES) or _Segment(PARCEL_BYTES)))

    def _recycled(self, capacity: int) -> _Segment | None:
        for segment in self._segments:
            if segment.capacity == capacity and segment.is_free():
                self._segments.remove(segment)
                return segment
        return None

    def _use(self, segment: _Segment) -> _Segment:
        segment.last_used = self._batches
        self._segments.insert(0, segment)
        return segment

    def _make_room(self) -> bool:
        if len(self._segments) < MAX_SEGMENTS:
            return True
        spare = next((s for s in reversed(self._segments) if not s.is_needed()), None)
        if spare is not None:
            self._segments.remove(spare)
        return spare is not None


class _Received(_File):
    """A segment as the receiver has it. As with torch's own sharing, the sender must be alive."""

    def __init__(self, path: str, inode: int, flag: int) -> None:
        import fcntl  # Windows has none.

        super().__init__(path, "r+")
        status = os.fstat(self.fileno())
        if status.st_ino != inode or os.pread(self.fileno(), 1, status.st_size - 1)[0] != flag:
            raise FileNotFoundError("This tensor was received before, or its sender has ended.")
        fcntl.flock(self, fcntl.LOCK_SH)
        os.pwrite(self.fileno(), b"\0", status.st_size - 1)


def _receive(path: str, inode: int, flag: int, size: int) -> torch.UntypedStorage:
    with _Received(path, inode, flag) as file:
        try:
            mapping = Mapping(file.fileno(), 0, size)
        except OSError:
            return _read(file, 0, size)
    return _storage_on(Span(mapping.address, size, mapping))


def _read(file: io.FileIO, offset: int, size: int) -> torch.UntypedStorage:
    content = torch.empty(size, dtype=torch.uint8, device="cpu").numpy()  # aligned as torch aligns
    done = os.preadv(file.fileno(), [content.data], offset)
    while done < size:  # One read gives at most 2 GB.
        done += os.preadv(file.fileno(), [content.data[done:]], offset + done)
    return _keeping(torch.from_numpy(content), content)


def _storage_on(span: Span) -> torch.UntypedStorage:
    return _keeping(torch.from_numpy(np.asarray(Bytes(span, readonly=False))), span.owner)


def _keeping(tensor: torch.Tensor, owner: object) -> torch.UntypedStorage:
    # share_memory_() moves a storage and frees its old memory, even under an array from
    # Tensor.numpy(). torch keeps a storage's attributes for as long as any tensor or array has it.
    storage = tensor.untyped_storage()
    vars(storage)["_torchferry_owner"] = owner
    return storage


def _self_test() -> None:
    """Raises Unavailable or OSError unless files and locks behave as this module needs."""
    if not linux.shows_descriptors():
        raise Unavailable("other processes may not open this one's descriptors")
    segment = _Segment(mmap.PAGESIZE)
    with _Received(*segment.send()) as file:
        mapping = Mapping(file.fileno(), 0, mmap.PAGESIZE)
    was_free = segment.is_free()
    del mapping
    if was_free or not segment.is_free():
        raise Unavailable("a lock does not last as long as a mapping, as it does on Linux")

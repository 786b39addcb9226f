"""Recycles the `segments` in which a process sends its storages.

A large storage has a segment to itself, which the receiver maps privately, so that a process which
it forks shares no writes with it, as with any tensor that is not in shared memory. The small
storages of one message are copied into one segment, a parcel, and out of it again.
"""

import contextlib
import ctypes
import os
import threading
import weakref
from collections.abc import Callable

import numpy as np
import torch

from torchferry._memory import switches
from torchferry._memory.batches import segments
from torchferry._memory.batches.segments import Opening, Received, Segment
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


class _Booking:
    """The use of a segment by one storage. It lives as long as that, and can be sent once."""

    def __init__(self, segment: Segment) -> None:
        segment.user = weakref.ref(self)
        self.segment = segment
        self.unsent = {os.getpid(): segment}


class Parcel:
    """The use of a segment by one message. It lives as long as the pickler of that."""

    def __init__(self, segment: Segment) -> None:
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
        return self._segment.send()


class Ring:
    """The segments of one sending process."""

    def __init__(self) -> None:
        """Raises Unavailable unless this process can hand segments to its parent."""
        switches.require_enabled(NAME)
        self._new_segment = segments.maker()
        self._segments: list[Segment] = []  # the most recently used first
        self._batches = 0
        self._has_sent = False
        self._lock = threading.Lock()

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
            for segment in [s for s in self._segments if s.last_used <= oldest]:
                if not segment.is_needed():
                    self._give_up(segment)

    def take(self, size: int) -> torch.UntypedStorage | None:
        """A storage of `size` bytes that `send` needs no copy for, or None if there is no room."""
        # Pages that were never used cost nothing, so sizes are rounded up to serve more requests.
        capacity = 1 << (size - 1).bit_length()
        with contextlib.suppress(OSError):
            with self._lock:
                segment = self._recycled(capacity)
                if segment is None and not self._make_room():
                    return None
                booking = _Booking(self._use(segment or self._new_segment(capacity)))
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
        return _receive, (segment.send(), storage.nbytes())

    def new_parcel(self) -> Parcel:
        """An empty parcel. Raises OSError."""
        with self._lock:
            self._has_sent = True
            segment = self._recycled(PARCEL_BYTES) or self._new_segment(PARCEL_BYTES)
            return Parcel(self._use(segment))

    def _recycled(self, capacity: int) -> Segment | None:
        for segment in self._segments:
            if segment.capacity == capacity and segment.is_free():
                self._segments.remove(segment)
                return segment
        return None

    def _use(self, segment: Segment) -> Segment:
        segment.last_used = self._batches
        self._segments.insert(0, segment)
        return segment

    def _make_room(self) -> bool:
        if len(self._segments) < MAX_SEGMENTS:
            return True
        spare = next((s for s in reversed(self._segments) if not s.is_needed()), None)
        if spare is not None:
            self._give_up(spare)
        return spare is not None

    def _give_up(self, segment: Segment) -> None:
        self._segments.remove(segment)
        segment.give_up()


def _receive(opening: Opening, size: int) -> torch.UntypedStorage:
    open_segment, arguments = opening
    segment = open_segment(*arguments)
    try:
        return _storage_on(segment.map(size))
    except OSError:
        return _read(segment, 0, size)


def _read(segment: Received, offset: int, size: int) -> torch.UntypedStorage:
    content = torch.empty(size, dtype=torch.uint8, device="cpu").numpy()  # aligned as torch aligns
    segment.read_into(content.data, offset)
    return _keeping(torch.from_numpy(content), content)


def _storage_on(span: Span) -> torch.UntypedStorage:
    return _keeping(torch.from_numpy(np.asarray(Bytes(span, readonly=False))), span.owner)


def _keeping(tensor: torch.Tensor, owner: object) -> torch.UntypedStorage:
    # share_memory_() moves a storage and frees its old memory, even under an array from
    # Tensor.numpy(). torch keeps a storage's attributes for as long as any tensor or array has it.
    storage = tensor.untyped_storage()
    vars(storage)["_torchferry_owner"] = owner
    return storage

"""Recycled storages for large batches. Most of the time to fill new memory goes to page faults.

The storages are torch's own, so the tensors on them are ordinary in every way. The pool keeps a
reference to each, and hands one out again when that is the only reference left.
"""

import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from torchferry._compat import modes
from torchferry._compat import storage as compat_storage
from torchferry._memory.switches import is_turned_off

NAME = "pool"

# Below this, malloc recycles well enough.
MIN_BYTES = 1 << 20
# The most that the pool refers to, in use or idle.
MAX_BYTES = 512 << 20
# The pool lets go of a storage that it has not handed out in this many requests.
MAX_AGE = 32


class Allocator:
    """Stands in for torch.empty on the CPU, and takes storages of `min_bytes` or more from `take`.

    It is called as ``(*shape, dtype=, device=)`` or ``(shape, dtype=, device=)``, and gives a
    contiguous tensor. For a smaller one, a caller may as well call torch.empty.
    """

    def __init__(self, take: Callable[[int], torch.UntypedStorage | None], min_bytes: int) -> None:
        self._take = take
        self.min_bytes = min_bytes

    def __call__(self, *size: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        shape = size[0] if isinstance(size[0], tuple) else size
        needed = math.prod(shape) * dtype.itemsize
        if needed >= self.min_bytes and not modes.is_traced_or_transformed():
            storage = self._take(needed)
            if storage is not None:
                return torch.empty(0, dtype=dtype, device=device).set_(storage).resize_(shape)
        return torch.empty(*size, dtype=dtype, device=device)


class _Entry:
    def __init__(self, size: int) -> None:
        self.size = size
        self.last_used = 0
        self.storage = torch.UntypedStorage(size, device="cpu")
        self._address = self.storage.data_ptr()
        self._idle_counts = self._counts()

    def _counts(self) -> tuple[int, int]:
        """How many references there are to the storage, from C++ and from Python."""
        return compat_storage.reference_count(self.storage), sys.getrefcount(self.storage)

    def is_idle(self) -> bool:
        return self._counts() == self._idle_counts

    def is_as_new(self) -> bool:
        """Whether its last user neither resized it, shared it, nor made it unresizable."""
        storage = self.storage
        return (
            storage.resizable()
            and storage.nbytes() == self.size
            and storage.data_ptr() == self._address
            and not storage.is_shared()
            and not vars(storage)
        )


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._entries: list[_Entry] = []  # the most recently used first
        self._sizes: deque[int] = deque(maxlen=MAX_AGE)
        self._requests = 0

    def take(self, size: int) -> torch.UntypedStorage | None:
        """A storage of `size` bytes that nothing else refers to, or None to allocate as usual."""
        if size > MAX_BYTES or is_turned_off(NAME):
            return None
        # Never wait: the holder may be this thread, interrupted by a signal handler.
        if not compat_storage.can_count_references() or not self._lock.acquire(blocking=False):
            return None
        try:
            return self._take(size)
        finally:
            self._lock.release()

    def _take(self, size: int) -> torch.UntypedStorage | None:
        self._requests += 1
        is_repeated = size in self._sizes
        self._sizes.append(size)
        oldest = self._requests - MAX_AGE
        entries = [
            entry
            for entry in self._entries
            if entry.last_used >= oldest and (not entry.is_idle() or entry.is_as_new())
        ]
        self._entries = entries
        if not is_repeated:  # Nothing is kept for a size that may never come again.
            return None
        fitting = (e for e in entries if e.size == size and e.is_idle() and e.is_as_new())
        found = next(fitting, None)
        if found is not None:
            entries.remove(found)
        while sum(entry.size for entry in entries) + size > MAX_BYTES:
            entries.pop()
        found = found or _Entry(size)
        found.last_used = self._requests
        entries.insert(0, found)
        return found.storage


_pool = _Pool()
empty = Allocator(_pool.take, MIN_BYTES)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)

"""Copy on write by torch: a hook that copies a storage before its first write."""

import contextlib
import ctypes
import functools
import itertools
import os
import weakref
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from torchferry._memory import sources
from torchferry._memory.linux import Unavailable, require_enabled
from torchferry._memory.readonly import hook_build, loans, threads
from torchferry._memory.readonly.loans import Loan

NAME = "write-hook"

_Watched = tuple[weakref.ref[Loan], threads.Snapshot]


class Hook:
    """A loaded build of hook.cpp. It lends memory, and releases what has been copied."""

    # These belong to the class, since two threads may load the same library at once.
    _tickets = itertools.count(1)
    # By ticket: a loan, and the threads as they were when it began.
    _unwritten: ClassVar[dict[int, _Watched]] = {}
    # Loans whose storage has moved to a copy, and the threads that may still read them.
    _copied: ClassVar[deque[_Watched]] = deque()

    def __init__(self, path: Path) -> None:
        self._library = ctypes.PyDLL(str(path))
        pointer, ticket = ctypes.c_void_p, ctypes.c_uint64
        self._library.torchferry_protect.argtypes = [ticket, pointer, pointer]
        self._library.torchferry_protect.restype = ctypes.c_bool
        self._library.torchferry_next_copied.restype = ticket
        self._library.torchferry_call_after_copies(ctypes.py_object(self.release_copied))

    def share(self, array: np.ndarray) -> torch.Tensor:
        """A tensor on the memory of `array` until it is first written. Raises Unavailable."""
        # The library's own call never comes while the main thread waits.
        self.release_copied()
        loan = Loan(sources.span_of(sources.keep_mapped(array)))
        ticket = next(self._tickets)
        forget = functools.partial(self._unwritten.pop, ticket)
        self._unwritten[ticket] = weakref.ref(loan, forget), threads.snapshot()
        return loan.tensor(array, functools.partial(self._library.torchferry_protect, ticket))

    def release_copied(self) -> None:
        """End the loans that were copied and that no thread can still be reading."""
        # Threads share this work with no lock: whoever takes an item out deals with it.
        tickets = iter(self._library.torchferry_next_copied, 0)
        fresh = [item for ticket in tickets if (item := self._unwritten.pop(ticket, None))]
        waiting = []
        with contextlib.suppress(IndexError):
            while self._copied:
                waiting.append(self._copied.popleft())
        if not fresh and not waiting:
            return
        now = threads.snapshot()
        items = [(loan, threads.ran_between(lent, now)) for loan, lent in fresh]
        items += [(loan, threads.still_in_call(readers, now)) for loan, readers in waiting]
        for reference, readers in items:
            if (loan := reference()) is None:
                continue
            if readers:
                self._copied.append((reference, readers))
            else:
                loan.end()


# By the setting of the cache directory. A failure is kept, or each conversion would repeat it.
_outcomes: dict[str | None, Hook | str] = {}


def load(*, build: bool = True, retry: bool = False) -> Hook:
    """The hook for the running torch. Raises Unavailable, or NotBuilt unless `build` is set.

    `retry` runs the compiler even if it has failed before.
    """
    require_enabled(NAME)
    cache = os.environ.get("TORCHFERRY_CACHE_DIR")
    outcome = _outcomes.get(cache)
    if outcome is None or (retry and isinstance(outcome, str)):
        try:
            outcome = Hook(hook_build.library(build=build, retry=retry))
        except hook_build.NotBuilt:
            raise
        except Unavailable as error:
            outcome = str(error)
        except OSError as error:
            outcome = f"it cannot be loaded ({error})"
        _outcomes[cache] = outcome
    if isinstance(outcome, str):
        raise Unavailable(outcome)
    return outcome


_WRITES: dict[str, Callable[[torch.Tensor], object]] = {
    "an in-place op": lambda t: t.zero_(),
    "a view": lambda t: t[:].copy_(torch.zeros_like(t)),
    "out=": lambda t: torch.sub(t, t, out=t),
    "numpy()": lambda t: t.numpy().fill(0),
    "DLPack": lambda t: from_dlpack(t).zero_(),
    "the storage": lambda t: t.untyped_storage().copy_(torch.zeros_like(t).untyped_storage()),
}


def self_test(library: str, fingerprint: str) -> str | None:
    """What is wrong with a new build, if anything. Runs in a process that may crash."""
    if hook_build.fingerprint() != fingerprint:
        return f"a new process imports another torch, {torch.__version__}"
    hook = Hook(Path(library))
    for route, write in _WRITES.items():
        source = np.ones(1024, np.float32)
        tensor = hook.share(source)
        if tensor.sum() != source.size or loans.shared_view(tensor) is None:
            return "a read did not share the source"
        write(tensor)
        if not source.all():
            return f"a write through {route} reached the source"
        if tensor.any() or loans.shared_view(tensor) is not None:
            return f"a write through {route} was lost"
        alive = weakref.ref(source)
        del source
        hook.release_copied()
        if alive() is not None:
            return "the source was not released"
    return None

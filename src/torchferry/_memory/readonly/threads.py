"""Tells when no other thread can still be inside a call that began in a given interval.

torch's kernels hold raw pointers and run without the GIL. After a storage has moved to a
copy, a kernel in another thread may still be reading the old memory.
"""

import gc
import itertools
import operator
import sys
import threading
from types import FrameType
from typing import NamedTuple

from torchferry._native import core as native

# A thread whose innermost frame is in one of these is waiting, unless that frame is a `run`
# method, which calls any function that it was given.
_WAITING = {
    "concurrent.futures.thread",
    "multiprocessing.connection",
    "selectors",
    "socket",
    "threading",
}


class Progress(NamedTuple):
    """How far a thread has come."""

    frame: int
    instruction: int
    cpu_time: int | None


Snapshot = dict[int, Progress]


def snapshot() -> Snapshot:
    """The progress of every other Python thread that may be in a kernel, by its identifier."""
    collecting = gc.isenabled()
    if collecting:  # Otherwise another thread may be about to enable it.
        gc.disable()  # A collection inside _current_frames can deadlock Python 3.11.
    try:
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        frames = {thread: frame for thread, frame in frames.items() if not _is_waiting(frame)}
        if not frames:
            return {}
        # Asking for the clock of a thread that has ended can crash. No bytecode runs between
        # listing the threads and reading their clocks here, so none of them can end.
        threads, same = itertools.tee(
            itertools.chain.from_iterable(map(operator.call, [sys._current_frames]))
        )
        times = dict(zip(threads, map(native.thread_time, same), strict=True))
    finally:
        if collecting:
            gc.enable()
    return {
        thread: Progress(id(frame), frame.f_lasti, times[thread])
        for thread, frame in frames.items()
        if thread in times
    }


def _is_waiting(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in _WAITING and frame.f_code.co_name != "run"


def ran_between(before: Snapshot, after: Snapshot) -> Snapshot:
    """The threads of `after` that may have done anything since `before`."""
    return {t: now for t, now in after.items() if now.cpu_time is None or before.get(t) != now}


def still_in_call(before: Snapshot, after: Snapshot) -> Snapshot:
    """The threads of `before` that are at the same instruction in `after`."""
    return {
        thread: then
        for thread, then in before.items()
        if thread in after and after[thread][:2] == then[:2]
    }

"""SciPy's SuperLU, with factors that any thread may drop.

SciPy (1.17 at least) frees factors only on the thread that made them, and autograd drops its graph
on other threads. So one thread makes them all, and frees them.
"""

import functools
import os
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

_Jobs = queue.SimpleQueue[Callable[[], None]]


@functools.cache
def _jobs(process: int) -> _Jobs:
    """The queue of the thread. Unlike an executor's, it may be used during garbage collection."""
    jobs = _Jobs()

    def work() -> None:
        while True:
            jobs.get()()

    threading.Thread(target=work, name="torchferry-superlu", daemon=True).start()
    return jobs


class SuperLU:
    def __init__(self, matrix: scipy.sparse.csc_array) -> None:
        held: list[scipy.sparse.linalg.SuperLU] = []
        self._held = held
        done: Future[None] = Future()

        def factor() -> None:
            try:
                held.append(scipy.sparse.linalg.splu(matrix))
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        jobs = _jobs(os.getpid())  # A forked child needs a thread of its own.
        weakref.finalize(self, jobs.put, held.clear).atexit = False
        jobs.put(factor)
        done.result()

    def solve(self, b: np.ndarray, transposition: str) -> np.ndarray:
        return np.asarray(self._held[0].solve(b, transposition))

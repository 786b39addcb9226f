"""Ops beside other threads: forks, interrupts and the threads of workers=."""

import itertools
import multiprocessing
import signal
import threading

import pytest
import torch

from tests.platforms import needs_fork
from torchferry import numpy_op


@needs_fork
@pytest.mark.parametrize("place", ["out", "function"])
def test_child_of_a_fork_calls_an_op_that_another_thread_is_in(place):
    inside, leave = threading.Event(), threading.Event()

    def pause(x, here):
        if here == place and not inside.is_set():
            inside.set()
            leave.wait()
        return x

    op = numpy_op(lambda x: -pause(x, "function"), out=lambda x: pause(x, "out"))

    def work():
        assert torch.vmap(op)(torch.ones(1)) == numpy_op(lambda x: -x)(torch.ones(1)) == -1

    thread = threading.Thread(target=work)
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    thread.start()
    inside.wait()
    child.start()
    leave.set()
    thread.join()
    child.join(120)
    assert child.exitcode == 0


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_workers_stop_at_an_interrupt_or_an_error(error, request):
    # A shell starts a background job with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    calls, failed = itertools.count(), threading.Event()

    def function(x):
        next(calls)
        if threading.current_thread() is threading.main_thread():
            failed.set()
            if error is KeyboardInterrupt:
                signal.raise_signal(signal.SIGINT)
            return 1 / 0
        failed.wait()
        return x

    threads, size = threading.active_count(), 2_000_000
    with pytest.raises(error):
        numpy_op(function, signature="()->()", workers=2)(torch.ones(size))
    assert next(calls) < size / 2
    assert threading.active_count() <= threads

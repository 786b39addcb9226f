"""The C core under mutation, threads and signals, and over many calls."""

import contextlib
import gc
import signal
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from torchferry import collate, tensor, to_numpy, to_torch


class Meddler:
    def __init__(self, action):
        self.action = action

    def __float__(self):
        self.action()
        return 1.0

    def __index__(self):
        self.action()
        return 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("change", [list.clear, lambda row: row.extend([0.0] * 10_000)])
def test_an_element_may_change_its_list(dtype, change):
    row = [float(n) for n in range(1000)]
    row[1] = Meddler(lambda: change(row))
    assert tensor([row], dtype=dtype).tolist() == [list(range(1000))]


@contextlib.contextmanager
def on_timer(handler):
    """Call `handler` after each millisecond of CPU time."""
    gc.disable()  # other libraries' collector callbacks would take the signals
    previous = signal.signal(signal.SIGVTALRM, lambda *_: handler())
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.001)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
        gc.enable()


needs_timers = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no interval timers")


@needs_timers
@pytest.mark.parametrize(
    ("function", "make"),
    [
        (tensor, lambda: [0.5] * 50_000_000),
        (tensor, lambda: [[[0.5] * 10] * 3000] * 3000),
        (tensor, lambda: [np.broadcast_to(np.uint8(1), 200_000_000)]),
        (to_torch, lambda: [[] for _ in range(1_000_000)]),
    ],
)
def test_signal_handlers_run_during_a_long_conversion(function, make):
    data, calls = make(), []

    def interrupt():
        # Signals that wait for the end of a C call are merged, so five prove that it looked.
        calls.append(None)
        if len(calls) == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), on_timer(interrupt):
        function(data)


@needs_timers
@pytest.mark.parametrize("options", [{}, {"pad": 7}, {"layout": torch.jagged}])
def test_a_signal_handler_may_empty_the_lists(options):
    rows = [[7.0] * 5_000_000 for _ in range(4)]

    def empty():
        for row in rows:
            row.clear()

    with on_timer(empty):
        made = tensor(rows, **options)
    assert not any(rows)
    assert (made.values() if made.is_nested else made).eq(7).all()


def test_other_threads_run_during_a_bulk_copy():
    data, seen, start = [np.broadcast_to(np.uint8(1), 100_000_000)], [], threading.Event()
    thread = threading.Thread(target=lambda: (start.wait(), seen.append(state)))
    previous = sys.getswitchinterval()
    state = "before"
    thread.start()
    sys.setswitchinterval(1000)  # so that only a released GIL lets the thread run
    try:
        tensor([1.0])
        start.set()
        state = "during"
        tensor(data)
        state = "after"
        thread.join()
    finally:
        sys.setswitchinterval(previous)
    assert seen == ["during"]


def test_eight_threads_get_right_results():
    def work(n):
        large = np.full(50_000, n, np.float32)
        for i in range(100):
            assert tensor([[n, i], [i]], pad=n).tolist() == [[n, i], [i, n]]
            assert np.array_equal(to_numpy(tensor([large, large[::-1]])), [large, large])
            batch = collate([{"x": large[:2], "y": i}] * 2)
            assert to_numpy(to_torch(to_numpy(batch)))["y"].tolist() == [i, i]
        return n

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == list(range(8))


def test_a_list_may_change_in_another_thread():
    rows, stop = [np.ones(50_000)] * 4, threading.Event()

    def churn():
        while not stop.wait(0.0001):
            rows[:] = [np.ones(50_000) for _ in range(len(rows) % 5 + 1)]

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        for _ in range(300):
            assert tensor(rows).min() == 1
    finally:
        stop.set()
        thread.join()


def calls_and_objects():
    number, array, ten, key = 1e300, np.ones(3), torch.ones(3), "key" + str(1)
    tracked, sparse, masked = (
        torch.ones(3, requires_grad=True),
        ten.to_sparse(),
        np.ma.masked_all(1),
    )
    row, cycle = [number, 2**40, np.float32(1)], [array]
    cycle.append(cycle)
    tree = {key: [array, (ten, tracked, None, row)]}
    calls = [
        lambda: tensor([row, array]),
        lambda: tensor([[1], row], pad=number),
        lambda: collate([{key: array, "n": number}] * 2),
        lambda: to_numpy(tree),
        lambda: to_torch(tree),
        lambda: to_numpy([ten.bfloat16(), sparse, ten.to("cpu", torch.cfloat).conj()]),
        lambda: tensor([row, [number]]),
        lambda: tensor([2**64]),
        lambda: collate([{key: array}, {"other": array}]),
        lambda: to_numpy(cycle),
        lambda: to_torch({key: (array, [masked])}),
    ]
    return calls, [
        number,
        array,
        ten,
        tracked,
        sparse,
        key,
        row,
        cycle,
        tree,
        masked,
        torch.float64,
    ]


@pytest.mark.parametrize("rounds", [500, pytest.param(100_000, marks=pytest.mark.slow)])
def test_nothing_leaks_on_good_and_bad_input(rounds):
    calls, objects = calls_and_objects()

    def run(count):
        for _ in range(count):
            for call in calls:
                with contextlib.suppress(ValueError, OverflowError):
                    call()
        gc.collect()
        return [sys.getrefcount(x) for x in objects], tracemalloc.get_traced_memory()[0]

    run(1)
    tracemalloc.start()
    try:
        references, memory = run(100)
        references_after, memory_after = run(rounds)
    finally:
        tracemalloc.stop()
    assert references_after == references
    assert memory_after - memory < 12_000  # the smallest object, once a round, would be more

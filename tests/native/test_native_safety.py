"""The C core under mutation, threads and signals, and over many calls."""

import _thread
import contextlib
import functools
import gc
import mmap
import signal
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import torchferry
from tests.versions import needs_torch_2_10
from torchferry import Pad, collate, tensor, to_numpy, to_torch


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


class Rearm:
    """Makes SIGINT pending when it is dropped. No Python code runs, which would handle it."""

    __del__ = staticmethod(functools.partial(_thread.interrupt_main, signal.SIGINT))


@contextlib.contextmanager
def inside_the_core(action):
    """Call `action` once, from a signal handler, in the middle of one call of the C core.

    A signal is always pending until then, so the handler runs at each check for signals. The
    callers of the core have no loops: three checks at one instruction come from within a call.
    """
    places, done = [], []

    def handler(number, frame):
        # Other frames run in between, such as the callbacks of the garbage collector.
        if frame.f_code.co_name in ("tensor", "to_torch", "try_core"):
            places.append((frame.f_code.co_name, frame.f_lasti))
            if places[-3:] == places[-1:] * 3:
                done.append(None)
                action()
        return None if done else Rearm()

    previous = signal.signal(signal.SIGINT, handler)
    try:
        Rearm()
        yield
    finally:
        done.append(None)
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(
    ("function", "make"),
    [
        (tensor, lambda: [0.5] * 5_000_000),
        (tensor, lambda: [[[0.5] * 10] * 700] * 700),
        (tensor, lambda: [np.broadcast_to(np.uint8(1), 70_000_000)]),
        pytest.param(
            tensor, lambda: [torch.ones(1000, dtype=torch.uint8)] * 50_000, marks=needs_torch_2_10
        ),
        (to_torch, lambda: [[] for _ in range(20_000)]),
    ],
)
def test_ctrl_c_stops_a_long_conversion(function, make):
    data = make()

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), inside_the_core(interrupt):
        function(data)


@pytest.mark.parametrize("options", [{}, {"pad": 7}, {"layout": torch.jagged}])
def test_a_signal_handler_may_empty_the_lists(options):
    rows = [[7.0] * 2_000_000 for _ in range(4)]
    with inside_the_core(lambda: [row.clear() for row in rows]):
        made = tensor(rows, **options)
    assert (made.values() if made.is_nested else made).numel() == 0


@needs_torch_2_10
def test_a_signal_handler_may_free_a_tensor():
    row = torch.ones(1000, dtype=torch.uint8)
    with (
        pytest.raises(ValueError, match="freed"),
        inside_the_core(lambda: row.untyped_storage().resize_(0)),
    ):
        tensor([row] * 50_000)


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
    large, mapped = torch.ones(20_000).double(), np.frombuffer(mmap.mmap(-1, 160_000))
    tree = {key: [array, (ten, tracked, None, row)]}
    calls = [
        lambda: tensor([row, array]),
        lambda: tensor([[1], row], pad=number),
        lambda: collate([{key: array, "n": number}] * 2),
        lambda: collate([{key: ten}, {key: row}], pad=Pad(0, mask=number, lengths="n")),
        lambda: tensor([ten, tracked, sparse]),
        lambda: tensor([large, mapped]),
        lambda: to_numpy([ten, array, masked], dtype={"float32": "float64"}),
        lambda: to_torch({key: array}, dtype=torch.float16),
        lambda: to_torch(array * number, dtype="uint8"),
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
        large,
        mapped,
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
        # CPython's cache of attribute lookups keeps up to 4,096 names alive.
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
        # Threads that other tests have left allocate too.
        places = [__file__, *(f"{module.__path__[0]}/*" for module in (torchferry, torch, np))]
        traces = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(True, place) for place in places]
        )
        return [sys.getrefcount(x) for x in objects], sum(trace.size for trace in traces.traces)

    tracemalloc.start()
    try:
        run(1)
        references, memory = run(100)
        references_after, memory_after = run(rounds)
    finally:
        tracemalloc.stop()
    assert references_after == references
    assert memory_after - memory < 12_000  # the smallest object, once a round, would be more

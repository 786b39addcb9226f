"""A source is released once its last sharer has copied it, and never under a reader."""

import contextlib
import gc
import os
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import torchferry
from tests.memory.readonly.conftest import frozen
from tests.platforms import needs_linux, needs_thread_clocks
from torchferry import to_numpy, to_torch

pytestmark = pytest.mark.usefixtures("hook")


def shared_with_watch(sharers=1):
    """Tensors of 1 MB of ones, and a weak reference to the owner of their memory."""
    owner = np.ones(1 << 18, np.float32)
    return *(to_torch(frozen(owner)) for _ in range(sharers)), weakref.ref(owner)


@needs_thread_clocks
def test_the_last_sharer_to_copy_releases_the_source():
    def is_released():
        first, second, alive = shared_with_watch(2)
        array = to_numpy(first)
        first += 1
        assert array.max() == 1
        del array
        assert alive() is not None
        second += 2
        assert (first.mean().item(), second.mean().item()) == (2, 3)
        return alive() is None

    # A thread of the test runner that wakes meanwhile puts the release off.
    assert any(is_released() for _ in range(10))


def test_an_array_of_the_source_outlasts_the_copy():
    tensor, alive = shared_with_watch()
    array = to_numpy(tensor)
    tensor.zero_()
    assert alive() is not None
    assert array.all()


@contextlib.contextmanager
def thread_in_one_call():
    """A thread that stays in one call into C. Yields a function that makes it run in there."""
    requests, answers = queue.SimpleQueue(), queue.SimpleQueue()
    thread = threading.Thread(target=list, args=[map(answers.put, iter(requests.get, None))])

    def wake():
        requests.put(1)
        answers.get()

    thread.start()
    try:
        wake()
        yield wake
    finally:
        requests.put(None)
        thread.join()


@needs_thread_clocks
def test_a_source_is_kept_while_a_thread_may_be_reading_it():
    def is_released():
        with thread_in_one_call() as wake:
            tensor, alive = shared_with_watch()
            wake()
            tensor += 1
            assert tensor.min() == 2
            assert alive() is not None
        shared_with_watch()
        return alive() is None

    assert any(is_released() for _ in range(10))


@pytest.mark.parametrize("where", ["main thread", "other thread", "write in other thread"])
@pytest.mark.parametrize("is_polling", [False, True])
def test_an_update_loop_keeps_no_earlier_step(where, is_polling):
    pd = pytest.importorskip("pandas", "3")
    steps = []

    def loop(add):
        series = pd.Series(np.zeros(1 << 17))
        for _ in range(50):
            tensor = to_torch(series)
            if is_polling:  # as a thread that sleeps in a loop does
                wake()
            add(tensor, 1)
            array = to_numpy(tensor)
            steps.append(weakref.ref(array))
            series = pd.Series(array, copy=False)
        assert (series == 50).all()
        return sum(step() is not None for step in steps)

    with ThreadPoolExecutor(1) as pool, thread_in_one_call() as wake:
        if where == "other thread":
            kept = pool.submit(loop, torch.Tensor.add_).result()
        elif where == "main thread":
            kept = loop(torch.Tensor.add_)
        else:
            kept = loop(lambda tensor, one: pool.submit(tensor.add_, one).result())
    assert kept <= 10


def test_round_trips_without_a_write_keep_no_earlier_step():
    array = to_numpy(shared_with_watch()[0])
    first = weakref.ref(array)
    array = to_numpy(to_torch(array))
    assert first() is None
    assert array.all()


def test_a_reader_in_another_thread_never_sees_freed_memory():
    barrier = threading.Barrier(2)

    def read(half):
        barrier.wait()
        return half.min().item()

    with ThreadPoolExecutor(1) as pool:
        for _ in range(3):
            # So large that freeing it unmaps it.
            tensor = to_torch(frozen(np.ones(40 << 20, np.uint8)))
            lowest = pool.submit(read, tensor[1:].expand(8, -1))
            barrier.wait()
            tensor[0] = 0
            assert lowest.result() == 1


def resources():
    """Megabytes of private memory, descriptors and mappings."""
    gc.collect()
    memory = int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) / 1024
    mappings = Path("/proc/self/maps").read_text().count("\n")
    return memory, len(os.listdir("/proc/self/fd")), mappings


@needs_linux
@pytest.mark.slow
def test_a_long_run_ends_with_the_resources_it_began_with(path):
    pd, pa = pytest.importorskip("pandas", "3"), pytest.importorskip("pyarrow")
    ones = np.ones(1 << 15, np.float32)
    state = {"series": pd.Series(0 * ones), "array": frozen(ones), "updates": 0}

    def update():
        tensor = to_torch(state["series"])
        tensor += 1
        state.update(series=pd.Series(to_numpy(tensor), copy=False), updates=state["updates"] + 1)

    def refuse():
        with pytest.raises(ValueError, match="missing"):
            to_torch(pa.array([1, None]))

    conversions = [
        update,
        lambda: state.update(array=to_numpy(to_torch(state["array"]))),
        lambda: to_torch(np.load(path, mmap_mode="r"))[:9].neg_(),
        lambda: to_torch(np.load(path, mmap_mode="r")[: 1 << 15]).neg_(),
        lambda: to_torch(pa.chunked_array([ones, ones])),
        lambda: to_torch({"a": pa.array(ones), "b": [ones[::-1], frozen(ones)]}, dtype="float64"),
        lambda: to_numpy({"a": torch.ones(9, dtype=torch.bfloat16, requires_grad=True) * 2}),
        lambda: torchferry.tensor([[1, 2], [3]], pad=0),
        lambda: torchferry.collate([{"x": ones, "y": 1}] * 9),
        refuse,
    ]

    def run(count):
        for index in np.random.default_rng(0).integers(len(conversions), size=count):
            conversions[index]()
        return resources()

    before, after = run(2_000), run(100_000)
    assert (state["series"] == state["updates"]).all()
    assert after[0] - before[0] < 8
    assert after[1] == before[1]
    assert after[2] - before[2] < 8  # Allocators add and merge a few of their own.

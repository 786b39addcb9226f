"""Large batches outside workers reuse memory, and are ordinary tensors."""

import io
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.platforms import needs_fork
from torchferry import collate
from torchferry._memory.batches import pool

WIDTH = 1 << 18


def batch_of(value, width=WIDTH, make=np.full):
    return collate([make((width,), float(value))] * 2)


def watch(batch):
    """A weak reference that lives as long as the memory of `batch`."""
    return weakref.ref(batch.untyped_storage())


@pytest.fixture(autouse=True)
def size_is_known():
    batch_of(0)


@pytest.mark.parametrize("make", [np.full, torch.full])
def test_a_loop_alternates_between_two_buffers(make):
    batch_of(0, make=make)
    buffers = []
    for step in range(8):
        batch = batch_of(step, make=make)
        assert (batch == step).all()
        buffers.append(watch(batch))
    assert all(buffer() is not None for buffer in buffers)
    assert len({id(buffer()) for buffer in buffers}) == 2


def saved_for_backward(batch):
    weight = torch.ones(batch.shape, dtype=batch.dtype, requires_grad=True)
    loss = (weight * batch).sum()
    return lambda: torch.autograd.grad(loss, weight)[0]


KEEPERS = {
    "tensor": (lambda t: t, lambda t: t),
    "slice": (lambda t: t[1, 5:9], lambda t: t),
    "detached": (torch.Tensor.detach, lambda t: t),
    "array": (torch.Tensor.numpy, lambda a: a),
    "dlpack": (torch.utils.dlpack.to_dlpack, torch.from_dlpack),
    "storage": (torch.Tensor.untyped_storage, lambda s: torch.empty(0).double().set_(s)),
    "storage slice": (lambda t: t.untyped_storage()[:8], lambda s: torch.empty(0).double().set_(s)),
    "autograd": (saved_for_backward, lambda gradient: gradient()),
    "lazy clone": (torch._lazy_clone, lambda t: t),
}


@pytest.mark.parametrize(("keep", "read"), KEEPERS.values(), ids=KEEPERS)
def test_what_is_kept_never_changes(keep, read):
    kept = keep(batch_of(7))
    others = [batch_of(0) for _ in range(5)]
    assert (read(kept) == 7).all()
    assert not any(other.any() for other in others)


@pytest.mark.parametrize(
    "use",
    [
        torch.Tensor.numpy,
        torch.Tensor.share_memory_,
        lambda t: t.resize_(3, WIDTH),
        lambda t: t.untyped_storage().resize_(0),
    ],
)
def test_a_batch_is_ordinary_whatever_became_of_the_last(use):
    use(batch_of(1))
    batch = batch_of(2)
    storage = batch.untyped_storage()
    assert (storage.nbytes(), storage.is_shared(), batch._base) == (batch.nbytes, False, None)
    file = io.BytesIO()
    torch.save(batch, file)
    assert (torch.load(io.BytesIO(file.getvalue())) == 2).all()
    assert (batch.resize_(3, WIDTH)[:2] == 2).all()


def test_a_batch_made_in_inference_mode_does_not_mark_the_next():
    with torch.inference_mode():
        assert batch_of(1).is_inference()
    assert not batch_of(1).is_inference()


def test_threads_never_get_the_same_buffer():
    def is_right(value):
        return all((batch_of(value) == value).all() for _ in range(20))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, range(4)))


def test_idle_memory_stays_under_the_cap():
    # Never written to, so they take no memory.
    tensors = [pool.empty(pool.MAX_BYTES // 4, dtype=torch.uint8, device="cpu") for _ in range(10)]
    alive = list(map(watch, tensors))
    del tensors
    assert sum(storage() is not None for storage in alive) == 4


def test_nothing_is_kept_for_a_size_that_comes_once_or_no_longer_comes():
    once = watch(batch_of(1, WIDTH + 12_345))
    assert once() is None
    old = watch(batch_of(1))
    assert old() is not None
    for _ in range(pool.MAX_AGE + 1):
        batch_of(1, WIDTH // 2)
    assert old() is None


def test_the_pool_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("TORCHFERRY_DISABLE", "pool")
    buffer = watch(batch_of(1))
    assert buffer() is None


@needs_fork
def test_a_process_forked_while_a_thread_collates_can_collate():
    done = threading.Event()

    def collate_for_ever():
        while not done.is_set():
            batch_of(1)

    with ThreadPoolExecutor(1) as threads:
        threads.submit(collate_for_ever)
        try:
            for _ in range(5):
                if (child := os.fork()) == 0:
                    try:
                        signal.alarm(60)
                        buffers = [watch(batch_of(2)) for _ in range(3)]
                        os._exit(0 if buffers[1]() is buffers[2]() is not None else 1)
                    finally:
                        os._exit(2)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            done.set()

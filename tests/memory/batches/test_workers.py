"""Batches from DataLoader workers arrive whole, stay as they are, and leave nothing behind."""

import copy
import functools
import gc
import io
import multiprocessing
import multiprocessing.queues
import os
import signal
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from tests.memory.batches.subjects import (
    BATCH,
    SIZES,
    Numbered,
    edit,
    exists,
    is_batch,
    kill,
    load,
    mapped_count,
    names_in,
    segments,
    spying_context,
    wait_until,
    with_pid,
)
from tests.platforms import QUICKEST_START, needs_fork, needs_linux
from torchferry import collate, hand_over, to_numpy, to_torch

pytestmark = pytest.mark.usefixtures("kind")

# A worker that is not forked takes seconds to import torch.
OTHER_STARTS = [name for name in multiprocessing.get_all_start_methods() if name != QUICKEST_START]
STARTS = [QUICKEST_START, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_STARTS)]


@pytest.mark.parametrize(
    ("start", "workers", "persistent"),
    [
        (QUICKEST_START, 2, False),
        (QUICKEST_START, 2, True),
        *((name, 1, True) for name in OTHER_STARTS),
        *(pytest.param(name, 2, False, marks=pytest.mark.slow) for name in OTHER_STARTS),
    ],
)
def test_what_is_kept_never_changes(start, workers, persistent):
    keepers = [lambda t: t, lambda t: t[:, -1:], torch.Tensor.numpy, np.from_dlpack, None, None]
    loader = load(Numbered(24), start=start, workers=workers, persistent_workers=persistent)
    kept = []
    for _ in range(2):
        for number, batch in enumerate(loader):
            assert all(is_batch(batch[name], number) for name in SIZES)
            if keep := keepers[number % len(keepers)]:
                kept += [(keep(values), number) for values in batch.values()]
    del loader, batch
    assert mapped_count() == 32
    assert all(is_batch(values, number) for values, number in kept)


class ReadyMade:
    def __len__(self):
        return 20

    def __getitem__(self, n):
        return {"small": torch.full((3,), n), "large": torch.full((100_000,), n), "name": str(n)}


def test_ready_made_batches_are_handed_over_whole():
    batches = [ReadyMade()[n] for n in range(20)]
    assert hand_over(batches) is batches
    loader = DataLoader(ReadyMade(), None, collate_fn=hand_over, num_workers=1)
    arrived = list(loader)
    assert mapped_count() == 20 and not arrived[0]["small"].is_shared()
    for ours, theirs in zip(arrived, batches, strict=True):
        assert ours.pop("name") == theirs.pop("name")
        torch.testing.assert_close(ours, theirs)


WIDTH = 100_000
FIELDS = {
    "array": lambda n: np.full(WIDTH, n),
    "reversed": lambda n: np.arange(WIDTH, dtype=">i4")[::-1],
    "tensor": lambda n: torch.full((WIDTH,), n),
    "ragged tensors": lambda n: torch.ones(n * WIDTH),
    "ragged arrays": lambda n: np.ones(n * WIDTH),
    "tokens": lambda n: [7] * n * WIDTH,
}


@pytest.mark.parametrize("make", FIELDS.values(), ids=FIELDS)
def test_a_worker_builds_a_large_field_straight_into_a_segment(make):
    samples, pad = [make(1), make(2)], functools.partial(collate, pad=0)
    (batch,) = load(samples, pad)
    assert mapped_count() == 1
    assert torch.equal(batch, pad(samples))


@needs_fork
def test_a_forked_process_keeps_a_batch_that_its_parent_has_dropped():
    batches = iter(load(Numbered(20)))
    first = next(batches)
    theirs, ours = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.read(theirs, 1)
            os._exit(0 if is_batch(first["large"], 0) else 1)
        finally:
            os._exit(2)
    del first
    count = sum(1 for _ in batches)
    os.write(ours, b".")
    os.close(ours)
    os.close(theirs)
    assert (count, os.waitpid(child, 0)[1]) == (19, 0)


def test_any_number_of_batches_can_be_kept_and_few_hold_a_handle(kind):
    batches = list(load(Numbered(150), workers=2))
    assert mapped_count() == (150 if kind == "anonymous files" else 64)
    assert all(is_batch(batch[name], n) for n, batch in enumerate(batches) for name in SIZES)


def test_a_batch_may_have_more_large_fields_than_a_worker_has_segments():
    sizes = dict.fromkeys(range(70), SIZES["large"])
    for number, batch in enumerate(load(Numbered(3, sizes))):
        assert all(is_batch(batch[name], number) for name in sizes)
        assert not any(values.is_shared() for values in batch.values())  # so it holds no descriptor


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("start", STARTS)
def test_what_a_wrapping_collate_fn_edits_or_adds_arrives(start):
    dataset = Numbered(6)
    batches = list(load(dataset, edit, start))
    for batch, expected in zip(batches, DataLoader(dataset, BATCH, collate_fn=edit), strict=True):
        assert batch.pop("added") == expected.pop("added")
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)
        for field in batch.values():
            assert field["view"].T.stride() == field["edited"].stride()
            assert type(field["parameter"]) is torch.nn.Parameter
            assert field["tracked"].requires_grad
            field["edited"].zero_()
            assert not field["view"].any()


def test_a_worker_may_keep_batches_and_send_them_again():
    cache = []

    def first_three_again(samples):
        cache.append(collate(samples))
        return cache[(len(cache) - 1) % 3]

    for number, batch in enumerate(load(Numbered(12), first_three_again)):
        assert all(is_batch(batch[name], number % 3) for name in SIZES)


def test_what_a_wrapper_computes_holds_no_descriptor_and_a_constant_is_moved_once():
    constant = torch.arange(100_000)

    def wrapper(samples):
        return collate(samples)["large"].double(), constant

    batches = list(load(Numbered(5), wrapper))
    for number, (computed, received) in enumerate(batches):
        assert is_batch(computed, number)
        assert not computed.is_shared()
        assert torch.equal(received, constant)
    assert len({received.data_ptr() for _, received in batches}) == 2


class Batches(IterableDataset):
    def __iter__(self):
        samples = Numbered(9)
        yield from [collate([samples[n], samples[n + 1]]) for n in range(0, 18, 2)]


def test_a_dataset_may_collate_for_itself():
    batches = list(
        DataLoader(Batches(), None, num_workers=1, multiprocessing_context=QUICKEST_START)
    )
    assert [is_batch(batch["large"], n) for n, batch in enumerate(batches)] == [True] * 9


@pytest.mark.parametrize("name", SIZES)
def test_the_consumer_gets_plain_tensors(name):
    values = next(iter(load(Numbered(1))))[name]
    assert (type(values), values._base, values.is_contiguous()) == (torch.Tensor, None, True)
    assert values.untyped_storage().nbytes() == values.nbytes
    file = io.BytesIO()
    torch.save([values, values.float()], file)
    for duplicate in (torch.load(io.BytesIO(file.getvalue()))[0], copy.deepcopy(values)):
        assert is_batch(duplicate, 0)
    array = values.add_(BATCH).numpy()
    sent = ForkingPickler.loads(ForkingPickler.dumps(values))
    assert values.is_shared()
    del values
    assert is_batch(sent, 1)
    assert is_batch(array, 1)


def test_a_batch_can_be_sent_through_another_loader():
    batches = list(load(Numbered(3)))
    again = DataLoader(batches, None, num_workers=1, multiprocessing_context=QUICKEST_START)
    assert [is_batch(batch["large"], n) for n, batch in enumerate(again)] == [True] * 3


@needs_fork
def test_a_batch_on_a_queue_is_shared_with_the_process_that_gets_it():
    context = torch.multiprocessing.get_context("fork")
    pipe = context.SimpleQueue()
    child = context.Process(target=lambda: [values.add_(BATCH) for values in pipe.get().values()])
    child.start()
    batch = next(iter(load(Numbered(3))))
    pipe.put(batch)
    child.join()
    assert all(is_batch(batch[name], 1) for name in SIZES)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The argument .device. of Tensor")  # from torch 2.9's loader
def test_batches_can_be_pinned():
    for number, batch in enumerate(load(Numbered(9), pin_memory=True)):
        assert all(batch[name].is_pinned() and is_batch(batch[name], number) for name in SIZES)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("start", STARTS)
def test_early_breaks_leave_nothing_behind_and_the_next_epoch_is_whole(start, persistent, kind):
    loader = load(Numbered(12), with_pid, start, persistent_workers=persistent)
    for _ in range(10 if persistent or start == "fork" else 2):
        worker, first = next(iter(loader))
    assert mapped_count() == 1
    assert persistent == (worker in [child.pid for child in multiprocessing.active_children()])
    if sys.platform == "linux":
        assert segments()[1] == (kind == "named files")
        assert not persistent or segments(worker)[1] <= 2 * 8
    assert [is_batch(batch["large"], n) for n, (_, batch) in enumerate(loader)] == [True] * 12
    assert is_batch(first["large"], 0)


@pytest.mark.parametrize("start", STARTS)
def test_a_killed_worker_is_reported_and_its_batches_stay_valid(start):
    batches = iter(load(Numbered(10**9), with_pid, start, timeout=0))
    worker, first = next(batches)
    kill(batches, worker)
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        for _batch in batches:
            pass
    assert all(is_batch(first[name], 0) for name in SIZES)


@pytest.mark.parametrize("length", [0, 3500, 100_000, 20_000_000])
def test_a_message_is_too_short_for_a_killed_worker_to_leave_half_of_it(length):
    sizes = []
    context = spying_context(lambda message: sizes.append(len(message)) or message)
    ((batch, text),) = load(Numbered(1), lambda samples: (collate(samples), "a" * length), context)
    assert 0 < max(sizes) + 4 <= 4096  # Linux's PIPE_BUF
    assert all(is_batch(batch[name], 0) for name in SIZES) and text == "a" * length


def test_small_tensors_may_add_up_to_any_size():
    sizes = dict.fromkeys(range(80), 125_000)
    for number, batch in enumerate(load(Numbered(3, sizes))):
        assert all(is_batch(batch[name], number) for name in sizes)


@pytest.mark.parametrize("name", SIZES)
def test_a_message_that_is_read_again_raises_and_never_gives_another_batch(name):
    messages = []
    context = spying_context(lambda message: messages.append(message) or message)
    for number, batch in enumerate(load(Numbered(9), lambda s: collate(s)[name], context)):
        assert is_batch(batch, number)
    with pytest.raises(FileNotFoundError):
        ForkingPickler.loads(messages[0])


@needs_fork
@pytest.mark.parametrize("name", SIZES)
def test_a_workers_own_queue_shares_tensors_as_in_torch(name):
    context = torch.multiprocessing.get_context("fork")
    own, received, written = context.SimpleQueue(), context.Event(), context.Event()

    def send_then_write(samples):
        tensors = [collate(samples)[name], torch.zeros(SIZES[name])]
        own.put(tensors)
        assert received.wait(60)
        for values in tensors:
            values.fill_(7)
        written.set()

    batches = iter(load(Numbered(1), send_then_write))
    tensors = own.get()
    received.set()
    assert written.wait(60) and list(batches) == [None]
    assert all((values == 7).all() for values in tensors)


def test_tensors_are_aligned_as_torch_aligns_them():
    sizes = {size: size for size in (4, 12, 100, 1000, 5000, 70_000, 160_000)}
    for batch in load(Numbered(4, sizes)):
        assert {values.data_ptr() % 64 for values in batch.values()} == {0}


@needs_fork
def test_a_forked_process_shares_no_write_with_a_batch_of_any_size():
    batch = next(iter(load(Numbered(1))))
    writer = multiprocessing.get_context("fork").Process(
        target=lambda: [values.numpy().fill(9) for values in batch.values()]
    )
    writer.start()
    writer.join()
    assert writer.exitcode == 0
    assert all(is_batch(values, 0) and not values.is_shared() for values in batch.values())


def test_no_python_code_runs_as_a_batch_is_freed_so_no_signal_is_lost(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(1 << 18))
    kept = [*load(Numbered(2)), to_torch(np.load(tmp_path / "a.npy", mmap_mode="r"))]
    kept.append(to_numpy(kept))
    calls = []
    gc.collect()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    kept.clear()
    sys.setprofile(None)
    assert not calls
    assert mapped_count() == 0


@needs_linux
def test_a_worker_that_is_killed_as_its_batch_is_opened_gets_torchs_error():
    def kill_then_pass_on(message):
        (worker,) = set(multiprocessing.active_children()) - before
        worker.kill()
        while os.path.exists(f"/proc/{worker.pid}/fd/0"):
            pass
        wait_until(lambda: not any(map(exists, names_in(message))))
        return message

    for _ in range(10):
        before = set(multiprocessing.active_children())
        batches = iter(load(Numbered(100), start=spying_context(kill_then_pass_on)))
        handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's would raise first.
        try:
            with pytest.raises(RuntimeError, match="DataLoader worker"):
                next(batches)
            del batches
            gc.collect()
        finally:
            signal.signal(signal.SIGCHLD, handler)


def test_the_main_process_pickles_as_before():
    before = ForkingPickler(io.BytesIO()).dispatch_table
    collate([Numbered(1)[0]])
    assert len(list(load(Numbered(2)))) == 2
    assert ForkingPickler(io.BytesIO()).dispatch_table == before

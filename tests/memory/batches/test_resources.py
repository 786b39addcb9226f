"""A loader's segments are recycled, bounded in number, and gone when their worker is."""

import ctypes
import gc
import os
import platform
import tempfile
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader, default_collate

from tests.memory.batches.subjects import (
    BATCH,
    SIZES,
    Numbered,
    count_faults,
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
from tests.platforms import needs_linux
from torchferry import collate

pytestmark = pytest.mark.usefixtures("kind")


@pytest.mark.parametrize("end", ["finished", "abandoned", "killed"])
def test_named_segments_are_recycled_and_do_not_outlast_their_worker(kind, end):
    if kind == "anonymous files":
        pytest.skip("these have no name, and Linux frees them with their last process")
    names = set()

    def see(message):
        names.update(names_in(message))
        return message

    batches = iter(load(Numbered(100), with_pid, spying_context(see), timeout=0))
    for number in range(90):
        worker, batch = next(batches)
        assert is_batch(batch["large"], number)
    # A segment that lay idle for 8 batches is replaced. How often depends on the scheduler.
    assert 2 <= sum(map(exists, names)) <= 10 and len(names) <= 10 + 100 // 8 * 3
    if end == "killed":
        kill(batches, worker)
    elif end == "finished":
        assert sum(1 for _ in batches) == 10
    del batches, batch
    gc.collect()
    if end == "killed":
        wait_until(lambda: not any(map(exists, names)))
    assert not any(map(exists, names))


@needs_linux
def test_a_worker_that_is_killed_before_its_first_batch_leaves_no_file(tmp_path, monkeypatch):
    def die(samples):
        batch = collate(samples)
        os.kill(os.getpid(), 9)
        return batch

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        next(iter(load(Numbered(3), die, timeout=0)))
    wait_until(lambda: not any(tmp_path.glob("torchferry*")))
    assert not any(tmp_path.glob("torchferry*"))


@needs_linux
@pytest.mark.parametrize("depth", [2, 20])
def test_memory_is_recycled_in_proportion_to_the_prefetch_depth(depth, kind):
    seen = set()
    dataset = Numbered(100, {"large": SIZES["large"]})
    for worker, _batch in load(dataset, with_pid, prefetch_factor=depth, persistent_workers=True):
        mapped, opened = segments()
        assert (len(mapped), opened) == (1, kind == "named files")
        assert segments(worker)[1] <= 2 * (depth + 3)
        seen |= mapped
    # A segment that lay idle for 8 batches is replaced. How often depends on the scheduler.
    assert len(seen) <= depth + 3 + 100 // 8 * 3


@needs_linux
def test_memory_is_recycled_when_a_worker_collates_many_times_for_each_batch():
    def many_calls(samples):
        for _ in range(50):
            collate([1, 2])
        return collate(samples)["large"]

    seen = set()
    for _batch in load(Numbered(40), many_calls):
        seen |= segments()[0]
    assert len(seen) <= 10


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="a matter of glibc's malloc")
def test_a_worker_does_not_fault_its_samples_in_again_for_each_batch():
    # A forked worker would also fault on whatever free memory it inherits from this process.
    samples = Numbered(320, {"image": 150_000})
    loader = DataLoader(
        samples, 64, collate_fn=count_faults, num_workers=1, multiprocessing_context="spawn"
    )
    assert np.median(np.diff(list(loader))) < 200  # of 2,344 pages


@needs_linux
def test_a_worker_keeps_few_of_the_batches_that_were_kept_and_dropped():
    loader = load(Numbered(60, {"large": SIZES["large"]}), with_pid, persistent_workers=True)
    (worker,) = {pid for pid, _ in list(loader)}
    mapped, opened = segments(worker)
    assert len(mapped) == opened <= 12


@needs_linux
def test_a_worker_lets_go_of_sizes_that_no_longer_come():
    samples = [np.ones(2_000_000 if n < 10 else 3, np.uint8) for n in range(60)]
    loader = load(samples, with_pid, persistent_workers=True)
    (worker,) = {pid for pid, batch in loader if batch.all()}
    held = Path(f"/proc/{worker}/fd").iterdir()
    assert sum(file.stat().st_blocks for file in held if "batch" in os.readlink(file)) * 512 < 1e6


@needs_linux
def test_batches_of_varying_size_share_segments():
    lengths = np.random.default_rng(0).integers(1_100_000, 2_000_000, 30).repeat(BATCH)
    samples = [np.broadcast_to(np.uint8(n), length) for n, length in enumerate(lengths)]
    seen = set()
    for number, batch in enumerate(load(samples)):
        assert batch.untyped_storage().nbytes() == BATCH * lengths[number * BATCH]
        assert is_batch(batch, number)
        seen |= segments()[0]
    assert len(seen) <= 10


@needs_linux
def test_600_batches_can_be_kept_with_256_open_files():
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(256, len(os.listdir("/proc/self/fd")) + 128)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        batches = list(load(Numbered(600), workers=2))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(batches) == 600
    assert all(is_batch(batch[name], n) for n, batch in enumerate(batches) for name in SIZES)


def test_without_the_mechanism_a_worker_builds_in_torchs_shared_memory(monkeypatch):
    monkeypatch.setenv("TORCHFERRY_DISABLE", "hand-over")

    def sharing(samples):
        batch = collate(samples)
        return batch, [values.is_shared() for values in batch.values()]

    for number, (batch, shared) in enumerate(load(Numbered(3), sharing)):
        assert all(is_batch(batch[name], number) for name in SIZES)
        assert all(shared)
        assert mapped_count() == 0


@needs_linux
def test_a_worker_that_hides_its_descriptors_uses_named_files():
    def hide(worker):
        ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # not dumpable

    for number, batch in enumerate(load(Numbered(3), worker_init_fn=hide)):
        assert all(is_batch(batch[name], number) for name in SIZES)
        assert (len(segments()[0]), segments()[1]) == (1, 1)


@needs_linux
@pytest.mark.parametrize(("collate_fn", "uses_it"), [(collate, False), (default_collate, True)])
def test_batches_take_no_room_in_dev_shm_which_a_container_keeps_small(collate_fn, uses_it):
    def mapped():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line for line in lines if "/dev/shm/" in line and "/dev/shm/sem." not in line}

    gc.collect()
    before, in_workers, in_main = mapped(), set(), set()
    loader = load(Numbered(20), lambda samples: (collate_fn(samples), mapped()), workers=2)
    for number, (batch, in_worker) in enumerate(loader):
        assert all(is_batch(batch[name], number) for name in SIZES)
        in_workers |= in_worker
        in_main |= mapped()
    assert number == 19
    assert bool(in_workers - before) == bool(in_main - before) == uses_it

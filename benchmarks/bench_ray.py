"""torchferry.ray beside Ray's own iterators.

Run: python -m benchmarks.bench_ray [memory] [scalars] [images] [tokens]
"""

import functools
import logging
import sys

import numpy as np
import pyarrow as pa
import ray.data
import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.harness import Row, assert_same, median_times, private_megabytes, report
from benchmarks.local_ray import local_ray
from torchferry.ray import Collate, iter_torch_batches

RNG = np.random.default_rng(0)


def compare_epochs(work, ours, peer, theirs, target=None, use=len, rounds=3):
    """Time whole epochs of two sources of the same batches. `use` is the loop's body."""
    for a, b in zip(ours(), theirs(), strict=True):
        assert_same(a, b)

    def epoch(batches):
        for batch in batches():
            use(batch)

    runs = {"ours": functools.partial(epoch, ours), "theirs": functools.partial(epoch, theirs)}
    times = median_times(runs, rounds, slice_seconds=0)
    report(Row(work, peer, times["ours"], times["theirs"], target))


def scalars():
    blocks = [pa.table({f"c{i}": RNG.random(100_000) for i in range(20)}) for _ in range(5)]
    dataset = ray.data.from_arrow(blocks)
    compare_epochs(
        "500k rows of 20 scalars, batch 256",
        lambda: iter_torch_batches(dataset),
        "Ray iter_torch_batches",
        dataset.iter_torch_batches,
        target=20,
    )
    small = ray.data.from_arrow(blocks[0])
    for work, options in {
        "the same, 100k rows, to float32": {"dtypes": torch.float32},
        "the same, 100k rows, shuffled": {
            "local_shuffle_buffer_size": 10_000,
            "local_shuffle_seed": 0,
        },
    }.items():
        compare_epochs(
            work,
            functools.partial(iter_torch_batches, small, **options),
            "Ray iter_torch_batches",
            functools.partial(small.iter_torch_batches, **options),
        )
    compare_epochs(
        "the same, 100k rows, Collate",
        lambda: small.iter_torch_batches(collate_fn=Collate()),
        "Ray iter_torch_batches",
        small.iter_torch_batches,
    )


def images():
    def total(batch):
        return batch["data"].sum()

    block = RNG.random((200, 3, 224, 224), np.float32)
    dataset = ray.data.from_numpy([block] * 5)
    # No batch of 50 has to be joined from two blocks, some of 64 do, and all of 256.
    for size, use in ((50, len), (64, total), (256, len)):
        compare_epochs(
            f"1000 3x224x224 images, batch {size}" + (", sum" if use is total else ""),
            functools.partial(iter_torch_batches, dataset, batch_size=size),
            "Ray iter_torch_batches",
            functools.partial(dataset.iter_torch_batches, batch_size=size),
            target=1 if size in (50, 256) else 0.95,
            use=use,
            rounds=11,
        )


def tokens():
    def block():
        offsets = np.concatenate([[0], RNG.integers(8, 129, 50_000).cumsum()]).astype(np.int32)
        values = RNG.integers(1, 30_000, offsets[-1])
        return pa.table({"tokens": pa.ListArray.from_arrays(offsets, values)})

    def by_hand():
        for batch in dataset.iter_batches(batch_size=256, batch_format="numpy"):
            rows = [torch.tensor(row) for row in batch["tokens"]]
            yield {"tokens": pad_sequence(rows, batch_first=True)}

    dataset = ray.data.from_arrow([block() for _ in range(4)])
    compare_epochs(
        "200k token lists, batch 256",
        lambda: iter_torch_batches(dataset, pad=0),
        "NumPy batches + pad_sequence",
        by_hand,
        target=3,
    )


def memory():
    # The first pass warms up the allocators. The last is larger than the object store.
    for blocks, shown in ((10, False), (10, True), (100, True)):
        dataset = ray.data.range_tensor(blocks * 1000, shape=(2048,), override_num_blocks=blocks)
        peak = 0.0
        for batch in iter_torch_batches(dataset):
            batch["data"] += 1
            peak = max(peak, private_megabytes())
        if shown:
            print(f"streaming and writing {blocks * 16} MB: peak private memory {peak:.0f} MB")


def main(names=()):
    # Memory goes first, so that it does not count what the other sections leave allocated.
    sections = {run.__name__: run for run in (memory, scalars, images, tokens)}
    with local_ray(store_megabytes=1024):
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.execution_options.preserve_order = True
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        for name in names or sections:
            sections[name]()


if __name__ == "__main__":
    main(sys.argv[1:])

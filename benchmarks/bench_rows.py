"""Shuffled DataLoader epochs from Rows, beside the datasets that it replaces."""

import functools
import tempfile
import time
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, default_collate

from benchmarks.harness import (
    Row,
    assert_same,
    format_time,
    median_times,
    private_megabytes,
    report,
)
from torchferry import Pad, collate
from torchferry.data import Rows

BATCH = 256
RNG = np.random.default_rng(0)


class PerRow(Dataset):
    """What one writes for memory maps. The copy spares torch's warning about read-only arrays."""

    def __init__(self, columns):
        self.columns = columns

    def __len__(self):
        return len(self.columns["label"])

    def __getitem__(self, index):
        return {name: column[index].copy() for name, column in self.columns.items()}


def loader(dataset, collate_fn, workers):
    seeded = torch.Generator().manual_seed(0)
    return DataLoader(
        dataset, BATCH, shuffle=True, generator=seeded, collate_fn=collate_fn, num_workers=workers
    )


def compare_epochs(work, data, ours, peer, dataset, theirs, target=None, workers=0):
    before, start = private_megabytes(), time.perf_counter()
    rows = Rows(data)
    opening = time.perf_counter() - start
    loaders = {"ours": loader(rows, ours, workers), "theirs": loader(dataset, theirs, workers)}
    for _ in loader(rows, ours, workers):
        pass
    first, held = time.perf_counter() - start, private_megabytes() - before
    for a, b in zip(*loaders.values(), strict=True):
        assert_same(a, b)

    def epoch(batches):
        for _ in batches:
            pass

    runs = {name: functools.partial(epoch, batches) for name, batches in loaders.items()}
    times = median_times(runs, rounds=3, slice_seconds=0)
    report(Row(work, peer, times["ours"], times["theirs"], target))
    print(
        f"  Rows() took {format_time(opening)}, and {format_time(first)} with the first epoch; "
        f"private memory grew by {held:.0f} MB"
    )


def memory_maps(folder, count=200_000):
    columns = {
        "features": RNG.random((count, 64), np.float32),
        "weight": RNG.random(count, np.float32),
        "label": RNG.integers(10, size=count),
    }
    for name, column in columns.items():
        np.save(folder / f"{name}.npy", column)
    columns = {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in columns}
    peer = "per-row dataset", PerRow(columns), default_collate
    compare_epochs("200k rows of 3 memory maps", columns, collate, *peer, target=10)
    compare_epochs("the same, 2 workers", columns, collate, *peer, workers=2)


def hugging_face(folder, count=50_000):
    offsets = np.concatenate([[0], RNG.integers(8, 129, count).cumsum()]).astype(np.int32)
    ids = pa.ListArray.from_arrays(offsets, RNG.integers(1, 30_000, offsets[-1]))
    table = pa.table({"ids": ids, "label": RNG.integers(2, size=count)})
    datasets.Dataset(table).save_to_disk(folder / "tokens")
    dataset = datasets.load_from_disk(folder / "tokens")

    def by_hand(samples):
        return {
            "ids": pad_sequence([sample["ids"] for sample in samples], batch_first=True),
            "label": torch.stack([sample["label"] for sample in samples]),
        }

    def with_mask(samples):
        batch = by_hand(samples)
        return batch | {"mask": batch["ids"] != 0}

    padded = functools.partial(collate, pad={"ids": 0})
    masked = functools.partial(collate, pad={"ids": Pad(0, mask="mask")})
    for work, data, ours, theirs, target in [
        ("50k token lists, Hugging Face", dataset, padded, by_hand, 30),
        ("the same, shuffle(), with a mask", dataset.shuffle(0), masked, with_mask, None),
    ]:
        compare_epochs(
            work, data, ours, "its torch format", data.with_format("torch"), theirs, target
        )


def main():
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        memory_maps(Path(folder))
        hugging_face(Path(folder))


if __name__ == "__main__":
    main()

"""Datasets and collate functions for the loader tests, where a spawned worker can import them."""

import contextlib
import os
import resource
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

from torchferry import collate

BATCH = 2
# The bytes of one sample. A batch of the first two is copied on its way, and the third is mapped.
SIZES = {"small": 8, "medium": 40_000, "large": 160_000}


class Numbered:
    """Sample `n` has the number `n` in every element of every field."""

    def __init__(self, batches, sizes=SIZES):
        self.length, self.sizes = batches * BATCH, sizes

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {name: np.full(size // 4, index, np.int32) for name, size in self.sizes.items()}


def load(dataset, collate_fn=collate, start="fork", workers=1, **options):
    options = {"num_workers": workers, "multiprocessing_context": start, "timeout": 120} | options
    return DataLoader(dataset, BATCH, collate_fn=collate_fn, **options)


def is_batch(values, number):
    """Whether `values` is a field of the batch `number`, or some columns of one."""
    expected = np.arange(BATCH)[:, None] + number * BATCH
    return len(values) == BATCH and (np.asarray(values) == expected).all()


def segments(process="self"):
    """The inodes of the segments that a process has mapped, and how many it has open."""
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    opened = 0
    for link in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            opened += "torchferry-batch" in os.readlink(link)
    return {line.split()[4] for line in lines if "torchferry-batch" in line}, opened


def with_pid(samples):
    return os.getpid(), collate(samples)


def edit(samples):
    """Does what wrapping collate functions do. Gives the same in a worker and outside one."""
    batch = collate(samples)
    for name in list(batch):
        values = batch[name].add_(1)
        batch[name] = {
            "edited": values,
            "view": values.T[1:],
            "other dtype": values.view(torch.uint8),
            "array": values.numpy(),
            "through numpy": torch.from_numpy(values.numpy()),
            "computed": values.to(torch.bfloat16),
            "parameter": torch.nn.Parameter(values.float()),
            "tracked": values.float().requires_grad_(),
            "moved": collate(samples)[name].share_memory_().neg_(),
            "sparse": values[:, :2].to_sparse(),
            "empty": values[:0].clone(),
            "scalar": values.sum(),
            "conjugate": (values * 1j).conj(),
            "negative": (values * 1j).conj().imag,
        }
    return batch | {"added": "text"}


def count_faults(samples):
    collate(samples)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

"""The seed and the next epoch of a `Batches`, in memory that its workers share.

A worker iterates over a copy of the dataset, and one that is not persistent takes what it knows
to its end. So this is the only place in which one epoch can leave word for the next.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry._native import core as native

# So many loaders over one dataset can start at the same time.
_PASSES = 8
_MAX_WORKERS = 256
_PASS = np.dtype(
    [("loader", "i8"), ("epoch", "i8"), ("skip", "i8"), ("has_joined", "?", _MAX_WORKERS)]
)
_LAYOUT = np.dtype(
    [
        ("lock", "i8"),
        ("seed", "i8"),
        ("epoch", "i8"),
        ("skip", "i8"),
        ("is_in_workers", "i8"),
        ("pass_count", "i8"),
        ("passes", _PASS, _PASSES),
    ]
)


class Start(NamedTuple):
    """Where a pass begins: in which epoch, and after how many of its rank's batches."""

    epoch: int
    skip: int = 0


class Counter:
    """It lies in the tensor `memory`, which torch shares with a spawned worker."""

    def __init__(self, memory: torch.Tensor | None = None) -> None:
        if memory is None:
            memory = torch.zeros(_LAYOUT.itemsize, dtype=torch.uint8, device="cpu")
        self.memory = memory.share_memory_()
        self._shared: Any = self.memory.numpy().view(_LAYOUT)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Any]:
        while not native.try_lock(self._shared["lock"]):
            time.sleep(0)
        try:
            yield self._shared[0]
        finally:
            native.unlock(self._shared["lock"])

    @property
    def seed(self) -> int:
        return int(self._shared["seed"][0])

    @seed.setter
    def seed(self, seed: int) -> None:
        self._shared["seed"] = seed

    @property
    def is_in_workers(self) -> bool:
        """Whether the latest pass was by workers, and no start has been set since."""
        return bool(self._shared["is_in_workers"][0])

    def upcoming(self) -> Start:
        """Where the next pass begins."""
        with self._locked() as shared:
            return Start(int(shared["epoch"]), int(shared["skip"]))

    def set_upcoming(self, start: Start) -> None:
        with self._locked() as shared:
            shared["epoch"], shared["skip"], shared["is_in_workers"] = *start, False

    def join(self, loader: int, worker: int) -> Start:
        """Where the pass begins that `worker` of `loader` is starting. The first one opens it."""
        if worker >= _MAX_WORKERS:
            raise ValueError(f"Batches: a DataLoader may have at most {_MAX_WORKERS} workers.")
        with self._locked() as shared:
            count, passes = int(shared["pass_count"]), shared["passes"]
            recent = (passes[number % _PASSES] for number in range(count)[::-1][:_PASSES])
            found = next((entry for entry in recent if entry["loader"] == loader), None)
            if found is None or found["has_joined"][worker]:
                passes[count % _PASSES] = loader, shared["epoch"], shared["skip"], False
                found = passes[count % _PASSES]
                shared["pass_count"], shared["is_in_workers"] = count + 1, True
                shared["epoch"], shared["skip"] = shared["epoch"] + 1, 0
            found["has_joined"][worker] = True
            return Start(int(found["epoch"]), int(found["skip"]))

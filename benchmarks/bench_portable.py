"""What other systems and other builds of torch get, measured on this one.

Workers are spawned, and use the segments of macOS. Tensors are read without libtorch's functions.
"""

import ctypes
import functools
import os
import subprocess
import sys
from collections.abc import Callable

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from benchmarks.harness import Peer, compare


def share_by(strategy: str, worker: int) -> None:
    torch.multiprocessing.set_sharing_strategy(strategy)


def measure_epochs(work: str, dataset: Dataset, target: float) -> None:
    from benchmarks.bench_loader import BATCH, WORKERS, drain
    from torchferry import collate

    def epoch(collate_fn: Callable, strategy: str) -> Callable:
        loader = DataLoader(
            dataset,
            BATCH,
            collate_fn=collate_fn,
            num_workers=WORKERS,
            persistent_workers=True,
            multiprocessing_context="spawn",
            worker_init_fn=functools.partial(share_by, strategy),
        )
        return functools.partial(drain, loader)

    peers = {
        f"default_collate, {strategy}": Peer(epoch(default_collate, strategy), target)
        for strategy in sorted(torch.multiprocessing.get_all_sharing_strategies())
    }
    compare(f"spawned epoch, {work}", epoch(collate, "file_system"), peers, rounds=5)


def loaders() -> None:
    from benchmarks.bench_loader import Repeated, image_samples, small_samples

    os.environ["TORCHFERRY_DISABLE"] = "memfd"
    rng = np.random.default_rng(0)
    measure_epochs("8 small arrays", Repeated(small_samples(rng), 200), 6)
    measure_epochs("uint8 images", Repeated(image_samples(rng), 100), 3)


def without_libtorch() -> None:
    look_up = ctypes.CDLL.__getitem__
    ctypes.CDLL.__getitem__ = lambda self, name: look_up(self, name.replace("aoti_", "absent_"))
    from torchferry import collate

    for work, samples in {
        "256 small tensors": [torch.randn(16) for _ in range(256)],
        "32 small tensors": [torch.randn(16) for _ in range(32)],
        "256 dicts of 4 tensors": [{k: torch.randn(16) for k in "abcd"} for _ in range(256)],
    }.items():
        peer = Peer(functools.partial(default_collate, samples), 0.8)
        compare(
            f"by DLPack, {work}", functools.partial(collate, samples), {"default_collate": peer}
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        without_libtorch()  # in a process that has not imported torchferry
    else:
        loaders()
        subprocess.run([sys.executable, "-m", __spec__.name, "without libtorch"], check=True)

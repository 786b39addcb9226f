"""Whole DataLoader epochs, and large batches in one process, beside default_collate."""

import io
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, default_collate

from benchmarks.harness import Peer, Row, assert_same, compare, report
from torchferry import collate, hand_over

BATCH = 64
WORKERS = 2
DISTINCT = 256
COLLATORS = {"torchferry": collate, "default_collate": default_collate}


class Repeated(Dataset):
    """`batches` batches of `samples` in turn, each passed through `load` if that is given."""

    def __init__(self, samples: list, batches: int, load: Callable | None = None) -> None:
        self.samples, self.length, self.load = samples, batches * BATCH, load

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        sample = self.samples[index % len(self.samples)]
        return sample if self.load is None else self.load(sample)


def decode(sample: tuple[bytes, int]) -> tuple[np.ndarray, int]:
    return np.array(Image.open(io.BytesIO(sample[0]))), sample[1]


def jpeg(rng: np.random.Generator) -> bytes:
    coarse = Image.fromarray(rng.integers(256, size=(14, 14, 3), dtype=np.uint8))
    file = io.BytesIO()
    coarse.resize((224, 224), Image.Resampling.BICUBIC).save(file, "JPEG")
    return file.getvalue()


def loader(dataset: Dataset, collate_fn: Callable) -> DataLoader:
    return DataLoader(
        dataset, BATCH, collate_fn=collate_fn, num_workers=WORKERS, persistent_workers=True
    )


def drain(batches: DataLoader) -> Any:
    """Run an epoch, and return the last batch."""
    batch = None
    for batch in batches:  # noqa: B007
        pass
    return batch


def read(batches: DataLoader) -> int:
    """Run an epoch with a consumer that reads every page of its images."""
    return sum(int(images.view(-1)[::4096].sum()) for images, _ in batches)


def used_megabytes() -> float:
    """Anonymous memory of this process and its workers, and all shared memory on the machine."""

    def field(path: str, name: str) -> int:
        return int(Path(path).read_text().partition(f"\n{name}:")[2].split()[0])

    processes = [os.getpid(), *(child.pid for child in torch.multiprocessing.active_children())]
    anonymous = sum(field(f"/proc/{pid}/smaps_rollup", "Pss_Anon") for pid in processes)
    return (anonymous + field("/proc/meminfo", "Shmem")) / 1024


def peak_megabytes(dataset: Dataset, collate_fn: Callable) -> float:
    """The most that a loader adds. Measuring is slow enough to let its queues fill."""
    before, peak = used_megabytes(), 0.0
    for _, _batch in zip(range(20), loader(dataset, collate_fn), strict=False):
        peak = max(peak, used_megabytes())
    return peak - before


def measure_epochs(
    work: str, dataset: Dataset, target: float | None, consume: Callable = drain
) -> None:
    loaders = {name: loader(dataset, collate_fn) for name, collate_fn in COLLATORS.items()}
    first = []
    for batches in loaders.values():
        start = time.perf_counter()
        consume(batches)
        first.append(time.perf_counter() - start)
    ours, theirs = loaders.values()
    for a, b in zip(ours, theirs, strict=True):
        assert_same(a, b)
    peer = Peer(lambda: consume(theirs), target)
    compare(f"epoch, {work}", lambda: consume(ours), {"default_collate": peer}, rounds=3)
    report(Row("  first epoch, starting the workers", "default_collate", *first, None))


def measure_loader(work: str, dataset: Dataset, target: float) -> None:
    measure_epochs(work, dataset, target)
    peaks = [f"{name} {peak_megabytes(dataset, fn):.0f} MB" for name, fn in COLLATORS.items()]
    print(f"  peak memory added: {', '.join(peaks)}", flush=True)


class ReadyMade(Dataset):
    """Whole batches, each gathered anew from columns, as a dataset that batches by itself gives."""

    def __init__(self, columns: dict[str, np.ndarray], size: int, batches: int) -> None:
        self.columns, rows = columns, len(next(iter(columns.values())))
        self.indices = np.random.default_rng(0).integers(rows, size=(batches, size))

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        rows = self.indices[index]
        return {name: torch.from_numpy(c.take(rows, 0)) for name, c in self.columns.items()}


def measure_hand_over(work: str, dataset: ReadyMade) -> None:
    ours, theirs = (
        DataLoader(dataset, None, collate_fn=fn, num_workers=WORKERS, persistent_workers=True)
        for fn in (hand_over, None)
    )
    peer = Peer(lambda: drain(theirs), 3)
    compare(f"hand_over, {work}", lambda: drain(ours), {"torch's own": peer}, rounds=3)


def ready_made() -> None:
    rng = np.random.default_rng(0)
    columns = {f"field{k}": rng.standard_normal((4096, 16), np.float32) for k in range(8)}
    measure_hand_over("8 small tensors", ReadyMade(columns, 256, 200))
    images = rng.integers(256, size=(DISTINCT, 3, 224, 224), dtype=np.uint8)
    columns = {"image": images, "label": np.arange(DISTINCT)}
    measure_hand_over("uint8 images", ReadyMade(columns, BATCH, 60))


def small_samples(rng: np.random.Generator) -> list[dict[str, np.ndarray]]:
    fields = [f"field{k}" for k in range(8)]
    return [{name: rng.standard_normal(16, np.float32) for name in fields} for _ in range(DISTINCT)]


def image_samples(rng: np.random.Generator) -> list[tuple[np.ndarray, int]]:
    return [(rng.integers(256, size=(3, 224, 224), dtype=np.uint8), i) for i in range(DISTINCT)]


def main() -> None:
    rng = np.random.default_rng(0)
    arrays = small_samples(rng)
    tensors = [{key: torch.tensor(value) for key, value in row.items()} for row in arrays]
    images = image_samples(rng)
    jpegs = [(jpeg(rng), i) for i in range(DISTINCT)]

    measure_loader("8 small arrays", Repeated(arrays, 200), 6)
    measure_loader("8 small tensors", Repeated(tensors, 200), 5)
    measure_loader("uint8 images", Repeated(images, 100), 5)
    measure_epochs("uint8 images, each page read", Repeated(images, 100), None, read)
    measure_loader("JPEG decoding", Repeated(jpegs, 40, decode), 1.3)
    ready_made()

    floats = [torch.from_numpy(image).float() for image, _ in images[:128]]
    peer = Peer(lambda: default_collate(floats), 4)
    compare("128 float32 image tensors", lambda: collate(floats), {"default_collate": peer})


if __name__ == "__main__":
    main()

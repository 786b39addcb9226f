"""What sharing 512 MB of read-only memory costs, beside copying it."""

import resource
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from benchmarks.harness import Peer, compare, private_megabytes
from torchferry import to_numpy, to_torch

SIZE = 512 << 20
MEMORY_TARGET_MB = 5


def same_tensor(ours: torch.Tensor, theirs: torch.Tensor) -> None:
    # The harness would call numpy(), which counts as a write.
    assert torch.equal(ours, theirs)


def write_one(tensor: torch.Tensor) -> torch.Tensor:
    tensor[0] = 0
    return tensor


def measure(name: str, source: np.ndarray) -> None:
    before = private_megabytes()
    tensor = to_torch(source)
    tensor.sum()
    added = private_megabytes() - before
    verdict = "met" if added < MEMORY_TARGET_MB else "MISSED"
    write_one(tensor)
    print(
        f"{name}: wrap and sum add {added:.2f} MB of private memory "
        f"(target under {MEMORY_TARGET_MB} MB {verdict}); "
        f"with one element written, {private_megabytes() - before:.2f} MB"
    )
    del tensor

    def copy() -> torch.Tensor:
        return torch.from_numpy(np.array(source))

    for work, use, target in (
        ("wrap", lambda t: t, 100),
        ("wrap, write one element", write_one, None),
        ("wrap, write every element", torch.Tensor.neg_, None),
    ):
        compare(
            f"{name}: {work}",
            lambda use=use: use(to_torch(source)),
            {"copy first": Peer(lambda use=use: use(copy()), target)},
            check=same_tensor,
            rounds=3,
        )


def measure_small_costs(source: np.ndarray) -> None:
    shared, plain = to_torch(source)[:8], torch.tensor(source[:8])
    compare(
        "add 8 elements of a shared tensor",
        lambda: shared + shared,
        {"plain tensor": Peer(lambda: plain + plain)},
    )
    compare(
        "to_numpy of a shared tensor",
        lambda: to_numpy(shared),
        {"plain tensor": Peer(lambda: to_numpy(plain))},
    )


def measure_live_maps(folder: str, count: int) -> None:
    """Converting maps that are all alive at once, each with a descriptor of its own."""
    paths = [Path(folder, str(index)) for index in range(count)]
    for path in paths:
        with open(path, "wb") as file:
            file.truncate(1 << 20)

    def load() -> Iterator[np.ndarray]:
        return (np.memmap(path, np.uint8, "r") for path in paths)

    compare(
        f"map and convert {count:,} files of 1 MB",
        lambda: len([to_torch(source) for source in load()]),
        {"only mapping them": Peer(lambda: len(list(load())))},
        rounds=3,
    )


def main() -> None:
    values = np.ones(SIZE // 4, np.float32)
    values.flags.writeable = False
    # The hook tests itself once in a process, and torch starts its threads once.
    to_torch(values[: 1 << 20], copy=False).sum()
    measure("512 MB in memory", values)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "values")
        values.tofile(path)
        measure("512 MB memmap", np.memmap(path, np.float32, "r"))
        with pa.memory_map(str(path)) as file:
            measure("512 MB Arrow map", np.frombuffer(file.read_buffer(), np.float32))
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 100
        for count in (300, 3000):
            measure_live_maps(folder, min(count, most))
    measure_small_costs(values)


if __name__ == "__main__":
    main()

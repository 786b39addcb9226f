"""tensor, collate, to_numpy and to_torch beside the lines that they replace."""

import numpy as np
import optree
import polars
import torch
from torch.utils.data import default_collate

import torchferry
from benchmarks.harness import Peer, assert_same, compare, median_times

rng = np.random.default_rng(0)


def floats() -> None:
    data = rng.random(1_000_000).tolist()
    compare(
        "1M Python floats",
        lambda: torchferry.tensor(data),
        {
            "torch.tensor": Peer(lambda: torch.tensor(data), 25),
            "np.array": Peer(lambda: np.array(data, dtype=np.float32), 5),
            "polars.Series": Peer(lambda: polars.Series(data, dtype=polars.Float32), 2),
        },
    )


def token_ids() -> None:
    data = rng.integers(0, 50_000, (256, 512)).tolist()
    compare(
        "256 x 512 token ids",
        lambda: torchferry.tensor(data),
        {
            "torch.tensor": Peer(lambda: torch.tensor(data), 50),
            "np.array": Peer(lambda: np.array(data), 8),
        },
    )


def ragged_rows() -> None:
    rows = [rng.integers(0, 50_000, n).tolist() for n in rng.integers(1, 513, 256)]

    def fill_rows() -> np.ndarray:
        out = np.zeros((len(rows), max(map(len, rows))), np.int64)
        for index, row in enumerate(rows):
            out[index, : len(row)] = row
        return out

    compare(
        "256 ragged rows, padded",
        lambda: torchferry.tensor(rows, pad=0),
        {"NumPy row-filling loop": Peer(fill_rows, 8)},
    )


def arrays() -> None:
    small = [rng.random(64) for _ in range(1000)]
    compare(
        "1,000 arrays of 64 floats",
        lambda: torchferry.tensor(small),
        {"np.array": Peer(lambda: np.array(small), 2)},
    )
    images = [rng.random((3, 224, 224), np.float32) for _ in range(64)]
    compare(
        "64 images of 3 x 224 x 224",
        lambda: torchferry.tensor(images),
        {"np.stack": Peer(lambda: np.stack(images))},
    )


def batches() -> None:
    samples = [
        {"x": rng.random(16, np.float32), "ids": rng.integers(0, 99, 8), "label": i, "weight": 0.5}
        for i in range(256)
    ]
    compare(
        "collate of 256 dicts",
        lambda: torchferry.collate(samples),
        {"default_collate": Peer(lambda: default_collate(samples), 15)},
    )


def small_inputs() -> None:
    numbers, tensor, array = [1.0, 2.0, 3.0], torch.ones(8), np.ones(8)
    compare(
        "a list of 3 floats",
        lambda: torchferry.tensor(numbers),
        {"torch.tensor": Peer(lambda: torch.tensor(numbers), 1.2)},
    )
    compare(
        "one small tensor",
        lambda: torchferry.to_numpy(tensor),
        {"t.detach().cpu().numpy()": Peer(lambda: tensor.detach().cpu().numpy(), 1)},
    )
    compare(
        "one small array",
        lambda: torchferry.to_torch(array),
        {"torch.as_tensor": Peer(lambda: torch.as_tensor(array), 0.8)},
    )


def structure() -> None:
    tree = {f"layer{i:03}": {"bias": torch.ones(8), "weight": torch.ones(8, 8)} for i in range(100)}
    compare(
        "a structure of 200 tensors",
        lambda: torchferry.to_numpy(tree),
        {
            "optree.tree_map": Peer(
                lambda: optree.tree_map(lambda t: t.numpy(force=True), tree), 1.5
            )
        },
    )


def with_options() -> None:
    for size, name in ((1 << 25, "a tensor of 128 MB"), (8, "a small tensor")):
        tensor = torch.rand(size)
        compare(
            f"{name}, to float64",
            lambda t=tensor: torchferry.to_numpy(t, dtype=np.float64),
            {"t.numpy().astype": Peer(lambda t=tensor: t.numpy().astype(np.float64))},
        )
    array = np.ones(8)
    compare(
        "a small array, to float32",
        lambda: torchferry.to_torch(array, dtype=torch.float32),
        {"torch.as_tensor": Peer(lambda: torch.as_tensor(array, dtype=torch.float32))},
    )


def tensor_leaves() -> None:
    scalars = list(torch.rand(3))
    compare(
        "a list of 3 tensors",
        lambda: torchferry.tensor(scalars),
        {"torch.tensor": Peer(lambda: torch.tensor(scalars))},
    )
    samples = [{"x": torch.rand(16), "label": i} for i in range(256)]
    compare(
        "collate of 256 dicts of tensors",
        lambda: torchferry.collate(samples),
        {"default_collate": Peer(lambda: default_collate(samples))},
    )


def scaling() -> None:
    # Both sizes are past the CPU's caches, so the ratio shows the algorithm and not the cache.
    large = rng.random(20_000_000).tolist()
    small = large[:2_000_000]
    assert_same(torchferry.tensor(large)[: len(small)], np.array(small, np.float32))
    times = median_times(
        {"small": lambda: torchferry.tensor(small), "large": lambda: torchferry.tensor(large)}
    )
    print(f"20M floats take {times['large'] / times['small']:.1f} times as long as 2M")


def main() -> None:
    for run in (floats, token_ids, ragged_rows, arrays, batches, small_inputs, structure):
        run()
    with_options()
    tensor_leaves()
    scaling()


if __name__ == "__main__":
    main()

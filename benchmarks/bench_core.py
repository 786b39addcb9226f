"""tensor, collate, to_numpy and to_torch beside the lines that they replace."""

import itertools

import numpy as np
import optree
import polars
import pyarrow as pa
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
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
    large, small, array = torch.rand(1 << 25), torch.rand(8), np.ones(8)
    compare(
        "a tensor of 128 MB, to float64",
        lambda: torchferry.to_numpy(large, dtype=np.float64),
        {"t.numpy().astype": Peer(lambda: large.numpy().astype(np.float64))},
    )
    compare(
        "a small tensor, to float64",
        lambda: torchferry.to_numpy(small, dtype=np.float64),
        {
            "t.numpy().astype": Peer(lambda: small.numpy().astype(np.float64)),
            "the same after detach, cpu": Peer(
                lambda: small.detach().cpu().numpy().astype(np.float64), 1.2
            ),
        },
    )
    compare(
        "a small array, to float32",
        lambda: torchferry.to_torch(array, dtype=torch.float32),
        {"torch.as_tensor": Peer(lambda: torch.as_tensor(array, dtype=torch.float32), 1.5)},
    )


def tensor_leaves() -> None:
    scalars = list(torch.rand(3))
    compare(
        "a list of 3 tensors",
        lambda: torchferry.tensor(scalars),
        {
            "torch.tensor": Peer(lambda: torch.tensor(scalars)),
            "torch.stack": Peer(lambda: torch.stack(scalars), 0.6),
        },
    )
    samples = [{"x": torch.rand(16), "label": i} for i in range(256)]
    compare(
        "collate of 256 dicts of tensors",
        lambda: torchferry.collate(samples),
        {"default_collate": Peer(lambda: default_collate(samples), 1.7)},
    )
    images = [torch.rand(3, 224, 224) for _ in range(128)]
    compare(
        "collate of 128 image tensors",
        lambda: torchferry.collate(images),
        {"default_collate": Peer(lambda: default_collate(images), 4)},
    )


def token_batches() -> None:
    samples = [
        {"ids": rng.integers(1, 50_000, n).tolist(), "label": 1} for n in rng.integers(16, 257, 64)
    ]
    pad = {"ids": torchferry.Pad(0, side="left", mask="mask")}

    def by_torch() -> dict[str, torch.Tensor]:
        rows = [torch.tensor(sample["ids"]) for sample in samples]
        ids = pad_sequence(rows, batch_first=True, padding_side="left")
        return {"ids": ids, "label": torch.tensor([s["label"] for s in samples]), "mask": ids != 0}

    compare(
        "collate of 64 token lists, with a mask",
        lambda: torchferry.collate(samples, pad=pad),
        {"pad_sequence": Peer(by_torch)},
    )


def flat_batches() -> None:
    graphs = [
        {"x": rng.random((n, 9), np.float32), "edges": rng.integers(n, size=(2, 2 * n)), "y": 1}
        for n in rng.integers(10, 41, 128)
    ]
    flat = {
        "x": torchferry.Flat(offsets="offsets", owners="graph"),
        "edges": torchferry.Flat(axis=1, shift_by="x"),
    }

    def graphs_by_numpy() -> dict[str, torch.Tensor]:
        xs, edges = [g["x"] for g in graphs], [g["edges"] for g in graphs]
        nodes = np.fromiter(map(len, xs), np.int64, len(xs))
        offsets = np.zeros(len(xs) + 1, np.int64)
        nodes.cumsum(out=offsets[1:])
        joined = np.concatenate(edges, 1)
        joined += offsets[:-1].repeat([e.shape[1] for e in edges])
        return {
            "x": torch.from_numpy(np.concatenate(xs)),
            "edges": torch.from_numpy(joined),
            "y": torch.from_numpy(np.array([g["y"] for g in graphs])),
            "offsets": torch.from_numpy(offsets),
            "graph": torch.from_numpy(np.arange(len(xs)).repeat(nodes)),
        }

    compare(
        "collate of 128 graphs, flat",
        lambda: torchferry.collate(graphs, flat=flat),
        {"np.concatenate": Peer(graphs_by_numpy, 1.5)},
    )

    samples = [{"ids": rng.integers(1, 50_000, n).tolist()} for n in rng.integers(16, 257, 64)]
    packed = {"ids": torchferry.Flat(positions="positions")}

    def tokens_by_numpy() -> dict[str, torch.Tensor]:
        rows = [sample["ids"] for sample in samples]
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        ends = lengths.cumsum()
        ids = np.fromiter(itertools.chain.from_iterable(rows), np.int64, ends[-1])
        positions = np.arange(ends[-1]) - (ends - lengths).repeat(lengths)
        return {"ids": torch.from_numpy(ids), "positions": torch.from_numpy(positions)}

    compare(
        "collate of 64 token lists, flat",
        lambda: torchferry.collate(samples, flat=packed),
        {"np.fromiter": Peer(tokens_by_numpy)},
    )


def foreign_inputs() -> None:
    image = Image.fromarray(rng.integers(0, 256, (480, 640, 3), np.uint8))
    compare(
        "a PIL image of 640 x 480",
        lambda: torchferry.to_torch(image),
        {"np.array": Peer(lambda: np.array(image), 1.5)},
    )
    thumbnail = image.resize((224, 224))
    compare(
        "a PIL image of 224 x 224",
        lambda: torchferry.to_torch(thumbnail),
        {"np.array": Peer(lambda: np.array(thumbnail), 1.5)},
    )
    column = pa.array([rng.integers(0, 50_000, n) for n in rng.integers(1, 17, 50_000)])
    compare(
        "an Arrow list column, padded",
        lambda: torchferry.tensor(column, pad=0),
        {"through to_pylist()": Peer(lambda: torchferry.tensor(column.to_pylist(), pad=0), 10)},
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
    token_batches()
    flat_batches()
    foreign_inputs()
    scaling()


if __name__ == "__main__":
    main()

"""Epochs over a table as it comes, beside NumPy and pyarrow code written for that one table.

Both sides start from the same Arrow table or Parquet files, and their set-up is timed.

Run: python -m benchmarks.bench_tables [memory] [forms] [replay] [files] [streams] [scale]
"""

import functools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader

from benchmarks.harness import (
    Peer,
    assert_same,
    compare,
    format_time,
    private_megabytes,
)
from torchferry import Flat, collate
from torchferry.data import Batches, Rows

ROWS, CHUNKS, BATCH = 200_000, 16, 1024
FLOATS, INTEGERS = [f"f{i}" for i in range(13)], [f"i{i}" for i in range(8)]
SITES = [f"site-{i:04}" for i in range(5000)]
OPTIONS = {
    "stack": {"dense": FLOATS, "ids": INTEGERS},
    "categories": {"site": SITES},
    "flat": {"history": Flat(offsets="offsets")},
    "fill_value": 0,
}


def make_chunk(rng, count):
    columns = {}
    for number, name in enumerate(FLOATS):
        nulls = rng.random(count) < 0.1 if number < 6 else None
        columns[name] = pa.array(rng.random(count, np.float32), mask=nulls)
    columns |= {name: rng.integers(100_000, size=count) for name in INTEGERS}
    columns["site"] = pa.array(SITES).take(rng.integers(len(SITES), size=count))
    offsets = np.append(0, rng.integers(21, size=count).cumsum()).astype(np.int32)
    columns["history"] = pa.ListArray.from_arrays(offsets, rng.integers(100_000, size=offsets[-1]))
    return pa.table(columns)


@functools.cache
def make_table():
    rng = np.random.default_rng(0)
    return pa.concat_tables(make_chunk(rng, ROWS // CHUNKS) for _ in range(CHUNKS))


def stacked(table, names, dtype):
    """Filled and stacked a chunk at a time, so that the strided writes stay in the cache."""
    out, start = np.empty((len(table), len(names)), dtype), 0
    for chunk in table.select(names).to_batches():
        part = out[start : start + len(chunk)]
        for index, column in enumerate(chunk.columns):
            part[:, index] = (column.fill_null(0) if column.null_count else column).to_numpy()
        start += len(chunk)
    return out


def expert(table, rng, sites=None):
    """Combine, fill and stack once, and then take. Arrow's take is the fastest for the lists."""
    dense, ids = stacked(table, FLOATS, np.float32), stacked(table, INTEGERS, np.int64)
    sites = pa.array(SITES) if sites is None else sites
    site = pc.index_in(table["site"], sites).to_numpy().astype(np.int64)
    history = table["history"].combine_chunks()
    order = np.arange(len(table)) if rng is None else rng.permutation(len(table))
    for start in range(0, len(order), BATCH):
        rows = order[start : start + BATCH]
        lists = pc.take(history, pa.array(rows), boundscheck=False)
        yield {
            "site": torch.from_numpy(site.take(rows)),
            "history": torch.from_numpy(lists.values.to_numpy().copy()),
            "dense": torch.from_numpy(dense.take(rows, 0)),
            "ids": torch.from_numpy(ids.take(rows, 0)),
            "offsets": torch.from_numpy(lists.offsets.to_numpy().astype(np.int64)),
        }


def expert_on_files(paths, rng):
    """Four row groups at a time, in a shuffled order."""
    files, sites = [pq.ParquetFile(path) for path in paths], pa.array(SITES)
    groups = [(file, number) for file in files for number in range(file.num_row_groups)]
    order = rng.permutation(len(groups))
    for start in range(0, len(order), 4):
        chosen = [groups[index] for index in order[start : start + 4]]
        table = pa.concat_tables(file.read_row_group(number) for file, number in chosen)
        yield from expert(table, rng, sites)


def epoch(batches):
    """The rows of an epoch, and a sum that does not depend on their order."""
    count = total = 0
    for batch in batches:
        count += len(batch["ids"])
        total += len(batch["history"])
    return count, total


def in_loader(rows, **options):
    collate_fn = functools.partial(collate, **OPTIONS)
    return DataLoader(rows, BATCH, collate_fn=collate_fn, **options)


def memory():
    table, rng = make_table(), np.random.default_rng(0)
    for ours in (Batches(table, BATCH, **OPTIONS), in_loader(Rows(table))):
        for a, b in zip(ours, expert(table, None), strict=True):
            assert_same(a, b)
    compare(
        "a shuffled epoch of Batches",
        lambda: epoch(Batches(table, BATCH, shuffle=True, **OPTIONS)),
        {"expert": Peer(lambda: epoch(expert(table, rng)), 1.2)},
    )
    compare(
        "the same, Rows in a DataLoader",
        lambda: epoch(in_loader(Rows(table), shuffle=True)),
        {"expert": Peer(lambda: epoch(expert(table, rng)), 0.6)},
    )


def forms():
    table = make_table()
    filled = [c.fill_null(0) if c.null_count else c for c in table.columns]
    clean = pa.table(filled, table.column_names).combine_chunks()
    first, second = table[: ROWS // 2], table[ROWS // 2 :]

    def shuffled(rows):
        return epoch(in_loader(rows, shuffle=True))

    for other in (Rows(clean), Rows(first) + Rows(second)):
        for a, b in zip(in_loader(Rows(table)), in_loader(other), strict=True):
            assert_same(a, b)
    compare(
        "chunks and nulls",
        lambda: shuffled(Rows(table)),
        {"Rows of clean columns": Peer(lambda: shuffled(Rows(clean)), 0.6)},
    )
    compare(
        "Rows + Rows",
        lambda: shuffled(Rows(first) + Rows(second)),
        {"one Rows": Peer(lambda: shuffled(Rows(table)), 0.6)},
    )


def replay():
    rng, count = np.random.default_rng(0), 100_000
    arrays = {
        "observation": rng.random((count, 17), np.float32),
        "action": rng.random((count, 6), np.float32),
        "reward": rng.random(count, np.float32),
        "next": rng.random((count, 17), np.float32),
        "done": rng.random(count) < 0.01,
    }
    rows, draws = Rows(arrays), list(rng.integers(count, size=(100, 256)))

    def by_hand(indices):
        return {name: torch.from_numpy(array.take(indices, 0)) for name, array in arrays.items()}

    assert_same(collate(rows[draws[0]]), by_hand(draws[0]))
    compare(
        "100 replay samples, 256 rows of 5 arrays",
        lambda: sum(len(collate(rows[indices])) for indices in draws),
        {"take and from_numpy": Peer(lambda: sum(len(by_hand(i)) for i in draws), 0.8)},
    )


def write_files(folder, copies=1):
    """Four files of four row groups, or so many times that."""
    table, size = make_table(), ROWS // 4
    paths = [Path(folder, f"part-{number:03}.parquet") for number in range(4 * copies)]
    for number, path in enumerate(paths):
        if number < 4:
            pq.write_table(table.slice(number * size, size), path, row_group_size=ROWS // CHUNKS)
        else:
            path.hardlink_to(paths[number % 4])
    return paths


def files():
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        paths = write_files(folder)
        for a, b in zip(Batches(folder, BATCH, **OPTIONS), expert(make_table(), None), strict=True):
            assert_same(a, b)
        compare(
            "the same, Batches from Parquet",
            lambda: epoch(Batches(folder, BATCH, shuffle=True, **OPTIONS)),
            {"expert, on row groups": Peer(lambda: epoch(expert_on_files(paths, rng)), 1.1)},
            rounds=9,
        )


def streams():
    """The peers only read Arrow batches in a shuffled order. Ours also makes their tensors."""
    import datasets
    import lance
    from lance.sampler import ShardedBatchSampler

    def count(tables):
        return sum(map(len, tables))

    def hugging_face():
        stream = datasets.IterableDataset.from_parquet(list(map(str, paths)))
        return count(stream.with_format("arrow").shuffle(0, buffer_size=50_000).iter(BATCH))

    def lance_rows():
        dataset, order = lance.dataset(copy), np.random.default_rng(0).permutation(ROWS)
        return count(dataset.take(order[at : at + BATCH]) for at in range(0, ROWS, BATCH))

    def lance_runs():
        runs = ShardedBatchSampler(0, 1, randomize=True, seed=0)(lance.dataset(copy), BATCH)
        return count(runs)

    def ours():
        return epoch(Batches(paths, BATCH, shuffle=True, **OPTIONS))[0]

    with tempfile.TemporaryDirectory() as folder:
        paths, copy = write_files(folder), str(Path(folder, "copy.lance"))
        lance.write_dataset(make_table(), copy)
        peers = {
            "Hugging Face streaming": Peer(hugging_face),
            "Lance, rows shuffled": Peer(lance_rows),
            "Lance, only batches shuffled": Peer(lance_runs),
        }
        compare("a shuffled epoch from files", ours, peers, rounds=3)


def one_epoch(folder):
    """In a process of its own, so that the memory is that of the epoch."""
    before, start, peak = private_megabytes(), time.perf_counter(), 0.0
    for number, _ in enumerate(Batches(folder, BATCH, shuffle=True, window=50_000, **OPTIONS)):
        peak = peak if number % 8 else max(peak, private_megabytes())
    seconds = format_time(time.perf_counter() - start)
    print(
        f"{len(list(Path(folder).iterdir()))} files: {seconds}, peak memory +{peak - before:.0f} MB"
    )


def scale():
    program = "import sys, pyarrow.dataset, benchmarks.bench_tables as b; b.one_epoch(sys.argv[1])"
    for copies in (2, 20):
        with tempfile.TemporaryDirectory() as folder:
            write_files(folder, copies)
            subprocess.run([sys.executable, "-c", program, folder], check=True)


def main(names=()):
    sections = {run.__name__: run for run in (memory, forms, replay, files, streams, scale)}
    for name in names or sections:
        sections[name]()


if __name__ == "__main__":
    main(sys.argv[1:])

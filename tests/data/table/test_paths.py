"""A table gives one batch, by whichever way its rows come."""

import pickle

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.overrides import TorchFunctionMode
from torch.utils.data import ConcatDataset, DataLoader, Subset

import torchferry
from tests.data.table.paths import plain, random_case
from tests.platforms import HAS_RAY
from torchferry import collate
from torchferry.data import Batches, Rows


class Watching(TorchFunctionMode):
    """Under a mode, the C core leaves a batch to Python."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def batches_by_path(table, options, folder):
    count, rows = len(table), Rows(table)
    yield "columns", collate(rows[:], **options)
    yield "the kept plan", collate(rows[np.arange(count)], **options)
    yield "dicts", collate([rows[i] for i in range(count)], **options)
    with Watching():
        watched = collate(rows[:], **options)
    yield "under a mode", watched
    joined = Rows(table[:1]) + Rows(table[1:], columns=table.column_names[::-1])
    yield "joined", collate(joined[:], **options)
    yield "pickled", collate(pickle.loads(pickle.dumps(joined))[:], **options)
    yield "reversed", collate(Rows(table.take(np.arange(count)[::-1]))[::-1], **options)
    yield "polars", collate(Rows(pl.from_arrow(table))[:], **options)
    for wrapped in (Subset(rows, range(count)), ConcatDataset([Rows(table[:1]), Rows(table[1:])])):
        loader = DataLoader(wrapped, count, collate_fn=lambda found: collate(found, **options))
        yield type(wrapped).__name__, next(iter(loader))
    yield "Batches", next(iter(Batches(table, count, **options)))
    # Older releases of pyarrow cannot read back a missing list of a fixed size.
    if int(pa.__version__.split(".")[0]) >= 27 or "fixed_size_list" not in str(table.schema):
        pq.write_table(table[:1], folder / "0.parquet")
        pq.write_table(table[1:], folder / "1.parquet", row_group_size=3)
        yield "files", next(iter(Batches(folder, count, **options)))
    if HAS_RAY:
        yield "Ray, in blocks", torchferry.ray.Collate(**options)(table)
        yield "Ray", torchferry.ray.Collate(**options)(table.combine_chunks())


@pytest.mark.parametrize("first", range(0, 80, 20))
def test_every_path_gives_the_batch_that_python_gives(first, tmp_path):
    for seed in range(first, first + 20):
        table, options, expected = random_case(seed)
        for path, batch in batches_by_path(table, options, tmp_path):
            assert plain(batch) == plain(expected), (seed, path, table.schema, options)

"""The same rows in each kind of storage. Row i has the id i, and ``LENGTHS[i]`` tokens."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

COUNT = 103
LENGTHS = np.random.default_rng(0).integers(1, 12, COUNT)
TABLE = pa.table({"id": np.arange(COUNT), "tokens": [[i] * n for i, n in enumerate(LENGTHS)]})


def write_files(folder, table=TABLE):
    """Three files, of which one is empty, in row groups of 10."""
    folder.mkdir(exist_ok=True)
    for number, part in enumerate([table[:47], table[:0], table[47:]]):
        pq.write_table(part, folder / f"{number}.parquet", row_group_size=10)
    return folder


def ids(batches):
    """The ids of each batch, whose tokens must be those of its rows."""
    found = []
    for batch in batches:
        if "tokens" in batch:
            assert batch["tokens"][:, 0].tolist() == batch["id"].tolist()
        found.append(batch["id"].tolist())
    return found


def flat(epoch):
    return [row for batch in epoch for row in batch]


def has_each_row_once(epoch):
    return sorted(flat(epoch)) == list(range(COUNT))

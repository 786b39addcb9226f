"""Batches from files and from chunked arrays."""

import dask.array
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import zarr

from tests.data.epochs.support import COUNT, TABLE, flat, has_each_row_once, ids, write_files
from torchferry.data import Batches, find_categories


def write(folder, *tables):
    for number, table in enumerate(tables):
        pq.write_table(pa.table(table), folder / f"{number}.parquet")
    return folder


def test_files_may_differ_in_what_changes_no_value(tmp_path):
    write(
        tmp_path,
        {"n": [None], "s": ["a"], "l": [[]]},
        {"l": [[1]], "s": pa.array(["b"], pa.large_string()), "extra": [0], "n": [2]},
    )
    (batch,) = Batches(tmp_path, 2, fill_value=-1, pad=0)
    assert list(batch) == ["n", "s", "l"]
    assert (batch["n"].tolist(), batch["s"], batch["l"].tolist()) == (
        [-1, 2],
        ["a", "b"],
        [[0], [1]],
    )


@pytest.mark.parametrize("kind", ["parquet", "ipc", "csv"])
def test_a_partitioned_dataset_of_any_format(tmp_path, kind):
    table = pa.table({"id": np.arange(COUNT), "part": np.arange(COUNT) % 3})
    ds.write_dataset(
        table, tmp_path, format=kind, partitioning=["part"], partitioning_flavor="hive"
    )
    dataset = ds.dataset(tmp_path, format=kind, partitioning="hive")
    batches = list(Batches(dataset, 8, shuffle=True, window=16))
    assert has_each_row_once(ids(batches))
    assert all((batch["id"] % 3 == batch["part"]).all() for batch in batches)


def cut(path):
    path.write_bytes(path.read_bytes()[:-20])


@pytest.mark.parametrize("is_opened_first", [False, True])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        cut,
        lambda path: pq.write_table(TABLE.select(["tokens"]), path),
        lambda path: pq.write_table(TABLE.set_column(0, "id", TABLE["id"].cast("float64")), path),
    ],
    ids=["missing", "cut", "no column", "other type"],
)
@pytest.mark.parametrize("name", ["0.parquet", "2.parquet"])
def test_a_bad_file_is_named(tmp_path, name, damage, is_opened_first):
    paths = sorted(write_files(tmp_path).iterdir())

    def opened():
        return Batches(paths, 8, window=16, columns=["id"])

    batches = opened() if is_opened_first else None
    damage(tmp_path / name)
    expected = "no column 'id'" if name == "0.parquet" and not is_opened_first else name
    with pytest.raises((OSError, TypeError, ValueError), match=f"^Batches: .*({name}|{expected})"):
        list(batches or opened())


def test_a_folder_with_no_files_and_a_filter_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="has no files"):
        Batches(tmp_path, 8)
    with pytest.raises(ValueError, match="without its filter"):
        Batches(ds.dataset(write_files(tmp_path)).filter(ds.field("id") > 3), 8)


def test_memory_follows_the_window(tmp_path):
    table = pa.table({"x": np.arange(400_000)})
    pq.write_table(table, tmp_path / "x.parquet", row_group_size=10_000)
    before = pa.total_allocated_bytes()
    batches = Batches(tmp_path, 5000, shuffle=True, window=20_000)
    assert max(pa.total_allocated_bytes() for _ in batches) - before < table.nbytes / 3


def test_codes_are_the_same_in_every_file_or_are_refused(tmp_path):
    def part(codes, categories):
        return {"c": pa.DictionaryArray.from_arrays(codes, categories)}

    write(tmp_path, part([0, 1], ["b", "a"]), part([0, 1], ["b", "a"]))
    batches = Batches(tmp_path, 2, window=2, categories="codes")
    assert [batch["c"].tolist() for batch in batches] == [[0, 1], [0, 1]]
    write(tmp_path, part([0, 1], ["b", "a"]), part([0, 1], ["a", "c"]))
    with pytest.raises(ValueError, match="other categories in one block.*find_categories"):
        list(Batches(tmp_path, 2, window=2, categories="codes", shard=(1, 2)))
    batches = Batches(tmp_path, 2, window=2, categories=find_categories(tmp_path, "c"))
    assert [batch["c"].tolist() for batch in batches] == [[1, 0], [0, 2]]


@pytest.mark.parametrize("library", ["zarr", "h5py", "dask"])
def test_chunked_arrays_are_read_in_shuffled_blocks(tmp_path, library):
    columns = {"id": np.arange(COUNT), "tokens": np.arange(COUNT).repeat(3).reshape(-1, 3)}
    with h5py.File(tmp_path / "x.h5", "w") as file:
        group = {"h5py": file, "zarr": zarr.group(), "dask": {}}[library]
        for name, array in columns.items():
            chunks = (5, *array.shape[1:])
            if library == "dask":
                group[name] = dask.array.from_array(array, chunks)
            else:
                create = file.create_dataset if group is file else group.create_array
                create(name, data=array, chunks=chunks)
        epoch = ids(Batches(group, 10, shuffle=True, seed=0, window=20))
        assert has_each_row_once(epoch) and flat(epoch) != list(range(COUNT))
        assert len({row // 5 for row in epoch[0] + epoch[1]}) <= 5
        beside = {"id": group["id"], "name": list(map(str, range(COUNT)))}
        for batch in Batches(beside, 10, shuffle=True, window=20):
            assert list(map(int, batch["name"])) == batch["id"].tolist()

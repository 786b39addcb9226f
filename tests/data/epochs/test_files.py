"""Batches from files and from chunked arrays."""

import json
import pickle

import dask.array
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import zarr

from tests.data.epochs.support import COUNT, TABLE, flat, has_each_row_once, ids, write_files
from torchferry import to_numpy
from torchferry.data import Batches, find_categories


def write(folder, *tables):
    for number, table in enumerate(tables):
        pq.write_table(pa.table(table), folder / f"{number}.parquet")
    return folder


def test_files_may_differ_in_what_changes_no_value(tmp_path):
    write(
        tmp_path,
        {"n": [None], "s": ["a"], "l": [[]]},
        {"l": [[1]], "s": pa.array(["b"], pa.large_string()), "n": [2]},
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


@pytest.mark.parametrize("step", [1, -1])
def test_a_column_that_only_some_files_have_is_refused_in_any_order(tmp_path, step):
    write(tmp_path, *[{"x": [1]}, {"x": [3], "z": [1]}][::step])
    for data in (tmp_path, ds.dataset(tmp_path)):
        with pytest.raises(ValueError, match="lacks the column 'z'"):
            Batches(data, 2)
        assert next(iter(Batches(data, 2, columns=["x"])))["x"].tolist() == [1, 3][::step]


ALIKE = {
    "index": (pd.DataFrame({"x": ["a"]}), pd.DataFrame({"x": ["b"]}, index=["i"])),
    "empty with another type": ({"x": pa.array([], pa.int8())}, {"x": ["a"]}, {"x": ["b"]}),
    "empty with other columns": ({"y": pa.array([], pa.int8())}, {"x": ["a"]}, {"x": ["b"]}),
    "no columns": ({}, {"x": ["a"]}, {"x": ["b"]}),
    "dictionary": ({"x": ["a"]}, {"x": pa.array(["b"]).dictionary_encode()}),
}


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("tables", ALIKE.values(), ids=ALIKE)
def test_files_that_store_the_same_column_differently(tmp_path, tables, step):
    batches = Batches(write(tmp_path, *tables[::step]), 2)
    assert list(batches) == list(pickle.loads(pickle.dumps(batches))) == [{"x": ["a", "b"][::step]}]


@pytest.mark.parametrize("path", [".", "0.parquet", ["./0.parquet"]], ids=str)
def test_a_relative_path_keeps_its_meaning_after_chdir(tmp_path, monkeypatch, path):
    for name in "ab":
        (tmp_path / name).mkdir()
        write(tmp_path / name, {"x": [name]})
    monkeypatch.chdir(tmp_path / "a")
    batches = Batches(path, 2)
    monkeypatch.chdir(tmp_path / "b")
    assert list(batches) == list(pickle.loads(pickle.dumps(batches))) == [{"x": ["a"]}]


def test_the_fields_of_structs_are_matched_by_name(tmp_path):
    write(tmp_path, {"s": [{"a": 1, "b": 2}]}, {"s": [{"b": 4, "a": 3}]})
    (batch,) = Batches(tmp_path, 2)
    assert {name: x.tolist() for name, x in batch["s"].items()} == {"a": [1, 3], "b": [2, 4]}


@pytest.mark.parametrize("has_keys", [False, True])
def test_the_folders_under_a_path_give_columns(tmp_path, has_keys):
    root = tmp_path / "above=1"
    for day, site, name in [(1, "x", "x"), (2, None, "__HIVE_DEFAULT_PARTITION__")]:
        folder = root / f"day={day}" / f"site={name}"
        folder.mkdir(parents=True)
        write(folder, {"id": [10 * day]} | ({"day": [day], "site": [site]} if has_keys else {}))
    (batch,) = Batches(root, 2)
    assert list(batch) == ["id", "day", "site"]
    assert (batch["day"].tolist(), batch["site"]) == ([1, 2], ["x", None])


def test_hdf5_text_is_text(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["s"], file["raw"] = ["a", "é"], np.array([b"a", b"b"])
        file["fixed"] = np.array([b"a", "é".encode()], h5py.string_dtype(length=2))
        file["records"] = np.array([("a", 1), ("é", 2)], [("t", h5py.string_dtype()), ("n", int)])
        for column in (file["s"], file["fixed"], file["s"].asstr()):
            assert to_numpy(column).tolist() == ["a", "é"]
            assert list(Batches({"s": column}, 2)) == [{"s": ["a", "é"]}]
            listed = json.loads(json.dumps(find_categories({"s": column}, "s")))
            (batch,) = Batches({"s": column}, 2, categories=listed, fill_value=2)
            assert batch["s"].tolist() == [0, 1]
        assert next(iter(Batches(file, 2)))["records"]["t"] == ["a", "é"]
        with pytest.raises(ValueError, match="is b'a', but categories= lists only text"):
            list(Batches(file, 2, categories={"raw": ["a", "b"]}, fill_value={"raw": 2}))

"""Columns as users have them, and what Rows makes of each."""

import datetime
import functools
import gc
import os
import pickle
import sys
import zoneinfo

import datasets
import netCDF4
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch
import xarray as xr
from PIL import Image
from tensordict import TensorDict
from torch.utils.data import ConcatDataset, DataLoader

from tests.platforms import needs_pandas_3
from torchferry import Flat, Pad, collate
from torchferry.data import Rows


def both_ways(column, **options):
    """The batch of a column from the table, and from the dicts of its rows."""
    rows = Rows({"x": column})
    return collate(rows[:], **options)["x"], collate(list(rows), **options)["x"]


@pytest.mark.parametrize(
    "arguments", [{"type": "torch"}, {"type": "numpy"}, {"type": "torch", "dtype": torch.int16}]
)
def test_a_hugging_face_format_gives_its_dtypes_and_layout(arguments):
    pixels = np.arange(48, dtype=np.uint8).reshape(2, 2, 4, 3)
    columns = {
        "input_ids": pa.array([[1, 2], [3, 4]], pa.list_(pa.int32())),
        "score": [0.5, 1.5],
        "box": [{"size": [1.5, 2]}, {"size": [3.5, 4]}],
        "grid": [[[1], [2]], [[3], [4]]],
        "image": list(map(Image.fromarray, pixels)),
    }
    dataset = datasets.Dataset.from_dict(columns).select([1, 0]).with_format(**arguments)
    expected, rows = collate([dataset[0], dataset[1]]), Rows(dataset)
    for samples in (rows[:], list(rows), Rows({"inner": dataset})[:]):
        batch = collate(samples)
        torch.testing.assert_close(batch.get("inner", batch), expected)


def test_codes_survive_a_join_and_are_refused_where_rows_have_lost_their_column():
    first = Rows({"c": pd.Categorical([30, 10], [10, 20, 30])})
    second = Rows({"c": pd.Categorical([40, 10])})
    assert collate((first + second)[:], categories="codes")["c"].tolist() == [2, 0, 3, 0]
    for dataset in (ConcatDataset([first, first]), first + Rows({"c": [10]})):
        with pytest.raises(ValueError, match="categories="):
            next(iter(DataLoader(dataset, 3, collate_fn=lambda s: collate(s, categories="codes"))))


def test_labelled_arrays_need_one_dimension_for_their_rows():
    grid = np.arange(4).reshape(2, 2)
    data = xr.Dataset({"a": (("time", "site"), grid), "b": (("site", "time"), grid.T)})
    with pytest.raises(ValueError, match=r"\[\"b\"\] has its rows along 'site'.*transpose"):
        Rows(data)
    assert Rows(data.transpose("time", ...))[1]["b"].tolist() == [2, 3]


@pytest.mark.parametrize("make", [list, pa.array, pd.Series])
@pytest.mark.parametrize("words", [[["a", "b"], ["c", "d"]], [[], ["a"], None, ["b", "c"]]])
def test_a_list_of_text_is_one_row(make, words):
    assert both_ways(make(words)) == (words, words)
    options = {"categories": ["d", "c", "b", "a"], "flat": Flat(), "fill_value": 9}
    codes = ["dcba".index(word) for row in words for word in row or ()]
    assert [found.tolist() for found in both_ways(make(words), **options)] == [codes, codes]


@pytest.mark.parametrize(("dtype", "large"), [("int8", 100), ("uint64", 2**63 + 1)])
def test_missing_elements_leave_the_dtype_as_it_is(dtype, large):
    column = pa.array([[large, None], [None], None], pa.list_(pa.type_for_alias(dtype)))
    for found in both_ways(column, pad=0, fill_value=1):
        assert found.dtype == getattr(torch, dtype)
        assert found.tolist() == [[large, 1], [1, 0], [1, 1]]


def test_lists_that_pandas_holds_as_arrays():
    column = pa.array([[1, 2], None, [], [3]], pa.list_(pa.int16())).to_pandas()
    for found in both_ways(column, pad=0, fill_value=9):
        assert (found.dtype, found.tolist()) == (torch.int16, [[1, 2], [9, 9], [0, 0], [3, 0]])


@pytest.mark.parametrize("column", [["a", "b"], pa.array([["a"], ["b"]])])
def test_text_cannot_be_flat(column):
    with pytest.raises(ValueError, match="Leave it out of flat="):
        collate(Rows({"x": column})[:], flat={"x": Flat()})


def test_a_row_does_not_depend_on_its_neighbours():
    rows = Rows({"x": pa.array([[None, [1, 2, 3]], [None]])})
    assert rows[1]["x"] == rows[:][1]["x"] == [None]
    assert rows[0]["x"][0] is None


def test_a_null_struct_is_none():
    column = pa.array([{"a": 1}, None, {"a": None}])
    assert [row["x"] for row in Rows({"x": column})] == [{"a": 1}, None, {"a": None}]
    assert [found["a"].tolist() for found in both_ways(column, fill_value=7)] == [[1, 7, 7]] * 2


def test_a_list_of_structs_is_padded_field_by_field():
    column = pa.array([[{"k": 1, "w": 0.5}, {"k": 2, "w": 1.5}], []])
    for found in both_ways(column, pad=0):
        assert (found["k"].tolist(), found["w"].tolist()) == (
            [[1, 2], [0, 0]],
            [[0.5, 1.5], [0, 0]],
        )


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
def test_wide_unsigned_tensors(dtype):
    for found in both_ways(torch.tensor([65535, 1]).to(dtype)):
        assert (found.dtype, found.tolist()) == (dtype, [65535, 1])


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("make", [scipy.sparse.csr_matrix, scipy.sparse.coo_array])
def test_a_sparse_matrix_gives_sparse_batches(make):
    for found in both_ways(make(np.eye(3, 4, dtype=np.float32))):
        assert found.layout == torch.sparse_csr and torch.equal(found.to_dense(), torch.eye(3, 4))


def test_a_tensordict_as_the_table_or_as_the_dataset():
    data = TensorDict({"x": torch.arange(3), "inner": {"y": torch.eye(3)}}, [3])
    for dataset in (Rows(data), data):
        (batch,) = DataLoader(dataset, 2, sampler=[2, 0], collate_fn=collate)
        assert batch["x"].tolist() == [2, 0] and batch["inner"]["y"].argmax(1).tolist() == [2, 0]


@pytest.mark.parametrize("make", [list, pa.array, pytest.param(pd.Series, marks=needs_pandas_3)])
def test_dates_and_times(make):
    for found in both_ways(make([datetime.date(2020, 1, 2), None])):
        assert (found.dtype, found.tolist()) == ("M8[D]", [datetime.date(2020, 1, 2), None])
    moment = datetime.datetime(1970, 1, 1, 1, 0, 2, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
    for found in both_ways(make([moment, None])):
        assert found[0] == moment and found[0].utcoffset() == moment.utcoffset()
    for found in both_ways(make([moment, None]), dtypes={"x": "int64"}, fill_value=-1):
        assert found.tolist() == [2_000_000, -1]


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_ticks_are_in_the_unit_of_the_column(zone):
    for found in both_ways(pa.array([5, 6], pa.timestamp("ms", zone)), dtypes={"x": "int64"}):
        assert found.tolist() == [5, 6]


@pytest.mark.parametrize(
    "make", [str, lambda i: [i, 1000], lambda i: [str(i)], float], ids=range(4)
)
def test_python_objects_are_packed_so_that_workers_do_not_touch_them(make):
    column = [make(i) for i in range(1000, 1003)] + [None]
    before = sys.getrefcount(column), sys.getrefcount(column[0])
    rows = Rows({"x": column})
    gc.collect()
    assert (sys.getrefcount(column), sys.getrefcount(column[0])) == before
    for found in (rows, pickle.loads(pickle.dumps(rows))):
        assert [np.asarray(row["x"]).tolist() for row in found] == column


@pytest.mark.parametrize("step", [1, -3])
def test_sliding_windows_are_pickled_as_their_array(step):
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(5000.0), 100)[::step]
    pickled = pickle.dumps(Rows({"x": windows}))
    assert len(pickled) < 42_000
    assert np.array_equal(collate(pickle.loads(pickled)[:])["x"], windows)


def test_a_pickle_notices_that_its_file_was_saved_over(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(4))
    os.utime(tmp_path / "x.npy", (0, 0))
    pickled = pickle.dumps(Rows({"x": np.load(tmp_path / "x.npy", mmap_mode="r")}))
    np.save(tmp_path / "x.npy", np.ones(4))
    with pytest.raises(OSError, match="x.npy was replaced"):
        pickle.loads(pickled)


def test_lists_nested_deeply():
    nested = functools.reduce(lambda inner, _: [inner], range(28), 7)
    assert Rows({"x": pa.array([nested, nested])})[1]["x"].item() == 7


def test_input_past_the_limits_is_refused():
    cycle = {"x": [1]}
    cycle["again"] = cycle
    with pytest.raises(ValueError, match="contains itself"):
        Rows(cycle)
    with pytest.raises(ValueError, match="repeats its parts"):
        Rows(functools.reduce(lambda inner, _: {"a": inner, "b": inner}, range(40), {"x": [1]}))
    with pytest.raises(MemoryError, match="too large"):
        collate(Rows({"x": [[1], [2, 3]]})[:], pad=Pad(length=10**12))


def test_a_netcdf_file_among_the_columns(tmp_path):
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        file.createDimension("n", 2)
        file.createVariable("v", "f4", "n")[:] = [1, 2]
        assert collate(Rows({"g": file})[::-1])["g"]["v"].tolist() == [2, 1]


def test_several_indices():
    rows, numbers = Rows({"x": np.arange(5)}), np.arange(5)
    for index in ([4, -1, 0], slice(3, None, -2), np.uint8([1, 1]), numbers > 2, range(2)):
        assert collate(rows[index])["x"].tolist() == numbers[index].tolist()
    assert rows[torch.tensor([2])] == [{"x": 2}] and rows[:0] == []
    for index, kind in [([5], IndexError), ([True], IndexError), (numbers / 2, TypeError)]:
        with pytest.raises(kind, match="^Rows: "):
            rows[index]


def test_a_batch_follows_changes_to_the_arrays_and_to_the_options():
    array, options = np.zeros(2, int), {"categories": {"x": [0, 5]}, "fill_value": {"x": -1}}
    rows = Rows({"x": array})
    assert collate(rows[:], **options)["x"].tolist() == [0, 0]
    array[1] = 5
    assert collate(rows[:], **options)["x"].tolist() == [0, 1]
    options["categories"]["x"].pop(0)
    options["fill_value"]["x"] = 7
    assert collate(rows[:], **options)["x"].tolist() == [7, 0]


def test_lengths():
    columns = {"a": pa.array([[1], None, [2, 3]]), "b": np.ones((3, 4, 5)), "c": ["ab", "", "c"]}
    rows = Rows(columns | {"d": [np.ones((2, n)) for n in range(3)]})
    assert [rows.lengths(name).tolist() for name in "abc"] == [[1, 0, 2], [4] * 3, [2, 0, 1]]
    assert rows.lengths("d", -1).tolist() == [0, 1, 2]
    dataset = datasets.Dataset.from_dict({"a": [[1], [2, 3]]}).select([1, 0])
    assert (Rows(dataset) + Rows({"a": [[]]})).lengths("a").tolist() == [2, 1, 0]


def test_joined_columns_get_one_dtype_and_shape():
    first = Rows({"n": np.int8([1]), "l": np.int32([[1, 2]])})
    batch = collate((first + Rows({"l": [[3]], "n": np.float32([0.5])}))[[0]], pad=0)
    torch.testing.assert_close(batch, {"n": torch.tensor([1.0]), "l": torch.tensor([[1, 2]])})
    for other, message in [([0.5], "would round"), (["a"], "text in another")]:
        with pytest.raises((TypeError, ValueError), match=rf'data\["n"\] .*{message}'):
            Rows({"n": [2**53 + 1]}) + Rows({"n": other})
    with pytest.raises(ValueError, match="'l' in one table and not in another"):
        first + Rows({"n": [1]})


def test_a_stack_refuses_to_round_an_id():
    rows = Rows({"id": np.array([2**53 + 1, 2**60, 3]), "x": np.zeros(3)})
    assert collate(rows[1:], stack={"s": ["id", "x"]})["s"].tolist() == [[2**60, 0], [3, 0]]
    with pytest.raises(ValueError, match="would round"):
        collate(rows[:], stack={"s": ["id", "x"]})


def test_graphs_and_a_mask_that_the_table_has():
    columns = {"x": [[0.5, 1.5], [2.5]], "edges": [[0, 1], [0]], "ids": [[7], [8, 9]]}
    rows = Rows(columns | {"mask": [[1], [0, 1]]})
    options = {
        "flat": {"x": Flat(owners="graph"), "edges": Flat(shift_by="x")},
        "pad": {"ids": Pad(side="left", mask="mask")},
        "dtypes": {"graph": "int32"},
    }
    batch = collate(rows[:], **options)
    torch.testing.assert_close(batch, collate(list(rows), **options))
    assert (batch["edges"].tolist(), batch["mask"].tolist()) == ([0, 1, 2], [[0, 1], [0, 1]])

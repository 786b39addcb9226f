"""Rows, compared with the tables that it reads and with collate on plain dicts."""

import copy
import datetime
import decimal
import functools
import gc
import itertools
import pickle
import tracemalloc

import datasets
import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, default_collate

from tests.platforms import START_METHODS, needs_pandas_3, needs_truncation
from torchferry import Pad, collate, to_torch
from torchferry.data import Rows

NAN = float("nan")
COLUMNS = {
    "int": pa.array([2**53 + 1, 2, 3, 4, 5, 6]),
    "float": pa.array([0.5, NAN, 2, 3, 4, 300], pa.float32()),
    "bool": pa.array([True, False, False, True, True, False]),
    "null": pa.array([1, None, 3, None, 5, 6], pa.int32()),
    "null bool": pa.array([True, None, False, None, True, True]),
    "text": pa.array(["a", "bb", None, "", "e", "f"]),
    "category": pa.array(list("xyxzyx")).dictionary_encode(),
    "fixed": pa.array([[i, -i] for i in range(6)], pa.list_(pa.int16(), 2)),
    "equal": pa.array([[i / 2, 1] for i in range(6)]),
    "ragged": pa.array([[1, 2], [3, 4], [], [5], [6, 7, 8], [9]], pa.list_(pa.int32())),
    "ragged bool": pa.array([[True], [False, True], [], [True], [True], [False]]),
    "null list": pa.array([[1, 2], None, [3], [4, 5], [], [6]]),
    "null element": pa.array([[1, None], [2], [3], [None, 4], [5], [6]]),
    "boxes": pa.array([[[i, 1]] * (i % 3 + 1) for i in range(6)]),
    "nested": pa.array([[[1], [2, 3]], [[4]], [[5, 6]], [[7], [8]], [[9]], [[1, 2, 3]]]),
    "struct": pa.array([{"a": i, "b": [1] * (i + 1), "c": str(i)} for i in range(6)]),
    "words": pa.array([["a"], ["b", "c"], ["d"], ["e"], ["f"], ["g"]]),
    "records": pa.array([[{"k": i}] for i in range(6)]),
    "decimal": pa.array([decimal.Decimal(i) for i in range(6)]),
}
TABLE = pa.table(COLUMNS)


def chunked(table):
    """The same rows, in slices of other buffers, with an empty chunk."""
    longer = pa.concat_tables([table[-1:], table]).combine_chunks()
    return pa.concat_tables(longer[a:b] for a, b in itertools.pairwise([1, 3, 3, 4, 7]))


def shuffled_dataset(table):
    order = [4, 2, 0, 5, 1, 3]
    table = table.set_column(6, "category", table["category"].cast(pa.string()))
    stored = table.combine_chunks().take(np.argsort(order))
    return datasets.Dataset(chunked(stored)).select(order)


SOURCES = {
    "arrow": lambda table: table,
    "chunked": chunked,
    "polars": lambda table: pl.from_arrow(chunked(table), rechunk=False),
    "pandas": lambda table: chunked(table).to_pandas(types_mapper=pd.ArrowDtype),
    "hugging face": shuffled_dataset,
}
OPTIONS = [
    {},
    {"pad": 0},
    {"pad": -1, "fill_value": 1},
    {"fill_value": 0.5},
    {"pad": Pad(1, side="left", multiple_of=2, mask="mask", lengths="n"), "fill_value": 0},
    {"pad": Pad(length=2)},
    {"pad": 0, "fill_value": 0, "dtype": "float16"},
    {"pad": 0, "fill_value": 0, "dtype": {"int32": "int8", "float32": "uint8"}},
    {"pad": 0, "fill_value": 1, "nan_is_missing": True},
]


def plain(value):
    """Python objects that compare equal only if types, dtypes and values all do."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        return str(value.dtype), tuple(value.shape), repr(value.tolist())
    return value


def as_python(value):
    if isinstance(value, dict):
        return {key: as_python(item) for key, item in value.items()}
    if isinstance(value, (list, np.ndarray)):
        return [as_python(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return "nan" if value != value else value


def outcome(samples, **options):
    try:
        return plain(collate(samples, **options))
    except (TypeError, ValueError, OverflowError) as error:
        return repr(error)


@pytest.mark.parametrize("source", SOURCES)
def test_rows_are_those_of_the_table(source):
    rows, expected = Rows(SOURCES[source](TABLE)), as_python(TABLE.to_pylist())
    assert len(rows) == 6
    assert as_python(list(rows)) == expected
    assert as_python(rows.__getitems__([5, 0, -3, 0])) == [expected[i] for i in (5, 0, 3, 0)]
    assert as_python(list(pickle.loads(pickle.dumps(rows)))) == expected


@pytest.mark.parametrize("source", SOURCES)
def test_collate_gives_what_it_gives_for_dicts(source):
    data = SOURCES[source](TABLE)
    for name in COLUMNS:
        rows = Rows(data, columns=[name])
        for indices in ([4, 0, 3, 1, 2, 5, 4], [1, 0], [2]):
            dicts = [rows[i] for i in indices]
            for options in [*OPTIONS, {"keep": [name]}, {"dtypes": {name: "float64"}}]:
                found = outcome(rows.__getitems__(indices), **options)
                if all(row[name] is None for row in dicts):
                    continue  # such dicts do not show what their column holds
                assert found == outcome(dicts, **options), (name, indices, options)


def test_a_batch_worked_out_by_hand():
    rows = Rows(chunked(TABLE), columns=["ragged", "null", "text", "fixed"])
    pad = {"ragged": Pad(-1, side="left", mask="mask")}
    batch = collate(rows.__getitems__([3, 0, 2]), pad=pad, fill_value=9)
    assert batch.pop("text") == ["", "a", None]
    expected = {
        "ragged": torch.tensor([[-1, 5], [1, 2], [-1, -1]], dtype=torch.int32),
        "null": torch.tensor([9, 1, 3], dtype=torch.int32),
        "fixed": torch.tensor([[3, -3], [0, 0], [2, -2]], dtype=torch.int16),
        "mask": torch.tensor([[False, True], [True, True], [False, False]]),
    }
    torch.testing.assert_close(batch, expected)


def test_a_batch_of_only_nulls_is_filled_in_the_dtype_of_its_column():
    rows = Rows(TABLE, columns="null")
    batch = collate(rows.__getitems__([1, 3]), fill_value=7)
    torch.testing.assert_close(batch["null"], torch.tensor([7, 7], dtype=torch.int32))


GRID = np.arange(24).reshape(4, 2, 3)
RECORDS = np.array([(i, i / 2) for i in range(4)], [("a", "i1"), ("b", "f8")])
ARRAYS = {
    "fortran": np.asfortranarray(GRID),
    "reversed": GRID[::-1, :, ::2],
    "swapped": GRID.astype(">f4"),
    "unaligned": RECORDS["b"],
    "broadcast": np.broadcast_to(np.float32(3), (4, 2)),
    "bfloat16": GRID.astype(ml_dtypes.bfloat16),
    "float8": GRID.astype(ml_dtypes.float8_e4m3fn),
    "complex": GRID * 1j,
    "no width": np.ones((4, 0)),
    "tensor": torch.tensor(GRID).mT,
}


@pytest.mark.parametrize("name", ARRAYS)
def test_arrays_of_any_layout(name):
    column, indices = ARRAYS[name], [3, 0, 3, 1]
    rows = Rows({"x": column})
    expected = {"x": to_torch(column[indices])}
    assert plain(collate(rows.__getitems__(indices))) == plain(expected)
    assert plain(collate([rows[i] for i in indices])) == plain(expected)


def test_numpy_and_pandas_columns_that_are_not_plain_numbers():
    day = datetime.datetime(2020, 1, 2)
    frame = pd.DataFrame(
        {
            "nullable": pd.array([2**53 + 1, None]),
            "text": ["a", None],
            "category": pd.Categorical([None, "x"]),
            "lists": [[1, 2], [3]],
            "date": np.array([day, day], "M8[us]"),
        },
        index=[7, 3],
    )
    masked = np.ma.array([[1, 2], [3, 4]], mask=[[0, 0], [1, 0]])
    rows = Rows(
        {"frame": frame, "masked": masked, "records": RECORDS[:2], "u": np.array(["p", "q"])}
    )
    for samples in (rows.__getitems__([1, 0]), [rows[1], rows[0]]):
        batch = collate(samples, pad=0, fill_value=-1)
        assert {k: as_python(np.asarray(v)) for k, v in batch["frame"].items()} == {
            "nullable": [-1, 2**53 + 1],
            "text": [None, "a"],
            "category": ["x", None],
            "lists": [[3, 0], [1, 2]],
            "date": [day, day],
        }
        assert batch["masked"].tolist() == [[-1, 4], [1, 2]]
        assert batch["records"]["b"].tolist() == [0.5, 0]
        assert batch["u"] == ["q", "p"]
    with pytest.raises(TypeError):  # and never the number under the mask
        default_collate(Rows({"masked": masked}).__getitems__([1]))


@pytest.mark.parametrize(
    "column",
    [
        pa.chunked_array([pa.array(list(text)).dictionary_encode() for text in ("ba", "cab")]),
        pd.Series(pd.Categorical(list("bacab"), list("cxba"))),
        pl.Series(list("bacab"), dtype=pl.Categorical),
        pl.Series(list("bacab"), dtype=pl.Enum(list("cxba"))),
    ],
    ids=["arrow", "pandas", "polars", "enum"],
)
def test_codes_are_those_of_the_whole_column(column):
    rows, codes = Rows({"c": column}), to_torch(column, categories="codes")
    for indices in ([2], [4, 3], [1, 2, 0]):
        assert torch.equal(
            collate(rows.__getitems__(indices), categories="codes")["c"], codes[indices]
        )
        assert collate(rows.__getitems__(indices))["c"] == ["bacab"[i] for i in indices]


@needs_pandas_3
def test_stacks_are_the_same_before_and_after_they_are_copied():
    values = np.random.default_rng(0).random((5000, 20))
    values[4999, 3] = np.nan
    names, table = list(range(20)), pd.DataFrame(values)
    rows, options = Rows(table), {"stack": {"x": names}, "dtype": "float32"}
    table.iloc[:, 0] = 0
    for indices in ([7, 3], np.arange(4999), [7, 3]):
        for asked in (options, options | {"nan_is_missing": True}):
            found = collate(rows[indices], **asked)["x"]
            assert np.allclose(found[:, 1:], values[indices, 1:]) and found[:, 0].all()
    with pytest.raises(ValueError, match="fill_value"):
        collate(rows[[4999]], **options, nan_is_missing=True)


def test_gradients_reach_a_tensor_column():
    weight = torch.ones(3, 2, requires_grad=True)
    collate(Rows({"w": weight}).__getitems__([2, 0, 2]))["w"].sum().backward()
    assert weight.grad[:, 0].tolist() == [1, 0, 2]


@pytest.mark.gpu
def test_a_device_column_stays_on_its_device():
    rows = Rows({"x": torch.arange(4, device="cuda"), "y": np.arange(4)})
    batch = collate(rows.__getitems__([3, 1]))
    assert (batch["x"].is_cuda, batch["x"].tolist(), batch["y"].is_cpu) == (True, [3, 1], True)


def test_no_write_reaches_the_table():
    data = {"a": np.ones((2, 2)), "t": torch.ones(2, 2), "l": [np.ones(2)] * 2}
    rows = Rows(data)
    for made in (rows[0], rows.__getitems__([0])[0], collate(rows.__getitems__([0, 1]))):
        for value in made.values():
            value *= 0
    assert all(np.all(np.asarray(column) == 1) for column in data.values())


def test_any_collate_fn_can_use_the_samples_as_a_list():
    rows = Rows({"x": np.arange(4), "y": np.ones((4, 2), np.float32)})
    new = functools.partial(rows.__getitems__, [2, 0, 3])
    dicts = [rows[2], rows[0], rows[3]]
    assert isinstance(new(), list)
    assert plain(default_collate(new())) == plain(default_collate(dicts))
    for made in ([] + new(), new() + [], new()[:], copy.copy(new()), new().copy()):  # noqa: RUF005
        assert (type(made), plain(made)) == (list, plain(dicts))
    assert plain(pickle.loads(pickle.dumps(new()))) == plain(dicts)
    assert pd.DataFrame(new())["x"].tolist() == [2, 0, 3]
    samples = new()
    samples.sort(key=lambda sample: sample["x"])
    samples.pop()["x"] = None
    samples[0]["x"] += 10
    assert collate(samples)["x"].tolist() == [10, 2]


def test_a_subclass_that_changes_rows_is_not_bypassed():
    class Doubled(Rows):
        def __getitem__(self, index):
            return {"x": 2 * super().__getitem__(index)["x"]}

    (batch,) = DataLoader(Subset(Doubled({"x": np.arange(4)}), [3, 1]), 2, collate_fn=collate)
    assert batch["x"].tolist() == [6, 2]


def test_a_hugging_face_dataset_on_disk_that_was_shuffled_and_filtered(tmp_path):
    columns = {"n": range(50), "ids": [[n] * (n % 4) for n in range(50)], "text": ["x" * 999] * 50}
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path, num_shards=3)
    dataset = datasets.load_from_disk(tmp_path).shuffle(0).filter(lambda row: row["n"] % 3)
    pickled = pickle.dumps(Rows(dataset))
    assert len(pickled) < 20_000
    assert as_python(list(pickle.loads(pickled))) == list(dataset)
    assert list(Rows(dataset.with_format("torch", columns=["n"]))[0]) == ["n"]
    with pytest.raises(ValueError, match="has a transform"):
        Rows(dataset.with_transform(lambda batch: batch))


def test_hugging_face_features_are_decoded():
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3)
    features = datasets.Features(image=datasets.Image(), grid=datasets.Array2D((2, 3), "int8"))
    columns = {"image": list(map(Image.fromarray, pixels)), "grid": pixels[:, 0]}
    rows = Rows(datasets.Dataset.from_dict(columns, features))
    batch = collate(rows.__getitems__([1, 0]))
    assert batch["image"].tolist() == pixels[::-1].tolist()
    assert batch["grid"].tolist() == pixels[::-1, 0].tolist()


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    """Columns of 8 MB each in mapped files. Row i holds i."""
    folder, count = tmp_path_factory.mktemp("mapped"), 2000
    numbers = np.arange(count, dtype=np.float32).repeat(1000)
    np.save(folder / "x.npy", numbers.reshape(count, -1))
    offsets = np.arange(count + 1, dtype=np.int32) * 1000
    offsets[1:-1:2] -= 1
    lists = pa.ListArray.from_arrays(offsets, numbers)
    holes = pa.ListArray.from_arrays(offsets, numbers, mask=pa.array(np.arange(count) == 5))
    table = pa.table({"ids": lists, "holes": holes, "text": [f"{i:4000}" for i in range(count)]})
    with pa.ipc.new_file(folder / "t.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=300)
    array = np.load(folder / "x.npy", mmap_mode="r")
    table = pa.ipc.open_file(pa.memory_map(str(folder / "t.arrow"))).read_all()
    return {"x": array, "strided": array[::-1, ::2], "table": table}


def test_mapped_files_are_neither_loaded_nor_pickled(mapped):
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        rows = pickle.loads(pickle.dumps(Rows(mapped)))
        batch = collate(rows.__getitems__([1999, 3]), pad=0)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak + pa.total_allocated_bytes() - before < 2 << 20
    assert batch["x"][:, 0].tolist() == batch["table"]["ids"][:, 9].tolist() == [1999, 3]
    assert batch["strided"][:, 0].tolist() == [0, 1996]


@pytest.mark.parametrize("start", START_METHODS)
def test_workers(mapped, start):
    rows, order = Rows(mapped | {"t": torch.arange(2000)}), list(range(1999, 6, -7))
    collate_fn = functools.partial(collate, pad=0)
    batches = list(
        DataLoader(
            rows,
            32,
            sampler=order,
            num_workers=1,
            collate_fn=collate_fn,
            multiprocessing_context=start,
        )
    )
    assert [int(text) for batch in batches for text in batch["table"]["text"]] == order
    for pick in (lambda b: b["x"][:, -1], lambda b: b["table"]["holes"][:, 9], lambda b: b["t"]):
        assert torch.cat([pick(batch) for batch in batches]).tolist() == order


def test_a_pickle_holds_the_changes_to_a_private_map(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(4))
    private = np.load(tmp_path / "x.npy", mmap_mode="c")
    private[1] = 5
    assert pickle.loads(pickle.dumps(Rows({"x": private})))[1] == {"x": 5}


@needs_truncation
def test_a_pickle_holds_what_its_file_no_longer_does(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(4))
    shared = np.load(tmp_path / "x.npy", mmap_mode="r")
    by_reference = pickle.dumps(Rows({"x": shared}))
    np.save(tmp_path / "y.npy", np.ones(4))
    (tmp_path / "y.npy").replace(tmp_path / "x.npy")
    assert pickle.loads(pickle.dumps(Rows({"x": shared})))[1] == {"x": 0}
    with pytest.raises(OSError, match="was replaced"):
        pickle.loads(by_reference)


@pytest.mark.parametrize("other", [np.arange(4), np.ones(5), np.ones((2, 2))], ids=str)
def test_a_pickle_of_a_writable_map_follows_its_writes_and_refuses_another_array(tmp_path, other):
    array = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f8", (4,))
    pickled = pickle.dumps(Rows({"x": array}))
    array[1] = 5
    assert pickle.loads(pickled)[1] == {"x": 5}
    del array
    gc.collect()
    np.save(tmp_path / "x.npy", other)
    with pytest.raises(OSError, match="was replaced or changed"):
        pickle.loads(pickled)


def test_a_map_cannot_be_closed_under_the_rows(tmp_path):
    array = np.memmap(tmp_path / "x", "f8", "w+", shape=(4096, 4))
    rows = Rows({"x": array})
    with pytest.raises(BufferError):
        array.base.close()
    assert rows[4000]["x"].tolist() == [0] * 4


@needs_truncation
def test_a_map_that_is_cut_under_the_rows_is_refused(tmp_path):
    rows = Rows({"x": np.memmap(tmp_path / "x", "f8", "w+", shape=(4096, 4))})
    (tmp_path / "x").write_bytes(b"short")
    for read in (lambda: rows[4000], lambda: collate(rows.__getitems__([4000]))):
        with pytest.raises(ValueError, match="has been cut"):
            read()


@pytest.mark.parametrize(
    ("data", "columns", "kind", "message"),
    [
        (np.ones(3), None, TypeError, "data is a numpy.ndarray. Pass a table"),
        ({}, None, ValueError, "has no columns"),
        ({"a": [1], "b": {"c": [1, 2]}}, None, ValueError, r'\["b"\]\["c"\] has 2 rows'),
        ({"a": np.float32(1)}, None, ValueError, r'\["a"\] has no dimensions'),
        ({"a": "text"}, None, TypeError, r'\["a"\] is a str'),
        ({"a": [1]}, ["b"], ValueError, "no column 'b'. Its columns are"),
    ],
)
def test_bad_tables_are_refused(data, columns, kind, message):
    with pytest.raises(kind, match=f"^Rows: .*{message}"):
        Rows(data, columns=columns)


def test_indices():
    rows = Rows({"x": np.arange(3)})
    assert rows[-1] == rows[np.uint8(2)] == rows[torch.tensor(2)] == {"x": 2}
    assert collate(rows.__getitems__(np.array([2, 0])))["x"].tolist() == [2, 0]
    assert rows.__getitems__([]) == []
    assert len(Rows(TABLE[:0])) == 0
    for index, kind in [(3, IndexError), (-4, IndexError), (2**70, IndexError), (1.0, TypeError)]:
        with pytest.raises(kind, match="^Rows: "):
            rows[index]

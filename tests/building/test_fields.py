"""stack=, listed categories, and fields of times, sparse arrays and missing records."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from tensordict import TensorDict

from tests.building.strategies import assert_identical
from torchferry import Flat, Pad, collate, tensor, to_torch


def samples_of(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@pytest.mark.parametrize("seed", range(30))
def test_a_stack_is_the_matrix_of_its_columns(seed):
    rng = np.random.default_rng(seed)
    kinds = rng.choice(["?", "u1", "i2", "u4", "i8", "f2", "f4", "f8"], rng.integers(1, 4))
    columns = {f"c{k}": rng.integers(0, 9, 5).astype(kind) for k, kind in enumerate(kinds)}
    names = rng.permutation(list(columns)).tolist()
    dtype = [None, "float32", {"float64": "float32"}][seed % 3]
    expected = np.stack([columns[name] for name in names], -1)
    if dtype == "float32" or (dtype and expected.dtype == np.float64):
        expected = expected.astype(np.float32)
    table = {**columns, "y": np.arange(5)}
    options = {"stack": {"x": names}, "dtype": dtype}
    for batch in (collate(samples_of(table), **options), to_torch(pa.table(table), **options)):
        assert list(batch) == ["y", "x"]
        assert_identical(batch["x"], torch.from_numpy(expected))


def test_fills_and_categories_apply_before_the_stack():
    table = {"a": [None, None], "b": [1, None], "site": ["y", "z"]}
    options = {
        "stack": {"x": ["a", "b", "site"]},
        "categories": {"site": ["x", "y"]},
        "fill_value": {"x": -0.5, "site": 2},
        "dtypes": {"x": "float32"},
    }
    for batch in (collate(samples_of(table), **options), to_torch(pa.table(table), **options)):
        assert_identical(batch, {"x": torch.tensor([[-0.5, 1, 1], [-0.5, -0.5, 2]])})


def test_a_stack_may_be_padded_flat_nested_or_named_after_one_of_its_fields():
    samples = [{"in": {"a": [1, 2], "b": [3, 4]}}, {"in": {"a": [5], "b": [6]}}]
    batch = collate(samples, stack={"a": ["a", "b"]}, pad=Pad(0, lengths="n"))["in"]
    assert batch["a"].tolist() == [[[1, 3], [2, 4]], [[5, 6], [0, 0]]]
    batch = collate(samples, stack={"x": ["a", "b"]}, flat={"x": Flat(lengths="n")})["in"]
    assert (batch["x"].tolist(), batch["n"].tolist()) == ([[1, 3], [2, 4], [5, 6]], [2, 1])


def test_a_stack_keeps_gradients_and_the_container():
    a = torch.ones((), requires_grad=True)
    batch = collate([TensorDict(a=a, b=2 * a)] * 2, stack={"x": ["a", "b"]})
    batch["x"].sum().backward()
    assert isinstance(batch, TensorDict) and list(batch.keys()) == ["x"] and a.grad == 6


@pytest.mark.parametrize(
    ("stack", "kind", "message"),
    [
        ({"x": ["id", "f"]}, ValueError, r'\["id"\]\[0\] is 9007199254740993.*would round'),
        ({"x": ["f", "s"]}, TypeError, r'\["s"\] becomes a list.*categories='),
        ({"x": ["f", "v"]}, ValueError, r'\["v"\] has shape \(2, 2\)'),
        ({"x": ["p", "q"]}, ValueError, r'\["q"\] has other lengths'),
        ({"x": ["f", "g"]}, ValueError, "has no field 'g', which stack= names"),
        ({"s": ["f"]}, ValueError, "has a field 's' already"),
        ({"x": "f"}, TypeError, "must be a list of names"),
        ({"x": []}, ValueError, "is empty"),
    ],
)
def test_what_cannot_be_stacked_is_refused(stack, kind, message):
    table = {"id": [2**53 + 1, 0], "f": [0.5, 1.0], "s": "ab", "v": np.eye(2)}
    table |= {"p": [[1], []], "q": [[], [1]]}
    with pytest.raises(kind, match=message):
        collate(samples_of(table), stack=stack, flat={"p": Flat(), "q": Flat()})


COLUMNS = [
    lambda v: np.array(v, object),
    lambda v: np.ma.array([v[0] if x is None else x for x in v], mask=[x is None for x in v]),
    pa.array,
    lambda v: pa.chunked_array(
        [pa.array(v)[:2].dictionary_encode(), pa.array(v)[2:].dictionary_encode()]
    ),
    pd.Series,
    pd.Categorical,
    pl.Series,
]


@pytest.mark.parametrize(
    "values", [["b", "z", None, "a"], [30, 99, None, 10], [2.5, 9.0, None, 0.5]]
)
@pytest.mark.parametrize("repeats", [1, 200])
def test_listed_categories_give_the_same_codes_from_any_column(values, repeats):
    listed, expected = [values[3], values[0]], torch.tensor([1, -1, -1, 0] * repeats)
    values = values * repeats
    options = {"categories": {"c": listed}, "fill_value": -1}
    assert_identical(collate([{"c": value} for value in values], **options)["c"], expected)
    assert_identical(tensor(values, categories=np.array(listed), fill_value=-1), expected)
    assert_identical(tensor(pa.table({"c": values}), **options), expected[:, None])
    for make in COLUMNS:
        assert_identical(to_torch({"c": make(values)}, **options)["c"], expected)
        with pytest.raises(ValueError, match=r'\["c"\]\[1\] is .*does not list.*fill_value='):
            to_torch({"c": make(values)}, categories={"c": listed})


def test_lists_of_categories_are_padded_or_flat():
    rows = [["b", "z"], None, [], ["a"]]
    options = {"categories": {"c": ["a", "b"]}, "fill_value": 9}
    for build in (
        lambda **more: collate([{"c": row} for row in rows], **options, **more),
        lambda **more: to_torch(pa.table({"c": rows}), **options, **more),
    ):
        assert build(pad=-1)["c"].tolist() == [[1, 9], [9, 9], [-1, -1], [0, -1]]
        assert_identical(build(flat={"c": Flat()})["c"], torch.tensor([1, 9, 0]))
    numbers = pa.table({"c": [[30, 10], [10]]})
    assert to_torch(numbers, categories=[10, 30], pad=-1)["c"].tolist() == [[1, 0], [0, -1]]


def test_categories_follow_a_list_that_changes():
    listed = ["a", "b"]
    assert collate(["b"], categories=listed).tolist() == [1]
    listed.reverse()
    assert collate(["b"], categories=listed).tolist() == [0]


@pytest.mark.parametrize(
    ("listed", "message"),
    [(["a", "a"], "listed twice"), ([None], "missing value"), ({"a"}, "a list"), ("a", "a list")],
)
def test_a_bad_list_of_categories_is_refused(listed, message):
    with pytest.raises(ValueError, match=message):
        collate([{"c": "a"}], categories={"c": listed})


@pytest.mark.parametrize("categories", ["codes", {"c": "codes"}])
def test_codes_of_values_that_have_lost_their_column_are_refused(categories):
    column = pd.Categorical([30, 10], [10, 20, 30])
    with pytest.raises(ValueError, match=r"no categorical column.*categories=\{"):
        collate([{"c": value} for value in column], categories=categories)
    assert collate([{"c": column}], categories=categories)["c"].tolist() == [[2, 0]]


def test_a_missing_record_has_missing_fields():
    samples = [{"r": None}, {"r": {"a": np.int8(1), "v": np.ones(2), "s": "x"}}]
    record = collate(samples, fill_value=0)["r"]
    assert_identical(record["a"], torch.tensor([0, 1], dtype=torch.int8))
    assert (record["v"].tolist(), record["s"]) == ([[0, 0], [1, 1]], [None, "x"])
    with pytest.raises(ValueError, match=r'\["r"\]\["a"\]\[0\] is None.*fill_value='):
        collate(samples)


ZONE = dt.timezone(dt.timedelta(hours=2))


@pytest.mark.parametrize(
    "value",
    [
        dt.date(2020, 1, 2),
        dt.datetime(2020, 1, 2, 3, 4, 5, 6),
        dt.datetime(2020, 1, 2, tzinfo=ZONE),
        dt.timedelta(days=1, microseconds=1),
    ],
)
def test_times_are_stacked_as_arrow_reads_them_or_become_ticks(value):
    column, samples = pa.array([None, value]), [{"t": None}, {"t": value}]
    made = collate(samples)["t"]
    if getattr(value, "tzinfo", None):
        assert made[1].tzinfo is ZONE
    else:
        np.testing.assert_array_equal(made, column.to_numpy(zero_copy_only=False), strict=True)
    options = {"dtypes": {"t": "int64"}, "fill_value": -1}
    expected = torch.tensor([-1, column[1].value])
    assert_identical(collate(samples, **options)["t"], expected)
    for source in (column, np.array([None, value])):
        assert_identical(to_torch({"t": source}, **options)["t"], expected)
    with pytest.raises(ValueError, match="fill_value="):
        collate(samples, dtypes={"t": "int64"})


@pytest.mark.parametrize("options", [{}, {"dtypes": {"t": "int64"}}])
@pytest.mark.parametrize("value", [dt.timedelta.max, dt.timedelta.min])
def test_a_duration_that_numpy_would_wrap_is_refused(value, options):
    with pytest.raises(OverflowError, match="cannot hold"):
        collate([{"t": dt.timedelta(1)}, {"t": value}], **options)


def test_arrays_of_times_are_padded_as_ticks():
    rows = [np.array([1, 2], "M8[s]"), np.array([3], "M8[s]")]
    batch = collate([{"t": row} for row in rows], pad=0, dtypes={"t": "int64"})
    assert batch["t"].tolist() == [[1, 2], [3, 0]]
    with pytest.raises(TypeError, match="mixes times"):
        collate([{"t": rows[1]}, {"t": rows[1].astype("M8[ms]")}], dtypes={"t": "int64"})


def test_ticks_keep_nanoseconds_and_need_one_unit():
    moment = pd.Timestamp(10**18 + 1, tz="Asia/Tokyo")
    assert collate([{"t": moment}], dtypes={"t": "int64"})["t"].tolist() == [10**18 + 1]
    with pytest.raises(TypeError, match="mixes times"):
        collate([{"t": np.datetime64(1, unit)} for unit in ("s", "ms")], dtypes={"t": "int64"})


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize(
    ("shape", "layout"), [((5,), torch.sparse_csr), ((2, 5), torch.sparse_coo)]
)
def test_sparse_samples_give_a_sparse_batch(shape, layout):
    dense = np.random.default_rng(0).integers(3, size=(3, *shape))
    batch = collate([scipy.sparse.coo_array(sample) for sample in dense], dtype="float32")
    assert batch.layout == layout
    assert_identical(batch.to_dense(), torch.from_numpy(dense).float())

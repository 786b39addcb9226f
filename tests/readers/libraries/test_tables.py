"""pandas, polars, Arrow and structured arrays."""

import datetime
import importlib.util
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.convert.support import assert_array, assert_tensor, objects
from torchferry import to_numpy, to_torch

DATA = {
    "id": [2**53 + 1, 2],
    "time": [1700000001.5, 0.0],
    "flag": [True, False],
    "name": ["a", "b"],
}


class Stream:
    """Offers nothing but the Arrow C interface."""

    def __init__(self, data):
        self.data = data

    def __arrow_c_stream__(self, requested_schema=None):
        return self.data.__arrow_c_stream__(requested_schema)


TABLES = {
    "pandas": lambda: pd.DataFrame(DATA),
    "pandas reordered": lambda: pd.DataFrame(DATA).iloc[::-1, ::-1].copy().iloc[::-1][list(DATA)],
    "pandas nullable": lambda: pd.DataFrame(DATA).convert_dtypes(),
    "pandas arrow": lambda: pa.table(DATA).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas categorical": lambda: pd.DataFrame(DATA).astype("category"),
    "pandas objects": lambda: pd.DataFrame(DATA).astype(object),
    "polars": lambda: pl.DataFrame(DATA),
    "polars struct": lambda: pl.DataFrame(DATA).to_struct(),
    "arrow": lambda: pa.table(DATA),
    "arrow batch": lambda: pa.record_batch(DATA),
    "arrow chunks": lambda: pa.concat_tables([pa.table(DATA)[:1], pa.table(DATA)[1:]]),
    "arrow struct": lambda: pa.record_batch(DATA).to_struct_array(),
    "arrow reader": lambda: pa.table(DATA).to_reader(),
    "arrow interface": lambda: Stream(pa.table(DATA)),
    "records": lambda: np.rec.fromarrays(list(DATA.values()), names=list(DATA)),
}


@pytest.mark.parametrize("make", TABLES.values(), ids=TABLES)
def test_a_table_gives_a_dict_of_columns_with_their_own_dtypes(make):
    result = to_torch(make())
    assert type(result) is dict
    assert list(result) == list(DATA)
    assert_tensor(result["id"], DATA["id"], torch.int64)
    assert_tensor(result["time"], DATA["time"], torch.float64)
    assert_tensor(result["flag"], DATA["flag"], torch.bool)
    assert type(result["name"]) is np.ndarray
    assert result["name"].tolist() == DATA["name"]

    narrow = to_numpy([make()], dtype={"float64": "float32"})[0]
    assert_array(np.asarray(narrow["time"]), DATA["time"], "f4")
    assert_array(np.asarray(narrow["id"]), DATA["id"], "i8")


COLUMNS = {
    "pandas": lambda values: pd.Series(values, copy=False),
    "pandas index": lambda values: pd.Index(values, copy=False),
    "pandas nullable": lambda values: pd.arrays.FloatingArray(values, np.zeros(len(values), bool)),
    "pandas arrow": lambda values: pd.arrays.ArrowExtensionArray(pa.array(values)),
    "polars": pl.Series,
    "polars array": lambda values: pl.Series(values).reshape((-1, 2)),
    "arrow": pa.array,
    "arrow lists": lambda values: pa.FixedSizeListArray.from_arrays(values, 2),
    "arrow interface": lambda values: Stream(pa.chunked_array([values])),
}


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize("make", COLUMNS.values(), ids=COLUMNS)
def test_a_column_is_viewed_read_only_and_no_write_reaches_it(make, size):
    values = np.ones(size)
    column = make(values)
    for copy in (None, False):
        array = to_numpy(column, copy=copy)
        assert np.shares_memory(array, values)
        assert not array.flags.writeable
    to_numpy(column, copy=True).fill(0)
    for copy in (None, True):
        assert to_torch(column, copy=copy).mul_(2).sum() == 2 * size
    assert values.sum() == size


@pytest.mark.parametrize("make", [lambda d: pd.DataFrame(d, copy=False), pl.DataFrame, pa.table])
def test_the_columns_of_a_table_are_viewed_read_only(make):
    values = np.ones(100_000)
    table = make({"a": values, "b": np.arange(100_000)})
    array = to_numpy(table, copy=False)["a"]
    assert type(array) is np.ndarray
    assert np.shares_memory(array, values)
    assert not array.flags.writeable
    assert to_torch(table)["a"].mul_(2).sum() == 2 * values.sum() == 200_000


def test_a_frame_is_read_without_the_private_shortcut_of_pandas(monkeypatch):
    frame = pd.DataFrame(DATA)
    monkeypatch.delattr(pd.DataFrame, "_iter_column_arrays")
    assert_tensor(to_torch(frame)["id"], DATA["id"], torch.int64)


@pytest.mark.skipif(pd.__version__ < "3", reason="needs copy on write")
@pytest.mark.parametrize("size", [4, 100_000])
def test_a_later_write_to_a_frame_does_not_reach_the_result(size):
    frame = pd.DataFrame({"a": np.ones(size), "b": pd.array(np.ones(size), "Float64")})
    result = to_torch(frame)
    frame.loc[0, "a"] = frame.loc[0, "b"] = 5
    assert (result["a"][0], result["b"][0]) == (1, 1)


def test_repeated_column_names_are_refused():
    for table in (pd.DataFrame([[1, 2]], columns=["a", "a"]), pa.table([[1], [2]], ["a", "a"])):
        with pytest.raises(ValueError, match="x has 2 columns named 'a'"):
            to_torch(table)


def test_nested_fields_give_nested_dicts():
    dtype = [("p", [("x", ">f4"), ("v", "i2", (2,))])]
    rows = [{"p": {"x": 1.5, "v": [2, 3]}}]
    for table in (np.array([((1.5, [2, 3]),)], dtype), pa.array(rows), pl.DataFrame(rows)):
        result = to_torch(table)["p"]
        assert (result["x"].tolist(), result["v"].tolist()) == ([1.5], [[2, 3]])
    assert to_torch(np.array([((1.5, [2, 3]),)], dtype)[0])["p"]["v"].tolist() == [2, 3]


def test_a_null_struct_is_missing_in_each_field():
    masked = np.ma.array(np.ones(2, [("a", "i8")]), mask=[(0,), (1,)])
    arrow = pa.StructArray.from_arrays([[1, 1]], ["a"], mask=pa.array([False, True]))
    for table in (masked, arrow, pl.Series(arrow)):
        with pytest.raises(ValueError, match=r'x\["a"\] has 1 missing value'):
            to_torch(table)
        assert to_torch(table, fill_value=0)["a"].tolist() == [1, 0]


LISTS = {
    "arrow": pa.array,
    "arrow large": lambda rows: pa.array(rows, pa.large_list(pa.int64())),
    "arrow view": lambda rows: pa.array(rows, pa.list_view(pa.int64())),
    "arrow slice": lambda rows: pa.array([[9] * 5, *rows, None])[1:-1],
    "arrow chunks": lambda rows: pa.chunked_array([rows[:1], rows[1:]], pa.list_(pa.int64())),
    "polars": pl.Series,
    "pandas": pd.Series,
    "pandas arrow": lambda rows: pd.arrays.ArrowExtensionArray(pa.array(rows)),
    "object arrays": lambda rows: objects(
        *(row and np.array(row, object if None in row else np.int64) for row in rows)
    ),
}
lists = pytest.mark.parametrize("make", LISTS.values(), ids=LISTS)


@lists
def test_lists_of_one_length_are_a_matrix(make):
    assert_tensor(to_torch(make([[1, 2], [3, 4]])), [[1, 2], [3, 4]], torch.int64)
    holes = make([[1, None], None, [5, 6]])
    with pytest.raises(ValueError, match=r"3 missing values \(first at index \(0, 1\)\)"):
        to_torch(holes)
    assert_tensor(to_torch(holes, fill_value=0), [[1, 0], [0, 0], [5, 6]], torch.int64)


@lists
def test_ragged_lists_are_a_list_of_tensors_in_a_structure_and_refused_alone(make):
    rows = [[1], [], [2, 3]]
    result = to_torch({"tokens": make(rows)})["tokens"]
    for tensor, row in zip(result, rows, strict=True):
        assert_tensor(tensor, row, torch.int64)
    with pytest.raises(TypeError, match="ragged rows.*pad="):
        to_torch(make(rows))
    with pytest.raises(ValueError, match=r"x\[0\]\[1\] has 1 missing value"):
        to_torch([make([[1], None, [2, 3]])])
    with pytest.raises(OverflowError, match=r"x\[0\]\[1\]\[1\] is 300"):
        to_torch([make([[1], [2, 300]])], dtype="int8")


def test_polars_lists_need_no_pyarrow(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    column = pl.Series([[1.5, None], [3, 4]], dtype=pl.List(pl.Float32))
    assert_tensor(to_torch(column, fill_value=0), [[1.5, 0], [3, 4]], torch.float32)
    ragged = to_torch([pl.Series([[1], [], [2, 3]], dtype=pl.List(pl.UInt8))])[0]
    assert [(row.tolist(), row.dtype) for row in ragged] == [
        (r, torch.uint8) for r in ([1], [], [2, 3])
    ]


def test_empty_tables_keep_their_dtypes_and_widths():
    schema = pa.schema({"a": pa.int8(), "b": pa.bool_(), "v": pa.list_(pa.float32(), 3)})
    for table in (schema.empty_table(), pl.from_arrow(schema.empty_table())):
        assert [(t.dtype, t.shape) for t in to_torch(table, copy=False).values()] == [
            (torch.int8, (0,)),
            (torch.bool, (0,)),
            (torch.float32, (0, 3)),
        ]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_arrow_tensors_keep_their_shape(axes):
    stored = np.arange(48.0).reshape(2, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.float64(), [2, 3, 4], permutation=[a - 1 for a in axes[1:]])
    column = pa.ExtensionArray.from_storage(
        kind, pa.FixedSizeListArray.from_arrays(stored.ravel(), 24)
    )
    expected = stored.transpose(axes)
    assert_array(to_numpy(column[1:], copy=False), expected[1:], "f8")
    assert_array(to_numpy(pa.chunked_array([column[:1], column[1:]])), expected, "f8")


def test_tensors_of_several_shapes_are_permuted():
    stored = np.arange(6).reshape(1, 2, 3)
    rows = [{"data": stored.ravel(), "shape": [1, 2, 3]}, {"data": [7, None], "shape": [1, 1, 2]}]
    fields = {"data": pa.list_(pa.int64()), "shape": pa.list_(pa.int32(), 3)}
    metadata = {
        "ARROW:extension:name": "arrow.variable_shape_tensor",
        "ARROW:extension:metadata": '{"permutation": [2, 0, 1]}',
    }
    schema = pa.schema([pa.field("t", pa.struct(fields), metadata=metadata)])
    kind = pa.ipc.read_schema(schema.serialize())[0].type
    if not isinstance(kind, pa.BaseExtensionType):
        pytest.skip("this Arrow has no type for tensors of several shapes")
    column = pa.ExtensionArray.from_storage(kind, pa.array(rows, pa.struct(fields)))
    first, second = to_torch([column], fill_value=0)[0]
    assert first.tolist() == stored.transpose(2, 0, 1).tolist()
    assert second.tolist() == [[[7]], [[0]]]


def test_tensors_of_several_shapes_are_ragged_rows():
    class Varying(pa.ExtensionType):
        def __arrow_ext_serialize__(self):
            return b""

    storage = pa.array([{"data": [1, 2], "shape": [2, 1]}, {"data": [3], "shape": [1, 1]}])
    column = pa.ExtensionArray.from_storage(Varying(storage.type, "test.varying"), storage)
    assert [row.tolist() for row in to_torch([column])[0]] == [[[1], [2]], [[3]]]


@pytest.mark.parametrize(
    ("column", "values", "dtype"),
    [
        (pa.array(np.array([1, 2], "f2")), [1, 2], torch.float16),
        (pa.array([2**63 + 1], pa.uint64()), [2**63 + 1], torch.uint64),
        (pa.array([True, False, False] * 5)[9:13], [1, 0, 0, 1], torch.bool),
        (pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 7], "i1")), [0, 1], torch.bool),
        (pc.run_end_encode(pa.array([1, 1, 2, 2]))[1:], [1, 2, 2], torch.int64),
        (pd.Series([0.0, 2.0], dtype="Sparse[float32]"), [0, 2], torch.float32),
        (pd.RangeIndex(3, 0, -1), [3, 2, 1], torch.int64),
        (pd.MultiIndex.from_tuples([(1, 2), (3, 4)]), [[1, 2], [3, 4]], torch.int64),
        (pd.Series([1j]), [1j], torch.complex128),
        (
            pl.Series([[[1, 2]], [[3, 4]]], dtype=pl.Array(pl.Int8, (1, 2))),
            [[[1, 2]], [[3, 4]]],
            torch.int8,
        ),
    ],
    ids=lambda x: type(x).__name__,
)
def test_other_kinds_of_column(column, values, dtype):
    assert_tensor(to_torch(column), values, dtype)


@pytest.mark.parametrize("make", [pa.array, pl.Series, pd.Series])
def test_decimals_need_a_dtype(make):
    column = make([Decimal("1.25"), None])
    assert to_torch([column])[0].tolist() == [Decimal("1.25"), None]
    with pytest.raises(TypeError, match="Pass dtype="):
        to_torch(column)
    assert_tensor(to_torch(column, dtype="float32", fill_value=0), [1.25, 0], torch.float32)


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(pd.date_range("2020", periods=2, tz="UTC")),
        pd.Series(pd.period_range("2020", periods=2)),
        pd.Series(pd.to_timedelta([1, None])),
        pd.Series(pd.cut([1, 2], 2)),
        pa.array(pd.Series(pd.period_range("2020", periods=2))),
        pa.array([datetime.date(2020, 1, 1), None]),
        pa.array([["a"], None]),
        pa.array([b"a", None]),
        pa.chunked_array(
            [pa.array(["a"]).dictionary_encode(), pa.array([None], "str").dictionary_encode()]
        ),
        pl.Series([datetime.datetime(2020, 1, 1), None]),
        pl.Series([datetime.time(1), None]),
        pl.Series(["a", None], dtype=pl.Categorical),
        pl.Series([["a"], None]),
    ],
    ids=lambda x: str(getattr(x, "type", None) or x.dtype),
)
def test_a_column_with_no_tensor_form_stays_an_array(column):
    result = to_torch({"a": column}, dtype="float32", fill_value=0)["a"]
    assert type(result) is np.ndarray
    assert result.dtype.kind in "OMm"
    expected = column.to_pylist() if hasattr(column, "to_pylist") else list(column)
    assert pd.isna(result).tolist() == [value is None or value is pd.NaT for value in expected]
    with pytest.raises(TypeError, match="a tensor cannot have"):
        to_torch(column)


def test_times_that_numpy_cannot_hold_are_kept():
    column = pa.array([1], pa.time64("ns"))
    assert to_torch([column])[0][0].value == 1


def fill(value, shape):
    """What a fill of 1 makes of a nested list of the given shape."""
    if not shape:
        return 1 if value is None else value
    return [fill(item, shape[1:]) for item in value or [None] * shape[0]]


@given(data=st.data())
def test_arrow_agrees_with_its_python_values(data):
    kind, rows = data.draw(
        st.sampled_from([(pa.bool_(), st.booleans()), (pa.int16(), st.integers(-9, 9))])
    )
    widths = data.draw(st.lists(st.integers(1, 3), max_size=2))
    example = data.draw(rows)
    for width in reversed(widths):
        kind = pa.list_(kind, data.draw(st.sampled_from([-1, width])))
        rows = st.lists(rows | st.none(), min_size=width, max_size=width)
        example = [example] * width
    chunks = [pa.array([example], kind)]
    for values in data.draw(st.lists(st.lists(rows | st.none(), max_size=12), max_size=2)):
        chunks.append(pa.array(values, kind)[data.draw(st.integers(0, len(values))) :])
    column = pa.chunked_array(data.draw(st.permutations(chunks)))
    expected = fill(column.to_pylist(), [len(column), *widths])
    assert to_torch(column, fill_value=1).tolist() == expected

"""Masks and nulls."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from scipy.sparse import coo_array

from tests.convert.support import assert_tensor, objects
from torchferry import tensor, to_numpy, to_torch

ID = 2**53 + 1
VALUES = [ID, None, 3, None]
COLUMNS = {
    "masked": lambda: np.ma.array([ID, -999, 3, -999], mask=[0, 1, 0, 1]),
    "masked backwards": lambda: np.ma.array([9, 3, 9, ID], ">i8", mask=[1, 0, 1, 0])[::-1],
    "objects": lambda: objects(ID, None, 3, pd.NA),
    "masked objects": lambda: np.ma.array(objects(ID, 1, 3, 1), mask=[0, 1, 0, 1]),
    "arrow": lambda: pa.array(VALUES),
    "arrow slice": lambda: pa.array([None] * 11 + VALUES + [None])[11:15],
    "arrow chunks": lambda: pa.chunked_array([[ID], [], [None], [3, None]], pa.int64()),
    "arrow dictionary": lambda: pa.array(VALUES).dictionary_encode(),
    "arrow null in a dictionary": lambda: pa.DictionaryArray.from_arrays(
        [0, 1, 2, 1], [ID, None, 3]
    ),
    "pandas nullable": lambda: pd.Series(VALUES, dtype="Int64"),
    "pandas index": lambda: pd.Index(VALUES, dtype="Int64"),
    "pandas arrow": lambda: pd.Series(VALUES, dtype="int64[pyarrow]"),
    "pandas categorical": lambda: pd.Categorical.from_codes([1, -1, 0, -1], [3, ID]),
    "polars": lambda: pl.Series(VALUES),
    "polars chunks": lambda: pl.concat(
        [pl.Series(VALUES[:3]), pl.Series(VALUES)[3:]], rechunk=False
    ),
    "polars int128": lambda: pl.Series(VALUES, dtype=pl.Int128),
}
columns = pytest.mark.parametrize("make", COLUMNS.values(), ids=COLUMNS)


@columns
def test_missing_values_are_refused_with_their_count_and_place(make):
    words = r'x\["price"\] has 2 missing values \(first at row 1\).*fill_value='
    with pytest.raises(ValueError, match=words):
        to_torch({"price": make()})
    if not isinstance(make(), np.ndarray):
        with pytest.raises(ValueError, match=f"to_numpy: {words}"):
            to_numpy({"price": make()})


@columns
def test_a_fill_keeps_the_dtype_and_the_other_values_exact(make):
    column = make()
    before = repr(column)
    assert_tensor(to_torch(column, fill_value=-1), [ID, -1, 3, -1], torch.int64)
    assert repr(column) == before
    with pytest.raises(ValueError, match="cannot be shared"):
        to_torch(column, fill_value=0, copy=False)


@columns
def test_nan_fills_integers_only_with_a_dtype(make):
    with pytest.raises(ValueError, match="int64 cannot hold fill_value=nan.*dtype="):
        to_torch(make(), fill_value=np.nan)
    result = to_torch(make(), fill_value=np.nan, dtype="float64")
    assert_tensor(result, [ID, np.nan, 3, np.nan], torch.float64)


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        ("uint8", -1),
        ("int8", 300),
        ("int64", 0.5),
        ("int64", 2**70),
        ("bool", 2),
        ("float16", 1e9),
        ("float32", 1j),
    ],
)
def test_a_fill_that_the_dtype_cannot_hold_is_refused(dtype, fill):
    with pytest.raises(ValueError, match=f"{dtype} cannot hold fill_value"):
        to_torch(np.ma.array([1, 1], dtype, mask=[0, 1]), fill_value=fill)


@pytest.mark.parametrize("fill", [0, 0.1, -np.inf, np.float32(2), torch.tensor(3), True])
def test_a_fill_is_rounded_like_any_float(fill):
    result = to_torch(pa.array([1.0, None]), fill_value=fill, dtype="bfloat16")
    assert_tensor(result, [1, float(fill)], torch.bfloat16)


def test_nan_is_a_value():
    for column in (
        np.array([np.nan]),
        pd.Series([np.nan]),
        pa.array([np.nan]),
        pl.Series([np.nan]),
    ):
        assert_tensor(to_torch(column, fill_value=0), [np.nan], torch.float64)


def test_a_fill_is_judged_only_where_something_is_missing():
    result = to_torch(pa.table({"n": [1, 2], "x": [1.0, None]}), fill_value=np.nan)
    assert_tensor(result["n"], [1, 2], torch.int64)


def test_what_lies_under_a_mask_is_not_range_checked():
    array = np.ma.array([[1, np.nan], [1e30, 4]], mask=[[0, 1], [1, 0]])
    assert_tensor(to_torch(array, dtype="int8", fill_value=0), [[1, 0], [0, 4]], torch.int8)
    with pytest.raises(ValueError, match=r"first at index \(0, 1\)"):
        to_torch(array)


@pytest.mark.parametrize("make", [pa.array, pl.Series, lambda values: pd.array(values, "boolean")])
def test_booleans_stay_booleans(make):
    assert_tensor(to_torch(make([False, None, True]), fill_value=True), [0, 1, 1], torch.bool)


@pytest.mark.parametrize("make", [pa.array, pl.Series, np.array])
def test_a_column_of_nothing_but_nulls_can_be_filled(make):
    assert_tensor(to_torch(make([None, None]), fill_value=1.5), [1.5, 1.5], torch.float64)


@pytest.mark.parametrize(
    "make",
    [
        lambda values, mask: np.ma.array(values, mask=mask),
        lambda values, mask: pa.array(values, mask=mask),
        lambda values, mask: pl.Series(pa.array(values, mask=mask)),
        pd.arrays.IntegerArray,
    ],
)
def test_places_are_right_far_into_a_long_column(make):
    values = np.arange(300_000) % 100
    mask = (np.arange(300_000) > 200_000) & (values == 7)
    filled = to_torch(make(values, mask), fill_value=-1)
    np.testing.assert_array_equal(filled, np.where(mask, -1, values))
    with pytest.raises(ValueError, match=r"1000 missing values \(first at row 200007\)"):
        to_torch(make(values, mask))
    values[250_001] = 999
    with pytest.raises(OverflowError, match=r"x\[250001\] is 999"):
        to_torch(make(values, mask), fill_value=0, dtype="int8")


@pytest.mark.parametrize(
    "column",
    [
        pa.array([None], pa.string()),
        pl.Series([None], dtype=pl.String),
        pd.Series([None], dtype="string"),
        pa.chunked_array(pl.Series([None], dtype=pl.Categorical)),
    ],
)
def test_a_text_column_of_nothing_but_nulls_is_not_filled(column):
    assert to_torch([column], fill_value=0)[0].dtype == object


@pytest.mark.parametrize(
    "make",
    [
        np.array,
        torch.tensor,
        pd.Series,
        pl.Series,
        pa.array,
        lambda values: pd.Series(values, dtype=object),
        lambda values: pd.Series(values, dtype="Sparse[float]"),
        lambda values: pa.chunked_array([values[:1], values[1:]]),
        lambda values: coo_array(np.array(values)),
    ],
)
@pytest.mark.parametrize("convert", [to_torch, tensor])
def test_nan_is_missing_on_request_in_every_source(make, convert):
    column = make([1.0, float("nan"), 3.0])
    filled = convert(column, nan_is_missing=True, fill_value=-1, dtype="int8")
    assert_tensor(filled.to_dense(), [1, -1, 3], torch.int8)
    with pytest.raises(ValueError, match=r"1 missing value \(first at row 1\)"):
        convert(column, nan_is_missing=True)


def test_nan_is_a_missing_row_on_request():
    column = pd.Series([[1, 2], float("nan")])
    assert to_torch(column, nan_is_missing=True, fill_value=0).tolist() == [[1, 2], [0, 0]]

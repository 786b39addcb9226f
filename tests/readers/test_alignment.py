"""Items of one stack whose units, labels or dimension names differ."""

import astropy.units as u
import numpy as np
import pandas as pd
import pint
import polars as pl
import pyarrow as pa
import pytest
import torch
import xarray as xr
from astropy.table import Column, QTable

from tests.convert.support import objects
from tests.readers.support import STACKING, over
from torchferry import collate, tensor, to_torch

Quantity = pint.get_application_registry().Quantity


class Measured(np.ndarray):
    def __new__(cls, values, units):
        self = np.array(values).view(cls)
        self.units = units
        return self


class Around:
    def __init__(self, values, unit):
        self._inner = u.Quantity(values, unit)

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self._inner)


WITH_UNIT = {
    "astropy": u.Quantity,
    "astropy column": lambda values, unit: Column(values, unit=unit),
    "pint": lambda values, unit: Quantity(np.array(values), unit),
    "xarray attribute": lambda values, unit: xr.DataArray(values, attrs={"units": unit}),
    "xarray around pint": lambda values, unit: xr.DataArray(Quantity(np.array(values), unit)),
    "object array": lambda values, unit: objects(*u.Quantity(values, unit)),
    "unknown subclass": Measured,
    "unknown wrapper": Around,
}


@over("stack", STACKING)
@over("make", WITH_UNIT)
def test_units_must_agree(make, stack):
    assert stack([make([1.0], "km"), make([2.0], "km")]).tolist() == [[1], [2]]
    with pytest.raises(ValueError, match=r"\[1\] has the unit m\w*, but .* the unit k"):
        stack([make([1.0], "km"), make([2.0], "m")])
    for items in [make([1.0], "km"), np.ones(1)], [torch.ones(1), make([1.0], "km")]:
        with pytest.raises(ValueError, match="no unit"):
            stack(items)


@pytest.mark.parametrize("make", [u.Quantity, Quantity])
def test_units_of_scalars_at_any_depth(make):
    km, m = make(1.0, "km"), make(1.0, "m")
    assert tensor([km, None, km], fill_value=0).tolist() == [1, 0, 1]
    assert tensor([[km, km], None], fill_value=[0, 0]).tolist() == [[1, 1], [0, 0]]
    assert tensor([make(2.0, ""), 3.0]).tolist() == [2, 3]
    for data in [km, m], [km, 1.0], [[km], [m]], [[1.0], [km]], objects(km, m):
        with pytest.raises(ValueError, match="unit"):
            tensor(data)
    with pytest.raises(ValueError, match="unit"):
        collate([{"x": [km, km]}, {"x": [m]}], pad=0)
    assert collate([{"a": km, "b": m}] * 2)["b"].tolist() == [1, 1]


def test_units_are_compared_as_units():
    assert tensor([1 * u.N, 2 * u.kg * u.m / u.s**2]).tolist() == [1, 2]
    with pytest.raises(ValueError, match="unit"):
        tensor([Quantity(1, "km"), 1 * u.m])
    with pytest.raises(ValueError, match=r"x\[1\] has the unit m"):
        to_torch(objects([1, 2] * u.km, [3] * u.m), pad=0)


@pytest.mark.parametrize("stack", [tensor, collate])
def test_units_of_each_column_must_agree(stack):
    km, m = (QTable({"d": [1] * unit, "t": [2] * u.s}) for unit in (u.km, u.m))
    assert len(stack([km, km])) == 2
    for items in [km, m], [km[0], m[0]]:
        with pytest.raises(ValueError, match=r'"d".* has the unit m'):
            stack(items)


LABELLED = {
    "series": lambda row: pd.Series(row),
    "nullable": lambda row: pd.Series(row, dtype="Int64"),
    "objects": lambda row: pd.Series(row, dtype=object),
    "levels": lambda row: pd.Series({(key, "mean"): value for key, value in row.items()}),
    "xarray": lambda row: xr.DataArray(list(row.values()), {"feature": list(row)}),
}


@over("stack", STACKING)
@over("make", LABELLED)
def test_text_labels_are_aligned_or_refused(make, stack):
    first = make({"age": 30, "pay": 5, "id": 1})
    rows = stack([first, make({"id": 2, "age": 40, "pay": 7}), first])
    assert rows.tolist() == [[30, 5, 1], [40, 7, 2], [30, 5, 1]]
    with pytest.raises(ValueError, match=r"\[1\] lacks the label .*'pay'"):
        stack([first, make({"age": 40, "tax": 7, "id": 2})])


def test_alignment_moves_missing_values_and_text_too():
    rows = [pd.Series(row, dtype="Int64") for row in ({"a": 1, "b": 2}, {"b": None, "a": 3})]
    assert tensor(rows, fill_value=0).tolist() == [[1, 2], [3, 0]]
    rows = [pd.Series({"name": "x", "n": 1}), pd.Series({"n": 2, "name": "y"})]
    assert collate(rows).tolist() == [["x", 1], ["y", 2]]
    rows = objects(pd.Series({"a": 1, "b": 2}), pd.Series({"b": 4, "a": 3}))
    assert tensor(pd.Series(rows, ["x", "y"])).tolist() == [[1, 2], [3, 4]]
    with pytest.raises(ValueError, match="a label is repeated"):
        tensor([pd.Series([1, 2, 3], list("aab")), pd.Series([1, 2, 3], list("aba"))])


@over("stack", STACKING)
@pytest.mark.parametrize("index", [None, pd.date_range("2020", periods=4)])
def test_windows_of_one_series_stack_by_position(index, stack):
    series = pd.Series([1, 2, 3, 4], index)
    assert stack([series.iloc[i : i + 2] for i in range(3)]).tolist() == [[1, 2], [2, 3], [3, 4]]
    assert stack([series.iloc[:0], pd.Series([], dtype=int)]).shape == (2, 0)
    with pytest.raises(ValueError, match="in another order"):
        stack([series, series.iloc[::-1]])


@over("stack", STACKING)
def test_dimensions_are_transposed_by_name(stack):
    grid = xr.DataArray(np.arange(8).reshape(2, 2, 2), {"band": ["r", "g"]}, ["band", "y", "x"])
    other = grid.transpose("y", "x", "band").isel(band=[1, 0])
    assert stack([grid, other]).tolist() == [grid.values.tolist()] * 2
    with pytest.raises(ValueError, match=r"has the dimensions \('band', 'y', 'time'\)"):
        stack([grid, grid.rename(x="time")])


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table, QTable])
def test_columns_of_tables_are_aligned_by_name(make):
    first, second = make({"a": [1], "b": [2]}), make({"b": [4], "a": [3]})
    assert tensor([first, second]).tolist() == [[[1, 2]], [[3, 4]]]
    assert collate([first, second])["a"].tolist() == [[1], [3]]
    with pytest.raises(ValueError, match=r"data\[1\] lacks the column 'b'"):
        tensor([first, make({"a": [1], "c": [2]})])


@over("stack", STACKING)
@pytest.mark.parametrize(
    "make",
    [
        lambda words: pd.Series(words, dtype="category"),
        lambda words: pa.array(words).dictionary_encode(),
        lambda words: pl.Series(words, dtype=pl.Categorical),
    ],
)
def test_codes_of_other_categories_are_refused(make, stack):
    same = [make(["a", "b", "a"]), make(["a", "b", "b"])]
    assert stack(same, categories="codes").tolist() == [[0, 1, 0], [0, 1, 1]]
    with pytest.raises(ValueError, match="has other categories"):
        stack([make(["a", "b"]), make(["b", "c"])], categories="codes")


def test_keys_in_opposite_orders_take_a_linear_number_of_comparisons():
    comparisons = 0

    class Key(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            nonlocal comparisons
            comparisons += 1
            return str.__eq__(self, other)

    count = 500
    first = {Key(i): i for i in range(count)}
    batch = collate([first, {Key(i): -i for i in reversed(range(count))}])
    assert comparisons < 10 * count
    assert batch["7"].tolist() == [7, -7]

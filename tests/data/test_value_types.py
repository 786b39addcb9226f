"""Text, times and categories keep their types from a table to batches and back."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader

from torchferry import collate, hand_over, tensor, to_torch
from torchferry.data import Batches, Rows, to_arrow

TICKS = [1_000_000_123, None, 1_000_000_456]
DAY = datetime.datetime(2020, 1, 1)


@pytest.mark.parametrize(
    "kind",
    [pa.timestamp("ns", "Asia/Tokyo"), pa.timestamp("ns"), pa.duration("ns"), pa.time64("ns")],
    ids=str,
)
@pytest.mark.parametrize("size", [1, 3])
def test_nanoseconds_come_back(kind, size):
    table = pa.table({"t": pa.array(TICKS, kind)})
    batches = Batches(table, size, keep=["t"] if pa.types.is_time(kind) else [])
    parts = [to_arrow(batch, schema=table.schema) for batch in batches]
    assert pa.concat_tables(parts) == table


@pytest.mark.parametrize(
    "kind", [pa.timestamp("ns", "UTC"), pa.timestamp("ns"), pa.duration("ns")], ids=str
)
def test_the_times_of_pandas_are_stored_whole(kind):
    column = pa.array(TICKS, kind)
    items = list(column.to_pandas())
    assert to_arrow({"t": items})["t"].chunk(0) == column
    assert to_arrow({"t": [items]})["t"].chunk(0).values == column


def test_a_schema_types_what_is_missing():
    schema = pa.schema(
        {"s": pa.string(), "l": pa.list_(pa.string()), "o": pa.int8(), "x": pa.int8()}
    )
    batch = {"x": torch.tensor([1]), "s": [None], "l": [[]], "o": None}
    expected = pa.table({"s": [None], "l": [[]], "o": [None], "x": [1]}, schema)
    assert to_arrow(batch, schema=schema) == expected
    with pytest.raises(ValueError, match=r'\["x"\] cannot be stored as int8'):
        to_arrow(batch | {"x": [300]}, schema=schema)
    for other in (batch | {"more": [1]}, {"x": [1]}):
        with pytest.raises(ValueError, match="but the schema has"):
            to_arrow(other, schema=schema)


@pytest.mark.parametrize(
    "value", [DAY, DAY.date(), DAY - DAY, DAY.replace(tzinfo=datetime.UTC), b"a"], ids=repr
)
def test_a_batch_of_missing_objects_is_that_of_arrow(value):
    columns = {"t": [value, None]}
    expected = list(Batches(pa.table(columns), 1))[1]["t"]
    for data in (columns, Rows(columns) + Rows(columns)):
        assert repr(list(Batches(data, 1))[1]["t"]) == repr(expected)


def test_a_loader_hands_times_over():
    (batch,) = DataLoader(Batches(pa.table({"t": [DAY]}), 1), None, collate_fn=hand_over)
    assert batch["t"].tolist() == [DAY]


@pytest.mark.parametrize(
    ("values", "listed"),
    [([1, 2], ["1", "2"]), (["1", "2"], [1, 2]), ([b"a"], ["a"]), ([np.datetime64(1, "ns")], [1])],
)
def test_categories_of_another_type_are_refused(values, listed):
    options = {"categories": {"c": listed}, "fill_value": {"c": 2}}
    calls = [
        lambda: collate([{"c": value} for value in values], **options),
        lambda: tensor(values, categories=listed, fill_value=2),
        *(
            lambda make=make, use=use: use({"c": make(np.array(values))})
            for make in (np.array, pa.array, pd.Series, pd.Categorical)
            for use in (lambda t: to_torch(t, **options), lambda t: list(Batches(t, 2, **options)))
        ),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="but categories= lists only"):
            call()


@pytest.mark.parametrize(
    "column", [[None], [np.nan], pd.Series([pd.NA]), pd.Series([np.nan]), pa.nulls(1)]
)
def test_missing_values_suit_any_categories(column):
    (batch,) = Batches({"c": column}, 1, categories=["a"], fill_value=1)
    assert batch["c"].tolist() == [1]


def test_a_dictionary_of_timestamps_keeps_its_zone():
    column = pa.array(TICKS, pa.timestamp("ns", "Asia/Tokyo"))
    (batch,) = Batches({"t": column.dictionary_encode()}, 3)
    assert to_arrow(batch)["t"].chunk(0) == column


def test_a_matrix_of_objects_is_a_column():
    (batch,) = Batches({"s": np.array([["a", "b"]], object), "n": np.array([[1, 2]], object)}, 1)
    assert (batch["s"].tolist(), batch["n"].tolist()) == ([["a", "b"]], [[1, 2]])

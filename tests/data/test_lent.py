"""A write under a table reaches all fields of a batch, or none."""

import tracemalloc

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from torchferry import Flat, collate
from torchferry.data import Batches, Rows

ROWS = [0, 7, 300, 639]
STACK = {"x": ["a", "b"]}


def named(array):
    return dict(zip("abcd", array.T, strict=True))


def frame(array):
    return pd.DataFrame(array, columns=list("abcd"), copy=False)


# How a table is made without a copy, and the order of the array that allows it.
TABLES = {
    "pandas, by rows": (frame, "C"),
    "pandas, by columns": (frame, "F"),
    "pandas of Arrow": (lambda a: pa.table(named(a)).to_pandas(types_mapper=pd.ArrowDtype), "F"),
    "Arrow": (lambda a: pa.table(named(a)), "F"),
    "Arrow in chunks": (lambda a: pa.Table.from_batches(pa.table(named(a)).to_batches(100)), "F"),
    "polars": (lambda a: pl.DataFrame(named(a)), "F"),
}


def values_in(batch):
    return {v for field in batch.values() for v in np.ravel(field).tolist()}


def test_a_write_to_a_frame_reaches_all_fields_of_a_batch_or_none():
    frame = pd.DataFrame(np.ones((1000, 3)), columns=list("abc"))
    batches = Batches(frame, 1000, shuffle=True, stack={"x": ["a", "b"]})
    next(iter(batches))
    frame.loc[:, :] = 0.0
    batch = next(iter(batches))
    assert batch["x"].sum() == 2 * batch["c"].sum()


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("way", ["Rows", "joined", "Batches", "shuffled"])
@pytest.mark.parametrize(
    "options",
    [
        {"stack": STACK},
        {"categories": {"a": [0, 1]}},
        {"stack": STACK, "categories": {"b": [0, 1], "d": [0, 1]}},
        {"stack": STACK, "keep": ["c"]},
    ],
)
def test_so_does_a_write_to_the_array_under_a_table(options, way, kind):
    make, order = TABLES[kind]
    array = np.ones((640, 4), order=order)
    table = make(array)
    rows = Rows(table[:300]) + Rows(table[300:]) if way == "joined" else Rows(table)
    batches = Batches(table, 4, shuffle=way == "shuffled", **options)
    for step in range(6):  # before and after the stacks are copied
        is_rows = way in ("Rows", "joined")
        batch = collate(rows[ROWS], **options) if is_rows else next(iter(batches))
        assert len(values_in(batch)) == 1
        array[:] = step % 2


def lists(values):
    return pa.ListArray.from_arrays(np.arange(0, len(values) + 1, 2, dtype=np.int32), values)


# A column on 2560 integers, and the options that make numbers of it.
BESIDE = {
    "lists": (lambda v: lists(pa.array(v[:1280])), {}),
    "lists of codes": (lambda v: lists(pa.array(v[:1280])), {"categories": {"c": [0, 1]}}),
    "flat lists": (lambda v: lists(pa.array(v[:1280])), {"flat": {"c": Flat()}}),
    "lists of lists": (lambda v: lists(lists(pa.array(v))), {}),
    "vectors": (lambda v: pa.FixedSizeListArray.from_arrays(pa.array(v), 4), {}),
    "times": (lambda v: pa.array(v[:640].view("M8[s]")), {"dtypes": {"c": "int64"}}),
}


@pytest.mark.parametrize("kind", BESIDE)
def test_columns_of_any_shape_keep_in_step_with_a_stack(kind):
    make, options = BESIDE[kind]
    array = np.ones(2560, np.int64)
    rows = Rows(pa.table({"a": array[:640], "b": array[640:1280], "c": make(array)}))
    for step in range(6):
        batch = collate(rows[ROWS], stack=STACK, **options)
        assert len(values_in({name: batch[name] for name in "xc"})) == 1
        array[:] = step % 2


def test_so_do_the_times_of_a_frame():
    array = np.ones(640, np.int64)
    rows = Rows(pd.DataFrame({"a": array, "b": array, "c": array.view("M8[s]")}, copy=False))
    for step in range(6):
        assert len(values_in(collate(rows[ROWS], stack=STACK, dtypes={"c": "int64"}))) == 1
        array[:] = step % 2


@pytest.mark.parametrize("shown_as", [None, "numpy"])
def test_and_the_columns_of_a_hugging_face_dataset_in_memory(shown_as):
    array = np.ones((640, 4), np.float32, order="F")
    rows = Rows(datasets.Dataset(pa.table(named(array))).with_format(shown_as))
    for step in range(6):
        assert len(values_in(collate(rows[ROWS], stack=STACK))) == 1
        array[:] = step % 2


def test_a_large_column_is_not_copied_for_the_sake_of_a_small_stack():
    images = np.zeros(640 * 4096, np.float32)
    column = pa.FixedSizeListArray.from_arrays(pa.array(images), 4096)
    rows = Rows(pa.table({"a": images[:640], "b": images[:640], "image": column}))
    tracemalloc.start()
    try:
        for _ in range(6):
            collate(rows[ROWS], stack=STACK)
        assert tracemalloc.get_traced_memory()[1] < images.nbytes / 4
    finally:
        tracemalloc.stop()

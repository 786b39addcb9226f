"""find_categories."""

import datetime
import json

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from torchferry import collate
from torchferry.data import Rows, find_categories


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (["b", None, "a", "b"], ["a", "b"]),
        (np.array(["b", "a"]), ["a", "b"]),
        (np.array([2.5, np.nan, -1]), [-1, 2.5]),
        (np.ma.array([3, 9, 1], mask=[0, 1, 0]), [1, 3]),
        (torch.tensor([[3, 1], [1, 2]]), [1, 2, 3]),
        (pd.Categorical(["z", None, "y"], ["unused", "z", "y"]), ["y", "z"]),
        (pa.chunked_array([["q", "b"], [None, "a"]])[1:], ["a", "b"]),
        (pa.array([["b"], None, ["a", None], ["c"]])[:3], ["a", "b"]),
        (pa.array([True, None, False]), [False, True]),
        ([["b", "a"], [], None], ["a", "b"]),
        (pa.ListArray.from_arrays([0, 1, 2], [5, 6], mask=pa.array([True, False])), [6]),
        (pa.array([], pa.string()), []),
    ],
)
def test_the_values_that_occur(column, expected):
    found = find_categories({"x": column}, ["x"])
    assert json.loads(json.dumps(found)) == found == {"x": expected}


def test_only_the_rows_that_a_dataset_shows_count():
    dataset = datasets.Dataset.from_dict({"x": ["a", "b", "c"]}).select([2, 0])
    assert find_categories(Rows(dataset) + Rows({"x": ["d"]}), "x") == {"x": ["a", "c", "d"]}


def test_mistakes():
    with pytest.raises(ValueError, match="^find_categories: data has no column 'y'"):
        find_categories({"x": [1]}, ["y"])
    with pytest.raises(TypeError, match=r'data\["x"\] holds a datetime.date'):
        find_categories({"x": [datetime.date(2020, 1, 1)]}, ["x"])


@pytest.mark.parametrize("kind", [list, np.array, pd.Series])
@pytest.mark.parametrize("name", [int, str])
def test_a_list_that_is_edited_between_calls_gives_the_new_codes(kind, name):
    listed, samples = kind([name(i) for i in range(9)]), [{"x": name(4)}, {"x": name(5)}]
    assert collate(samples, categories={"x": listed})["x"].tolist() == [4, 5]
    listed[4], listed[5] = name(5), name(4)
    assert collate(samples, categories={"x": listed})["x"].tolist() == [5, 4]

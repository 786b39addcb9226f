"""awkward arrays."""

import awkward as ak
import numpy as np
import pyarrow as pa
import pytest
import torch

from tests.convert.support import assert_tensor
from tests.readers.support import ENTRIES, TABLE_ENTRIES, over
from torchferry import collate, tensor, to_numpy, to_torch


@over("convert", ENTRIES)
@pytest.mark.parametrize("dtype", ["float32", "bool", "complex64"])
def test_rows_of_one_length_are_one_tensor(dtype, convert):
    x = ak.values_astype(ak.Array([[9], [1, 0], [0, 1]]), dtype)
    assert_tensor(convert(x[1:]), [[1, 0], [0, 1]], getattr(torch, dtype))
    assert_tensor(convert(x[[2, 1]]), [[0, 1], [1, 0]], getattr(torch, dtype))


def _outcome(convert, x, options):
    try:
        result = convert(x, **options)
    except (TypeError, ValueError) as error:
        return type(error)
    return _listed(result)


def _listed(x):
    if isinstance(x, list):
        return [_listed(row) for row in x]
    return [_listed(row) for row in x.unbind()] if x.is_nested else (x.dtype, x.tolist())


@pytest.mark.parametrize(
    "rows",
    [
        [[1, 2], [3]],
        [[1, 2], [], [3]],
        [[1.5, None], [3.0]],
        [[1, 2], None, [3]],
        [[1, 2], None, [3, 4]],
        [[1, None], [3, 4]],
        [[[1, 2], [3, 4]], [[5, 6]]],
        [[[1], [2, 3]], [[4], [5]]],
        [[[1], None], [[2, None]], None],
        [[1.5, float("nan")], [2.5]],
        [[], []],
        [[], None],
        [None, None],
        [],
    ],
    ids=str,
)
def test_lists_and_options_mean_what_they_do_in_arrow(rows):
    converters = [
        tensor,
        lambda x, **options: to_torch([x], **options)[0],
        lambda x, **options: collate([x, x], **options),
    ]
    for convert in converters:
        for options in {}, {"fill_value": -1}, {"pad": 0}, {"pad": 0, "fill_value": -1}:
            options = {**options, "nan_is_missing": True}
            expected = _outcome(convert, pa.array(rows), options)
            assert _outcome(convert, ak.Array(rows), options) == expected, options


def test_ragged_rows():
    x = ak.Array([[1, 2], [3]])
    assert_tensor(tensor(x, pad=0), [[1, 2], [3, 0]], torch.int64)
    assert_tensor(collate(list(x), pad=0), [[1, 2], [3, 0]], torch.int64)
    assert tensor(x, layout=torch.jagged).values().tolist() == [1, 2, 3]
    assert [row.tolist() for row in to_numpy(x)] == [[1, 2], [3]]


EVENTS = ak.Array(
    [
        {"id": 1, "w": None, "muons": [{"pt": 1.5}, {"pt": 2.5}]},
        {"id": 2, "w": 7, "muons": []},
    ]
)


def test_records_are_columns_at_any_depth():
    for convert, x in (to_torch, EVENTS), (collate, list(EVENTS)):
        columns = convert(x, pad=0, fill_value=-1)
        assert_tensor(columns["id"], [1, 2], torch.int64)
        assert_tensor(columns["w"], [-1, 7], torch.int64)
        assert_tensor(columns["muons"]["pt"], [[1.5, 2.5], [0, 0]], torch.float64)
    flat = EVENTS[["id", "w"]]
    for x in flat, list(flat):
        assert_tensor(tensor(x, fill_value=-1), [[1, -1], [2, 7]], torch.int64)


@over("convert", TABLE_ENTRIES)
def test_a_missing_record_is_missing_in_each_field(convert):
    assert convert(ak.Array([{"a": 1}, None]), fill_value=0)["a"].tolist() == [1, 0]


def test_text_and_unions():
    x = ak.Array({"s": ["a", None], "words": [["a"], []], "mixed": [True, 2.5], "any": [1, "b"]})
    columns = to_torch(x)
    assert columns["s"].tolist() == ["a", None]
    assert columns["words"].tolist() == [["a"], []]
    assert_tensor(columns["mixed"], [1, 2.5], torch.float64)
    assert columns["any"].tolist() == [1, "b"]


def test_categories():
    x = ak.str.to_categorical(ak.Array([["b", "a"], [None], ["b"]]))
    codes = to_torch(x, categories="codes", pad=9, fill_value=-1)
    assert_tensor(codes, [[0, 1], [-1, 9], [0, 9]], torch.int64)
    numbers = ak.from_arrow(pa.array([2.5, 1.5, 2.5]).dictionary_encode())
    assert to_torch(numbers).tolist() == [2.5, 1.5, 2.5]
    assert to_torch(numbers, categories="codes").tolist() == [0, 1, 0]


def test_no_write_reaches_an_awkward_array():
    stored = np.arange(4.0)
    x = ak.unflatten(stored, [2, 2])
    array = to_numpy(x, copy=False)
    assert np.shares_memory(array, stored) and not array.flags.writeable
    to_torch(x).zero_()
    assert stored.tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="cannot be shared"):
        to_numpy(x[[1, 0]], copy=False)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: ak.unflatten(x, [2])])
def test_a_field_that_only_some_records_of_a_union_have_is_missing_in_the_others(wrap):
    union = wrap(ak.concatenate([ak.Array([{"a": 1, "b": 2}]), ak.Array([{"a": 3}])]))
    with pytest.raises(ValueError, match=r'x\["b"\] has 1 missing value'):
        to_torch(union)
    made = to_torch(union, fill_value=-1)
    assert {name: t.flatten().tolist() for name, t in made.items()} == {"a": [1, 3], "b": [2, -1]}

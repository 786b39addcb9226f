import collections
import dataclasses
import functools
import types

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from tests.building.strategies import assert_identical
from tests.platforms import START_METHODS
from torchferry import collate

SAMPLES = [
    {"x": np.full(3, i, np.float32), "t": torch.full((2,), i), "y": i, "name": f"n{i}"}
    for i in range(10)
]


@dataclasses.dataclass(frozen=True, slots=True)
class Step:
    obs: object
    reward: float


@pytest.mark.parametrize("start", START_METHODS)
def test_a_loader_with_workers_gives_the_default_batches(start):
    ours = DataLoader(SAMPLES, 4, collate_fn=collate, num_workers=1, multiprocessing_context=start)
    assert_identical(list(ours), list(DataLoader(SAMPLES, 4)))


@pytest.mark.parametrize(
    "make",
    [
        collections.OrderedDict,
        collections.UserDict,
        types.MappingProxyType,
        functools.partial(collections.defaultdict, list),
    ],
)
def test_mappings_keep_their_type_and_are_not_modified(make):
    samples = [make({"a": 1, "b": 1}), make({"b": 4, "a": 3})]
    batch = collate(samples)
    assert type(batch) is type(samples[0])
    assert_identical(dict(batch), dict(default_collate(samples)))
    assert dict(samples[0]) == {"a": 1, "b": 1}


def test_dataclasses_are_collated_by_field():
    batch = collate([Step([1, 2], 0.5), Step([3], 1.5)], pad={"obs": 0})
    assert type(batch) is Step
    assert (batch.obs.tolist(), batch.reward.tolist()) == ([[1, 2], [3, 0]], [0.5, 1.5])


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([np.arange(3)[::-1]] * 2, [[2, 1, 0]] * 2),
        ([np.frombuffer(b"ab", np.uint8)], [[97, 98]]),
        ([np.array([1], ">f4"), torch.tensor([2.0])], [[1], [2]]),
        ([PIL.Image.new("L", (1, 1), 5)], [[[5]]]),
        ([np.array(["a"]), np.array(["bc"])], [["a"], ["bc"]]),
    ],
)
def test_leaves_that_default_collate_refuses(samples, expected):
    assert collate([{"x": sample} for sample in samples])["x"].tolist() == expected


def test_rows_of_a_structured_array_are_records():
    batch = collate(list(np.array([(1, 0.5), (2, 1.5)], [("a", "u1"), ("b", "f4")])))
    assert {key: value.tolist() for key, value in batch.items()} == {"a": [1, 2], "b": [0.5, 1.5]}


def lists(x):
    if isinstance(x, dict):
        return {key: lists(value) for key, value in x.items()}
    return [lists(v) for v in x] if isinstance(x, list) else np.asarray(x).tolist()


@pytest.mark.parametrize(
    ("samples", "pad", "expected"),
    [
        ([[1, 2], [3]], 0, [[1, 2], [3, 0]]),
        ([[], [3]], 0, [[0], [3]]),
        ([[[1], [2, 3]], [[4]]], 0, [[[1, 0], [2, 3]], [[4, 0], [0, 0]]]),
        ([([1, 2], 5), ([3], 6)], 0, [[[1, 2], [3, 0]], [5, 6]]),
        ([[[1, 2], 5], [[3], 6]], 0, [[[1, 2], [3, 0]], [5, 6]]),
        ([([1], [2, 3]), ([4], [5])], 0, [[[1], [4]], [[2, 3], [5, 0]]]),
        ([(np.ones(2), 5), (np.ones(1), 6)], {0: 9}, [[[1, 1], [1, 9]], [5, 6]]),
        ([{"a": [1, 2]}, {"a": [3, 4]}], 0, {"a": [[1, 2], [3, 4]]}),
        ([{"a": [np.ones(1)]}, {"a": []}], 0, {"a": [[[1]], [[0]]]}),
        ([{"a": ["x", "y"]}] * 2, 0, {"a": [["x", "x"], ["y", "y"]]}),
        ([{"o": {"a": [1]}}, {"o": {"a": []}}], {"a": 9}, {"o": {"a": [[1], [9]]}}),
        ([{"o": {"a": [1]}}, {"o": {"a": []}}], {"o": 9}, {"o": {"a": [[1], [9]]}}),
        (
            [{"a": [1], "b": [1], "c": [1, 2]}, {"a": [], "b": [], "c": [3, 4]}],
            {"a": 0, "b": -100},
            {"a": [[1], [0]], "b": [[1], [-100]], "c": [[1, 3], [2, 4]]},
        ),
    ],
)
def test_padding(samples, pad, expected):
    assert lists(collate(samples, pad=pad)) == expected


def test_python_floats_are_float64_with_or_without_padding():
    assert collate([[0.1], [0.2, 0.3]], pad=0).dtype == collate([0.1]).dtype == torch.float64


@pytest.mark.parametrize(
    ("samples", "pad", "error", "message"),
    [
        ([], None, ValueError, "empty"),
        ({"a": 1}, None, TypeError, "must be a list"),
        (
            [{"obs": np.ones(2)}, {"obs": np.ones(3)}],
            None,
            ValueError,
            r'batch\["obs"\]\[1\].*pad=',
        ),
        ([torch.ones(2), torch.ones(3)], None, ValueError, r"batch\[1\].*pad="),
        ([{"a": [1]}, {"a": [1, 2]}], None, ValueError, r'batch\["a"\]\[1\] has length 2.*pad='),
        ([{"a": 1}, {"b": 1}], None, ValueError, r'batch\[1\] lacks the field \["a"\]'),
        ([{"a": 1}, {"a": 1, "b": 1}], None, ValueError, r'batch\[1\] has the field \["b"\]'),
        ([{"a": 1}, 1], None, TypeError, r"batch\[1\] is an int"),
        ([{"a": 1}, {"a": None}], None, TypeError, r'batch\["a"\]\[1\] is None'),
        ([{"a": object()}], None, TypeError, r'batch\["a"\]\[0\]'),
        ([np.ma.array([1], mask=[1])], None, ValueError, "missing"),
        ([{"a": [1]}], {"b": 0}, ValueError, "field 'b'"),
        ([{"a": [1]}], "0", TypeError, "pad must be a number"),
    ],
)
def test_bad_samples_name_the_place(samples, pad, error, message):
    with pytest.raises(error, match=f"^collate: .*{message}"):
        collate(samples, pad=pad)


def test_gradients_flow_through_a_batch():
    x = torch.ones(2, requires_grad=True)
    collate([{"x": x}, {"x": 2 * x}])["x"].sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_types_registered_with_default_collate_are_honoured(monkeypatch):
    monkeypatch.setitem(
        default_collate_fn_map, set, lambda batch, collate_fn_map: set().union(*batch)
    )
    assert collate([{"tags": {1}}, {"tags": {2}}]) == {"tags": {1, 2}}

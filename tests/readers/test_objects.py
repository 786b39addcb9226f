"""Object arrays."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.convert.support import assert_array, assert_tensor, objects
from torchferry import to_numpy, to_torch


@pytest.mark.parametrize(
    ("array", "values", "dtype"),
    [
        (objects(1, 2**53 + 1), [1, 2**53 + 1], torch.int64),
        (objects(1, 0.1, True), [1, 0.1, 1], torch.float64),
        (objects(True, np.False_), [1, 0], torch.bool),
        (objects(1, 2j), [1, 2j], torch.complex128),
        (objects(np.float32(1), np.int8(2)), [1, 2], torch.float32),
        (objects(ml_dtypes.bfloat16(1)), [1], torch.bfloat16),
        (np.array(1.5, object), 1.5, torch.float64),
        (np.array([[1, 2], [3, 4]], object).T, [[1, 3], [2, 4]], torch.int64),
        (objects(np.ones(3, "f4"), np.zeros(3, ">f4")), [[1] * 3, [0] * 3], torch.float32),
        (objects(np.arange(2), np.array([0.5, 1])), [[0, 1], [0.5, 1]], torch.float64),
        (objects([1, 2], (3, 4), np.array([5, 6])), [[1, 2], [3, 4], [5, 6]], torch.int64),
        (objects(objects(np.ones(1)), objects(np.zeros(1))), [[[1]], [[0]]], torch.float64),
        (objects(torch.ones(1), torch.zeros(1)), [[1], [0]], torch.float32),
        (objects(np.ones(1), np.zeros(1)).reshape(2, 1), [[[1]], [[0]]], torch.float64),
    ],
)
def test_objects_that_are_numbers_give_a_tensor(array, values, dtype):
    assert_tensor(to_torch(array), values, dtype)
    with pytest.raises(ValueError, match="holds Python objects"):
        to_torch(array, copy=False)


@pytest.mark.parametrize(
    "array",
    [
        objects(2**70, 1),
        objects(2**53 + 1, 0.5),
        objects(Fraction(1, 2), 1),
        objects(np.array([2**53 + 1]), np.array([0.5])),
    ],
)
def test_numbers_that_no_dtype_holds_exactly_need_one_named(array):
    with pytest.raises(TypeError, match="Pass dtype="):
        to_torch(array)
    expected = [float(np.ravel(item)[0]) for item in array]
    assert to_torch(array, dtype="float64").ravel().tolist() == expected
    assert to_numpy(array, dtype="float64").ravel().tolist() == expected


def test_huge_integers_are_range_checked():
    assert to_torch(objects(2**63 + 1), dtype="uint64").tolist() == [2**63 + 1]
    with pytest.raises(OverflowError, match=rf"x\[1\] is {2**70}"):
        to_torch(objects(1, 2**70), dtype="int64")
    with pytest.raises(OverflowError, match="x has a number too large"):
        to_torch(objects(1, 10**400), dtype="float64")


def test_a_mask_inside_an_object_array_is_kept():
    array = objects(np.ma.array([1, 2], mask=[0, 1]), np.array([3, 4], np.int64))
    with pytest.raises(ValueError, match="1 missing value"):
        to_torch(array)
    assert_tensor(to_torch(array, fill_value=0), [[1, 0], [3, 4]], torch.int64)


def test_to_numpy_reads_objects_only_when_given_a_dtype():
    array = objects(np.ones(2), np.zeros(2))
    assert to_numpy(array) is array
    assert_array(to_numpy(array, dtype="float32"), [[1, 1], [0, 0]], "f4")


def test_an_object_array_that_contains_itself_is_refused():
    array = objects(None)
    array[0] = array
    with pytest.raises(ValueError, match="contains itself"):
        to_torch(array)


def test_a_small_object_that_describes_a_huge_tensor_is_refused():
    part = [1.0] * 10
    for _ in range(15):
        part = [part] * 10
    with pytest.raises(MemoryError):
        to_torch(objects(part))

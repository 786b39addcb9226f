"""A checksum changes with the values of an array, in whatever layout they lie."""

import itertools

import numpy as np
import pytest

from torchferry._op.calls.checksums import of, of_array


@pytest.mark.parametrize("size", [1, 7, 8, 9, 2047, 2048, 2061])
def test_each_byte_counts(size):
    array = np.zeros(size + 1, np.uint8)[1:]  # and it need not be aligned
    found = {of_array(array)}
    for place, value in itertools.product(range(size), (1, 128)):
        array[place] = value
        found.add(of_array(array))
        array[place] = 0
    assert len(found) == 2 * size + 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("step", [1, 256])
def test_changes_of_sign_and_moves_do_not_cancel(dtype, step):
    found = set()
    for signs in itertools.product((1, -1), repeat=10):
        array = np.ones(10 * step, dtype)
        array[::step] = signs
        found.add(of_array(array))
    assert len(found) == 2**10


def test_the_same_memory_in_another_order_is_another_array():
    square = np.arange(9.0).reshape(3, 3)
    row = np.broadcast_to(square[0], (3, 3))
    assert len({of_array(a) for a in (square, square.T, square[::-1], row, row.T)}) == 5
    assert of_array(square[:, ::2]) == of_array(square[:, ::2].copy())


def test_numbers_that_python_hashes_alike_differ():
    assert of({"sign": -1}) != of({"sign": -2})
    assert of([1.0]) != of([2.0**61])
    assert of([np.float64(1)]) != of([np.ones(2)])
    state = [float("nan"), np.ones(2)]
    assert of(state) == of(state)

"""A subclass or a wrapper that no reader knows gives what indexing it gives."""

import numpy as np
import pytest
import torch

from tests.convert.support import assert_tensor
from tests.readers.support import ENTRIES, FILLING, TABLE_ENTRIES, over
from torchferry import tensor, to_numpy, to_torch


class Halved(np.ndarray):
    def __getitem__(self, key):
        return np.asarray(self)[key] / 2


class HalvedScalars(np.ndarray):
    """Slices stay encoded."""

    def __getitem__(self, key):
        item = super().__getitem__(key)
        return item if isinstance(item, np.ndarray) else item / 2


class HalvedWrapper:
    def __init__(self, stored):
        self.stored = stored

    def __array__(self, dtype=None, copy=None):
        return self.stored

    def __getitem__(self, key):
        return self.stored[key] / 2


class HalvedRows(HalvedWrapper):
    def __getitem__(self, row):
        return self.stored[int(row)] / 2


class Passing(HalvedWrapper):
    def __getitem__(self, key):
        return self.stored[key].copy()


class Pairs(HalvedWrapper):
    def __getitem__(self, key):
        return self.stored[key], "label"


DECODERS = {
    "subclass": lambda stored: stored.view(Halved),
    "subclass that decodes scalars": lambda stored: stored.view(HalvedScalars),
    "wrapper": HalvedWrapper,
    "wrapper of rows": HalvedRows,
}


@over("convert", ENTRIES)
@over("wrap", DECODERS)
def test_stored_values_are_decoded(wrap, convert):
    x = wrap(np.array([[0, 3, 5], [1, 4, 0]], np.int16))
    assert_tensor(convert(x), [[0, 1.5, 2.5], [0.5, 2, 0]], torch.float64)


@over("wrap", DECODERS)
def test_decoded_values_are_a_copy(wrap):
    x = wrap(np.array([2, 3]))
    assert to_numpy(x, dtype="float32").tolist() == [1, 1.5]
    assert tensor([np.array([7, 7]), x]).tolist() == [[7, 7], [1, 1.5]]
    with pytest.raises(ValueError, match="computes its values when indexed"):
        to_torch(x, copy=False)


@pytest.mark.parametrize(
    "wrap", [Passing, Pairs, lambda a: a.view(type("Bare", (np.ndarray,), {}))]
)
def test_memory_is_shared_if_indexing_shows_no_other_values(wrap):
    stored = np.array([1.0, np.nan, 3.0])
    assert to_torch(wrap(stored), copy=False).data_ptr() == stored.ctypes.data


@over("convert", FILLING)
def test_an_element_that_is_none_when_indexed_is_missing(convert):
    class Holes(np.ndarray):
        def __getitem__(self, key):
            item = super().__getitem__(key)
            return None if np.ndim(item) == 0 and item == -999 else item

    x = np.array([1, 2, -999, 4], np.int32).view(Holes)
    assert_tensor(convert(x, fill_value=0), [1, 2, 0, 4], torch.int32)


class Fields(np.ndarray):
    def __getitem__(self, key):
        item = np.asarray(self)[key]
        return item / 2 if isinstance(key, str) and key == "f0" else item


class FieldsWrapper(HalvedWrapper):
    def __getitem__(self, key):
        return self.stored.view(Fields)[key]


@over("convert", {**TABLE_ENTRIES, "to_numpy": to_numpy})
@pytest.mark.parametrize("wrap", [lambda stored: stored.view(Fields), FieldsWrapper])
def test_fields_are_what_their_names_give(wrap, convert):
    x = wrap(np.array([(1, 5), (3, 7)], "i2, i4"))
    columns = convert(x)
    assert (columns["f0"].tolist(), columns["f1"].tolist()) == ([0.5, 1.5], [5, 7])
    assert tensor(x).tolist() == [[0.5, 5], [1.5, 7]]


def test_an_array_with_indexing_and_no_protocol_is_read():
    class Stored:
        shape, dtype = (2,), np.dtype("i2")

        def __getitem__(self, key):
            return np.array([1, 2], self.dtype)[key]

    assert to_torch({"x": Stored()})["x"].tolist() == [1, 2]

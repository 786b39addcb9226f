"""A mask that any wrapper carries is a missing value."""

import astropy.units as u
import awkward as ak
import dask.array as da
import numpy as np
import pandas as pd
import pint
import pytest
import torch
import xarray as xr
from astropy.nddata import CCDData
from astropy.table import MaskedColumn
from astropy.utils.masked import Masked

from tests.convert.support import assert_tensor, objects
from tests.readers.support import ENTRIES, FILLING, over
from torchferry import tensor, to_numpy, to_torch

Quantity = pint.get_application_registry().Quantity


class Flagged(np.ndarray):
    def __new__(cls, masked):
        self = masked.data.view(cls)
        self.mask = masked.mask
        return self


class Beside:
    """Keeps its values and its mask apart."""

    def __init__(self, masked):
        self.__array_interface__ = masked.data.__array_interface__
        self.mask, self.kept = masked.mask, [masked]


class Around:
    def __init__(self, masked):
        self._inner = masked

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self._inner)


class Sentinels:
    """Masks only when it is indexed, as netCDF variables do."""

    def __init__(self, masked):
        self._stored = masked.data

    def __array__(self, dtype=None, copy=None):
        return self._stored

    def __getitem__(self, key):
        return np.ma.masked_equal(self._stored[key], -999)


WRAPPERS = {
    "numpy": lambda m: m,
    "astropy Masked": Masked,
    "astropy masked quantity": lambda m: Masked(m) * u.km,
    "astropy column": MaskedColumn,
    "astropy CCDData": lambda m: CCDData(m, unit="adu"),
    "dask": lambda m: da.from_array(m, chunks=2),
    "pint": lambda m: Quantity(m, "km"),
    "pint around dask": lambda m: Quantity(da.from_array(m, chunks=2), "km"),
    "xarray around pandas": lambda m: xr.DataArray(pd.arrays.FloatingArray(m.data, m.mask)),
    "awkward": ak.from_numpy,
    "unknown subclass": Flagged,
    "unknown interface": Beside,
    "unknown wrapper": Around,
    "unknown indexing": Sentinels,
}


def masked(middle=-999.0):
    values = np.array([1.0, middle, 3.0])
    return np.ma.array(values, mask=values == -999)


@over("convert", FILLING)
@over("wrap", WRAPPERS)
def test_a_masked_element_is_filled_or_refused(wrap, convert):
    assert_tensor(convert(wrap(masked()), fill_value=0), [1, 0, 3], torch.float64)
    with pytest.raises(ValueError, match=r"1 missing value \(first at row 1\)"):
        convert(wrap(masked()))


@over("wrap", WRAPPERS)
def test_no_other_entry_drops_a_mask(wrap):
    for name in ("op", "to_numpy"):
        with pytest.raises(ValueError, match="1 missing value"):
            ENTRIES[name](wrap(masked()))


@over("convert", ENTRIES)
@over("wrap", WRAPPERS)
def test_a_mask_that_hides_nothing_is_no_obstacle(wrap, convert):
    assert_tensor(convert(wrap(masked(2.0))), [1, 2, 3], torch.float64)


@pytest.mark.parametrize("wrap", [Masked, MaskedColumn, Flagged])
def test_a_cast_to_numpy_keeps_the_mask_of_a_subclass(wrap):
    cast = to_numpy(wrap(masked()), dtype="uint8")
    assert (cast.dtype, cast.tolist()) == (np.uint8, [1, None, 3])


def test_masked_scalars_are_missing():
    for items in list(masked()), list(Masked(masked())), objects(*masked()):
        assert_tensor(tensor(items, fill_value=0), [1, 0, 3], torch.float64)
    assert tensor([1 * u.km, np.ma.masked], fill_value=0).tolist() == [1, 0]


def test_masks_of_fields_and_of_rows_in_an_object_array():
    records = Masked(np.array([(1, 2.0)], "i8, f8"), mask=np.array([(False, True)], "?, ?"))
    assert to_torch(records, fill_value=0) == {"f0": 1, "f1": 0}
    rows = objects(Masked(masked()), Masked(masked(2.0)))
    assert_tensor(to_torch(rows, fill_value=0), [[1, 0, 3], [1, 2, 3]], torch.float64)


def test_a_field_or_a_coordinate_named_mask_is_no_mask():
    flags = np.array([True, False])
    assert to_torch(np.rec.fromarrays([[1, 2], flags], names="a,mask"))["a"].tolist() == [1, 2]
    assert to_torch(xr.DataArray([1, 2], {"mask": ("x", flags)}, ["x"])).tolist() == [1, 2]


def test_a_lazy_array_is_computed_once_and_never_shared():
    calls = []
    lazy = da.ones(2).map_blocks(lambda block: calls.append(1) or block, meta=np.empty(0))
    for convert in FILLING.values():
        convert(lazy)
    assert len(calls) == len(FILLING)
    persisted = da.arange(3.0).persist()
    to_torch(persisted).zero_()
    assert persisted.compute().tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="is computed"):
        to_torch(persisted, copy=False)


@pytest.mark.parametrize("switch", [True, np.True_, np.array([True])])
def test_a_mask_without_a_bool_for_each_element_is_no_mask(switch):
    class Variable:
        mask = switch

        def __array__(self, dtype=None, copy=None):
            return np.array([1, 2])

    assert to_torch(Variable(), fill_value=0).tolist() == [1, 2]

"""netCDF variables give what indexing them gives, and files give their variables."""

import numpy as np
import pytest
import scipy.io
import torch

from tests.readers.support import ENTRIES, FILLING, STACKING, over
from torchferry import to_numpy, to_torch
from torchferry.data import Rows, uncollate

netCDF4 = pytest.importorskip("netCDF4")


@pytest.fixture
def file(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("t", 3)
        yield file


def variable(group, name, values, dtype="f8", dims=("t",), **attributes):
    made = group.createVariable(name, dtype, dims, fill_value=attributes.pop("fill", None))
    made.setncatts(attributes)
    made[...] = values
    return made


@over("convert", ENTRIES)
def test_the_mask_switch_hides_nothing(file, convert):
    assert convert(variable(file, "v", [280, 281, 282])).tolist() == [280, 281, 282]
    assert convert(variable(file, "scalar", 5, dims=())).tolist() == 5
    packed = variable(file, "packed", [10.5, 11, 12], "i2", scale_factor=0.5, add_offset=10.0)
    assert convert(packed).tolist() == [10.5, 11, 12]


@over("convert", FILLING)
def test_a_fill_value_is_missing_unless_masking_is_off(file, convert):
    v = variable(file, "v", [1, -9, 3], "i2", fill=-9)
    with pytest.raises(ValueError, match="1 missing value"):
        convert(v)
    assert convert(v, fill_value=0).tolist() == [1, 0, 3]
    v.set_auto_mask(False)
    assert convert(v, fill_value=0).tolist() == [1, -9, 3]
    unset = convert(file.createVariable("unset", "i2"), fill_value=7)
    assert (unset.dtype, unset.item()) == (torch.int16, 7)


def test_a_file_gives_its_variables_and_groups(file):
    variable(file, "v", [1, 2, 3])
    variable(file, "name", np.array(["a", "b", "c"], object), str)
    variable(file.createGroup("inner"), "w", [4, 5, 6], "i4")
    for convert in to_torch, to_numpy:
        made = convert(file)
        assert made["v"].tolist() == [1, 2, 3]
        assert made["name"].tolist() == ["a", "b", "c"]
        assert made["inner"]["w"].tolist() == [4, 5, 6]
    assert Rows(file)[1] == uncollate(file)[1] == {"v": 2, "name": "b", "inner": {"w": 5}}
    with pytest.raises(ValueError, match="copy=False"):
        to_torch(file["v"], copy=False)


@over("stack", STACKING)
def test_units_and_dimensions_are_compared(file, stack):
    with pytest.raises(ValueError, match="unit degC"):
        stack([variable(file, "k", 1, units="K"), variable(file, "c", 1, units="degC")])
    file.createDimension("site", 3)
    grid = np.arange(9).reshape(3, 3)
    a = variable(file, "a", grid, dims=("t", "site"))
    b = variable(file, "b", grid.T, dims=("site", "t"))
    assert stack([a, b]).tolist() == [grid.tolist()] * 2


def test_scipy_files_outlive_their_map(tmp_path):
    with scipy.io.netcdf_file(tmp_path / "b.nc", "w") as file:
        file.createDimension("t", 2)
        file.createVariable("v", "f4", ("t",))[:] = [1, 2]
    with scipy.io.netcdf_file(tmp_path / "b.nc") as file:
        made = [to_torch(file), to_numpy(file)]
    assert [columns["v"].tolist() for columns in made] == [[1, 2], [1, 2]]

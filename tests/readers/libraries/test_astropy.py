"""astropy's tables and FITS data."""

import warnings
from pathlib import Path

import astropy
import astropy.units as u
import numpy as np
import pytest
import torch
from astropy.io import fits
from astropy.table import MaskedColumn, QTable, Table
from astropy.time import Time

from tests.convert.support import assert_tensor, objects
from tests.readers.support import ENTRIES, TABLE_ENTRIES, over
from torchferry import collate, tensor, to_numpy, to_torch

SHIPPED = Path(astropy.__file__).parent / "io"


@pytest.fixture
def written(tmp_path):
    """Writes columns to a FITS file, and reads its table data back."""

    def write(*columns, **keywords):
        hdu = fits.BinTableHDU.from_columns(columns)
        hdu.writeto(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.fits")
        for keyword, value in keywords.items():
            fits.setval(path, keyword, value=value, ext=1)
        return fits.getdata(path)

    return write


@pytest.fixture
def encoded(written):
    return written(
        fits.Column("scaled", "I", array=[1, 3]),
        fits.Column("unsigned", "I", bzero=2**15, array=np.array([0, 40000], np.uint16)),
        fits.Column("logical", "L", array=[True, False]),
        TSCAL1=0.5,
        TZERO1=10,
    )


DECODED = {"scaled": [10.5, 11.5], "unsigned": [0, 40000], "logical": [True, False]}


@over("convert", TABLE_ENTRIES)
def test_fits_columns_are_decoded(encoded, convert):
    columns = convert(encoded)
    assert {name: column.tolist() for name, column in columns.items()} == DECODED
    assert [c.dtype for c in columns.values()] == [torch.float64, torch.uint16, torch.bool]
    assert convert(encoded[1:])["unsigned"].tolist() == [40000]


@pytest.mark.parametrize(
    "options", [{}, {"copy": True}, {"dtype": "float32"}, {"dtype": {"i2": "i4"}}]
)
def test_fits_columns_are_decoded_for_numpy(encoded, options):
    result = to_numpy(encoded, **options)
    assert {name: result[name].tolist() for name in DECODED} == DECODED


def test_fits_data_is_a_matrix_and_its_rows_are_samples(encoded):
    matrix = [[10.5, 0, 1], [11.5, 40000, 0]]
    assert tensor(encoded).tolist() == tensor(list(encoded)).tolist() == matrix
    assert {name: column.tolist() for name, column in collate(list(encoded)).items()} == DECODED


def test_bits_cells_text_and_rows_of_variable_length(written):
    data = written(
        fits.Column("bits", "3X", array=np.array([[1, 0, 1], [0, 1, 1]], bool)),
        fits.Column("cell", "4E", dim="(2,2)", array=np.arange(8).reshape(2, 2, 2)),
        fits.Column("name", "3A", array=["a", "bc"]),
        fits.Column("rows", "PJ()", array=objects([1, 2, 3], [4])),
    )
    columns = to_torch(data)
    assert_tensor(columns["bits"], [[1, 0, 1], [0, 1, 1]], torch.bool)
    assert_tensor(columns["cell"], np.arange(8).reshape(2, 2, 2).tolist(), torch.float32)
    assert columns["name"].tolist() == ["a", "bc"]
    assert [row.tolist() for row in columns["rows"]] == [[1, 2, 3], [4]]
    for padded in to_torch(data, pad={"rows": 0}), collate(list(data), pad={"rows": 0}):
        assert_tensor(padded["rows"], [[1, 2, 3], [4, 0, 0]], torch.int32)


@pytest.mark.parametrize(
    ("column", "keywords", "filled"),
    [
        ({"format": "J", "null": -999, "array": [1, -999]}, {}, [1, 0]),
        ({"format": "I", "null": -999, "array": [4, -999]}, {"TSCAL1": 0.1, "TZERO1": 1}, [1.4, 0]),
        ({"format": "I", "null": -(2**15), "array": [5, -(2**15)]}, {"TZERO1": 2**15}, [32773, 0]),
        ({"format": "PJ()", "null": -9, "array": objects([1, 2], [3, -9])}, {}, [[1, 2], [3, 0]]),
    ],
)
def test_a_fits_null_is_missing(written, column, keywords, filled):
    data = written(fits.Column("n", **column), **keywords)
    for convert, x in (to_torch, data), (collate, list(data)):
        assert convert(x, fill_value=0)["n"].tolist() == filled
        with pytest.raises(ValueError, match=r'"n".* 1 missing value'):
            convert(x)


def test_a_fits_null_is_masked_in_a_cast_to_numpy(written):
    data = written(fits.Column("n", "J", null=-999, array=[1, -999]))
    assert to_numpy(data, dtype="float32")["n"].tolist() == [1, None]


def test_fits_units_must_agree(written):
    km, m = (written(fits.Column("d", "E", unit=unit, array=[1])) for unit in ("km", "m"))
    with pytest.raises(ValueError, match="has the unit m"):
        collate([km[0], m[0]])


@over("convert", ENTRIES)
def test_a_scaled_image(tmp_path, convert):
    fits.writeto(tmp_path / "image.fits", np.array([[0, 40000]], np.uint16))
    assert_tensor(convert(fits.getdata(tmp_path / "image.fits")), [[0, 40000]], torch.uint16)


@pytest.mark.parametrize("cls", [Table, QTable])
def test_a_table_keeps_its_masks(cls):
    flux = MaskedColumn([1.5, -999], mask=[False, True], unit="Jy")
    table = cls({"id": MaskedColumn([-999, 2], mask=[True, False]), "flux": flux})
    for convert, x in (to_torch, table), (collate, list(table)):
        columns = convert(x, fill_value=0)
        assert_tensor(columns["id"], [0, 2], torch.int64)
        assert_tensor(columns["flux"], [1.5, 0], torch.float64)
        with pytest.raises(ValueError, match=r'"id".* 1 missing value'):
            convert(x)
    for x in table, list(table):
        assert_tensor(tensor(x, fill_value=0), [[0, 1.5], [2, 0]], torch.float64)
    assert to_numpy(table)["id"].tolist() == [None, 2]


def test_columns_with_no_tensor_form_pass_through():
    table = QTable({"d": [1, 2] * u.km, "name": ["a", "b"], "t": Time([1.0, 2.0], format="mjd")})
    columns = to_torch(table)
    assert (columns["d"].tolist(), columns["name"].tolist()) == ([1, 2], ["a", "b"])
    assert columns["t"] is table["t"]
    assert collate(list(table), keep=["t"])["name"] == ["a", "b"]


def _assert_same(converted, expected):
    """Returns how many arrays of numbers were compared."""
    if expected.dtype.kind == "O":
        return min(_assert_same(*pair) for pair in zip(converted, expected, strict=True))
    if expected.dtype.kind not in "biufc":
        return False
    assert isinstance(converted, torch.Tensor)
    np.testing.assert_array_equal(converted.numpy(), np.ma.filled(expected, 0))
    return True


def test_the_fits_tables_that_astropy_ships():
    compared = 0
    for path in sorted((SHIPPED / "fits/tests/data").glob("*.fits")):
        with warnings.catch_warnings(action="ignore"), fits.open(path) as hdus:
            for data in [hdu.data for hdu in hdus if isinstance(hdu.data, fits.FITS_rec)]:
                # astropy itself puts NaN or 0 for the nulls of a text table.
                fills = {
                    c.name: np.nan if data[c.name].dtype.kind == "f" else 0
                    for c in data.columns
                    if isinstance(c.null, str)
                }
                columns = to_torch(data, fill_value=fills)
                compared += sum(_assert_same(columns[name], data[name]) for name in columns)
    assert compared > 100


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("cds.dat", "cds"),
        ("daophot.dat", "daophot"),
        ("ipac.dat", "ipac"),
        ("cds2.dat", "cds"),
        ("cdsFunctional2.dat", "cds"),
    ],
)
def test_the_masked_text_tables_that_astropy_ships(name, form):
    with warnings.catch_warnings(action="ignore"):
        table = Table.read(SHIPPED / "ascii/tests/data" / name, format=f"ascii.{form}")
    columns = to_torch(table, fill_value=0)
    assert sum(_assert_same(columns[name], table[name]) for name in columns) > 1


def test_the_null_of_a_text_table_is_missing(tmp_path):
    columns = [
        fits.Column("n", "I5", null="-999", array=[0, -999, 3]),
        fits.Column("x", "F6.1", null="-99.0", array=[0.0, 1.5, -99.0]),
    ]
    fits.TableHDU.from_columns(columns).writeto(tmp_path / "text.fits")
    with fits.open(tmp_path / "text.fits") as file:
        with pytest.raises(ValueError, match="1 missing value"):
            to_torch(file[1].data)
        made = to_torch(file[1].data, fill_value=-1)
        assert (made["n"].tolist(), made["x"].tolist()) == ([0, -1, 3], [0, 1.5, -1])
        assert to_torch(file[1].data[1], fill_value=-1)["n"].item() == -1


def test_nddata_gives_its_data_under_its_mask():
    nddata = pytest.importorskip("astropy.nddata")
    data = np.array([1.0, 2.0])
    assert to_torch(nddata.NDData(data)).tolist() == [1, 2]
    assert to_torch(nddata.NDData(data, mask=data > 1), fill_value=0).tolist() == [1, 0]

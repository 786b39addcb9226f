"""Reader of astropy's tables, FITS table data, single rows of either, and NDData."""

from typing import Any

import numpy as np

from torchferry import _memory
from torchferry._containers import is_subclass
from torchferry._readers import labels, ndarrays
from torchferry._readers.source import Dense, Labels, Table, table
from torchferry._rules import dtypes
from torchferry._rules.options import Options


def owns(cls: type) -> bool:
    """Whether `cls` is a table, a row or an NDData."""
    is_fits = is_subclass(cls, "astropy.io.fits.fitsrec", "FITS_rec", "FITS_record")
    return is_fits or is_subclass(cls, "astropy.table", "Table", "Row") or _is_nddata(cls)


def _is_nddata(cls: type) -> bool:
    return is_subclass(cls, "astropy.nddata", "NDData")


def read(x: Any, options: Options) -> Dense | Table:
    """The columns of a table, or the cells of a row, each as indexing by its name gives it."""
    if _is_nddata(type(x)):
        data = np.asanyarray(x.data)
        if x.mask is not None:  # which may be one bool for all elements, or have bit flags
            data = np.ma.array(data, mask=np.broadcast_to(np.asarray(x.mask, bool), data.shape))
        return ndarrays.read(data, options)
    if is_subclass(type(x), "astropy.table", "Table"):
        return table(list(x.columns.items()))
    if is_subclass(type(x), "astropy.table", "Row"):
        return table([(name, _cell(column, x.index)) for name, column in x.columns.items()])
    if isinstance(x, np.ndarray):
        _memory.check_source(x)
        return Table({name: _fits_field(x, name, ...) for name in x.dtype.names or ()}, x)
    names = x.array.dtype.names[x.start : x.end : x.step]
    return table([(name, _fits_field(x.array, name, x.row)) for name in names])


def _cell(column: Any, row: int) -> object:
    value = column[row]
    if not (isinstance(column, np.ndarray) and dtypes.number_kind(column.dtype)):
        return None if value is np.ma.masked else value
    if value is np.ma.masked:  # which has no dtype of its own
        value = ndarrays.missing(column.dtype)
    source = ndarrays.read_wrapped(value, np.asanyarray(value))
    assert not isinstance(source, Table)
    source.labels = Labels(labels.unit_of(column))
    return source


def _fits_field(data: Any, name: str, rows: Any) -> object:
    """The `rows` of one column, with the cells that equal its TNULL masked."""
    column = data.columns[name]
    values = data[name][rows]
    if not isinstance(values, (np.ndarray, np.number, np.bool_)) or values.dtype.kind in "SU":
        return values
    values = np.asarray(values)
    if column.null is not None and (text := np.asarray(data)[name][rows]).dtype.kind == "S":
        # The null of a text table is a string. astropy has put NaN or 0 there, and scaled that.
        is_null = np.char.strip(text) == str(column.null).strip().encode()
        is_unedited = (values != values) | (values == (column.bzero or 0))
        values = np.ma.array(values, mask=is_null & is_unedited)
    elif column.null is not None and not isinstance(column.null, str):
        values = _without_nulls(values, column)
    source = ndarrays.elements(values)
    source.labels = Labels(column.unit or None)
    return source


def _without_nulls(values: np.ndarray, column: Any) -> np.ndarray:
    if values.dtype.kind == "O":  # rows of variable length
        rows = (_without_nulls(row, column) for row in values)
        return np.fromiter(rows, object, len(values))
    # TNULL is a stored value. For unsigned columns astropy writes and reads it as a scaled one.
    null = column.null
    if values.dtype.kind == "f":
        null = float(null) * (column.bscale or 1) + (column.bzero or 0)
    elif values.dtype.kind == "u" and null < 0:
        null += int(column.bzero or 0)
    return np.ma.array(values, mask=values == null)

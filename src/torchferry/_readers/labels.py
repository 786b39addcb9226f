"""Finds what an array says about its numbers: a unit, dimension names and index labels."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from torchferry._readers.source import UNLABELLED, Labels

_DIMENSIONLESS = ("", "1", "dimensionless")


def of(x: Any) -> Labels:
    """The labels of an array-like, by the attribute names that array libraries share."""
    if isinstance(x, np.generic) or (type(x) is np.ndarray and not x.dtype.hasobject):
        return UNLABELLED
    dims = attribute(x, "dims")
    if isinstance(dims, tuple) and all(isinstance(dim, str) for dim in dims):
        indexes = attribute(x, "indexes")
        by_dim = indexes if isinstance(indexes, Mapping) else {}
        return Labels(unit_of(x), dims, tuple(by_dim.get(dim) for dim in dims))
    if issubclass(type(x), getattr(sys.modules.get("pandas"), "Series", ())):
        return Labels(unit_of(x), indexes=(x.index,))
    return Labels(unit_of(x))


def unit_of(x: Any) -> object:
    """The unit of `x`, or None. An array of objects that names none has that of its first item."""
    unit = _own_unit(x)
    if unit is None and isinstance(x, np.ndarray) and x.dtype.kind == "O":
        return _own_unit(next((item for item in np.asarray(x).flat if item is not None), None))
    return unit


def _own_unit(x: Any) -> object:
    found = [attribute(x, "unit"), attribute(x, "units")]
    if isinstance(attrs := attribute(x, "attrs"), Mapping):  # as in netCDF, HDF5 and zarr files
        found.append(attrs.get("units"))
    for unit in found:
        if not (unit is None or callable(unit) or isinstance(unit, np.ndarray)):
            return as_unit(unit)
    return None


def as_unit(unit: object) -> object:
    """`unit`, or None if it stands for plain numbers."""
    if isinstance(unit, bytes):  # as the attributes of older files are
        unit = unit.decode(errors="backslashreplace")
    return None if str(unit) in _DIMENSIONLESS else unit


def attribute(x: object, name: str) -> Any:
    """An attribute that `x` or its class defines, or None.

    Plain getattr would also find a column, a label or a coordinate of that name.
    """
    cls = type(x)
    if hasattr(cls, name):
        return getattr(x, name, None)
    return vars(x).get(name) if cls.__dictoffset__ else None

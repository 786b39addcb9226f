"""Opens lazy arrays, quantities and labelled arrays, whose ``__array__`` drops a mask."""

import sys
from typing import Any

import numpy as np

from torchferry._containers import is_subclass


def is_lazy(x: Any) -> bool:
    """Whether `x` is an array or a frame of dask's collection protocol, yet to be computed."""
    cls = type(x)
    if not all(hasattr(cls, name) for name in ("__dask_graph__", "compute", "__array__")):
        return False
    return (hasattr(cls, "dtype") or hasattr(cls, "dtypes")) and x.__dask_graph__() is not None


def inner(x: Any) -> object:
    """The data of a quantity, an xarray or a polars LazyFrame. None for anything else."""
    cls = type(x)
    if is_subclass(cls, "polars", "LazyFrame"):
        return x.collect()
    if issubclass(cls, np.ndarray) or not hasattr(cls, "__array__"):
        return None
    if hasattr(cls, "magnitude") and hasattr(cls, "units"):  # as in pint
        held = x.magnitude
        return np.array(held)[()] if isinstance(held, (int, float, complex)) else held
    xarray = sys.modules.get("xarray")
    is_labelled = xarray is not None and issubclass(cls, (xarray.DataArray, xarray.Variable))
    return x.data if is_labelled else None

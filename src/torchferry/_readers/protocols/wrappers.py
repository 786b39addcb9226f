"""Opens lazy arrays, quantities and labelled arrays, whose ``__array__`` drops a mask."""

import sys
from typing import Any

import numpy as np


def is_lazy(x: Any) -> bool:
    """Whether `x` is an array of dask's collection protocol that is yet to be computed."""
    cls = type(x)
    if not all(hasattr(cls, name) for name in ("__dask_graph__", "compute", "__array__", "dtype")):
        return False
    return x.__dask_graph__() is not None


def inner(x: Any) -> object:
    """The array inside a quantity or an xarray. None for anything else."""
    cls = type(x)
    if issubclass(cls, np.ndarray) or not hasattr(cls, "__array__"):
        return None
    if hasattr(cls, "magnitude") and hasattr(cls, "units"):  # as in pint
        held = x.magnitude
        return np.array(held)[()] if isinstance(held, (int, float, complex)) else held
    xarray = sys.modules.get("xarray")
    is_labelled = xarray is not None and issubclass(cls, (xarray.DataArray, xarray.Variable))
    return x.data if is_labelled else None

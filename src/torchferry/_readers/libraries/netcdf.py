"""Reader of the files, groups and variables of netCDF4 and of scipy.io."""

import dataclasses
from typing import Any

import numpy as np

from torchferry._containers import is_subclass
from torchferry._errors import Refusal, a_type
from torchferry._readers import labels, ndarrays
from torchferry._readers.source import Dense, Labels, Table, table
from torchferry._rules.options import Options


def _is_group(cls: type) -> bool:
    return is_subclass(cls, "netCDF4", "Dataset") or is_subclass(cls, "scipy.io", "netcdf_file")


def owns(cls: type) -> bool:
    """Whether `cls` is a file, a group or a variable."""
    # The variables of an MFDataset have a class of their own.
    is_variable = is_subclass(cls, "netCDF4._netCDF4", "Variable", "_Variable")
    return is_variable or is_subclass(cls, "scipy.io", "netcdf_variable") or _is_group(cls)


def read(x: Any, options: Options) -> Dense | Table:
    """The variables and subgroups of a group, or the values that indexing a variable gives."""
    if _is_group(type(x)):
        groups = [(name, read(group, options)) for name, group in getattr(x, "groups", {}).items()]
        return table([*x.variables.items(), *groups])
    try:
        values = x[...]  # which scales and masks them, as the variable's switches say
    except (OSError, RuntimeError) as error:
        raise Refusal(ValueError, f"is {a_type(x)} that cannot be read: {error}") from error
    if values is np.ma.masked:  # which has no dtype of its own
        is_scaled = getattr(x, "scale", False) and hasattr(x, "scale_factor")
        values = ndarrays.missing(np.asarray(x.scale_factor).dtype if is_scaled else x.dtype)
    # scipy.io gives a view of its own data, which may be a map that closing the file removes.
    values = np.array(values, subok=True) if hasattr(x, "typecode") else np.asanyarray(values)
    source = ndarrays.read(values, options)
    if isinstance(source, Table):
        return source
    unit = labels.as_unit(getattr(x, "units", None))
    own = Labels(unit, tuple(x.dimensions), (None,) * len(x.dimensions))
    return dataclasses.replace(source, reason="is read from a netCDF file", labels=own)

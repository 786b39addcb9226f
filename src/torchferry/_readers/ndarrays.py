"""Reader of NumPy's own types: scalars, subclasses, masked and structured arrays."""

import numpy as np

from torchferry._readers.source import MISSING, Block, Dense, Table, fresh, in_blocks, view
from torchferry._rules import dtypes
from torchferry._rules.options import Options


def owns(cls: type) -> bool:
    """Whether `cls` is an array or a scalar."""
    return issubclass(cls, (np.ndarray, np.generic))


def read(x: np.ndarray | np.generic, options: Options) -> Dense:
    """The elements of an array of any class, or of a scalar."""
    if type(x) is np.ndarray:
        return view(x)
    is_number = bool(dtypes.number_kind(x.dtype))
    if isinstance(x, np.generic):
        return fresh(np.array(x), "is a NumPy scalar") if is_number else view(np.asarray(x))
    if not is_number:
        return view(x)  # it may have no tensor form, and then keeps its class and its mask
    values = np.asarray(x)
    source = view(values)
    if not is_masked(x) or not np.ma.getmask(x).any():
        return source
    block = Block(values, np.ma.getmaskarray(x))
    return in_blocks(values.shape, values.dtype, MISSING, lambda: iter([block]))


def is_masked(x: object) -> bool:
    """Whether `x` is a masked array. An exact ndarray does not cause numpy.ma to load."""
    return type(x) is not np.ndarray and isinstance(x, np.ma.MaskedArray)


def fields(records: np.ndarray) -> Table:
    """The fields of a structured array."""
    array = records if is_masked(records) else np.asarray(records)
    return Table({name: array[name] for name in records.dtype.names or ()}, records)

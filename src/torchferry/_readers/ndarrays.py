"""Readers of NumPy's own types: scalars, subclasses, masked and structured arrays."""

from typing import Any

import numpy as np

from torchferry._readers.model import MISSING, Block, Fresh, Pieces, Source
from torchferry._rules import dtypes


def read(x: np.ndarray | np.generic) -> Source:
    """The elements of an array of any class, or of a scalar."""
    if isinstance(x, np.generic):
        return Fresh(np.array(x), "is a NumPy scalar")
    if not is_masked(x):
        return np.asarray(x)
    values, mask = np.asarray(x), np.ma.getmask(x)
    if values.dtype.names is None and not mask.any():
        return values
    if not dtypes.number_kind(values.dtype):
        return x  # it has no tensor form, so it keeps its mask
    block = Block(values, np.asarray(mask))
    return Pieces(values.shape, values.dtype, MISSING, lambda: iter([block]))


def is_masked(x: Any) -> bool:
    """Whether `x` is a masked array. An exact ndarray does not cause numpy.ma to load."""
    return type(x) is not np.ndarray and isinstance(x, np.ma.MaskedArray)


def columns(x: np.ndarray | np.generic) -> list[tuple[Any, Any]] | None:
    """The fields of a structured array or record."""
    if x.dtype.names is None:
        return None
    array = x if is_masked(x) else np.asarray(x)
    return [(name, array[name]) for name in x.dtype.names]  # type: ignore[index]

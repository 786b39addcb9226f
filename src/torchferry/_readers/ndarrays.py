"""Reader of NumPy's own types: scalars, subclasses, masked and structured arrays."""

import dataclasses
from typing import Any

import numpy as np

from torchferry import _memory
from torchferry._errors import Refusal
from torchferry._readers import indexing, labels
from torchferry._readers.source import MISSING, Block, Dense, Labels, Table, fresh, in_blocks, view
from torchferry._rules import dtypes
from torchferry._rules.options import Options


def owns(cls: type) -> bool:
    """Whether `cls` is an array or a scalar."""
    return issubclass(cls, (np.ndarray, np.generic))


def read(x: np.ndarray | np.generic, options: Options) -> Dense | Table:
    """The fields of a structured array, or the elements of any other array or scalar."""
    if isinstance(x, np.generic):
        is_number = dtypes.number_kind(x.dtype)
        return (
            fresh(np.array(x), "is a NumPy scalar") if is_number else read(np.asarray(x), options)
        )
    if type(x) is np.ndarray and x.dtype.names is None:
        return view(x)
    return read_wrapped(x, x)


def read_wrapped(x: object, stored: np.ndarray) -> Dense | Table:
    """What indexing `x` gives, where `stored` is the array that it is or that it offers."""
    _memory.check_source(stored)
    if stored.dtype.names is not None:
        return _fields(x, stored)
    if x is stored and not dtypes.number_kind(stored.dtype) and not _hides_objects(stored):
        return view(stored)  # it may have no tensor form, and then keeps its class and its mask
    values = indexing.values(x, stored)
    source = elements(values)
    if x is not stored:
        inside = [stored, *indexing.arrays_inside(x, np.asarray(stored))]
        units = (unit for unit in map(labels.unit_of, inside) if unit is not None)
        source.labels = Labels(next(units, None))
    if x is np.ma.masked:
        return dataclasses.replace(source, is_typed=False)
    if source.array is None or not values.size or np.may_share_memory(values, stored):
        return source
    reason = "computes its values when indexed"
    return dataclasses.replace(source, reason=reason, array=source.array.copy())


def _hides_objects(array: np.ndarray) -> bool:
    """Whether an array of objects has a mask or an indexing that NumPy knows nothing of."""
    has_own_mask = not is_masked(array) and indexing.mask_of(array, array.shape) is not None
    return array.dtype.kind == "O" and (has_own_mask or indexing.has_own_indexing(array))


def elements(array: np.ndarray) -> Dense:
    """The elements of a plain array or of a NumPy masked array."""
    if not is_masked(array) or not dtypes.number_kind(array.dtype):
        return view(array)
    values = np.asarray(array)
    if not np.ma.getmask(array).any():
        return view(values)
    block = Block(values, np.ma.getmaskarray(array))
    return in_blocks(values.shape, values.dtype, MISSING, lambda: iter([block]))


def missing(dtype: np.dtype[Any]) -> np.ndarray:
    """One masked element of `dtype`."""
    return np.ma.array(np.zeros((), dtype), mask=True)


def is_masked(x: object) -> bool:
    """Whether `x` is a masked array. An exact ndarray does not cause numpy.ma to load."""
    return type(x) is not np.ndarray and isinstance(x, np.ma.MaskedArray)


def _fields(x: Any, stored: np.ndarray) -> Table:
    records = stored if x is stored else indexing.values(x, stored)
    is_decoded = x is not stored and indexing.has_own_indexing(x)
    is_whole = True  # whether `records` has the values of all the columns
    columns: dict[Any, object] = {}
    for name in stored.dtype.names or ():
        column = records[name]
        own = indexing.item(x, name) if is_decoded else None
        if isinstance(own, np.ndarray) and not is_masked(column):
            is_whole = is_whole and indexing.are_equal(indexing.values(own, own), column)
            column = own
        columns[name] = column
    return Table(columns, records if is_whole else None)


def explain_bytes(dtype: np.dtype[Any]) -> str | None:
    """What an array of one or two raw bytes for each element most likely is."""
    if dtype.type is not np.void or dtype.names is not None or dtype.itemsize not in (1, 2):
        return None
    name = "bfloat16" if dtype.itemsize == 2 else "float8_e4m3fn"
    return (
        f"V{dtype.itemsize} is raw bytes, which is how np.save and np.savez store {name} and "
        f"other ml_dtypes types. If it was {name}, pass array.view(ml_dtypes.{name})."
    )


def refuse_bytes(dtype: np.dtype[Any]) -> None:
    """Refuse to pass on an array of raw bytes that may be bfloat16 or float8."""
    if (explanation := explain_bytes(dtype)) is not None:
        advice = f'{explanation} To keep the bytes, pass array.view("S{dtype.itemsize}").'
        raise Refusal(TypeError, f"has dtype {dtype}, which a tensor cannot have. {advice}")

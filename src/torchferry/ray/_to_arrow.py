"""NumPy arrays and lists of rows as Arrow columns that Ray can hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from ray.data.extensions import (
    ArrowPythonObjectArray,
    ArrowTensorArray,
    ArrowVariableShapedTensorArray,
)

from torchferry._rules import dtypes


def from_array(array: NDArray[Any]) -> pa.Array:
    """A column with the entries of `array` along its first axis as rows."""
    array = _storable(array)
    if array.dtype.kind in "Oc" or (array.ndim > 1 and not _is_real(array)):
        return from_rows(list(array))
    if array.ndim == 1:
        return pa.array(array)
    if np.ma.is_masked(array):  # Ray's tensor types have no missing elements
        return pa.array(array.tolist())
    return ArrowTensorArray.from_numpy(np.asarray(array))


def from_rows(rows: Sequence[Any]) -> pa.Array:
    """A column of `rows`, where None is a missing row. What Arrow cannot hold is pickled."""
    rows = [_storable_row(row) for row in rows]
    present = [row for row in rows if row is not None]
    try:
        if not _are_tensors(present):
            return pa.array([row.tolist() if _is_text(row) else row for row in rows])
        # Also when the shapes happen to agree: the next batch must get the same type.
        tensors = ArrowVariableShapedTensorArray.from_numpy(present)
    except (pa.ArrowException, ValueError, TypeError, OverflowError):
        return ArrowPythonObjectArray.from_objects(rows)
    if len(present) == len(rows):
        return tensors
    missing = np.array([row is None for row in rows])
    return tensors.take(pa.array(np.cumsum(~missing) - 1, mask=missing))


def _are_tensors(rows: list[Any]) -> bool:
    return bool(rows) and all(
        type(row) is np.ndarray and _is_real(row) and row.dtype == rows[0].dtype for row in rows
    )


def _is_real(array: NDArray[Any]) -> bool:
    return array.dtype.kind in "biuf"


def _is_text(row: Any) -> bool:
    return isinstance(row, np.ndarray) and row.dtype.kind in "SU"


def _storable_row(row: Any) -> Any:
    if not isinstance(row, (np.ndarray, np.generic)):
        return row
    array = _storable(np.asanyarray(row))
    return array if array.ndim else array[()]


def _storable(array: NDArray[Any]) -> NDArray[Any]:
    # Arrow has neither bfloat16 nor float8. float32 holds all their values exactly.
    if array.dtype in dtypes.TO_TORCH and not np.issubdtype(array.dtype, np.number):
        return array if array.dtype == np.bool_ else array.astype(np.float32)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))

"""One matrix from the columns of a table."""

from typing import Any

import numpy as np

from torchferry import _readers
from torchferry._build.limits import check_size
from torchferry._build.options import Options
from torchferry._errors import Refusal
from torchferry._rules import dtypes as _dtypes

Array = np.ndarray[Any, Any]

# Columns are written across a block of rows at a time, so that the block stays in the cache.
_BLOCK_BYTES = 1 << 20


def matrix(columns: dict[Any, Any], options: Options) -> Array:
    """A new C-contiguous array of shape (rows, columns)."""
    if not columns:
        raise Refusal(ValueError, "is a table with no columns. Select at least one.")
    if options.dtype is None:
        # The fill value has to suit the common dtype, not that of its column.
        zeroed = options._replace(fill_value=None if options.fill_value is None else 0)
        arrays = _read_all(columns, zeroed)
        dtype = _common_dtype(list(arrays.values()))
        _readers.each(arrays, lambda array: _check_exact(array, dtype))
        if options.fill_value is not None:
            arrays = _read_all(columns, options._replace(dtype=_dtypes.TO_TORCH[dtype]))
    else:
        arrays = _read_all(columns, options)
        dtype = _dtypes.TO_NUMPY[options.dtype]
        _readers.each(arrays, lambda array: _dtypes.check_cast(array, dtype))

    shape = len(next(iter(arrays.values()))), len(arrays)
    check_size(shape, dtype.itemsize)
    out = np.empty(shape, dtype)
    step = max(_BLOCK_BYTES // (len(arrays) * dtype.itemsize), 1024)
    with np.errstate(over="ignore"):  # as in torch, a float too large for `dtype` becomes inf
        for start in range(0, len(out), step):
            for index, array in enumerate(arrays.values()):
                out[start : start + step, index] = array[start : start + step]
    return out


def _read_all(columns: dict[Any, Any], options: Options) -> dict[Any, Array]:
    arrays: dict[Any, Array] = _readers.each(columns, lambda column: _read(column, options))
    return arrays


def _read(column: Any, options: Options) -> Array:
    array = _readers.read_dense(column, options.fill_value, options.dtype)
    if not isinstance(array, np.ndarray) or array.ndim != 1:
        found = "a list in each row"
    elif not _dtypes.number_kind(array.dtype):
        found = f"dtype {array.dtype}"
    else:
        return array
    raise Refusal(
        TypeError,
        f"has {found}, and a matrix needs one number. Leave that column out, "
        "or use to_torch, which gives a dict of columns.",
    )


def _common_dtype(arrays: list[Array]) -> np.dtype[Any]:
    # NumPy's promotion, as in DataFrame.to_numpy. torch's would put int64 ids in float32.
    dtypes = dict.fromkeys(array.dtype for array in arrays)
    try:
        common = np.result_type(*dtypes).newbyteorder("=")
        if common in _dtypes.TO_TORCH:
            return common
    except TypeError:
        pass
    raise Refusal(
        TypeError,
        f"has columns of {', '.join(map(str, dtypes))}, which no one tensor dtype holds. "
        "Pass dtype=, for example dtype=torch.float64.",
    )


def _check_exact(array: Array, dtype: np.dtype[Any]) -> None:
    """Refuse a 64-bit integer that promotion to float64 would round."""
    if array.dtype.kind not in "iu" or array.itemsize < 8 or dtype.kind in "iu" or not array.size:
        return
    if int(array.min()) >= -(2**53) and int(array.max()) <= 2**53:
        return
    for row, value in enumerate(map(int, array)):
        if float(value) != value:
            raise Refusal(
                ValueError,
                f"is {value}, which {dtype}, the common dtype of the columns, would round. "
                "Pass dtype= to accept that, or use to_torch, which keeps each column's dtype.",
            ).inside(row)

"""One matrix from the columns of a table."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchferry import _readers
from torchferry._convert import to_numpy, to_torch, write
from torchferry._errors import Refusal, each
from torchferry._readers import tensor_memory
from torchferry._readers.source import Dense, Ragged, Table
from torchferry._rules import casts, dtypes, promotion
from torchferry._rules.options import Options

# Columns are written across a block of rows at a time, so that the block stays in the cache.
_BLOCK_BYTES = 1 << 20


def matrix(
    table: Table, options: Options
) -> tuple[tuple[int, ...], torch.dtype, Callable[[np.dtype[Any]], np.ndarray]]:
    """The shape and the dtype of the matrix, and a function that writes it in any dtype.

    One row of a table gives a vector.
    """
    names = list(table.columns)
    if not names:
        raise Refusal(ValueError, "is a table with no columns. Select at least one.")
    by_column = [options.field(name) for name in names]
    columns = each(_read_column, names, table.columns.values(), by_column)
    if len({column.shape for column in columns}) > 1:
        raise Refusal(ValueError, "has columns of several lengths. Select columns of one length.")
    if len({column.labels.dims for column in columns if column.labels} - {None}) > 1:
        raise Refusal(ValueError, "has variables along several dimensions. Select those along one.")
    shape = (*columns[0].shape, len(columns))
    common = promotion.common_column_dtype(column.dtype for column in columns)
    dtype = options.array_dtype(common)
    if dtype not in dtypes.TO_TORCH:
        found = ", ".join(dict.fromkeys(str(column.dtype) for column in columns))
        raise Refusal(
            TypeError,
            f"has columns of {found}, which no one tensor dtype holds. "
            "Pass dtype=, for example dtype=torch.float64.",
        )
    if options.dtype is None and dtype == common:
        each(functools.partial(_check_exact, common), names, columns)

    def write_matrix(dtype: np.dtype[Any]) -> np.ndarray:
        arrays = each(functools.partial(_checked, dtype), names, columns, by_column)
        arrays = [array.reshape(-1) for array in arrays]
        out = np.empty((len(arrays[0]), len(arrays)), dtype)
        step = max(_BLOCK_BYTES // (len(arrays) * dtype.itemsize), 1024)
        for start in range(0, len(out), step):
            for index, array in enumerate(arrays):
                write.cast_into(out[start : start + step, index], array[start : start + step])
        return out.reshape(shape)

    own = dtypes.TO_TORCH[common if common in dtypes.TO_TORCH else dtype]
    return shape, own, write_matrix


def stack_of_tensors(table: Table, options: Options) -> torch.Tensor | None:
    """The matrix of a table of tensors, such as a TensorDict, on their device and with gradients.

    None for any other table.
    """
    columns = [column for column in table.columns.values() if isinstance(column, torch.Tensor)]
    if not columns or len(columns) < len(table.columns):
        return None
    if len({(column.shape, column.dtype) for column in columns}) == 1 and columns[0].ndim < 2:
        each(tensor_memory.check_memory, table.columns, columns)
        dtype = columns[0].dtype
    else:
        _, dtype, _ = matrix(table, options)
    by_column = [
        options.field(name)._replace(dtype=options.tensor_dtype(dtype), pad=None, device=None)
        for name in table.columns
    ]
    cast: list[Any] = each(to_torch.leaf, table.columns, by_column, columns)
    return torch.stack(cast, -1)


def _read_column(column: object, options: Options) -> Dense:
    if isinstance(column, torch.Tensor):
        column = to_numpy.leaf(Options(options.function, dtype=column.dtype), column)
    source = _readers.read(column, options)
    found = _readers.numbers(source, options) if isinstance(source, (Dense, Ragged)) else None
    if isinstance(found, Dense) and len(found.shape) < 2:
        return found
    if found is None and isinstance(source, Dense):
        problem = f"dtype {source.dtype}"
    else:
        problem = "no single number in each row"
    raise Refusal(
        TypeError,
        f"has {problem}, and a matrix needs one number. Leave that column out, "
        "or use to_torch, which gives a dict of columns.",
    )


def _checked(dtype: np.dtype[Any], column: Dense, options: Options) -> np.ndarray:
    """The numbers of `column`, in a dtype from which the cast to `dtype` is sound."""
    if column.array is None:
        return write.dense(column, dtype, options)
    casts.check_array(column.array, dtype)
    return column.array


def _check_exact(dtype: np.dtype[Any], column: Dense) -> None:
    if (found := column.first_rounded(dtype)) is not None:
        raise Refusal(
            ValueError,
            f"is {found[1]}, which {dtype}, the common dtype of the columns, would round. "
            "Pass dtype= to accept that, or use to_torch, which keeps each column's dtype.",
        ).inside(found[0])

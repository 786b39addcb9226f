"""The batch of a field that becomes no dense tensor: text arrays, objects and sparse arrays."""

import importlib
import math
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import torch

from torchferry import _readers
from torchferry._convert import encoding, to_torch
from torchferry._errors import Refusal, each
from torchferry._readers.source import Dense, Sparse
from torchferry._rules import dtypes, promotion
from torchferry._rules.layout import padding
from torchferry._rules.options import Options


def stack(column: Sequence[Any], options: Options) -> object:
    """The batch of a column of descriptions. None if it is for a dense tensor."""
    if all(isinstance(source, Sparse) for source in column) and not options.takes_ragged():
        return _stack_sparse([source.matrix for source in column], options)
    return _stack_arrays(column, options)


def stack_times(column: Sequence[Any], options: Options) -> object:
    """The batch of single dates, moments or durations."""
    return _as_asked(encoding.times(column, options), options)


def with_ticks(column: Sequence[Any], options: Options) -> Sequence[Any]:
    """A column of descriptions, with ticks for arrays of times that ``dtypes=`` names."""
    if "dtypes" not in options.named:
        return column
    units = {str(x.dtype) for x in column if isinstance(x, Dense) and x.dtype.kind in "mM"}
    if len(units) > 1:  # the meaning of a tick would depend on the sample
        found = ", ".join(sorted(units))
        raise Refusal(TypeError, f"mixes times of {found}. Give them one type first.")
    return [encoding.ticks(x, options) if isinstance(x, Dense) else x for x in column]


def _as_asked(stacked: np.ndarray, options: Options) -> object:
    if "flat" in options.named:
        raise padding.no_rows("flat")
    if "dtypes" not in options.named:
        return stacked
    if stacked.dtype.kind not in "mM":
        refuse_named_dtype(options)
    return to_torch.leaf(options, stacked)


def _stack_sparse(matrices: list[Any], options: Options) -> object:
    shape = matrices[0].shape
    for index, matrix in enumerate(matrices):
        if matrix.shape != shape:
            problem = f"has shape {matrix.shape}, but in the first sample it has {shape}."
            raise Refusal(ValueError, f"{problem} {options.ragged_advice()}").inside(index)
    parts = [matrix.tocoo() for matrix in matrices]
    dtype = promotion.common_column_dtype(part.dtype for part in parts)
    if options.dtype is None:
        each(lambda part: promotion.check_exact(part.data, dtype, options.keywords), count(), parts)
    values = np.concatenate([part.data for part in parts], dtype=dtype)
    owners = np.repeat(np.arange(len(parts)), [len(part.data) for part in parts])
    places = np.concatenate([np.ravel_multi_index(part.coords, shape) for part in parts])
    scipy = importlib.import_module("scipy.sparse")
    rows = scipy.coo_array((values, (owners, places)), (len(parts), math.prod(shape)))
    made = to_torch.leaf(options, rows.tocsr() if len(shape) == 1 else rows)
    if len(shape) == 1 or not isinstance(made, torch.Tensor):
        return made
    first, rest = made.indices()
    indices = torch.stack([first, *torch.unravel_index(rest, shape)])
    return torch.sparse_coo_tensor(
        indices, made.values(), (len(parts), *shape), check_invariants=True, is_coalesced=True
    )


def _stack_arrays(column: Sequence[object], options: Options) -> object:
    """Arrays of strings, dates or objects as one NumPy array. None for any other column."""
    arrays = []
    for source in column:
        if not isinstance(source, Dense) or source.array is None:
            return None
        if dtypes.number_kind(source.dtype):
            return None
        arrays.append(source.array)
    if _may_hold_numbers(arrays, options):
        return None
    _readers.ndarrays.refuse_bytes(arrays[0].dtype)
    each(lambda array: _check_alike(array, arrays[0], options), count(), arrays)
    is_masked = any(_readers.ndarrays.is_masked(array) for array in arrays)
    return _as_asked((np.ma.stack if is_masked else np.stack)(arrays), options)


def _may_hold_numbers(arrays: list[np.ndarray], options: Options) -> bool:
    if any(array.dtype.kind != "O" for array in arrays):
        return False
    for array in arrays:
        found = _readers.numbers(_readers.source.view(array), options)
        if found is None:
            if not all(isinstance(item, torch.Tensor) for item in array.flat):
                return False
        elif found.is_typed and options.array_dtype(found.dtype).kind == "O":
            return False
    return True


def _check_alike(array: np.ndarray, first: np.ndarray, options: Options) -> None:
    if array.shape != first.shape or array.dtype.kind != first.dtype.kind:
        raise Refusal(
            ValueError,
            f"has shape {array.shape} and dtype {array.dtype}, but in the first sample it has "
            f"{first.shape} and {first.dtype}. Make them alike first.{options.keep_advice()}",
        )


def refuse_named_dtype(options: Options) -> None:
    """Refuse a field that holds no numbers, if ``dtypes=`` names it."""
    if "dtypes" in options.named:
        raise Refusal(TypeError, "does not hold numbers, so it has no dtype. Drop it from dtypes=.")

"""to_numpy for any input and any options."""

import functools
from itertools import count
from typing import Any

import numpy as np
import torch

from torchferry import _readers, _tree
from torchferry._convert import arrays, from_tensor, sparse
from torchferry._convert.devices import Transfer
from torchferry._errors import Refusal, each
from torchferry._readers import ndarrays
from torchferry._readers.source import (
    MISSING,
    Dense,
    OnDevice,
    Ragged,
    Sparse,
    Table,
    gathered,
    view,
)
from torchferry._rules import dtypes, transforms
from torchferry._rules.options import CPU, Options


def structure(x: object, options: Options) -> Any:
    """`x` with every array leaf as a NumPy array."""
    if type(x) is torch.Tensor and not x.is_nested:
        return from_tensor.to_numpy(x, options, None)

    def convert(value: object) -> object:
        result = leaf(options, value, transfer)
        if value is x and options.dtype is not None and _holds_no_numbers(result):
            raise Refusal(
                TypeError,
                f"has dtype {result.dtype}, which cannot be cast to {dtypes.name(options.dtype)}. "
                "Leave dtype= out.",
            )
        return result

    transfer = Transfer(CPU, functools.partial(leaf, options.copied()))
    return transfer.complete(_tree.map_leaves(convert, x))


def leaf(options: Options, x: object, transfer: Transfer | None = None) -> Any:
    """One leaf, or one column of a table."""
    if isinstance(x, torch.Tensor):
        return from_tensor.to_numpy(x, options, transfer)
    if isinstance(x, np.ndarray):
        return _ndarray(x, options)
    if isinstance(x, np.generic) and not dtypes.number_kind(x.dtype):
        return x
    if isinstance(x, torch.fx.Proxy):
        raise Refusal(RuntimeError, transforms.TRACED)
    source = _readers.read(x, options)
    if source is None:
        return x
    if isinstance(source, Sparse):
        return sparse.scipy_to_numpy(source.matrix, options)
    if isinstance(source, OnDevice):
        if source.reason:
            options.allow_copy(source.reason)
        return from_tensor.to_numpy(source.tensor, options, transfer)
    if not isinstance(source, Table):
        return _elements(source, options)
    if source.records is not None:
        return _ndarray(source.records, options)
    names, columns = source.columns.keys(), source.columns.values()
    return dict(zip(names, each(lambda c: leaf(options, c, transfer), names, columns), strict=True))


def _elements(source: Dense | Ragged, options: Options) -> Any:
    """The array for `source`, or a list of them for ragged rows."""
    found = _readers.numbers(source, options)
    if isinstance(found, Ragged):
        return each(lambda row: _elements(row, options), count(), found.filled_rows())
    if found is not None and (dtype := options.result_dtype(found.dtype)).kind != "O":
        return arrays.as_array(found, dtype, options)
    assert isinstance(source, Dense)
    return arrays.as_array(source, source.dtype, options)


def _ndarray(array: np.ndarray, options: Options) -> Any:
    """An ndarray of any class needs no conversion but a cast. A masked one keeps its mask."""
    asks_for_cast = options.dtype is not None or options.casts
    if asks_for_cast and array.dtype.names is not None:
        return _cast_fields(array, options)
    may_hold_numbers = dtypes.number_kind(array.dtype) or array.dtype.kind == "O"
    if not may_hold_numbers or options.array_dtype(array.dtype) == array.dtype:
        return arrays.as_array(view(array), array.dtype, options)
    source = ndarrays.read(array, options)
    assert isinstance(source, Dense)
    return _masked_elements(source, options, ndarrays.is_masked(array))


def _masked_elements(source: Dense, options: Options, is_masked: bool = False) -> Any:
    """As `_elements`, where missing numbers stay masked."""
    if source.dtype.kind == "O" or not (is_masked or source.reason == MISSING):
        return _elements(source, options)
    options.allow_cast(source.dtype, options.array_dtype(source.dtype))
    values = _elements(source, options._replace(fill_value=0))
    mask = gathered(source.blocks(), source.shape).missing if source.reason else None
    return np.ma.array(values, mask=np.ma.nomask if mask is None else mask)


def _cast_fields(array: np.ndarray, options: Options) -> np.ndarray:
    shared = options._replace(copy=None) if options.copy else options
    table = _readers.read(array, options)
    assert isinstance(table, Table)

    def cast(field: object) -> Any:
        return _masked_elements(field, shared) if isinstance(field, Dense) else leaf(shared, field)

    old = table.columns
    new = dict(zip(old, each(cast, old, old.values()), strict=True))
    if any(isinstance(field, list) for field in new.values()):
        raise Refusal(ValueError, "has a field with ragged rows, which cannot be cast.")
    if all(new[name] is old[name] for name in old):
        return arrays.as_array(view(array), array.dtype, options)
    dtype = [(name, field.dtype, field.shape[array.ndim :]) for name, field in new.items()]
    options.allow_copy("has fields that are decoded or cast")
    is_masked = any(map(ndarrays.is_masked, new.values()))
    out: np.ndarray = (np.ma if is_masked else np).empty(array.shape, dtype)
    for name, field in new.items():
        out[str(name)] = field
    return out


def _holds_no_numbers(result: object) -> bool:
    if not isinstance(result, np.ndarray):
        return False
    return result.dtype.names is None and not dtypes.number_kind(result.dtype)

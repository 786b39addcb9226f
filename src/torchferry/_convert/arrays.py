"""From any array-like but a tensor to an array or a tensor."""

from typing import Any

import numpy as np
import torch

from torchferry import _memory, _readers
from torchferry._convert.options import CPU, Options
from torchferry._errors import Refusal
from torchferry._readers import gather, ndarrays
from torchferry._readers.model import Fresh, Pieces, Source
from torchferry._rules import dtypes, sharing
from torchferry._rules.dtypes import native


def source_to_numpy(source: Source, options: Options) -> Any:
    """The array for what a reader found, or a list of them for ragged rows."""
    found = _readers.numbers_in(source, None)
    if isinstance(found, list):
        return _readers.each(found, lambda row: source_to_numpy(row, options))
    if found is None or options.target(_dtype_of(found)).kind == "O":
        return _keep(source, options)
    return _make(found, options.target(_dtype_of(found)), options)


def ndarray_to_numpy(array: np.ndarray, options: Options) -> Any:
    """An ndarray of any class is at home already. A masked one keeps its mask."""
    if options.dtype is None and not options.mapping:
        return _keep(array, options)
    if array.dtype.names is not None:
        return _cast_fields(array, options)
    target = options.target(array.dtype)
    if target == array.dtype or not (dtypes.number_kind(array.dtype) or array.dtype.kind == "O"):
        return _keep(array, options)
    if not ndarrays.is_masked(array) or array.dtype.kind == "O":
        return source_to_numpy(ndarrays.read(array), options)
    options.allow_cast(array.dtype, target)
    values = source_to_numpy(ndarrays.read(array), options.replace(fill_value=0))
    return np.ma.array(values, mask=np.ma.getmask(array).copy())


def _cast_fields(array: np.ndarray, options: Options) -> np.ndarray:
    shared = options.replace(copy=None) if options.copy else options
    old = dict(ndarrays.columns(array) or ())
    new = _readers.each(old, lambda field: ndarray_to_numpy(field, shared))
    if any(isinstance(field, list) for field in new.values()):
        raise Refusal(ValueError, "has a field with ragged rows, which cannot be cast.")
    if all(new[name] is old[name] for name in old):
        return _keep(array, options)
    dtype = [(name, field.dtype, field.shape[array.ndim :]) for name, field in new.items()]
    out: np.ndarray = (np.ma if ndarrays.is_masked(array) else np).empty(array.shape, dtype)
    for name, field in new.items():
        out[name] = field
    return out


def source_to_torch(source: Source, options: Options) -> Any:
    """The tensor for what a reader found, or an array if it has no tensor form.

    Ragged rows give a list. If `options.device` is not the CPU, the result is only to be read
    by the transfer, so it shares what it can without regard to writes.
    """
    found = _readers.numbers_in(source, options.fill_value)
    if found is None:
        return _keep(source, options)
    if isinstance(found, list):
        return _readers.each(found, lambda row: source_to_torch(row, options))
    target = native(options.target(_dtype_of(found)))
    if target not in dtypes.TO_TORCH:
        return _keep(source, options)
    if isinstance(found, Pieces):
        return dtypes.view_as_tensor(_make(found, target, options))
    if isinstance(found, Fresh):
        options.allow_copy(found.reason)
        return array_to_tensor(found.array, target, options.replace(copy=None))
    return array_to_tensor(found, target, options)


def array_to_tensor(array: np.ndarray, target: np.dtype[Any], options: Options) -> torch.Tensor:
    """A tensor of dtype `target` for an array of numbers, on its memory where that is safe."""
    if array.dtype != target and native(array.dtype) != target:
        options.allow_cast(array.dtype, target)
    elif _may_share(array, options):
        shared = _share(array, options)
        if not isinstance(shared, str):
            return shared
        options.allow_copy(shared)
    return dtypes.view_as_tensor(gather.copy_array(array, target))


def _may_share(array: np.ndarray, options: Options) -> bool:
    if options.copy is False or _only_in_transit(options):
        return True
    return not options.copy and (sharing.is_writable(array) or _memory.worth_sharing(array))


def _only_in_transit(options: Options) -> bool:
    return options.device is not None and options.device is not CPU


def _share(array: np.ndarray, options: Options) -> torch.Tensor | str:
    view = sharing.holdable(array)
    if isinstance(view, str):
        return view
    if sharing.is_writable(view):
        return dtypes.view_as_tensor(view)
    if _only_in_transit(options):
        return sharing.borrow(view)
    shared = _memory.share(sharing.read_only(view))
    return f"is read-only, and {shared}" if isinstance(shared, str) else shared


def _dtype_of(source: "np.ndarray | Fresh | Pieces") -> np.dtype[Any]:
    return source.array.dtype if isinstance(source, Fresh) else source.dtype


def _make(
    source: "np.ndarray | Fresh | Pieces", target: np.dtype[Any], options: Options
) -> np.ndarray:
    if isinstance(source, Pieces):
        options.allow_copy(source.reason)
        return gather.join(source, target, options.fill_value)
    if _dtype_of(source) == target:
        return _keep(source, options)
    options.allow_cast(_dtype_of(source), target)
    return gather.copy_array(source.array if isinstance(source, Fresh) else source, target)


def _keep(source: Source, options: Options) -> np.ndarray:
    """A rectangular source as an array of its own dtype."""
    assert not isinstance(source, list)
    if isinstance(source, np.ndarray):
        return source.copy(order="K") if options.copy else source
    options.allow_copy(source.reason)
    if isinstance(source, Fresh):
        return source.array
    return gather.join(source, source.dtype, options.fill_value)

"""to_numpy and to_torch for any input and any options: which code gets which leaf."""

import functools
from typing import Any

import numpy as np
import torch

from torchferry import _readers, _tree
from torchferry._convert import arrays, casts, devices, sparse, tensors
from torchferry._convert.devices import Transfer
from torchferry._convert.options import CPU, Options, parse
from torchferry._errors import Refusal
from torchferry._readers import arrow, gather, ndarrays, protocols
from torchferry._readers.model import Fresh
from torchferry._rules import dtypes, transforms

_DEFAULTS = Options("to_torch")


def to_numpy(x: Any, dtype: Any, copy: bool | None) -> Any:
    """`x` with every array leaf as a NumPy array."""
    options = parse("to_numpy", dtype, copy, None, None)
    if type(x) is torch.Tensor and not x.is_nested:
        return tensors.tensor_to_numpy(x, options, None)

    def convert(leaf: Any) -> Any:
        result = _numpy_leaf(leaf, options, transfer)
        if leaf is x and options.dtype is not None and _holds_no_numbers(result):
            raise Refusal(
                TypeError,
                f"has dtype {result.dtype}, which cannot be cast to {options.dtype}. "
                "Leave dtype= out.",
            )
        return result

    on_host = options.replace(copy=None) if options.copy else options
    transfer = Transfer(CPU, functools.partial(tensors.arrival_to_numpy, on_host))
    return transfer.complete(_tree.map_leaves(convert, x))


def to_torch(x: Any, dtype: Any, device: Any, copy: bool | None, fill_value: Any) -> Any:
    """`x` with every array leaf as a tensor, where it has a tensor form."""
    options = parse("to_torch", dtype, copy, fill_value, device)
    if type(x) is np.ndarray and options.device in (None, CPU) and x.dtype in dtypes.TO_TORCH:
        return arrays.array_to_tensor(x, options.target(x.dtype), options)
    transfer = None if options.device is None else Transfer(options.device)

    def convert(leaf: Any) -> Any:
        result = _torch_leaf(leaf, options, transfer)
        if leaf is x and not isinstance(result, (torch.Tensor, dict)) and _readers.is_array_like(x):
            raise _no_tensor_form(result)
        return result

    result = _tree.map_leaves(convert, x)
    return result if transfer is None else transfer.complete(result)


def numpy_leaf(leaf: Any) -> Any:
    """What to_numpy, with default options, makes of one leaf of a structure."""
    return _numpy_leaf(leaf, _DEFAULTS, None)


def torch_leaf(leaf: Any) -> Any:
    """What to_torch, with default options, makes of one leaf of a structure."""
    return _torch_leaf(leaf, _DEFAULTS, None)


def _numpy_leaf(leaf: Any, options: Options, transfer: Transfer | None) -> Any:
    if isinstance(leaf, torch.Tensor):
        return tensors.tensor_to_numpy(leaf, options, transfer)
    try:
        return _array_like_to_numpy(leaf, options, transfer)
    except gather.Missing as missing:
        raise Refusal(
            ValueError,
            f"{missing.found}, and an array cannot hold them. "
            "Fill them first, or convert with to_torch and its fill_value=.",
        ).inside(*missing.path) from None


def _array_like_to_numpy(leaf: Any, options: Options, transfer: Transfer | None) -> Any:
    if isinstance(leaf, np.ndarray):
        return arrays.ndarray_to_numpy(leaf, options)
    if isinstance(leaf, torch.fx.Proxy):
        raise Refusal(RuntimeError, transforms.TRACED)
    family = _readers.family_of(leaf)
    if family is None or (family is ndarrays and not dtypes.number_kind(leaf.dtype)):
        return leaf
    if family is _readers.sparse:
        return sparse.scipy_to_numpy(leaf, options)
    if family is protocols and protocols.is_on_device(leaf):
        return tensors.tensor_to_numpy(protocols.device_tensor(leaf), options, transfer)
    if family is arrow:
        leaf = arrow.load(leaf)
    columns = _readers.columns_of(family, leaf)
    if columns is not None:
        return _readers.each(columns, lambda column: _numpy_leaf(column, options, transfer))
    return arrays.source_to_numpy(family.read(leaf), options)


def _torch_leaf(leaf: Any, options: Options, transfer: Transfer | None) -> Any:
    if type(leaf) is np.ndarray and leaf.dtype in dtypes.TO_TORCH:
        tensor = arrays.array_to_tensor(leaf, options.target(leaf.dtype), options)
        return (
            tensor
            if transfer is None or options.device is CPU
            else _deliver(tensor, options, transfer)
        )
    if isinstance(leaf, torch.Tensor):
        moves = transfer is not None and not devices.is_on(leaf, transfer.device)
        return _deliver(casts.tensor_to_torch(leaf, options, moves), options, transfer)
    family = _readers.family_of(leaf)
    if family is None:
        return leaf
    if family is _readers.sparse:
        return _deliver(sparse.scipy_to_torch(leaf, options), options, transfer)
    if family is protocols and protocols.is_on_device(leaf):
        return _torch_leaf(*_from_device_array(leaf, options), transfer)
    if family is arrow:
        leaf = arrow.load(leaf)
    columns = _readers.columns_of(family, leaf)
    if columns is not None:
        return _readers.each(columns, lambda column: _torch_leaf(column, options, transfer))
    if family is ndarrays and not dtypes.number_kind(leaf.dtype) and leaf.dtype.kind != "O":
        return leaf.copy() if options.copy else leaf
    source = family.read(leaf)
    array = source.array if isinstance(source, Fresh) else source
    if isinstance(array, np.ndarray) and array.dtype.names is not None:  # such as an HDF5 table
        return _torch_leaf(array, options, transfer)
    return _deliver(arrays.source_to_torch(source, options), options, transfer)


def _from_device_array(x: Any, options: Options) -> tuple[torch.Tensor, Options]:
    """A tensor on the device memory of a CuPy or JAX array, and the options left to apply."""
    if protocols.has_negative_stride(x):
        options.allow_copy("has a negative stride")
        options = options.replace(copy=None)
    elif protocols.is_immutable(x):
        options.allow_copy("is immutable, and a device has no copy on write")
        options = options.replace(copy=True)
    return protocols.device_tensor(x), options


def _deliver(result: Any, options: Options, transfer: Transfer | None) -> Any:
    """Hand the tensors of one leaf to the transfer, if they are not on its device."""
    if transfer is None:
        return result
    if isinstance(result, list):
        return [_deliver(row, options, transfer) for row in result]
    if not isinstance(result, torch.Tensor) or devices.is_on(result, transfer.device):
        return result
    if result.is_meta:
        raise Refusal(ValueError, "is on the meta device, so it has no values to move.")
    if options.copy is False:
        options.allow_copy(f"is on {result.device}, and the device asked for is {transfer.device}")
    return transfer.add(result)


def _holds_no_numbers(result: Any) -> bool:
    if not isinstance(result, np.ndarray):
        return False
    return result.dtype.names is None and not dtypes.number_kind(result.dtype)


def _no_tensor_form(result: Any) -> Refusal:
    if isinstance(result, list):
        return Refusal(
            TypeError,
            "has ragged rows, which one tensor cannot hold. "
            "Pass it to torchferry.tensor with pad= or layout=torch.jagged.",
        )
    if dtypes.number_kind(result.dtype):
        advice = 'Pass dtype=, for example dtype="float64".'
    elif result.dtype.kind != "O":
        advice = "Encode it as numbers first."
    elif _readers.numbers_in(result, 0) is not None:
        advice = 'Pass dtype=, for example dtype="float64", and fill_value= for any None.'
    else:
        kinds = dict.fromkeys(type(item).__name__ for item in result.flat[:1000])
        advice = f"It holds {', '.join(kinds) or 'nothing'}. Encode it as numbers first."
    return Refusal(TypeError, f"has dtype {result.dtype}, which a tensor cannot have. {advice}")

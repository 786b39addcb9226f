"""From a tensor of any kind to an array."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchferry import _memory, _readers
from torchferry._convert import arrays, sparse, subclasses
from torchferry._convert.devices import Transfer
from torchferry._convert.options import Options
from torchferry._errors import Refusal
from torchferry._readers import gather
from torchferry._rules import dtypes, transforms

# From this size NumPy asks for huge pages and torch does not, so NumPy's memory fills sooner.
_HUGE_BYTES = 1 << 22


def tensor_to_numpy(tensor: torch.Tensor, options: Options, transfer: Transfer | None) -> Any:
    """The values of `tensor`. With a `transfer`, one on a device is left for that to bring."""
    plain = transforms.plain_values(tensor)
    if not transforms.is_active():
        return _values(plain, options, plain is not tensor or plain.requires_grad, transfer)
    guarded = plain is not tensor or transforms.is_transforming()
    with transforms.suspended():
        return _values(plain, options, guarded or plain.requires_grad, transfer)


def arrival_to_numpy(options: Options, arrived: torch.Tensor | np.ndarray) -> Any:
    """Finish what came from a device. That was its copy, which `options` no longer ask for."""
    if isinstance(arrived, np.ndarray):
        return arrays.ndarray_to_numpy(arrived, options)
    with transforms.suspended():
        return _values(arrived, options, False, None)


def _values(
    tensor: torch.Tensor, options: Options, guarded: bool, transfer: Transfer | None
) -> Any:
    """`guarded` says that autograd or a transform depends on the memory of `tensor`."""
    if type(tensor) is not torch.Tensor and not tensor.is_nested:
        tensor, is_copy = subclasses.plain_tensor(tensor, options)
        if is_copy:
            options, guarded = options.replace(copy=None), False
    if tensor.is_meta:
        raise Refusal(ValueError, "is on the meta device, so it has no values.")
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_nested:
        rows = list(tensor.unbind())
        return _readers.each(rows, lambda row: _values(row, options, guarded, transfer))
    if not tensor.is_cpu:
        if options.copy is False:
            options.allow_copy(f"is on {tensor.device}")
        if transfer is not None:
            return transfer.add(tensor)
        return _values(tensor.cpu(), options.replace(copy=None), False, None)
    if tensor.layout == torch.strided and not tensor.is_quantized:
        return _dense_values(tensor, options, guarded)
    if tensor.is_quantized:
        options.allow_copy("is quantized")
        return _dense_values(tensor.dequantize(), options.replace(copy=None), False)
    target = options.target(numpy_dtype(tensor.dtype))
    if not tensor.is_mkldnn and (scipy := sparse.scipy_for(tensor, target)):
        convert = functools.partial(_dense_values, guarded=guarded)
        return sparse.tensor_to_scipy(tensor, scipy, options, convert)
    options.allow_copy(f"has the layout {tensor.layout}")
    return _dense_values(_allocating(tensor, tensor.to_dense), options.replace(copy=None), False)


def _dense_values(tensor: torch.Tensor, options: Options, guarded: bool) -> np.ndarray:
    source = numpy_dtype(tensor.dtype)
    target = options.target(source)
    _check_storage(tensor)
    if source != target:
        options.allow_cast(source, target)
    elif not options.copy:
        obstacle = _obstacle_to_view(tensor)
        if obstacle is None:
            return _view(tensor, guarded)
        options.allow_copy(obstacle)
    is_sound = target in dtypes.TO_TORCH and dtypes.limits_of_cast(source, target) is None
    if is_sound and (tensor.numel() * target.itemsize < _HUGE_BYTES or _obstacle_to_view(tensor)):
        return dtypes.view_as_array(copy_as(tensor, dtypes.TO_TORCH[target]))
    return gather.copy_array(peek(tensor), target)


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """The NumPy dtype that holds the values of a torch dtype."""
    if dtype in dtypes.TO_NUMPY:
        return dtypes.TO_NUMPY[dtype]
    if dtype == torch.complex32:  # older versions of ml_dtypes lack it
        return np.dtype(np.complex64)
    raise Refusal(
        TypeError,
        f"has dtype {dtype}, which NumPy does not have. "
        f"For its bits, convert its .view(torch.uint{8 * dtype.itemsize}).",
    )


def _obstacle_to_view(tensor: torch.Tensor) -> str | None:
    if tensor.is_conj():
        return "is conjugated lazily"
    if tensor.is_neg():
        return "is negated lazily"
    if tensor.numel() and tensor.const_data_ptr() == tensor.storage_offset() * tensor.itemsize:
        return "is a tensor of zeros with no memory"
    return None if tensor.dtype in dtypes.TO_NUMPY else f"is {tensor.dtype}, which NumPy lacks"


def _check_storage(tensor: torch.Tensor) -> None:
    # Sharded training frees parameters this way, and reading one would crash the process.
    if tensor.untyped_storage().nbytes() == 0 and tensor.numel():
        raise Refusal(ValueError, "has no values, since its storage has been freed.")


def _view(tensor: torch.Tensor, guarded: bool) -> np.ndarray:
    array = _memory.shared_view(tensor) if _memory.ACTIVE else None
    if array is None:
        array = dtypes.view_as_array(tensor)
        if guarded:
            array.setflags(write=False)
    return array


def peek(tensor: torch.Tensor) -> np.ndarray:
    """The values of a dense CPU tensor, to be read at once. It leaves the tensor as it is."""
    dtype = numpy_dtype(tensor.dtype)
    if _obstacle_to_view(tensor) is not None:
        return dtypes.view_as_array(copy_as(tensor, dtypes.TO_TORCH[dtype]))
    array = _memory.shared_view(tensor)
    if array is not None:
        return array
    # After .numpy(), the storage could never be resized again.
    return np.from_dlpack(tensor.view(dtypes.BITS.get(dtype.itemsize, tensor.dtype))).view(dtype)


def copy_as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A copy of `tensor` in `dtype`, with any lazy conjugation or negation carried out."""
    return _allocating(tensor, lambda: tensor.to(dtype=dtype, copy=True))


def _allocating(tensor: torch.Tensor, make: Callable[[], torch.Tensor]) -> torch.Tensor:
    try:
        return make()
    except RuntimeError as error:
        if "allocate memory" in str(error) or "size calculation overflowed" in str(error):
            raise gather.too_large(tensor.shape, tensor.dtype) from None
        raise

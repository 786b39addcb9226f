"""From a tensor of any kind to an array, or to another tensor."""

import functools
from typing import Any

import numpy as np
import torch

from torchferry import _dtypes
from torchferry._convert import readonly, sources, sparse, subclasses, transforms
from torchferry._convert.devices import Transfer
from torchferry._convert.options import Options
from torchferry._convert.sources import gather
from torchferry._errors import Refusal
from torchferry._torch_internals import convert as internals


def tensor_to_numpy(tensor: torch.Tensor, options: Options, transfer: Transfer | None) -> Any:
    """The values of `tensor`. With a `transfer`, one on a device is left for that to finish."""
    plain = transforms.plain_values(tensor)
    guarded = plain is not tensor or transforms.is_transforming()
    with transforms.suspended():
        return _values(plain, options, guarded or plain.requires_grad, transfer)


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
        return sources.each(rows, lambda row: _values(row, options, guarded, transfer))
    if not tensor.is_cpu:
        return _from_device(tensor, options, transfer)
    if tensor.layout == torch.strided and not tensor.is_quantized:
        return _dense_values(tensor, options, guarded)
    if tensor.is_quantized:
        options.allow_copy("is quantized")
        return _dense_values(tensor.dequantize(), options.replace(copy=None), False)
    target = options.target(_numpy_dtype(tensor.dtype))
    if not tensor.is_mkldnn and (scipy := sparse.scipy_for(tensor, target)):
        convert = functools.partial(_dense_values, guarded=guarded)
        return sparse.tensor_to_scipy(tensor, scipy, options, convert)
    options.allow_copy(f"has the layout {tensor.layout}")
    return _dense_values(_allocating(tensor, tensor.to_dense), options.replace(copy=None), False)


def _from_device(tensor: torch.Tensor, options: Options, transfer: Transfer | None) -> Any:
    options.allow_copy(f"is on {tensor.device}")

    def finish(arrived: torch.Tensor) -> Any:
        with transforms.suspended():
            return _values(arrived, options.replace(copy=None), False, None)

    # A cast that needs no look at the values is done on the device. The others wait for the
    # transfer, since a look at each leaf would wait for the device each time.
    source = _dtypes.TO_NUMPY.get(tensor.dtype)
    if source is not None and tensor.layout == torch.strided:
        target = options.target(source)
        if target in _dtypes.TO_TORCH and _dtypes.limits_of_cast(source, target) is None:
            tensor = tensor.to(_dtypes.TO_TORCH[target])
            options = options.replace(dtype=None, mapping={})
    return finish(tensor.cpu()) if transfer is None else transfer.add(tensor, finish)


def _dense_values(tensor: torch.Tensor, options: Options, guarded: bool) -> np.ndarray:
    source = _numpy_dtype(tensor.dtype)
    target = options.target(source)
    options.allow_cast(source, target)
    _check_storage(tensor)
    obstacle = _obstacle_to_view(tensor)
    if obstacle is None and source == target and not options.copy:
        return _view(tensor, guarded)
    if obstacle is not None:
        options.allow_copy(obstacle)
    if target in _dtypes.TO_TORCH and _dtypes.limits_of_cast(source, target) is None:
        return _dtypes.view_as_array(_copy(tensor, _dtypes.TO_TORCH[target]))
    if obstacle is not None:
        tensor = _copy(tensor, _dtypes.TO_TORCH[source])
    return gather.copy_array(_peek(tensor), target)


def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    if dtype in _dtypes.TO_NUMPY:
        return _dtypes.TO_NUMPY[dtype]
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
    if internals.is_zero_tensor(tensor):
        return "is a tensor of zeros with no memory"
    return None if tensor.dtype in _dtypes.TO_NUMPY else f"is {tensor.dtype}, which NumPy lacks"


def _check_storage(tensor: torch.Tensor) -> None:
    # Sharded training frees parameters this way, and reading one would crash the process.
    if tensor.untyped_storage().nbytes() == 0 and tensor.numel():
        raise Refusal(ValueError, "has no values, since its storage has been freed.")


def _view(tensor: torch.Tensor, guarded: bool) -> np.ndarray:
    array = readonly.shared_view(tensor)
    if array is None:
        array = _dtypes.view_as_array(tensor)
        if guarded:
            array.setflags(write=False)
    return array


def _peek(tensor: torch.Tensor) -> np.ndarray:
    """The values of a dense tensor, to be read at once."""
    array = readonly.shared_view(tensor)
    if array is not None:
        return array
    # Unlike .numpy(), DLPack leaves the storage resizable.
    bits = np.from_dlpack(tensor.view(_dtypes.BITS.get(tensor.dtype.itemsize, tensor.dtype)))
    return bits.view(_dtypes.TO_NUMPY[tensor.dtype])


def _copy(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return _allocating(tensor, lambda: tensor.to(dtype, copy=True))


def _allocating(tensor: torch.Tensor, make: Any) -> torch.Tensor:
    try:
        return make()  # type: ignore[no-any-return]
    except RuntimeError as error:
        if "allocate memory" in str(error) or "overflow" in str(error):
            raise gather.too_large(tensor.shape, tensor.dtype) from None
        raise


def tensor_to_torch(tensor: torch.Tensor, options: Options, moves: bool) -> torch.Tensor:
    """`tensor` with the dtype asked for and its gradient. If it `moves`, that will copy it."""
    copy = bool(options.copy) and not moves
    if options.dtype is not None or options.mapping:
        source = _dtypes.TO_NUMPY.get(tensor.dtype)
        target = options.dtype if source is None else options.target(source)
        if target is not None and _dtypes.TO_TORCH[target] != tensor.dtype:
            options.allow_cast(tensor.dtype, _dtypes.TO_TORCH[target])
            return _cast(tensor.dequantize() if tensor.is_quantized else tensor, target)
    return tensor.clone() if copy else tensor


def _cast(tensor: torch.Tensor, target: np.dtype[Any]) -> torch.Tensor:
    if _dtypes.limits_of_cast(_numpy_dtype(tensor.dtype), target) is not None:
        _check_range(tensor, target)
    return _allocating(tensor, lambda: tensor.to(_dtypes.TO_TORCH[target]))


def _check_range(tensor: torch.Tensor, target: np.dtype[Any]) -> None:
    try:
        plain = transforms.plain_values(tensor)
    except Refusal:
        return  # under vmap or a tracer, there are no values to check
    with transforms.suspended():
        if type(plain) is not torch.Tensor and not plain.is_nested:
            plain, _ = subclasses.plain_tensor(plain, Options("to_torch"))
        plain = plain.detach()
        if plain.is_meta or plain.numel() == 0:
            return
        if plain.is_nested:
            sources.each(list(plain.unbind()), lambda row: _check_range(row, target))
        elif plain.is_mkldnn:
            _check_range(plain.to_dense(), target)
        elif plain.layout != torch.strided:
            _check_range((plain.coalesce() if plain.is_sparse else plain).values(), target)
        elif plain.is_cpu or not _extremes_fit(plain, target):
            plain = plain.cpu()
            _dtypes.check_cast(_peek(plain.clone() if _obstacle_to_view(plain) else plain), target)


def _extremes_fit(tensor: torch.Tensor, target: np.dtype[Any]) -> bool:
    """Whether two numbers from a device show a cast to be sound, so that the rest may stay."""
    try:
        _dtypes.check_cast(_peek(torch.stack(torch.aminmax(tensor)).cpu()), target)
    except (Refusal, NotImplementedError):
        return False
    return True

"""From a tensor of any kind to an array."""

import functools
from itertools import count
from typing import Any

import numpy as np
import torch

from torchferry._compat import modes
from torchferry._convert import sparse, subclasses, write
from torchferry._convert.devices import Transfer
from torchferry._errors import Refusal, each
from torchferry._readers import tensor_memory
from torchferry._rules import casts, dtypes, transforms
from torchferry._rules.options import Options

# From this size NumPy asks for huge pages and torch does not, so NumPy's memory fills sooner.
_HUGE_BYTES = 1 << 22


def to_numpy(tensor: torch.Tensor, options: Options, transfer: Transfer | None) -> Any:
    """The values of `tensor`. With a `transfer`, one on a device is left for that to bring."""
    plain = transforms.plain_values(tensor)
    if modes.has_function_modes():
        modes.values_are_read(tensor)
    # Autograd or a transform depends on such memory, so its array is read-only.
    is_tracked = plain is not tensor or bool(modes.has_transforms()) or plain.requires_grad
    with transforms.suspended():
        return _values(plain, options, is_tracked, transfer)


def _values(
    tensor: torch.Tensor, options: Options, is_tracked: bool, transfer: Transfer | None
) -> Any:
    if type(tensor) is not torch.Tensor and not tensor.is_nested:
        tensor, is_copy = subclasses.plain_tensor(tensor, options)
        if is_copy:
            options, is_tracked = options.copied(), False
    if tensor.is_meta:
        raise Refusal(ValueError, "is on the meta device, so it has no values.")
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_nested:
        rows = tensor.unbind()
        return each(lambda row: _values(row, options, is_tracked, transfer), count(), rows)
    tensor_memory.check_memory(tensor)
    if not tensor.is_cpu:
        options.allow_copy(f"is on {tensor.device}")
        if transfer is not None:
            return transfer.add(tensor)
        return _values(tensor.cpu(), options.copied(), False, None)
    if tensor.layout == torch.strided and not tensor.is_quantized:
        return _dense_values(tensor, options, is_tracked)
    if not (tensor.is_quantized or tensor.is_mkldnn):
        scipy = sparse.scipy_for(tensor, options.result_dtype(dtypes.holder(tensor.dtype)))
        if scipy is not None:
            convert = functools.partial(_values, is_tracked=is_tracked, transfer=None)
            return sparse.tensor_to_scipy(tensor, scipy, options, convert)
    options.allow_copy("is quantized" if tensor.is_quantized else f"has the layout {tensor.layout}")
    return _dense_values(tensor_memory.to_dense(tensor), options.copied(), False)


def _dense_values(tensor: torch.Tensor, options: Options, is_tracked: bool) -> np.ndarray:
    source = dtypes.holder(tensor.dtype)
    target = options.result_dtype(source)
    obstacle = tensor_memory.obstacle_to_view(tensor)
    if source != target:
        options.allow_cast(source, target)
    elif not options.copy:
        if obstacle is None:
            return tensor_memory.view(tensor, is_tracked)
        options.allow_copy(obstacle)
    is_sound = target in dtypes.TO_TORCH and casts.limits_of_cast(source, target) is None
    if is_sound and (tensor.numel() * target.itemsize < _HUGE_BYTES or obstacle):
        return dtypes.view_as_array(tensor_memory.copy_as(tensor, dtypes.TO_TORCH[target]))
    return write.copy_array(tensor_memory.peek(tensor), target)

"""From a tensor to a tensor of another dtype, with its gradient and with no wrapped value."""

from typing import Any

import numpy as np
import torch

from torchferry import _readers
from torchferry._convert import subclasses, tensors
from torchferry._convert.options import Options
from torchferry._errors import Refusal
from torchferry._rules import dtypes, transforms


def tensor_to_torch(tensor: torch.Tensor, options: Options, moves: bool) -> torch.Tensor:
    """`tensor` with the dtype asked for. If it `moves` to another device, that will copy it."""
    if options.dtype is not None or options.mapping:
        source = dtypes.TO_NUMPY.get(tensor.dtype)
        target = options.dtype if source is None else options.target(source)
        if target is not None and dtypes.TO_TORCH[target] != tensor.dtype:
            options.allow_cast(tensor.dtype, dtypes.TO_TORCH[target])
            return _cast(tensor, target)
    return tensor.clone() if options.copy and not moves else tensor


def _cast(tensor: torch.Tensor, target: np.dtype[Any]) -> torch.Tensor:
    if tensor.is_quantized or tensor.is_mkldnn:  # which have few dtypes
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    may_wrap = dtypes.limits_of_cast(tensors.numpy_dtype(tensor.dtype), target) is not None
    result = tensors.copy_as(tensor, dtypes.TO_TORCH[target])
    if may_wrap:
        _check_range(tensor, target)
    return result


def _check_range(tensor: torch.Tensor, target: np.dtype[Any]) -> None:
    try:
        plain = transforms.plain_values(tensor)
    except Refusal:
        return  # under vmap or a tracer, there are no values to check
    with transforms.suspended():
        local = subclasses.local_tensor(plain)
        if local is not None and not local.is_meta:
            _check_values(local.detach(), target)


def _check_values(tensor: torch.Tensor, target: np.dtype[Any]) -> None:
    if tensor.is_nested:
        _readers.each(list(tensor.unbind()), lambda row: _check_values(row, target))
    elif tensor.layout != torch.strided:
        try:
            _check_values((tensor.coalesce() if tensor.is_sparse else tensor).values(), target)
        except Refusal as refusal:  # whose index is among the stored values, not in the tensor
            raise Refusal(refusal.kind, f"has an element that {refusal.problem}") from None
    elif tensor.numel() and (tensor.is_cpu or not extremes_fit(tensor, target)):
        dtypes.check_cast(tensors.peek(tensor.cpu()), target)


def extremes_fit(tensor: torch.Tensor, target: np.dtype[Any]) -> bool:
    """Whether two numbers from a device show a cast to be sound, so that the rest may stay."""
    try:
        dtypes.check_cast(tensors.peek(torch.stack(torch.aminmax(tensor)).cpu()), target)
    except (Refusal, RuntimeError):  # some dtypes have no aminmax
        return False
    return True

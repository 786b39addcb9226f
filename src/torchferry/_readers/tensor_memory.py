"""Reader of dense CPU tensors, and the guard that comes before any tensor's memory is read."""

from collections.abc import Iterable

import numpy as np
import torch

from torchferry import _memory
from torchferry._compat import wrappers
from torchferry._compat.storage import data_address
from torchferry._errors import Refusal
from torchferry._memory import holds
from torchferry._memory.switches import Unavailable
from torchferry._rules import dtypes, sizes, transforms


def check_memory(tensor: torch.Tensor) -> None:
    """Refuse a tensor of any kind whose storage does not hold all its elements.

    Sharded training frees storages, and a ``resize_`` that torch refuses still changes the shape.
    Torch reads such a tensor without a check.
    """
    with transforms.suspended():
        _check_memory(tensor)


def all_have_memory(row: Iterable[torch.Tensor]) -> bool:
    """Whether every tensor passes `check_memory`."""
    try:
        with transforms.suspended():
            for tensor in row:
                _check_memory(tensor)
    except Refusal:
        return False
    return True


def _check_memory(tensor: torch.Tensor) -> None:
    tensor = torch.func.debug_unwrap(tensor)
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return  # its values are in a form of its own
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return
    reach = tensor.numel()
    if reach == 0 or wrappers.is_legacy_batch(tensor):
        return
    if not tensor.is_contiguous():
        reach = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + reach) * tensor.itemsize
    held = tensor.untyped_storage().nbytes()
    if held == 0:
        raise Refusal(
            ValueError, "has no values, since its storage has been freed. Restore its data first."
        )
    if held < needed and not tensor.is_quantized:  # some pack two elements in a byte
        raise Refusal(
            ValueError,
            f"has shape {tuple(tensor.shape)}, which takes {needed} bytes, but its storage has "
            f"{held}. A failed resize_ leaves a tensor so. Give it back its shape first.",
        )


def obstacle_to_view(tensor: torch.Tensor) -> str | None:
    """Why no array can show the values of a dense CPU tensor in place, if none can."""
    if tensor.is_conj():
        return "is conjugated lazily"
    if tensor.is_neg():
        return "is negated lazily"
    if tensor.numel() and data_address(tensor) == tensor.storage_offset() * tensor.itemsize:
        return "is a tensor of zeros with no memory"
    if tensor.dtype not in dtypes.TO_NUMPY:
        return f"is {tensor.dtype}, which NumPy lacks"
    try:
        holds.check()
    except Unavailable as error:
        return f"could lose its memory under an array, since `{holds.NAME}` is inactive ({error})"
    return None


def view(tensor: torch.Tensor, is_read_only: bool) -> np.ndarray:
    """An array on the memory of a checked, detached CPU tensor with no obstacle to that."""
    array = _memory.shared_view(tensor) if _memory.ACTIVE else None
    return holds.view(tensor, readonly=is_read_only) if array is None else array


def peek(tensor: torch.Tensor) -> np.ndarray:
    """The values of a detached CPU tensor, in an array that is only to be read."""
    check_memory(tensor)
    if obstacle_to_view(tensor) is None:
        return view(tensor, is_read_only=True)
    return dtypes.view_as_array(copy_as(tensor, dtypes.TO_TORCH[dtypes.holder(tensor.dtype)]))


def copy_as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A copy of a checked tensor in `dtype`, with any lazy conjugation or negation carried out."""
    if tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested:
        sizes.check_size(tensor.shape, dtype.itemsize)
    return tensor.clone() if dtype == tensor.dtype else tensor.to(dtype=dtype)


def to_dense(tensor: torch.Tensor) -> torch.Tensor:
    """The values of a sparse, mkldnn or quantized tensor as a dense one. Any other is itself."""
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout == torch.strided:
        return tensor
    if tensor.is_cpu:
        sizes.check_size(tensor.shape, tensor.itemsize)
    return tensor.to_dense()

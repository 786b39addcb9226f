"""Memory for the tensors of a batch, which a DataLoader worker hands over with no copy."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import get_worker_info

from torchferry._compat import storage


def allocator() -> Callable[..., torch.Tensor] | None:
    """What stands in for torch.empty in one call of collate, if anything.

    It is called as ``(*shape, dtype=, device=)`` or ``(shape, dtype=, device=)``, for the CPU, and
    gives a contiguous tensor.
    """
    return None if get_worker_info() is None else _empty_shared


def _empty_shared(*size: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    shape = size[0] if isinstance(size[0], tuple) else size
    out = torch.empty(0, dtype=dtype, device=device)
    if 0 in shape:
        return out.view(shape)
    return out.set_(storage.new_shared_storage(math.prod(shape) * dtype.itemsize)).resize_(shape)

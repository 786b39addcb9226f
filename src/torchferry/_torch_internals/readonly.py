"""Private torch names behind copy-on-write tensors."""

from collections.abc import Callable

import torch

from torchferry._torch_internals import lookup

_FEATURE = "sharing read-only memory"


def storage_impl_getter() -> Callable[[torch.Tensor], int]:
    """A function that gives the address of a tensor's ``c10::StorageImpl``."""
    getter: Callable[[torch.Tensor], int] = lookup.private("torch._C._storage_id", _FEATURE)
    return getter


def dispatch_mode_count() -> int:
    """How many dispatch modes, tracers among them, see the torch calls of this thread."""
    return int(lookup.private("torch._C._len_torch_dispatch_stack", _FEATURE)())


def write_count(tensor: torch.Tensor) -> int:
    """How many in-place ops autograd has seen on `tensor` and its views."""
    return tensor._version

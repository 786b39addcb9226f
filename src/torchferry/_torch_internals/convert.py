"""Private torch names behind the conversion of one tensor."""

from contextlib import AbstractContextManager

import torch

from torchferry._torch_internals import lookup


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is one of autograd's tensors of zeros, which have no memory."""
    return bool(lookup.private("torch:Tensor._is_zerotensor", "to_numpy")(tensor))


def subclass_overrides_disabled() -> AbstractContextManager[None]:
    """A context in which the ``__torch_function__`` of a tensor subclass is not called."""
    guard: AbstractContextManager[None] = lookup.private(
        "torch._C:DisableTorchFunctionSubclass", "tensor subclasses"
    )()
    return guard


def flatten_and_join(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The elements of dense tensors of one dtype, end to end, with no Python call for each."""
    flat: torch.Tensor = lookup.private("torch._utils:_flatten_dense_tensors", "devices")(tensors)
    return flat

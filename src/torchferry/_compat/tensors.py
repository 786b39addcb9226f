"""Functions on tensors whose public forms are slower, noisier or absent."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchferry._compat.names import optional

# Makes the graph that is being traced raise RuntimeError with a message if a tensor is false.
assert_in_graph: Callable[[torch.Tensor, str], None] | None = optional("torch:_assert_async", None)

# The elements of dense tensors of one dtype, end to end, with no Python call for each.
flatten_and_join: Callable[[Sequence[torch.Tensor]], torch.Tensor] = optional(
    "torch._utils:_flatten_dense_tensors",
    lambda tensors: torch.cat([tensor.reshape(-1) for tensor in tensors]),
)

# Inductor's allocator of CPU tensors, from sizes, strides and a dtype. It skips the dispatcher.
empty_on_cpu: Callable[..., torch.Tensor] | None = optional(
    "torch._C:_dynamo.guards._empty_strided_cpu", None
)

_make_wrapper = optional("torch:Tensor._make_wrapper_subclass", None)


def without_values(cls: type[torch.Tensor], like: torch.Tensor, dtype: torch.dtype) -> Any:
    """An instance of `cls` with the layout of `like` and no memory. TypeError if torch has none."""
    layout = {"strides": like.stride(), "storage_offset": like.storage_offset()}
    return _make_wrapper(cls, like.shape, dtype=dtype, device=like.device, **layout)


def jagged_constructor() -> Callable[..., torch.Tensor]:
    """``torch.nested.nested_tensor_from_jagged``, which logs a warning about torch.fx."""
    view: Callable[..., torch.Tensor] = optional(
        "torch.nested._internal.nested_tensor:nested_view_from_values_offsets",
        torch.nested.nested_tensor_from_jagged,
    )
    return view

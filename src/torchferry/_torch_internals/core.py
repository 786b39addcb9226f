"""Private torch names behind structures and building."""

from typing import Any

import torch


def pytree_node(cls: type) -> Any:
    """The entry of `cls` in torch's pytree registry, or None."""
    return torch.utils._pytree.SUPPORTED_NODES.get(cls)


def is_intercepted() -> bool:
    """Whether a transform, a tracer or a mode sees the torch calls of this thread."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._is_tracing()
    )

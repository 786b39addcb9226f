"""Private torch names behind structures and building."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from torchferry._torch_internals.lookup import private


def _or_yes(owner: Any, name: str) -> Any:
    # These only guard fast paths, so where torch cannot be asked, "yes" is the safe answer.
    return getattr(owner, name, lambda: True)


# Left as torch's own C functions, since the C core calls them on every conversion.
INTERCEPTION_PROBES: tuple[Callable[[], object], ...] = (
    _or_yes(torch._C, "_are_functorch_transforms_active"),
    _or_yes(torch._C, "_len_torch_dispatch_stack"),
    _or_yes(torch._C, "_len_torch_function_stack"),
    _or_yes(torch._C, "_is_tracing"),
)
forward_ad_level: Callable[[], int] = functools.partial(
    getattr, torch.autograd.forward_ad, "_current_level", 0
)


def is_intercepted() -> bool:
    """Whether a transform, a tracer or a mode sees the torch calls of this thread."""
    transforms, dispatch_modes, function_modes, jit = INTERCEPTION_PROBES
    return bool(transforms() or dispatch_modes() or function_modes() or jit())


def pytree_node(cls: type) -> Any:
    """The entry of `cls` in torch's pytree registry, or None."""
    return torch.utils._pytree.SUPPORTED_NODES.get(cls)


def custom_collate_functions() -> list[tuple[Any, Callable[[Any], Any]]]:
    """The types that users have registered with default_collate, each with its function."""
    module = "torch.utils.data._utils.collate"
    registry = getattr(sys.modules.get(module), "default_collate_fn_map", {})
    return [
        (types, functools.partial(function, collate_fn_map=registry))
        for types, function in registry.items()
        if getattr(function, "__module__", None) != module
    ]


def new_shared_storage(size: int) -> torch.UntypedStorage:
    """`size` bytes that reach another process with no copy."""
    new = private("torch.UntypedStorage._new_shared", "collating into shared memory")
    storage: torch.UntypedStorage = new(size)
    return storage


def jagged_view() -> Callable[..., torch.Tensor]:
    """What ``torch.nested.nested_tensor_from_jagged`` calls for values and offsets."""
    name = "torch.nested._internal.nested_tensor:nested_view_from_values_offsets"
    view: Callable[..., torch.Tensor] = private(name, "layout=torch.jagged")
    return view

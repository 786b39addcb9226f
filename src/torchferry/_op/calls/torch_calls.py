"""What a call that a torch function mode sees does with its tensors."""

import types
from collections.abc import Callable, Sequence

import torch

# These give the values as a tensor that autograd does not follow.
DETACHING = frozenset({"detach", "detach_", "data"})
# These give the values in some other form.
COPYING_OUT = frozenset(
    {"numpy", "item", "tolist", "values_are_read", "data_ptr", "storage", "untyped_storage"}
    | {"tensor", "new_tensor", "__array__", "__dlpack__", "__float__", "__complex__"}
    | {"__deepcopy__", "__reduce_ex__"}
)
# These use no values of their first argument, or of any but their first.
_NOT_OF_FIRST = frozenset(
    {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "stride", "__len__"}
    | {"dtype", "device", "layout", "itemsize", "element_size", "nbytes", "grad", "grad_fn"}
    | {"requires_grad", "__repr__", "__format__", "__hash__", "result_type", "new_tensor"}
    | {f"{fill}_like" for fill in ("empty", "zeros", "ones", "full", "rand", "randn")}
    | {f"new_{fill}" for fill in ("empty", "zeros", "ones", "full")}
)
_ONLY_OF_FIRST = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})


def name_of(func: Callable[..., object]) -> str:
    """The name of a function or a property. That of a property which is set ends in ``=``."""
    name = getattr(func, "__name__", "")
    owner = getattr(func, "__self__", None)
    if isinstance(owner, types.GetSetDescriptorType):
        return owner.__name__ + "=" * (name == "__set__")
    return name


def tensors_in(x: object) -> list[torch.Tensor]:
    """The tensors in the arguments or the result of a torch function."""
    if isinstance(x, torch.Tensor):
        return [x]
    items = x.values() if isinstance(x, dict) else x if isinstance(x, (tuple, list)) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def values_used(
    name: str, args: Sequence[object], tensors: list[torch.Tensor]
) -> list[torch.Tensor]:
    """Those `tensors` of a call whose values, and not only whose shapes and dtypes, it uses."""
    if not (args and isinstance(args[0], torch.Tensor)):
        return tensors
    if name in _NOT_OF_FIRST or name.startswith("is_"):
        return tensors[1:]
    return tensors[:1] if name in _ONLY_OF_FIRST else tensors

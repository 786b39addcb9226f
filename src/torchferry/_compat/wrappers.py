"""The tensors that transforms and tracers put in place of real ones."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from torchferry._compat.names import PrivateNames, optional

_torch = PrivateNames(
    "reading tensors under transforms",
    is_batched="torch._C:_functorch.is_batchedtensor",
    is_functional="torch._C:_functorch.is_functionaltensor",
    level="torch._C:_functorch.maybe_get_level",
    peek="torch._C:_functorch.peek_interpreter_stack",
    pop="torch._C:_functorch.pop_dynamic_layer_stack",
    push="torch._C:_functorch.push_dynamic_layer_stack",
    sync="torch:_sync",
)

# Without these names, such a tensor is refused later, for having no memory.
is_legacy_batch: Callable[[torch.Tensor], bool] = optional(
    "torch._C:_functorch.is_legacy_batchedtensor", lambda tensor: False
)
_STAND_INS = (
    optional("torch._subclasses.fake_tensor:FakeTensor", ()),
    optional("torch._subclasses.functional_tensor:FunctionalTensor", ()),
)

# The depth of forward AD, or -1 outside it. Without it, a primal is read like any other tensor.
forward_ad_level: Callable[[], int] = functools.partial(
    getattr, torch.autograd.forward_ad, "_current_level", -1
)


def unwrap_once(tensor: torch.Tensor) -> torch.Tensor:
    """What lies one wrapper of torch.func down, or `tensor` itself if it is no wrapper."""
    return torch.func.debug_unwrap(tensor, recurse=False)


def is_batch(wrapper: torch.Tensor) -> bool:
    """Whether the outermost wrapper is that of vmap."""
    return bool(_torch.is_batched(wrapper))


def is_tracer_stand_in(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is of a subclass that torch's compilers trace with."""
    return isinstance(tensor, _STAND_INS)


def level(wrapper: torch.Tensor) -> int:
    """The depth, from 1, of the transform that made the outermost wrapper."""
    return int(_torch.level(wrapper))


def apply_pending_writes(wrapper: torch.Tensor) -> None:
    """Bring a wrapper of functionalize up to date with writes to its aliases."""
    if _torch.is_functional(wrapper):
        # The wrapper keeps what this computes. So the transforms around its functionalize must
        # see the replayed writes, even under no_grad, and those within it must not.
        with lifted_from(level(wrapper)), torch.enable_grad():
            _torch.sync(wrapper)


@contextmanager
def lifted_from(depth: int) -> Iterator[None]:
    """Step outside the torch.func transforms of `depth` and deeper."""
    layers = []
    try:
        while (top := _torch.peek()) is not None and top.level() >= depth:
            layers.append(_torch.pop())
        yield
    finally:
        for layer in reversed(layers):
            _torch.push(layer)

"""Refuses a function that reads a tensor which needs a derivative, but is not its argument.

An op passes derivatives to its positional arguments alone. Such a tensor would get none, with no
error. A function that detaches it, or reads it under no_grad, has said that it is a constant.
"""

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from torchferry._compat import modes, wrappers
from torchferry._op.calls import torch_calls


def refusal(name: str, tensor: torch.Tensor) -> RuntimeError:
    return RuntimeError(
        f"{name}: the function reads a tensor of shape {tuple(tensor.shape)} that requires grad or "
        "has a tangent, and is not one of its arguments, so it would get no derivative. Pass it "
        "by position. If it is a constant here, detach it or call the op under torch.no_grad()."
    )


class TrackedRead(RuntimeError):
    """Stands in for the error of ``Tensor.numpy``, which advises detaching and nothing else."""


class ClosureWatch(TorchFunctionMode):
    """Collects the tracked tensors that torch functions are given, and did not make."""

    # Most functions call no torch function, so these are made at the first.
    read: "weakref.WeakValueDictionary[int, torch.Tensor] | None" = None
    _made: set[int] | frozenset[int] = frozenset()
    __init__ = object.__init__

    def check(self, name: str, returned: object) -> None:
        """Raise if the function of the op `name` has read or `returned` such a tensor."""
        for tensor in torch_calls.tensors_in(returned):
            self._note(tensor)
        if self.read:
            gc.collect()  # A module that the function made for itself is gone after this.
        for tensor in (self.read or {}).values():
            raise refusal(name, tensor)

    def _note(self, tensor: torch.Tensor) -> bool:
        is_from_outside = id(tensor) not in self._made and _is_tracked(tensor)
        if is_from_outside:
            self.read = self.read or weakref.WeakValueDictionary()
            self.read[id(tensor)] = tensor
        return is_from_outside

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        name = torch_calls.name_of(func)
        given = torch_calls.tensors_in((args, kwargs))
        if name not in torch_calls.DETACHING:
            for tensor in torch_calls.values_used(name, args, given):
                if self._note(tensor) and name in ("numpy", "__array__", "__dlpack__"):
                    raise TrackedRead(tensor)
        result = func(*args, **kwargs)
        # A tensor from outside lives through the call, so none of these has its id.
        made = {id(tensor) for tensor in torch_calls.tensors_in(result)} - set(map(id, given))
        if name in ("requires_grad_", "requires_grad=") and id(args[0]) not in (self.read or ()):
            made.add(id(args[0]))
        self._made = self._made or set()
        self._made |= made
        return result


def _is_tracked(tensor: torch.Tensor) -> bool:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return False
    has_tangents = wrappers.forward_ad_level() >= 0
    while True:
        if tensor.requires_grad and torch.is_grad_enabled():
            return True
        inner = wrappers.unwrap_once(tensor)
        if inner is tensor:
            break
        if has_tangents and wrappers.level(tensor) > 0 and not wrappers.is_batch(tensor):
            return True  # The function runs below the transform, and cannot ask for the tangent.
        tensor = inner
    if not has_tangents or tensor.layout != torch.strided or tensor.is_inference():
        return False
    with modes.full_dispatch():
        return forward_ad.unpack_dual(tensor).tangent is not None

"""The tensors that a function reads from outside its arguments, such as a module's parameters."""

import contextlib
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from torchferry._compat import wrappers

_Function = TypeVar("_Function", bound=Callable[..., object])


def is_tracked(x: object) -> bool:
    """Whether `x` is a tensor that autograd or a transform follows."""
    if not isinstance(x, torch.Tensor):
        return False
    if x.requires_grad or wrappers.unwrap_once(x) is not x:
        return True
    return x.layout == torch.strided and forward_ad.unpack_dual(x).tangent is not None


class Reading(TorchFunctionMode):
    """Collects the tracked tensors that are read, but were neither `given` nor made meanwhile."""

    def __init__(self, given: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.captured: list[torch.Tensor] = []
        self._known = {id(tensor): tensor for tensor in given}  # alive, so that no id is reused

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        _replaced((args, kwargs), self._read)
        result = func(*args, **(kwargs or {}))
        _replaced(result, lambda tensor: self._known.setdefault(id(tensor), tensor))
        return result

    def _read(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._known and is_tracked(tensor):
            self.captured.append(tensor)
        return self._known.setdefault(id(tensor), tensor)


class Replacing(TorchFunctionMode):
    """Gives torch functions other tensors in place of those with certain ids."""

    def __init__(self, replacements: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self._replacements = replacements

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        args, named = _replaced((args, kwargs or {}), lambda t: self._replacements.get(id(t), t))
        return func(*args, **named)


def _replaced(x: object, replace: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """The arguments or the result of a torch function, with `replace` applied to each tensor."""
    if isinstance(x, torch.Tensor):
        return replace(x)
    if isinstance(x, (tuple, list)):
        items = [_replaced(item, replace) for item in x]
        return type(x)(items) if type(x) in (tuple, list) else x
    return {key: _replaced(item, replace) for key, item in x.items()} if type(x) is dict else x


def frozen(fn: _Function) -> _Function:
    """A copy of `fn` whose free variables and globals keep the values that they have now.

    A loop usually rebinds them before the backward pass calls the function again.
    """
    if not isinstance(fn, types.FunctionType):
        return fn
    cells = [types.CellType() for _ in fn.__closure__ or ()]
    for cell, original in zip(cells, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            cell.cell_contents = original.cell_contents
    copy = types.FunctionType(fn.__code__, dict(fn.__globals__), None, fn.__defaults__, (*cells,))
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy  # type: ignore[return-value]

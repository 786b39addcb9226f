"""Tensors that a function reads without being given them, such as weights: finding and swapping.

Both work on the arguments of torch functions, in the calling thread alone. So the function and its
module are never changed. An ``autograd.Function`` and TorchScript get their arguments unseen.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class MapArguments(TorchFunctionMode):
    """Applies `change` to each tensor that is passed to a torch function."""

    def __init__(self, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._change = change

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        keywords = {name: _mapped(self._change, value) for name, value in (kwargs or {}).items()}
        return func(*[_mapped(self._change, value) for value in args], **keywords)


def swapped(
    originals: Iterable[torch.Tensor], values: Iterable[torch.Tensor]
) -> contextlib.AbstractContextManager[object]:
    """A context in which torch functions get `values` in place of `originals`.

    The caller keeps `originals` alive, since they are known by their ids.
    """
    swaps = {id(old): new for old, new in zip(originals, values, strict=True) if old is not new}
    return MapArguments(lambda x: swaps.get(id(x), x)) if swaps else contextlib.nullcontext()


class Reading(MapArguments):
    """Collects in `captured` the `wanted` tensors that are read, but neither `given` nor made."""

    def __init__(
        self, given: Iterable[torch.Tensor], wanted: Callable[[torch.Tensor], bool]
    ) -> None:
        super().__init__(self._read)
        self.captured: list[torch.Tensor] = []
        self._wanted = wanted
        self._known = {id(tensor): tensor for tensor in given}  # alive, so that no id is reused

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        _mapped(self._remember, result)
        return result

    def _read(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._known and self._wanted(tensor):
            self.captured.append(tensor)
        return self._remember(tensor)

    def _remember(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._known.setdefault(id(tensor), tensor)


def _mapped(change: Callable[[torch.Tensor], torch.Tensor], x: object) -> Any:
    """An argument or the result of a torch function, with `change` applied to each tensor."""
    if isinstance(x, torch.Tensor):
        return change(x)
    if isinstance(x, (tuple, list)):
        items = [_mapped(change, item) for item in x]
        if all(new is old for new, old in zip(items, x, strict=True)):
            return x
        # torch reads a named tuple or another subclass as the plain sequence.
        return items if isinstance(x, list) else tuple(items)
    return {key: _mapped(change, item) for key, item in x.items()} if type(x) is dict else x

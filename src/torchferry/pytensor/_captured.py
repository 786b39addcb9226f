"""Tensors that a wrapped torch function reads without being given them, such as its weights.

A trace would freeze them and an opaque call would hide them from autograd. So a linked function
takes them as further inputs, and swaps what it is given for the originals.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_provided: contextvars.ContextVar[Mapping[int, torch.Tensor]] = contextvars.ContextVar(
    "torchferry_captured"
)


@contextlib.contextmanager
def provided(originals: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> Iterator[None]:
    """Let inner programs, such as the body of a Scan, see what the outer one was given."""
    token = _provided.set(dict(zip(map(id, originals), values, strict=True)))
    try:
        yield
    finally:
        _provided.reset(token)


def current(original: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The tensor that an inner program uses for `original`."""
    return _provided.get({}).get(id(original), original).to(device)


def swapped(
    originals: Sequence[torch.Tensor], values: Sequence[torch.Tensor]
) -> contextlib.AbstractContextManager[object]:
    """A context in which torch functions get `values` in place of `originals`."""
    swaps = {id(old): new for old, new in zip(originals, values, strict=True) if old is not new}
    return MapArguments(lambda x: swaps.get(id(x), x)) if swaps else contextlib.nullcontext()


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
        keywords = {name: self._map(value) for name, value in (kwargs or {}).items()}
        return func(*map(self._map, args), **keywords)

    def _map(self, value: object) -> object:
        if isinstance(value, torch.Tensor):
            return self._change(value)
        if isinstance(value, (list, tuple)) and type(value) in (list, tuple):
            return type(value)(map(self._map, value))
        return value

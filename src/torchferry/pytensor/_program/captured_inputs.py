"""Handing the captured tensors that a function was given on to the programs inside it.

A trace would freeze a wrapped function's weights, and a single node would hide them from autograd.
So the outermost program takes them as further inputs.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence

import torch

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

"""Checks on the values in a tensor, which can be deferred while tracing or under vmap."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch


class Check(NamedTuple):
    holds: torch.Tensor
    error: Callable[[], Exception]


_deferred: contextvars.ContextVar[list[Check] | None] = contextvars.ContextVar(
    "torchferry_checks", default=None
)


def require(holds: torch.Tensor, error: Callable[[], Exception]) -> None:
    """Raise `error()` unless every element of `holds` is true.

    Under `deferred` this returns either way, so what follows must be safe on bad values.
    """
    pending = _deferred.get()
    if pending is not None:
        pending.append(Check(holds.all(), error))
    elif not holds.is_meta and not _all_hold(holds):
        raise error()


def _all_hold(holds: torch.Tensor) -> bool:
    # Under the caller's vmap, the tensor inside the wrapper holds the whole batch.
    return bool(torch.func.debug_unwrap(holds).all())


def are_deferred() -> bool:
    return _deferred.get() is not None


@contextlib.contextmanager
def deferred() -> Iterator[list[Check]]:
    """Collect checks in place of making them. The caller must make them later."""
    pending: list[Check] = []
    token = _deferred.set(pending)
    try:
        yield pending
    finally:
        _deferred.reset(token)

"""Whether this thread is tracing steps for Inductor, and the lock that tracing needs."""

import contextlib
import contextvars
import threading
from collections.abc import Iterator

# make_fx, Inductor and PyTensor's rewrites each change global state while they run.
LOCK = threading.RLock()

_is_active = contextvars.ContextVar("torchferry_tracing", default=False)
is_active = _is_active.get


class Untraceable(Exception):
    """Ends a trace that has reached a program, in a step's gradient, that it cannot record."""


@contextlib.contextmanager
def active() -> Iterator[None]:
    """Mark the steps that run meanwhile as traced. Their tensors hold no data."""
    token = _is_active.set(True)
    try:
        yield
    finally:
        _is_active.reset(token)

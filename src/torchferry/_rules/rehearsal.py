"""Marks a run on made-up values, of which only shapes and dtypes are wanted.

A solver may fail or stall on such values, so it need not solve anything.
"""

import contextlib
import contextvars
from collections.abc import Iterator

_is_on = contextvars.ContextVar("rehearsal", default=False)


def is_on() -> bool:
    return _is_on.get()


@contextlib.contextmanager
def on() -> Iterator[None]:
    token = _is_on.set(True)
    try:
        yield
    finally:
        _is_on.reset(token)

"""How a mechanism for sharing memory is turned off, or says that it cannot serve."""

import os


class Unavailable(Exception):
    """A mechanism cannot serve this process or this array. The message says why."""


def require_enabled(mechanism: str) -> None:
    """Raise Unavailable if the user has ruled out `mechanism`."""
    if is_turned_off(mechanism):
        raise Unavailable("TORCHFERRY_DISABLE turns it off")


def is_turned_off(mechanism: str) -> bool:
    """Whether the user has ruled out `mechanism`."""
    return mechanism in os.environ.get("TORCHFERRY_DISABLE", "").replace(",", " ").split()

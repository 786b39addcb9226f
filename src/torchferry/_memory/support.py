"""Whether a copy-on-write mechanism may be used here."""

import os
import sys


class Unavailable(Exception):
    """A mechanism cannot serve this process or this array. The message says why."""


def require_enabled(mechanism: str) -> None:
    """Raise Unavailable if the system or the user rules out `mechanism`."""
    if sys.platform != "linux":
        raise Unavailable(f"it needs Linux, and this is {sys.platform}")
    if mechanism in os.environ.get("TORCHFERRY_DISABLE", "").replace(",", " ").split():
        raise Unavailable("TORCHFERRY_DISABLE turns it off")

"""Copy on write by torch: a hook that copies a storage before its first write."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from torchferry._memory import hook_cache, loans
from torchferry._memory.support import Unavailable, require_enabled

NAME = "write-hook"

Protect = Callable[[int, int], bool]


def share(array: np.ndarray, span: loans.Span) -> torch.Tensor:
    """A tensor on the memory of `array` until it is first written. Raises Unavailable."""
    return loans.lend(span, array, _protect())


def check() -> None:
    """Raise Unavailable unless this process has the hook, which is built if need be."""
    _protect()


def load(library: Path) -> Protect:
    """The function that installs the hook on a storage."""
    protect = ctypes.PyDLL(str(library)).torchferry_protect
    protect.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
    protect.restype = ctypes.c_bool
    return protect


def _protect() -> Protect:
    require_enabled(NAME)
    outcome = _load_once()
    if isinstance(outcome, str):
        raise Unavailable(outcome)
    return outcome


@functools.cache
def _load_once() -> Protect | str:
    # A failure is kept too, or every conversion would run the compiler.
    try:
        return load(hook_cache.library())
    except Unavailable as error:
        return str(error)
    except OSError as error:
        return f"it cannot be loaded ({error})"

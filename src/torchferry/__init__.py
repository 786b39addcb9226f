"""Correct, fast crossings between PyTorch and NumPy."""

import importlib as _importlib
import types as _types

from torchferry import _formats, _wiring, stored  # noqa: F401
from torchferry._allow_numpy import allow_numpy
from torchferry._api import collate, tensor, to_numpy, to_torch
from torchferry._memory.batches.hand_over import hand_over
from torchferry._numpy_function import numpy_function
from torchferry._op.api import numpy_op
from torchferry._op.debug import debug_callback
from torchferry._rules.layout.flattening import Flat
from torchferry._rules.layout.padding import Pad

__all__ = [
    "Flat",
    "Pad",
    "allow_numpy",
    "collate",
    "debug_callback",
    "hand_over",
    "numpy_function",
    "numpy_op",
    "tensor",
    "to_numpy",
    "to_torch",
]
__version__ = "0.3.0"

_wiring.configure()
_formats.publish(__name__)

# These import other libraries, so each is loaded on first use.
_SUBPACKAGES = ("data", "jax", "pymc", "pytensor", "ray", "scipy", "testing")


def __getattr__(name: str) -> _types.ModuleType:
    if name not in _SUBPACKAGES:
        raise AttributeError(f"module 'torchferry' has no attribute {name!r}")
    return _importlib.import_module(f"torchferry.{name}")

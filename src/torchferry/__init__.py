"""Correct, fast crossings between PyTorch and NumPy."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from torchferry import _wiring
from torchferry._build.collate import collate
from torchferry._build.tensor import tensor
from torchferry._call import numpy_function
from torchferry._convert.allow_numpy import allow_numpy
from torchferry._convert.api import to_numpy, to_torch
from torchferry._op.api import numpy_op
from torchferry._op.debug import debug_callback

__all__ = [
    "allow_numpy",
    "collate",
    "debug_callback",
    "numpy_function",
    "numpy_op",
    "tensor",
    "to_numpy",
    "to_torch",
]
__version__ = "0.1.0"

_wiring.configure()


def __getattr__(name: str) -> _ModuleType:
    if name in ("pytensor", "ray", "scipy", "testing"):
        return _importlib.import_module(f"torchferry.{name}")
    raise AttributeError(f"module 'torchferry' has no attribute {name!r}")

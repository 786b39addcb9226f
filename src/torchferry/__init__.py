"""Correct, fast crossings between PyTorch and NumPy."""

import importlib as _importlib
import typing as _typing

from torchferry import _wiring
from torchferry._convert.allow_numpy import allow_numpy
from torchferry._convert.api import to_numpy, to_torch

if _typing.TYPE_CHECKING:
    from torchferry._build.collate import collate
    from torchferry._build.tensor import tensor
    from torchferry._call import numpy_function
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

# Loaded on first use, to keep the import short.
_LATE = {
    "collate": "torchferry._build.collate",
    "debug_callback": "torchferry._op.debug",
    "numpy_function": "torchferry._call",
    "numpy_op": "torchferry._op.api",
    "tensor": "torchferry._build.tensor",
}
_INTEGRATIONS = ("pytensor", "ray", "scipy", "testing")


def __getattr__(name: str) -> _typing.Any:
    if name in _INTEGRATIONS:
        return _importlib.import_module(f"torchferry.{name}")
    if name not in _LATE:
        raise AttributeError(f"module 'torchferry' has no attribute {name!r}")
    globals()[name] = getattr(_importlib.import_module(_LATE[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

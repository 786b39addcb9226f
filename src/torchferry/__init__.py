"""Correct, fast crossings between PyTorch and NumPy."""

import importlib as _importlib
import sys as _sys
import typing as _typing

from torchferry import _allow_numpy, _api, _numpy_function, _wiring
from torchferry._allow_numpy import allow_numpy
from torchferry._api import to_numpy, to_torch

if _typing.TYPE_CHECKING:
    from torchferry._build.collate import collate
    from torchferry._build.tensor import tensor
    from torchferry._numpy_function import numpy_function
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

# Pickles of release 0.1 name these modules, whose contents have moved.
for _old, _new in {
    "_call": _numpy_function,
    "_convert.allow_numpy": _allow_numpy,
    "_convert.api": _api,
}.items():
    _sys.modules[f"{__name__}.{_old}"] = _new

# Loaded on first use, to keep the import short.
_LATE = {
    "collate": "torchferry._build.collate",
    "debug_callback": "torchferry._op.debug",
    "numpy_function": "torchferry._numpy_function",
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

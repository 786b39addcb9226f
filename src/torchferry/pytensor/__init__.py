"""A PyTensor linker that runs graphs on PyTorch.

Importing this module registers the mode ``"TORCHFERRY"``.
"""

import importlib.util

from torchferry import _errors, _formats

if importlib.util.find_spec("pytensor") is None:
    raise _errors.missing_extra("pytensor")

from pytensor.compile.mode import predefined_modes

from torchferry.pytensor import _lowerings, stored  # noqa: F401
from torchferry.pytensor._core.registry import Kernel, register_lowering
from torchferry.pytensor._linker import TorchLinker, fallbacks, mode
from torchferry.pytensor._wrap.api import wrap_torch

__all__ = ["Kernel", "TorchLinker", "fallbacks", "mode", "register_lowering", "wrap_torch"]

predefined_modes.setdefault("TORCHFERRY", mode())

_formats.publish(__name__)

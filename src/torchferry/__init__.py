"""Correct, fast crossings between PyTorch and NumPy."""

from torchferry._convert.api import to_numpy, to_torch

__all__ = ["to_numpy", "to_torch"]

"""Tensor batches from Ray Data, and inference over it."""

import importlib.util

from torchferry import _formats
from torchferry._errors import missing_extra

if not all(importlib.util.find_spec(name) for name in ("ray", "pyarrow", "pandas")):
    raise missing_extra("ray")

from torchferry.ray import stored  # noqa: F401
from torchferry.ray._collate import Collate
from torchferry.ray._iterate import iter_torch_batches
from torchferry.ray._map import map_batches

__all__ = ["Collate", "iter_torch_batches", "map_batches"]

_formats.publish(__name__)

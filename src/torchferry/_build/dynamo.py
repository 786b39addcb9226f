"""Decides whether Dynamo follows a build, or the graph breaks around it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from torchferry._compat import dynamo as compat_dynamo
from torchferry._convert import compiled

_Result = TypeVar("_Result")

# Dynamo spends many Python frames on each of ours, so deeper data is built outside the graph.
_MAX_LEVELS = 12


def call(build: Callable[..., _Result], name: str, data: Any, *options: Any) -> _Result:
    """``build(data, *options)`` for the public function `name`, compiled or not."""
    if torch.compiler.is_dynamo_compiling():
        traced = compiled.arrays_as_tensors(data, _MAX_LEVELS)
        if not isinstance(traced, compiled.NoGraph):
            return build(traced, *options)
        compat_dynamo.break_graph(
            f"{name}: a graph can hold only numbers, tensors and plain arrays, in at most "
            f"{_MAX_LEVELS} levels of dicts, lists, tuples and dataclasses. "
            "Convert this input before the compiled code."
        )
    elif not compiled.is_watched():
        return build(data, *options)
    hidden: Callable[..., _Result] = torch.compiler.disable(build)
    return hidden(data, *options)

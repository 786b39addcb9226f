"""Late lookup of private torch names, so that a missing one breaks only its feature."""

import functools
import pkgutil
from typing import Any

import torch


@functools.cache
def private(name: str, feature: str) -> Any:
    """The object called `name`, such as ``"torch._C._is_tracing"``, imported if need be."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"torchferry needs {name} for {feature}, and torch {torch.__version__} does not "
            "have it. Upgrade torchferry, or install a torch that it supports."
        ) from error

"""The types that users have registered with torch. Without a registry, none are known."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch.utils.data import default_collate

from torchferry._compat.names import optional


class PytreeEntry(Protocol):
    def flatten_fn(self, x: Any, /) -> tuple[Sequence[object], object]: ...
    def unflatten_fn(self, children: Sequence[object], context: object, /) -> object: ...


PYTREES: dict[type, PytreeEntry] = optional("torch.utils._pytree:SUPPORTED_NODES", {})

COLLATE_FUNCTIONS = optional("torch.utils.data._utils.collate:default_collate_fn_map", {})


def collate_functions() -> list[tuple[type, Callable[[Sequence[object]], object]]]:
    """The types that users have registered with default_collate, each with its function."""
    return [
        (types, functools.partial(function, collate_fn_map=COLLATE_FUNCTIONS))
        for types, function in COLLATE_FUNCTIONS.items()
        if getattr(function, "__module__", None) != default_collate.__module__
    ]

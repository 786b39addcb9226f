from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

DTYPES: tuple[torch.dtype, ...]
"""The dtypes that `build` writes."""

def configure(
    *,
    probes: tuple[Callable[[], object], ...],
    forward_level: Callable[[], int],
    open_node: Callable[[Any], tuple[Any, Any, Any] | None],
    refusal: type[Exception],
    refuse_nesting: Callable[[Any, bool], NoReturn],
    shared: list[Any],
    shared_view: Callable[[torch.Tensor], Any],
    numpy_dtypes: Mapping[torch.dtype, np.dtype[Any]],
    promotion: bytes,
) -> None:
    """Give the core what it calls.

    If any of `probes` is true, a transform, a tracer or a mode is on, and the core declines.
    `shared_view` is asked about each tensor while the list `shared` is not empty.
    `promotion` is a square table of indices into DTYPES, with 255 for "none".
    """

def build(
    data: Any,
    dtype: object,
    pad: object,
    jagged: bool,
    empty: Callable[..., torch.Tensor] | None,
    real: torch.dtype | None,
    /,
) -> Any:
    """A CPU tensor from lists and tuples of numbers and arrays, or None if the core declines.

    It is NotImplemented if the core has not looked at `data`, because of a mode or an option.

    With `jagged`, the rows are joined end to end. `empty` stands in for torch.empty,
    and must give a contiguous CPU tensor. `real` stands in for the default dtype.
    """

def can_allocate(size: float, /) -> bool:
    """Whether this process could have `size` more bytes."""

def columns(samples: Sequence[Any], /) -> dict[str, list[Any]] | None:
    """Dicts with the same str keys as one dict of lists. None for any other samples."""

def map_leaves(fn: Callable[[Any], Any], tree: Any, /) -> Any:
    """Described in `torchferry._tree`."""

def run_loop(
    steps: int,
    calls: tuple[tuple[Callable[..., object], tuple[object, ...]], ...],
    loads: tuple[tuple[np.ndarray[Any, Any], np.ndarray[Any, Any], int], ...],
    stores: tuple[tuple[np.ndarray[Any, Any], np.ndarray[Any, Any], int], ...],
    valid: np.ndarray[Any, Any] | None,
    stop: np.ndarray[Any, Any] | None,
    /,
) -> int | None:
    """Make `calls` once a step. Returns the steps taken, or None once `valid` is false.

    A load or a store is ``(cell, rows, first)``. Step i copies ``rows[(first + i) % len(rows)]``
    to the cell before the calls, or the cell to that row after them. A true `stop` ends the loop.
    """

def to_numpy(x: Any, fallback: Callable[[Any], Any], /) -> Any:
    """`x` converted with default options, or NotImplemented if the core declines.

    `fallback` converts each leaf inside a structure that is not a plain tensor or array.
    """

def to_torch(x: Any, fallback: Callable[[Any], Any], /) -> Any:
    """As `to_numpy`, in the other direction."""

def untracked_views(tensors: tuple[Any, ...], /) -> list[np.ndarray[Any, Any]] | None:
    """Read-only arrays on plain CPU tensors that no autograd, transform or mode sees, else None."""

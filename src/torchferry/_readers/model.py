"""What a reader finds in an array-like, before anything is copied."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

# Elements in a block. Temporaries of this size stay in the cache, and torch handles them
# without its thread pool, which hangs in a forked process.
BLOCK = 30_000


class Block(NamedTuple):
    """The next elements, in C order. Where `missing` is true, `values` holds anything."""

    values: np.ndarray
    missing: np.ndarray | None = None


class Pieces(NamedTuple):
    """Numbers that no single array can view. They are joined, filled and cast in one pass.

    `reason` says why there is no view: "has missing values". `axes` permutes the joined array.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    reason: str
    blocks: Callable[[], Iterator[Block]]
    axes: tuple[int, ...] | None = None


class Fresh(NamedTuple):
    """An array that had to be made, so that nothing else refers to its memory."""

    array: np.ndarray
    reason: str


# An array is a view of the input. A list holds the rows of a ragged input.
Source: TypeAlias = "np.ndarray | Fresh | Pieces | list[Source]"

MISSING = "has missing values"


def spans(length: int, step: int = BLOCK) -> Iterator[slice]:
    """Slices of at most `step` elements that cover ``range(length)``."""
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def tiles(shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    """Indices that cut an array into views of at most BLOCK elements, in C order."""
    if math.prod(shape) <= BLOCK:
        yield (...,)
        return
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= BLOCK)
    step = BLOCK // math.prod(shape[axis + 1 :])
    for outer in itertools.product(*map(range, shape[:axis])):
        for span in spans(shape[axis], step):
            yield (*outer, span)


def absent(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Block:
    """A block in which every element is missing."""
    return Block(np.broadcast_to(np.zeros((), dtype), shape), np.broadcast_to(True, shape))


def null_row(dtype: np.dtype[Any]) -> Pieces:
    """A missing row among rows of several lengths. It becomes a row of one `fill_value`."""
    return Pieces((1,), dtype, MISSING, lambda: iter([absent((1,), dtype)]))


def blocks_of(source: "np.ndarray | Fresh | Pieces") -> Iterator[Block]:
    """The elements of a rectangular source."""
    if isinstance(source, Pieces):
        return source.blocks()
    return iter([Block(source.array if isinstance(source, Fresh) else source)])

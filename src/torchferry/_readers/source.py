"""The description that a reader gives of an array-like, before anything is copied.

Code that consumes a description does not know which library the data came from.
"""

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from torchferry import _memory
from torchferry._containers import Leaf
from torchferry._errors import Refusal
from torchferry._rules import promotion

# Elements in a block. Temporaries of this size stay in the cache, and torch handles them
# without its thread pool, which hangs in a forked process.
BLOCK = 30_000

MISSING = "has missing values"


class Block(NamedTuple):
    """The next elements, in C order. Where `missing` is true, `values` holds anything."""

    values: np.ndarray
    missing: np.ndarray | None = None


class Labels(NamedTuple):
    """What an array says about its numbers, and a tensor cannot. See `alignment`."""

    unit: object = None
    dims: tuple[Hashable, ...] | None = None
    # For each dimension, a pandas index or None.
    indexes: tuple[Any, ...] = ()
    # If the numbers are codes, this gives the value of each.
    categories: Callable[[], list[object]] | None = None


UNLABELLED = Labels()


@dataclasses.dataclass(slots=True)
class Dense(Leaf):
    """Elements that fill a shape. Some may be missing."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # Why the elements are not a view of the input, such as "lies in 3 chunks". Empty if they are.
    reason: str
    # All the elements, if one array holds them. With a `reason`, nothing else refers to it.
    # Without one it is the input's memory, and it is writable only if a write may reach that.
    array: np.ndarray | None = None
    # Otherwise this gives them, so that joining, filling and casting take one pass.
    read_blocks: Callable[[], Iterator[Block]] | None = None
    # False if there was no element to take a dtype from, as in a column of nulls.
    is_typed: bool = True
    # None for a part of an array, such as a row, whose labels are those of the whole.
    labels: Labels | None = None
    # False for objects of a type such as text, which they do not show if all are missing.
    may_hold_numbers: bool = True

    def blocks(self) -> Iterator[Block]:
        if self.read_blocks is not None:
            return self.read_blocks()
        assert self.array is not None
        return iter([Block(self.array)])

    def first_rounded(self, dtype: np.dtype[Any]) -> tuple[int, int] | None:
        """The flat position and the value of the first integer that `dtype` would round."""
        start = 0
        for values, missing in self.blocks() if self.dtype.kind in "iu" else ():
            present = values if missing is None else np.where(missing, 0, values)
            if (position := promotion.first_rounded(present, dtype)) is not None:
                return start + position, int(values.flat[position])
            start += values.size
        return None


def view(array: np.ndarray) -> Dense:
    """The description of memory that belongs to the input. Refuses a map that is gone."""
    _memory.check_source(array)
    return Dense(array.shape, array.dtype, "", array)


def fresh(array: np.ndarray, reason: str) -> Dense:
    """The description of an array that had to be made."""
    return Dense(array.shape, array.dtype, reason, array)


def in_blocks(
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    reason: str,
    blocks: Callable[[], Iterator[Block]],
    is_typed: bool = True,
) -> Dense:
    """The description of elements that no single array can view."""
    return Dense(shape, dtype, reason, None, blocks, is_typed)


@dataclasses.dataclass
class Ragged(Leaf):
    """Rows of numbers that differ in shape. A row that is None is missing."""

    dtype: np.dtype[Any]
    read_rows: Callable[[], "list[Dense | Ragged | None]"]
    # If the rows differ in length only: all of them end to end, and each length. That of a
    # missing row is -1. These spare a consumer an object for each row.
    flat: Dense | None = None
    lengths: np.ndarray | None = None
    is_typed: bool = True
    labels: Labels | None = None

    @functools.cached_property
    def rows(self) -> "list[Dense | Ragged | None]":
        return self.read_rows()

    def row_lengths(self) -> np.ndarray:
        """The length of each row, or -1 for a missing one."""
        if self.lengths is not None:
            return self.lengths
        return np.array([-1 if row is None else _length(row) for row in self.rows], np.int64)

    def filled_rows(self) -> "list[Dense | Ragged]":
        """The rows, with one missing element for each missing row."""
        one = in_blocks((1,), self.dtype, MISSING, lambda: iter([absent((1,), self.dtype)]))
        return [one if row is None else row for row in self.rows]


def _length(row: Dense | Ragged) -> int:
    return len(row.row_lengths()) if isinstance(row, Ragged) else (*row.shape, 1)[0]


def derived(source: Dense | Ragged, reason: str) -> Dense | Ragged:
    """`source`, which describes a temporary, as elements that are no view of the input."""
    if isinstance(source, Dense):
        return dataclasses.replace(source, reason=reason, array=None, read_blocks=source.blocks)
    return dataclasses.replace(
        source, read_rows=lambda: [row and derived(row, reason) for row in source.rows]
    )


def as_codes(source: Dense | Ragged, categories: Callable[[], list[object]]) -> Dense | Ragged:
    """`source`, which describes temporary codes for the values that `categories` gives."""
    codes = derived(source, "is categorical")
    return dataclasses.replace(codes, labels=Labels(categories=categories))


def gathered(blocks: Iterable[Block], shape: Sequence[int]) -> Block:
    """`blocks`, which fill `shape` and are not empty, as one block with a mask."""
    pairs = [(v.ravel(), np.zeros(v.size, bool) if m is None else m.ravel()) for v, m in blocks]
    return Block(*(np.concatenate(part).reshape(shape) for part in zip(*pairs, strict=True)))


def rearranged(source: Dense, move: Callable[[np.ndarray], np.ndarray], reason: str) -> Dense:
    """`source` with its elements where ``move(array)`` puts them."""
    if source.array is not None or 0 in source.shape:
        array = move(np.empty(source.shape, source.dtype) if source.array is None else source.array)
        is_view = source.array is not None and np.may_share_memory(array, source.array)
        reason = source.reason if is_view else reason
        return dataclasses.replace(source, shape=array.shape, reason=reason, array=array)
    block = Block(*map(move, gathered(source.blocks(), source.shape)))  # type: ignore[arg-type]
    return dataclasses.replace(source, shape=block.values.shape, read_blocks=lambda: iter([block]))


@dataclasses.dataclass(slots=True)
class Table(Leaf):
    """Named columns, each of which is yet to be read. None has been copied."""

    columns: dict[Hashable, object]
    # The structured array whose fields they are, if there is one.
    records: np.ndarray | None = None


@dataclasses.dataclass(slots=True)
class Sparse(Leaf):
    """A sparse array, in the form of scipy.sparse."""

    matrix: Any


@dataclasses.dataclass(slots=True)
class OnDevice(Leaf):
    """Memory of an accelerator, which only a tensor can view."""

    tensor: torch.Tensor
    # Why `tensor` is a copy of the input. Empty if it is a view.
    reason: str = ""


Source: TypeAlias = Dense | Ragged | Table | Sparse | OnDevice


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


def table(pairs: list[tuple[Hashable, Any]], records: np.ndarray | None = None) -> Table:
    """The description of named columns. Refuses a name that is repeated."""
    columns = dict(pairs)
    if len(columns) < len(pairs):
        ((name, count),) = Counter(name for name, _ in pairs).most_common(1)
        raise Refusal(ValueError, f"has {count} columns named {name!r}. Rename all but one.")
    return Table(columns, records)

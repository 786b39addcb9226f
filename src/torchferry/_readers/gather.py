"""The one copy of a conversion: joining, filling and casting together."""

import cmath
import math
from typing import Any

import numpy as np

from torchferry._errors import Refusal
from torchferry._readers.casting import cast_into
from torchferry._readers.model import BLOCK, Block, Pieces, tiles
from torchferry._rules import dtypes


def copy_array(array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """A copy of an array of numbers, with its axes in the same order in memory."""
    if array.size <= BLOCK and array.dtype == dtype:
        return array.copy("K")
    try:
        out = np.empty_like(array, dtype)
    except (MemoryError, ValueError):
        raise too_large(array.shape, dtype) from None
    if array.dtype != dtype:
        dtypes.check_cast(array, dtype)
    cast_into(out, array)
    return out


def join(pieces: Pieces, dtype: np.dtype[Any], fill_value: Any) -> np.ndarray:
    """One new array with the elements of `pieces`."""
    try:
        out = np.empty(pieces.shape, dtype)
    except (MemoryError, ValueError):
        raise too_large(pieces.shape, dtype) from None
    flat = out.reshape(-1)
    start = 0
    fill = None

    def place(position: int) -> Any:
        return np.unravel_index(start + position, pieces.shape)

    for block in pieces.blocks():
        for tile in tiles(block.values.shape) if block.missing is not None else [(...,)]:
            values, missing = _cut(block, tile, dtype)
            part = flat[start : start + values.size].reshape(values.shape)
            dtypes.check_cast(values, dtype, place)
            try:
                cast_into(part, values)
            except OverflowError:  # a Python integer beyond every float
                raise Refusal(OverflowError, f"has a number too large for {dtype}.") from None
            if missing is not None:
                if fill is None:
                    fill = _fill(pieces, dtype, fill_value)
                part.reshape(-1)[np.flatnonzero(missing)] = fill
            start += values.size
    if start != out.size:
        raise Refusal(RuntimeError, "changed its size while it was read.")
    return out if pieces.axes is None else out.transpose(pieces.axes)


def too_large(shape: tuple[int, ...], dtype: Any) -> Refusal:
    """The refusal of an output that cannot be allocated."""
    gibibytes = math.prod(shape) * dtype.itemsize / 2**30
    return Refusal(
        MemoryError,
        f"has shape {tuple(shape)}, and the {gibibytes:.3g} GiB for a copy of it cannot be "
        "allocated. Convert a part of it at a time.",
    )


def _cut(block: Block, tile: tuple[Any, ...], dtype: np.dtype[Any]) -> Block:
    values = block.values[tile]
    if block.missing is None or not (missing := block.missing[tile]).any():
        return Block(values)
    if dtypes.limits_of_cast(values.dtype, dtype) is not None:
        # What lies under a mask is no value, and must not fail the range check.
        values = np.where(missing, np.zeros((), values.dtype), values)
    return Block(values, missing)


def _fill(pieces: Pieces, dtype: np.dtype[Any], fill_value: Any) -> np.ndarray:
    if fill_value is None:
        raise _missing(pieces, dtype)
    fill = np.empty((), dtype)
    kind = dtypes.number_kind(dtype)
    try:
        if kind in ("b", "i", ""):
            fill[...] = np.array(int(fill_value) if kind else fill_value).astype(dtype)
            fits = not kind or fill.item() == fill_value
        else:
            cast_into(fill, np.array((complex if kind == "c" else float)(fill_value)))
            fits = _is_rounding_of(complex(fill.item()), complex(fill_value))
    except (TypeError, ValueError, OverflowError):
        fits = False
    if not fits:
        raise Refusal(
            ValueError,
            f"has missing values, and {dtype.name} cannot hold fill_value={fill_value!r}. "
            'Pass another fill_value=, or a dtype= that holds it, such as dtype="float64".',
        )
    return fill


def _is_rounding_of(kept: complex, given: complex) -> bool:
    """Whether `kept` is `given` but for rounding, which is an eighth at most in float8."""
    if cmath.isnan(given):
        return cmath.isnan(kept)
    return cmath.isclose(kept, given, rel_tol=1 / 8)


def _missing(pieces: Pieces, dtype: np.dtype[Any]) -> Refusal:
    count = start = 0
    first: tuple[int, ...] = ()
    for values, missing in pieces.blocks():
        if missing is not None and (found := int(np.count_nonzero(missing))):
            if not count:
                position = start + int(missing.argmax())
                first = tuple(map(int, np.unravel_index(position, pieces.shape)))
            count += found
        start += values.size
    example = 'float("nan")' if dtypes.number_kind(dtype) in ("f", "c") else "0"
    return Missing(count, first, example)


class Missing(Refusal):
    """Missing values with no `fill_value` to stand in for them."""

    def __init__(self, count: int, first: tuple[int, ...], example: str) -> None:
        self.found = f"has {count} missing value{'s' * (count != 1)}"
        if first:
            where = f"row {first[0]}" if len(first) == 1 else f"index {first}"
            self.found += f" (first at {where})"
        super().__init__(
            ValueError,
            f"{self.found}, and a tensor cannot hold them. "
            f"Pass fill_value=, for example fill_value={example}.",
        )

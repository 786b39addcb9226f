"""One description of a column that comes in pieces, such as blocks, chunks or batches.

The pieces may differ in dtype, in the shape of their rows and in their fields. No numbers are
copied here.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any, TypeAlias

import numpy as np

from torchferry import _readers
from torchferry._errors import Refusal, each
from torchferry._readers import rows
from torchferry._readers.alignment import Alignment
from torchferry._readers.source import MISSING, Block, Dense, Ragged, Table, absent, in_blocks
from torchferry._rules import dtypes, promotion
from torchferry._rules.options import Options

Numbers: TypeAlias = Dense | Ragged
Fields: TypeAlias = dict[Hashable, list[Any]]

_IN_PIECES = "lies in several blocks"
_FLOAT = np.dtype(float)


def join(pieces: Sequence[Any], options: Options) -> Numbers | Fields | np.ndarray:
    """The rows of `pieces` in order.

    Numbers come as a description, which is Ragged only if `options` has a pad value. Structs come
    as the pieces of each field, and anything else as a new array.
    """
    sources = [_readers.read(piece, options) for piece in pieces]
    # With a fill value, objects that are all None count as numbers. Missing text must not.
    lenient = options._replace(fill_value=0, nan_is_missing=False)
    strict = lenient._replace(fill_value=None)
    found = [
        _numbers(source, lenient if _holds_objects(piece) else strict)
        for piece, source in zip(pieces, sources, strict=True)
    ]
    numbers = [source for source in found if source is not None]
    if len(numbers) == len(pieces):
        return _join_numbers(numbers, options)
    kinds = {_kind(source, number) for source, number in zip(sources, found, strict=True)} - {""}
    if kinds == {"structs"}:
        columns = [source.columns if isinstance(source, Table) else {} for source in sources]
        return fields(columns, [_count(source) for source in sources])
    if len(kinds) > 1 and not any(_holds_objects(piece) for piece in pieces):
        listed = " in one block and ".join(sorted(kinds))
        raise Refusal(TypeError, f"holds {listed} in another. Give the column one type.")
    return _join_others(pieces, sources, found)


def fields(tables: Sequence[dict[Any, Any]], lengths: Sequence[int]) -> Fields:
    """The pieces of each column of `tables`. Where a table lacks one, its rows are missing."""
    names = {name: None for table in tables for name in table}
    pairs = list(zip(tables, lengths, strict=True))
    return {
        name: [table[name] if name in table else _nothing(length) for table, length in pairs]
        for name in names
    }


def _nothing(length: int) -> Dense:
    return in_blocks((length,), _FLOAT, MISSING, lambda: iter([absent((length,), _FLOAT)]), False)


def _count(source: Any) -> int:
    """The number of rows of a description, or of a column that is yet to be read."""
    if isinstance(source, Table):
        return next(map(_count, source.columns.values()), 0)
    if isinstance(source, Ragged):
        return len(source.row_lengths())
    return source.shape[0] if isinstance(source, Dense) else len(source)


def _numbers(source: object, options: Options) -> Numbers | None:
    """`source` as numbers that a tensor can hold, if it is that."""
    found = _readers.numbers(source, options) if isinstance(source, (Dense, Ragged)) else None
    if found is None or dtypes.native(options.array_dtype(found.dtype)) not in dtypes.TO_TORCH:
        return None
    return found


def _kind(source: object, number: Numbers | None) -> str:
    if number is not None:
        return "numbers" if number.is_typed else ""
    return "structs" if isinstance(source, Table) else "other values"


def _holds_objects(piece: object) -> bool:
    return isinstance(piece, np.ndarray) and piece.dtype.kind == "O"


def _join_others(
    pieces: Sequence[Any], sources: Sequence[object], found: Sequence[Numbers | None]
) -> np.ndarray:
    arrays = [
        source.array if number is None and isinstance(source, Dense) else None
        for source, number in zip(sources, found, strict=True)
    ]
    known = [array for array in arrays if array is not None]
    if len({array.shape[1:] for array in known}) > 1:
        raise Refusal(ValueError, "has rows of several shapes, and only numbers can be padded.")
    # None is NaT among dates, and needs objects anywhere else.
    dtype = known[0].dtype if known and known[0].dtype.kind in "mM" else object
    return np.concatenate(
        [
            np.fromiter(rows.values(piece), dtype) if array is None else array
            for piece, array in zip(pieces, arrays, strict=True)
        ]
    )


def _join_numbers(sources: list[Numbers], options: Options) -> Numbers:
    if len(sources) > 1:
        sources = each(partial(_aligned, Alignment()), count(), sources)
    # An empty piece has no say, unless it is all there is.
    sources = [source for source in sources if _count(source)] or sources[:1]
    if len(sources) == 1 and sources[0].is_typed:
        joined = sources[0]
    else:
        typed = [source for source in sources if source.is_typed]
        typed = [source for source in typed if _has_elements(source)] or typed
        joined = _end_to_end(sources, _common_dtype(typed, options), bool(typed), options)
    return joined if options.takes_ragged() else rectangular(joined, options)


def _has_elements(source: Numbers) -> bool:
    if isinstance(source, Dense):
        return 0 not in source.shape
    return bool((source.row_lengths() > 0).any())


def _aligned(alignment: Alignment, source: Numbers) -> Numbers:
    """`source` held to the unit and labels of the pieces before it, but not to their row labels."""
    labels = source.labels
    if labels is not None and labels.indexes:
        labels = labels._replace(indexes=(None, *labels.indexes[1:]))
        source = dataclasses.replace(source, labels=labels)
    return alignment.aligned(source)


def _common_dtype(sources: list[Numbers], options: Options) -> np.dtype[Any]:
    if not sources:
        return _FLOAT
    dtype = promotion.common_column_dtype(source.dtype for source in sources)
    for source in sources if options.dtype is None else ():
        if source.dtype != dtype and _would_round(source, dtype):
            raise Refusal(
                ValueError,
                f"holds floats in one block and, in another, integers that {dtype} would round. "
                f"Give the column one type{', or pass dtypes=' * ('dtypes' in options.keywords)}.",
            )
    return dtype


def _would_round(source: Numbers, dtype: np.dtype[Any]) -> bool:
    if isinstance(source, Dense):
        return source.first_rounded(dtype) is not None
    parts = source.rows if source.flat is None else [source.flat]
    return any(_would_round(part, dtype) for part in parts if part is not None)


def _end_to_end(
    sources: Sequence[Numbers], dtype: np.dtype[Any], is_typed: bool, options: Options
) -> Numbers:
    shapes = [source.shape[1:] if isinstance(source, Dense) else None for source in sources]
    if len(set(shapes)) == 1 and shapes[0] is not None:
        shape = (sum(map(_count, sources)), *shapes[0])
        return _filling(shape, dtype, [s for s in sources if isinstance(s, Dense)], is_typed)
    ragged = [_as_ragged(source, options) for source in sources]
    flats = [part.flat for part in ragged if part.flat is None or part.flat.shape[0]]
    known = [flat for flat in flats if flat is not None]
    flat = None
    if len(known) == len(flats) and len({part.shape[1:] for part in known}) == 1:
        flat = _filling((sum(map(_count, known)), *known[0].shape[1:]), dtype, known, is_typed)
    lengths = np.concatenate([part.row_lengths() for part in ragged])
    return Ragged(
        dtype, lambda: [row for part in ragged for row in part.rows], flat, lengths, is_typed
    )


def _filling(
    shape: tuple[int, ...], dtype: np.dtype[Any], parts: Sequence[Dense], is_typed: bool
) -> Dense:
    """The elements of `parts`, one after another, in `shape`."""

    def blocks() -> Iterator[Block]:
        for part in parts:
            yield from part.blocks()

    return in_blocks(shape, dtype, _IN_PIECES, blocks, is_typed)


def _as_ragged(source: Numbers, options: Options) -> Ragged:
    if isinstance(source, Ragged):
        return source
    length, *inner = source.shape
    # A piece with only missing rows does not know their shape.
    if (not options.takes_ragged() or not inner) and _is_all_missing(source):
        none = _filling((0,), source.dtype, [], False)
        return Ragged(source.dtype, lambda: [None] * length, none, np.full(length, -1, np.int64))
    if not inner:
        raise Refusal(
            ValueError,
            "holds single numbers in one block and rows of them in another. "
            "Give the column one type.",
        )
    flat = _filling((length * inner[0], *inner[1:]), source.dtype, [source], source.is_typed)
    return Ragged(
        source.dtype, lambda: rows.describe(source), flat, np.full(length, inner[0], np.int64)
    )


def _is_all_missing(source: Dense) -> bool:
    marks = (block.missing is not None and block.missing.all() for block in source.blocks())
    return math.prod(source.shape) > 0 and all(marks)


def rectangular(source: Numbers, options: Options) -> Dense:
    """`source` as rows of one shape. A missing row takes the shape of the others."""
    if isinstance(source, Dense):
        return source
    options.allow_copy("has rows that are stored one by one")
    found = each(lambda row: row and rectangular(row, options), count(), source.rows)
    shape = next((row.shape for row in found if row is not None), (1,))
    for index, row in enumerate(found):
        if row is not None and row.shape != shape:
            problem = f"has shape {row.shape}, but the rows before it have shape {shape}."
            raise Refusal(ValueError, f"{problem} {options.ragged_advice()}").inside(index)
    if None in found and 0 in shape:  # no element could show that the row is missing
        problem = "is missing, and the other rows are empty."
        raise Refusal(ValueError, f"{problem} {options.ragged_advice()}").inside(found.index(None))
    blank = in_blocks(shape, source.dtype, MISSING, lambda: iter([absent(shape, source.dtype)]))
    parts = [row or blank for row in found]
    return _filling((len(parts), *shape), source.dtype, parts, source.is_typed)

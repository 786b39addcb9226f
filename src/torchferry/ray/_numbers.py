"""One tensor from the pieces of a column of numbers."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from torchferry import _readers
from torchferry._build import nested
from torchferry._build.eager import EAGER
from torchferry._convert import arrays, write
from torchferry._errors import Refusal
from torchferry._readers import arrow
from torchferry._readers.source import MISSING, Block, Dense, Ragged, absent, in_blocks, view
from torchferry._rules import dtypes as _dtypes
from torchferry._rules.options import Options as ConvertOptions
from torchferry.ray._blocks import Piece, is_untyped
from torchferry.ray._options import Options

_CPU = torch.device("cpu")
_SPLIT = "lies in several blocks"


def to_tensor(pieces: list[Piece], options: Options) -> torch.Tensor | None:
    """The rows of `pieces` in order, or None if some are objects other than numbers."""
    missing = _find_missing(pieces)
    present = pieces if missing is None else [_drop_missing(piece) for piece in pieces]
    # An empty piece has no say in the shape, unless it is all there is.
    present = [piece for piece in present if len(piece)] or present[:1]
    found = [_read(piece) for piece in present]
    if any(source is None for source in found):
        return None
    dtype = _choose_dtype(present, found, options)
    if dtype not in _dtypes.TO_TORCH:
        return None
    copy = None if options.moves else options.copy
    convert = ConvertOptions(
        "to_torch", ("pad", "fill_value"), copy=copy, fill_value=options.fill_value
    )
    result: torch.Tensor = _join(found, dtype, convert, options.pad)
    if missing is not None:
        result = _insert_missing(result, missing, convert)
    if options.pin_memory:
        result = result.pin_memory()
    return result if options.device is None else result.to(options.device)


def _find_missing(pieces: list[Piece]) -> NDArray[np.bool_] | None:
    """Which rows are missing, or None if all are there."""
    if not any(p.null_count if isinstance(p, pa.Array) else p.dtype == object for p in pieces):
        return None
    missing = np.concatenate([_missing_rows(piece) for piece in pieces])
    return missing if missing.any() else None


def _missing_rows(piece: Piece) -> NDArray[np.bool_]:
    if isinstance(piece, pa.Array):
        return np.asarray(piece.is_null())
    return np.array([row is None for row in piece], bool)


def _drop_missing(piece: Piece) -> Piece:
    if isinstance(piece, pa.Array):
        return piece.drop_null() if piece.null_count else piece
    return piece[~_missing_rows(piece)]


def _read(piece: Piece) -> Any:
    return (
        arrow.read_column(piece)
        if isinstance(piece, pa.Array)
        else _readers.numbers(view(piece), ConvertOptions(""))
    )


def _choose_dtype(pieces: list[Piece], found: list[Any], options: Options) -> np.dtype[Any]:
    """The dtype asked for, or else one that holds the elements of all pieces."""
    if options.dtype is not None:
        return _dtypes.TO_NUMPY[options.dtype]
    dtypes = {
        source.dtype
        for piece, source in zip(pieces, found, strict=True)
        if not (isinstance(piece, pa.Array) and is_untyped(piece.type))
    }
    if not dtypes:
        filler = options.pad if options.fill_value is None else options.fill_value
        return np.asarray(0.0 if filler is None else filler).dtype
    dtype = np.result_type(*dtypes)
    if len(dtypes) > 1 and dtype.kind in "fc":
        _check_exact(found, dtype)
    return dtype


def _leaves(source: Dense | Ragged) -> Iterator[Dense]:
    if isinstance(source, Dense):
        yield source
    else:
        for row in source.filled_rows():
            yield from _leaves(row)


def _check_exact(found: list[Any], dtype: np.dtype[Any]) -> None:
    for leaf in itertools.chain.from_iterable(map(_leaves, found)):
        if leaf.first_rounded(dtype) is not None:
            raise Refusal(
                ValueError,
                f"holds floats in one block and, in another, integers that {dtype} may round. "
                "Give the column one type, or pass dtypes=.",
            )


def _join(found: list[Any], dtype: np.dtype[Any], convert: ConvertOptions, pad: Any) -> Any:
    is_ragged = any(isinstance(source, Ragged) for source in found)
    if is_ragged or len({source.shape[1:] for source in found}) > 1:
        convert.allow_copy("has rows that are stored one by one")
        rows = [row for source in found for row in _dense(source, dtype, convert)]
        options = convert._replace(dtype=_dtypes.TO_TORCH[dtype], device=_CPU, pad=pad)
        return nested.build(rows, options, EAGER)
    if len(found) == 1:
        return arrays.as_tensor(found[0], dtype, convert)
    shape = (sum(source.shape[0] for source in found), *found[0].shape[1:])
    if all(source.array is not None and source.dtype == dtype for source in found):
        convert.allow_copy(_SPLIT)
        parts = [source.array for source in found]
        # Arrow's allocator reuses large buffers, where malloc faults in new pages each time.
        memory = pa.allocate_buffer(sum(part.nbytes for part in parts))
        return _dtypes.view_as_tensor(np.concatenate(parts, out=np.ndarray(shape, dtype, memory)))

    def blocks() -> Iterator[Block]:
        for source in found:
            yield from source.blocks()

    return arrays.as_tensor(in_blocks(shape, dtype, _SPLIT, blocks), dtype, convert)


def _dense(source: Dense | Ragged, dtype: np.dtype[Any], convert: ConvertOptions) -> Any:
    if isinstance(source, Ragged):
        return [_dense(row, dtype, convert) for row in source.filled_rows()]
    return write.dense(source, dtype, convert) if source.array is None else source.array


def _insert_missing(
    present: torch.Tensor, missing: NDArray[np.bool_], convert: ConvertOptions
) -> torch.Tensor:
    """The `present` rows in their places, with a whole row of `fill_value` at each missing one."""
    convert.allow_copy(MISSING)
    rows = _dtypes.view_as_array(present)
    marks = Block(absent(missing.shape, rows.dtype).values, missing)
    column = in_blocks(missing.shape, rows.dtype, MISSING, lambda: iter([marks]))
    fill = write.dense(column, rows.dtype, convert)[missing.argmax()]
    full = np.empty((len(missing), *rows.shape[1:]), rows.dtype)
    full[missing] = fill
    full[~missing] = rows
    return _dtypes.view_as_tensor(full)

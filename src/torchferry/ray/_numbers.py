"""One tensor from the pieces of a column of numbers."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from torchferry import _readers
from torchferry._build import general as build
from torchferry._build.options import Options as BuildOptions
from torchferry._convert import arrays
from torchferry._convert.options import Options as ConvertOptions
from torchferry._errors import Refusal
from torchferry._readers import arrow, gather
from torchferry._readers.model import MISSING, Block, Pieces, absent, blocks_of
from torchferry._rules import dtypes as _dtypes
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
    convert = ConvertOptions("to_torch", dtype, copy, options.fill_value)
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
    return arrow.read(piece) if isinstance(piece, pa.Array) else _readers.numbers_in(piece, None)


def _choose_dtype(pieces: list[Piece], found: list[Any], options: Options) -> np.dtype[Any]:
    """The dtype asked for, or else one that holds the elements of all pieces."""
    if options.dtype is not None:
        return _dtypes.TO_NUMPY[options.dtype]
    dtypes = {
        _dtype_of(piece, source)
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


def _dtype_of(piece: Piece, source: Any) -> Any:
    leaf = next(_leaves(source), None)
    # A list of no rows comes only from tensors of variable shape.
    return np.dtype(piece.type.value_type.to_pandas_dtype()) if leaf is None else leaf.dtype


def _leaves(source: Any) -> Iterator[Any]:
    if isinstance(source, list):
        for row in source:
            yield from _leaves(row)
    else:
        yield source


def _check_exact(found: list[Any], dtype: np.dtype[Any]) -> None:
    integers = (leaf for leaf in _leaves(found) if leaf.dtype.kind in "iu")
    for values, _ in itertools.chain.from_iterable(map(blocks_of, integers)):
        if values.size and max(-int(values.min()), int(values.max())) > 2**53:
            raise Refusal(
                ValueError,
                f"holds floats in one block and, in another, integers that {dtype} may round. "
                "Give the column one type, or pass dtypes=.",
            )


def _join(found: list[Any], dtype: np.dtype[Any], convert: ConvertOptions, pad: Any) -> Any:
    is_ragged = any(isinstance(source, list) for source in found)
    if is_ragged or len({source.shape[1:] for source in found}) > 1:
        convert.allow_copy("has rows that are stored one by one")
        rows = [row for source in found for row in _dense(source, dtype, convert.fill_value)]
        return build.build(rows, BuildOptions(_dtypes.TO_TORCH[dtype], _CPU, pad))
    if len(found) == 1:
        return arrays.source_to_torch(found[0], convert)
    shape = (sum(source.shape[0] for source in found), *found[0].shape[1:])
    if all(type(source) is np.ndarray and source.dtype == dtype for source in found):
        convert.allow_copy(_SPLIT)
        # Arrow's allocator reuses large buffers, where malloc faults in new pages each time.
        memory = pa.allocate_buffer(sum(source.nbytes for source in found))
        return _dtypes.view_as_tensor(np.concatenate(found, out=np.ndarray(shape, dtype, memory)))

    def blocks() -> Iterator[Block]:
        for source in found:
            is_permuted = getattr(source, "axes", None) is not None
            yield from blocks_of(
                _dense(source, dtype, convert.fill_value) if is_permuted else source
            )

    return arrays.source_to_torch(Pieces(shape, dtype, _SPLIT, blocks), convert)


def _dense(source: Any, dtype: np.dtype[Any], fill_value: Any) -> Any:
    if isinstance(source, list):
        return [r if type(r) is np.ndarray else _dense(r, dtype, fill_value) for r in source]
    return gather.join(source, dtype, fill_value) if isinstance(source, Pieces) else source


def _insert_missing(
    present: torch.Tensor, missing: NDArray[np.bool_], convert: ConvertOptions
) -> torch.Tensor:
    """The `present` rows in their places, with a whole row of `fill_value` at each missing one."""
    convert.allow_copy(MISSING)
    rows = _dtypes.view_as_array(present)
    marks = Block(absent(missing.shape, rows.dtype).values, missing)
    column = Pieces(missing.shape, rows.dtype, MISSING, lambda: iter([marks]))
    fill = gather.join(column, rows.dtype, convert.fill_value)[missing.argmax()]
    full = np.empty((len(missing), *rows.shape[1:]), rows.dtype)
    full[missing] = fill
    full[~missing] = rows
    return _dtypes.view_as_tensor(full)

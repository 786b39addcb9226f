"""Which kind of result a column gets: a tensor, a dict of columns or a NumPy array."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from ray.data.extensions import ArrowPythonObjectType

from torchferry._errors import Refusal
from torchferry._readers import arrow
from torchferry.ray import _blocks, _numbers
from torchferry.ray._blocks import Piece
from torchferry.ray._options import Options


def convert(name: str, pieces: list[Piece], options: Options) -> Any:
    """The column `name` of a batch, from its part in each block."""
    try:
        return _convert(pieces, options)
    except Refusal as refusal:
        refusal.inside(name)
        raise


def all_names(tables: list[dict[str, Piece]]) -> dict[str, Any]:
    """The names that any of `tables` has, in order, as the keys of a dict."""
    return {name: None for table in tables for name in table}


def _convert(pieces: list[Piece], options: Options) -> Any:
    pieces = [_as_objects(piece, options) for piece in pieces]
    kinds = {_kind(piece) for piece in pieces} - {"nothing"}
    if kinds <= {"numbers", "objects"}:
        tensor = _numbers.to_tensor(pieces, options)
        if tensor is not None:
            return tensor
    if kinds == {"structs"}:
        return _convert_structs(pieces, options)
    if options.named:
        raise Refusal(TypeError, "does not hold numbers, so it has no dtype. Drop it from dtypes=.")
    if len(kinds) > 1 and "objects" not in kinds:
        found = " in one block and ".join(sorted(kinds))
        raise Refusal(TypeError, f"holds {found} in another. Give the column one type.")
    return _to_array(pieces)


def _as_objects(piece: Piece, options: Options) -> Piece:
    """`piece` as an object array, if it may hold numbers that Arrow has no type for."""
    if isinstance(piece, pa.Array) and (
        isinstance(piece.type, ArrowPythonObjectType)  # complex or bfloat16, for example
        or (options.dtype is not None and pa.types.is_decimal(piece.type))
    ):
        return np.fromiter(piece.to_pylist(), object, len(piece))
    return piece


def _kind(piece: Piece) -> str:
    if isinstance(piece, np.ndarray):
        return "objects" if piece.dtype.kind == "O" else "numbers"
    if isinstance(piece.type, pa.StructType):
        return "structs"
    if _blocks.is_untyped(piece.type):
        return "nothing"
    return "numbers" if _blocks.holds_numbers(piece.type) else "other values"


def _convert_structs(pieces: list[pa.Array], options: Options) -> dict[str, Any]:
    tables = [dict(zip(piece.type.names, piece.flatten(), strict=True)) for piece in pieces]
    names = all_names(tables)
    options.check_names(names)
    return {
        name: convert(
            name,
            [t.get(name, pa.nulls(len(piece))) for t, piece in zip(tables, pieces, strict=True)],
            options.for_column(name),
        )
        for name in names
    }


def _to_array(pieces: list[Piece]) -> NDArray[Any]:
    """A fresh NumPy array of a column that has no tensor form."""
    known = next((piece.type for piece in pieces if _kind(piece) == "other values"), None)
    return np.concatenate([_read_other(piece, known) for piece in pieces])


def _read_other(piece: Piece, known: pa.DataType | None) -> Any:
    if isinstance(piece, np.ndarray):
        return piece
    piece = _blocks.with_type(piece, known)
    if _kind(piece) != "other values":  # beside objects of any kind
        return np.fromiter(piece.to_pylist(), object, len(piece))
    return arrow.read_column(piece).array  # type: ignore[union-attr]

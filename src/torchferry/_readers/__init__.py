"""Readers, one for each library or protocol. Each turns an array-like into a `source.Source`.

A reader copies nothing if it can help it. The one copy is made by `_convert.write`, once the
dtype and the fill value are known.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch

from torchferry._errors import a_type
from torchferry._readers import labels, ndarrays, objects
from torchferry._readers.libraries import (
    arrow,
    astropy,
    awkward,
    groups,
    hdf5,
    hugging_face,
    images,
    netcdf,
    pandas,
    polars,
    sparse,
)
from torchferry._readers.protocols import interfaces, wrappers
from torchferry._readers.source import (
    MISSING,
    Block,
    Dense,
    Ragged,
    Source,
    tiles,
)
from torchferry._rules import dtypes
from torchferry._rules.options import Options


class Reader(Protocol):
    """What the module of a reader defines."""

    def owns(self, cls: type, /) -> bool: ...
    def read(self, x: Any, options: Options, /) -> Source | None: ...


# The first that owns a class reads it. The last owns every class, and may find nothing to read.
_READERS: tuple[Reader, ...] = (
    astropy,
    ndarrays,
    pandas,
    polars,
    awkward,
    groups,
    hdf5,
    netcdf,
    hugging_face,
    images,
    sparse,
    arrow,
    interfaces,
)


@functools.lru_cache(maxsize=512)
def _reader_of(cls: type) -> Reader | None:
    if issubclass(cls, (str, bytes, type, torch.Tensor)):
        return None
    return next(reader for reader in _READERS if reader.owns(cls))


def read(x: object, options: Options) -> Source | None:
    """The description of `x`, or None if `x` is a tensor or holds no array.

    Call it once for each object, since a stream can be read only once. A description is its
    own description.
    """
    if isinstance(x, Source):
        return x
    reader = _reader_of(type(x))  # type: ignore[arg-type]
    if reader is None:
        return None
    inside = _read_inside(x, options) if reader is arrow or reader is interfaces else None
    source = inside or reader.read(x, options)
    if isinstance(source, (Dense, Ragged)):
        own, known = labels.of(x), source.labels
        if known is not None:
            unit = known.unit if own.unit is None else own.unit
            own = (own if known.dims is None else known)._replace(unit=unit)
            own = own._replace(categories=known.categories)
        source.labels = own
    return source


def _read_inside(x: Any, options: Options) -> Source | None:
    """The description of the array that `x` wraps, if it is a wrapper that can be opened."""
    if (inner := wrappers.inner(x)) is not None:
        return read(inner, options)
    if not wrappers.is_lazy(x):
        return None
    holder = [x.compute()]
    is_private = interfaces.is_sole_owner(holder)
    source = read(holder[0], options)
    if not isinstance(source, Dense) or source.reason or source.array is None:
        return source
    # It may be memory that the graph holds, such as a persisted chunk.
    array = source.array if is_private else source.array.copy()
    return dataclasses.replace(source, array=array, reason=f"is {a_type(x)}, which is computed")


def numbers(source: Dense | Ragged, options: Options) -> Dense | Ragged | None:
    """`source` as numbers, seen through any Python objects, or None if it holds anything else.

    The dtype is object for numbers that no other dtype holds exactly, such as decimals.
    """
    found: Dense | Ragged | None = source
    if isinstance(source, Dense) and source.array is not None:
        if source.dtype.kind == "O" and source.may_hold_numbers:
            found = objects.read(source.array, options)
        elif not dtypes.number_kind(source.dtype):
            return None
    # Objects that are all None could as well be missing text.
    if found is None or (
        not found.is_typed and found.dtype.kind == "O" and options.fill_value is None
    ):
        return None
    if options.nan_is_missing:
        found = _without_nan(found)
    stand_in = options.pad if options.fill_value is None else options.fill_value
    if found.is_typed or not isinstance(stand_in, (int, float, complex)):
        return found
    return dataclasses.replace(found, dtype=np.asarray(stand_in).dtype)


def _without_nan(source: Dense | Ragged) -> Dense | Ragged:
    """`source` with each NaN marked as missing."""
    if dtypes.number_kind(source.dtype) in ("b", "i"):
        return source
    if isinstance(source, Ragged):
        return dataclasses.replace(
            source,
            read_rows=lambda: [row and _without_nan(row) for row in source.rows],
            flat=source.flat and _dense_without_nan(source.flat),
        )
    return _dense_without_nan(source)


def _dense_without_nan(source: Dense) -> Dense:
    def blocks() -> Iterator[Block]:
        for values, missing in source.blocks():
            for tile in tiles(values.shape):
                is_nan = np.asarray(values[tile] != values[tile], bool)
                yield Block(values[tile], is_nan if missing is None else is_nan | missing[tile])

    if source.array is not None and not any(np.any(block.missing) for block in blocks()):
        return source
    return dataclasses.replace(
        source, reason=source.reason or MISSING, array=None, read_blocks=blocks
    )

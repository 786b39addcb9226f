"""Readers of everything that holds an array and is not a tensor, one module for each family.

A reader copies nothing if it can help it. It describes what it found as a `model.Source`,
and `gather` makes the one copy, once the dtype and the fill value are known.
"""

import functools
import sys
from collections import Counter
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch

from torchferry._errors import Refusal
from torchferry._readers import (
    arrow,
    gather,
    images,
    ndarrays,
    objects,
    pandas,
    polars,
    protocols,
    sparse,
)
from torchferry._readers.model import Fresh, Pieces, Source
from torchferry._rules import dtypes

_TABULAR = (ndarrays, pandas, polars, arrow)


@functools.lru_cache(maxsize=512)
def _family(cls: type) -> ModuleType | None:
    """The reader of instances of `cls`. That of `protocols` may yet find nothing to read."""
    if issubclass(cls, (str, bytes, type, torch.Tensor)):
        return None
    if issubclass(cls, (np.ndarray, np.generic)):
        return ndarrays
    if issubclass(cls, getattr(sys.modules.get("pyarrow"), "Scalar", ())):
        return None
    for family in (pandas, polars, images, sparse):
        if family.owns(cls):
            return family
    if hasattr(cls, "__arrow_c_array__") or hasattr(cls, "__arrow_c_stream__"):
        return arrow
    return protocols


def family_of(x: Any) -> ModuleType | None:
    """The module that reads `x`, or None if `x` is a tensor or holds no array."""
    family = _family(type(x))  # type: ignore[arg-type]
    if family is arrow and _is_numpy_at_heart(x):
        return protocols
    return None if family is protocols and not protocols.offers(x) else family


def _is_numpy_at_heart(x: Any) -> bool:
    # A NumPy dtype has no nulls to lose, and xarray's Arrow form is a table of another shape.
    return hasattr(type(x), "__array__") and isinstance(getattr(x, "dtype", None), np.dtype)


def is_array_like(x: Any) -> bool:
    """Whether `x` is an array, a table or a NumPy scalar of any library but torch."""
    return family_of(x) is not None


def table_columns(x: Any) -> dict[Any, Any] | None:
    """The columns of a table, none of them copied, or None if `x` is not a table."""
    family = family_of(x)
    if family is arrow:
        return columns_of(arrow, arrow.load(x))
    return None if family is None else columns_of(family, x)


def columns_of(family: ModuleType, x: Any) -> dict[Any, Any] | None:
    """The columns of `x`, which `family` reads, or None if it is not a table."""
    pairs = family.columns(x) if family in _TABULAR else None
    if pairs is None:
        return None
    if family is arrow:
        pairs = [(k, v if (view := arrow.plain_view(v)) is None else view) for k, v in pairs]
    columns = dict(pairs)
    if len(columns) < len(pairs):
        ((name, count),) = Counter(name for name, _ in pairs).most_common(1)
        raise Refusal(ValueError, f"has {count} columns named {name!r}. Rename all but one.")
    return columns


def numbers_in(source: Source, fill_value: Any) -> "Source | None":
    """`source`, seen through any Python objects, or None if it holds more than numbers."""
    if isinstance(source, (Pieces, list)):
        return source
    array = source.array if isinstance(source, Fresh) else source
    if array.dtype.kind != "O":
        return source if dtypes.number_kind(array.dtype) else None
    found = objects.read(array)
    if isinstance(found, Pieces) and objects.is_all_missing(found):
        return None if fill_value is None else found._replace(dtype=np.asarray(fill_value).dtype)
    return found


def read_dense(
    x: Any, fill_value: Any = None, dtype: torch.dtype | None = None
) -> np.ndarray | list[Any] | None:
    """An array-like as one ndarray with its own element type, or None if `x` is not one.

    The result is a view where possible, so it may be read-only or oddly laid out. A ragged
    column gives a list of rows. `dtype` is the eventual target: where a copy must be made
    anyway, it is made in that dtype.
    """
    if type(x) is np.ndarray and x.dtype.kind != "O":
        return x
    family = family_of(x)
    if family is None:
        return None
    if family is arrow:
        x = arrow.load(x)
    if family is not ndarrays and columns_of(family, x) is not None:
        raise Refusal(TypeError, "is a table, where one array is needed. Select a column of it.")
    source = family.read(x)
    found = numbers_in(source, fill_value)
    target = None if dtype is None else dtypes.TO_NUMPY.get(dtype)
    if found is None or (isinstance(found, Pieces) and found.dtype.kind == "O" and target is None):
        found = source
    dense: np.ndarray | list[Any] = _dense(found, fill_value, target)
    return dense


def _dense(source: Source, fill_value: Any, dtype: np.dtype[Any] | None) -> Any:
    if isinstance(source, Pieces):
        return gather.join(source, source.dtype if dtype is None else dtype, fill_value)
    if not isinstance(source, list):
        return source.array if isinstance(source, Fresh) else source
    return each(source, lambda row: _dense(row, fill_value, dtype))


def each(items: list[Any] | dict[Any, Any], convert: Callable[[Any], Any]) -> Any:
    """Rows or columns, each converted. A Refusal gains the key of the one that it is about."""
    results = {}
    for key, item in items.items() if isinstance(items, dict) else enumerate(items):
        try:
            results[key] = convert(item)
        except Refusal as refusal:
            refusal.inside(key)
            raise
    return results if isinstance(items, dict) else list(results.values())

"""Reader of awkward arrays: regular, ragged, of records, and with missing values."""

import dataclasses
import sys
from typing import Any

import numpy as np

from torchferry._errors import Refusal
from torchferry._readers import ndarrays
from torchferry._readers.source import (
    Dense,
    Ragged,
    Source,
    as_codes,
    derived,
    fresh,
    table,
    view,
)
from torchferry._rules import dtypes
from torchferry._rules.options import Options
from torchferry._rules.sharing import read_only

_REASON = "is an awkward array whose elements are not stored as one array"


def owns(cls: type) -> bool:
    """Whether `cls` is an awkward array or record."""
    ak = sys.modules.get("awkward")
    return ak is not None and issubclass(cls, (ak.Array, ak.Record))


def read(x: Any, options: Options) -> Source:
    """The fields of records, at whatever depth they lie, or the elements of any other array."""
    ak = sys.modules["awkward"]
    if isinstance(x, ak.Record):
        one = ak.Array(x.layout.array[x.layout.at : x.layout.at + 1])
        return table([(name, _cell(x[name], one[name])) for name in x.fields])
    x = _with_all_fields(x)
    if x.fields:
        return table([(name, x[name]) for name in x.fields])
    if options.codes and ak.is_categorical(ak.Array(_innermost(x.layout))):
        categories = ak.categories(x)
        codes = ak.transform(_to_codes, x)
        return as_codes(_read_array(codes, options.takes_ragged()), categories.to_list)
    return _read_array(x, options.takes_ragged())


def _with_all_fields(x: Any) -> Any:
    """`x`, where a field that only some records of a union have is missing in the others.

    Awkward lists only the fields that all of them have.
    """
    ak = sys.modules["awkward"]
    union = _innermost(x.layout)
    if not union.is_union or len({frozenset(part.fields) for part in union.contents}) < 2:
        return x
    names = {name for part in union.contents for name in part.fields}
    if all(part.fields for part in union.contents):
        merged = ak.merge_union_of_records(x, axis=x.ndim - 1)
        if set(merged.fields) == names:
            return merged
    if not x.fields:
        return x  # it is read as objects, which lose nothing
    lost = min(names - set(x.fields))
    raise Refusal(ValueError, f"has the field {lost!r} in some rows only. Select its fields first.")


def _cell(value: object, one: Any) -> object:
    """A field of a record. If it is None, the array `one` of that record has its type."""
    if value is not None or one.ndim > 1 or one.fields:
        return value
    dtype = sys.modules["awkward"].to_numpy(one).dtype
    return ndarrays.elements(ndarrays.missing(dtype)) if dtypes.number_kind(dtype) else None


def _innermost(layout: Any) -> Any:
    """The layout of the categories, the numbers or the strings inside all lists and options."""
    while layout.parameter("__array__") is None and (
        layout.is_list or layout.is_option or layout.is_indexed
    ):
        layout = layout.content
    return layout


def _to_codes(layout: Any, **context: object) -> Any:
    if layout.parameter("__array__") != "categorical":
        return None
    ak = sys.modules["awkward"]
    numbers = ak.contents.NumpyArray(np.arange(layout.content.length, dtype=np.int64))
    return layout.copy(content=numbers, parameters=None)


def _read_array(x: Any, keeps_null_rows: bool) -> Dense | Ragged:
    ak = sys.modules["awkward"]
    leaf = _innermost(x.layout)
    if leaf.parameter("__array__") == "categorical":
        leaf = _innermost(leaf.content)
    if leaf.is_union or (x.ndim > 1 and not (leaf.is_numpy or leaf.is_unknown)):
        return fresh(np.fromiter(x.to_list(), object, len(x)), _REASON)
    if x.ndim > 1:
        lengths = ak.to_numpy(ak.fill_none(ak.num(x, axis=1), -1, axis=0)).astype(np.int64)
        widths = lengths[lengths >= 0]
        has_null_rows = len(widths) < len(lengths)
        # A null row needs an element, or nothing would show it to be missing.
        shows_nulls = not has_null_rows or (widths.any() and not keeps_null_rows)
        if (widths != widths[:1]).any() or not shows_nulls:
            return _read_ragged(x, lengths, leaf)
    try:
        array = ak.to_numpy(x)
    except ValueError:  # inner lists differ in length
        return _read_ragged(x, lengths, leaf)
    if not dtypes.number_kind(array.dtype):
        return fresh(array.copy(), _REASON)
    elements = ndarrays.elements(array)
    source: Dense | Ragged = elements
    if elements.array is not None:
        is_stored = leaf.is_numpy and (not array.size or np.may_share_memory(array, leaf.data))
        # Awkward arrays are immutable, though their buffers may be written to.
        source = view(read_only(elements.array)) if is_stored else derived(elements, _REASON)
    return dataclasses.replace(source, is_typed=not leaf.is_unknown)


def _read_ragged(x: Any, lengths: np.ndarray, leaf: Any) -> Dense | Ragged:
    flat = _read_array(sys.modules["awkward"].flatten(x, axis=1), keeps_null_rows=True)
    if not dtypes.number_kind(flat.dtype):
        return fresh(np.fromiter(x.to_list(), object, len(x)), _REASON)

    def read_rows() -> list[Dense | Ragged | None]:
        if not isinstance(flat, Dense) or flat.array is None:
            return [None if row is None else _read_array(row, True) for row in x]
        stops = np.cumsum(lengths.clip(0)).tolist()
        spans = zip(lengths.tolist(), stops, strict=True)
        return [None if n < 0 else view(flat.array[stop - n : stop]) for n, stop in spans]

    dense = flat if isinstance(flat, Dense) else None
    return Ragged(flat.dtype, read_rows, dense, lengths, is_typed=not leaf.is_unknown)

"""Reader of polars frames and series. It does not need pyarrow, but is faster with it."""

import dataclasses
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchferry._readers.libraries import arrow
from torchferry._readers.source import (
    MISSING,
    Block,
    Dense,
    Ragged,
    Source,
    as_codes,
    fresh,
    in_blocks,
    spans,
    table,
    view,
)
from torchferry._rules.options import Options
from torchferry._rules.sharing import read_only

# The types that polars stores as NumPy does.
_PLAIN = frozenset(
    [f"{kind}{bits}" for kind in ("Int", "UInt", "Float") for bits in (8, 16, 32, 64)]
)


def owns(cls: type) -> bool:
    """Whether `cls` is a polars frame or series."""
    pl = sys.modules.get("polars")
    return pl is not None and issubclass(cls, (pl.DataFrame, pl.Series))


def read(x: Any, options: Options) -> Source | None:
    """The columns of a frame, the fields of a struct series, or the elements of any other."""
    pl = sys.modules["polars"]
    if isinstance(x, pl.Series) and x.dtype != pl.Struct:
        return _read_series(x, options)
    frame = x.struct.unnest() if isinstance(x, pl.Series) else x
    return table([(column.name, _view_if_plain(column)) for column in frame.get_columns()])


def _view_if_plain(series: Any) -> object:
    if type(series.dtype).__name__ not in _PLAIN or series.null_count() or series.n_chunks() > 1:
        return series
    array = series.to_numpy()
    array.setflags(write=False)
    return array


def _read_series(series: Any, options: Options) -> Source | None:
    pl = sys.modules["polars"]
    kind = series.dtype
    if _fits_numpy(kind):
        return _read_numbers(series)
    if kind == pl.Null:
        return dataclasses.replace(_read_numbers(series.cast(pl.Float64)), is_typed=False)
    reason = f"is polars data of type {kind}"
    element = kind
    while element in (pl.List, pl.Array):
        element = element.inner
    if options.codes and element in (pl.Enum, pl.Categorical):
        coded, categories = _codes(series, element)
        codes = _read_series(coded, options)
        assert isinstance(codes, (Dense, Ragged))
        return as_codes(codes, categories.to_list)
    if _fits_numpy(element):
        return _read_lists(series, options)
    if kind.is_nested() or kind.is_integer():
        # Its to_numpy would turn these integers into floats, and nested nulls into NaN.
        return fresh(np.fromiter(series.to_list(), object, len(series)), reason)
    array = series.to_numpy()
    source = fresh(array, reason) if array.flags.writeable else view(array)
    return dataclasses.replace(source, may_hold_numbers=kind.is_numeric() or kind == pl.Object)


def _codes(series: Any, element: Any) -> tuple[Any, Any]:
    """`series`, whose innermost type is `element`, with int64 codes, and the value of each."""
    pl = sys.modules["polars"]
    if element == pl.Categorical:
        # Its own codes depend on which strings the process has seen before.
        values = series
        while values.dtype.is_nested():
            values = values.explode()
        element = pl.Enum(values.drop_nulls().unique().cast(pl.String).sort())
        series = series.cast(_around(pl.String, series.dtype)).cast(_around(element, series.dtype))
    return series.to_physical().cast(_around(pl.Int64, series.dtype)), element.categories


def _around(element: Any, kind: Any) -> Any:
    """The type `kind` with `element` as its innermost type."""
    pl = sys.modules["polars"]
    if kind == pl.Array:
        return pl.Array(_around(element, kind.inner), kind.size)
    return pl.List(_around(element, kind.inner)) if kind == pl.List else element


def _fits_numpy(kind: Any) -> bool:
    return type(kind).__name__ in _PLAIN or type(kind).__name__ == "Boolean"


def _read_lists(series: Any, options: Options) -> Source | None:
    if importlib.util.find_spec("pyarrow"):
        chunks = [chunk.to_arrow() for chunk in series.get_chunks()]
        return arrow.read(sys.modules["pyarrow"].chunked_array(chunks), options)
    try:
        return view(read_only(series.to_numpy(allow_copy=False)))
    except RuntimeError:
        return fresh(_as_objects(series), f"is polars data of type {series.dtype}")


def _as_objects(series: Any) -> np.ndarray:
    """Nested object arrays around arrays of the right dtype, which are masked if need be."""
    if series.dtype.is_nested():
        rows = (None if row is None else _as_objects(row) for row in series)
        return np.fromiter(rows, object, len(series))
    values, missing = _block(series)
    return values if missing is None else np.ma.array(values, mask=missing)


def _block(series: Any) -> Block:
    if not series.null_count():
        return Block(series.to_numpy())
    return Block(series.fill_null(strategy="zero").to_numpy(), series.is_null().to_numpy())


def _read_numbers(series: Any) -> Dense:
    dtype = series.clear().to_numpy().dtype
    if series.null_count():
        reason = MISSING
    elif series.n_chunks() > 1:
        reason = f"lies in {series.n_chunks()} chunks"
    elif dtype.kind == "b" and len(series):
        reason = "stores booleans as single bits"
    else:
        return view(read_only(series.to_numpy()))

    def blocks() -> Iterator[Block]:
        for chunk in series.get_chunks():
            for span in spans(len(chunk)):
                yield _block(chunk.slice(span.start, span.stop - span.start))

    return in_blocks((len(series),), dtype, reason, blocks)

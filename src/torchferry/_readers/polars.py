"""Reader of polars frames and series. It does not need pyarrow, but is faster with it."""

import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchferry._readers import arrow
from torchferry._readers.model import MISSING, Block, Fresh, Pieces, Source, spans
from torchferry._rules.sharing import read_only

# The types that polars stores as NumPy does.
_PLAIN = frozenset(
    [f"{kind}{bits}" for kind in ("Int", "UInt", "Float") for bits in (8, 16, 32, 64)]
)


def owns(cls: type) -> bool:
    """Whether `cls` is a polars frame or series."""
    pl = sys.modules.get("polars")
    return pl is not None and issubclass(cls, (pl.DataFrame, pl.Series))


def columns(x: Any) -> list[tuple[Any, Any]] | None:
    """The columns of a frame, or the fields of a struct series."""
    pl = sys.modules["polars"]
    if isinstance(x, pl.Series):
        if x.dtype != pl.Struct:
            return None
        x = x.struct.unnest()
    return [(column.name, _view_if_plain(column)) for column in x.get_columns()]


def _view_if_plain(series: Any) -> Any:
    if type(series.dtype).__name__ not in _PLAIN or series.null_count() or series.n_chunks() > 1:
        return series
    view = series.to_numpy()
    view.setflags(write=False)
    return view


def read(series: Any) -> Source:
    """The elements of a series."""
    pl = sys.modules["polars"]
    kind = series.dtype
    if _fits_numpy(kind):
        return _read_numbers(series)
    if kind == pl.Null:
        return _read_numbers(series.cast(pl.Float64))
    reason = f"is polars data of type {kind}"
    element = kind
    while element in (pl.List, pl.Array):
        element = element.inner
    if _fits_numpy(element):
        return _read_lists(series)
    if kind.is_nested() or kind.is_integer():
        # Its to_numpy would turn these integers into floats, and nested nulls into NaN.
        return Fresh(np.fromiter(series.to_list(), object, len(series)), reason)
    array = series.to_numpy()
    return Fresh(array, reason) if array.flags.writeable else array


def _fits_numpy(kind: Any) -> bool:
    return type(kind).__name__ in _PLAIN or type(kind).__name__ == "Boolean"


def _read_lists(series: Any) -> Source:
    if importlib.util.find_spec("pyarrow"):
        chunks = [chunk.to_arrow() for chunk in series.get_chunks()]
        return arrow.read(sys.modules["pyarrow"].chunked_array(chunks))
    try:
        return read_only(series.to_numpy(allow_copy=False))
    except RuntimeError:
        return Fresh(_as_objects(series), f"is polars data of type {series.dtype}")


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


def _read_numbers(series: Any) -> Source:
    dtype = series.clear().to_numpy().dtype
    if series.null_count():
        reason = MISSING
    elif series.n_chunks() > 1:
        reason = f"lies in {series.n_chunks()} chunks"
    elif dtype.kind == "b" and len(series):
        reason = "stores booleans as single bits"
    else:
        return read_only(series.to_numpy())

    def blocks() -> Iterator[Block]:
        for chunk in series.get_chunks():
            for span in spans(len(chunk)):
                yield _block(chunk.slice(span.start, span.stop - span.start))

    return Pieces((len(series),), dtype, reason, blocks)

"""Reader of pandas frames, series, indexes and extension arrays."""

import dataclasses
import sys
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from torchferry._readers.libraries import arrow
from torchferry._readers.protocols import interfaces
from torchferry._readers.source import (
    MISSING,
    Block,
    Dense,
    Source,
    as_codes,
    fresh,
    in_blocks,
    spans,
    table,
    view,
)
from torchferry._rules import dtypes
from torchferry._rules.options import Options
from torchferry._rules.sharing import read_only, tied_to


def owns(cls: type) -> bool:
    """Whether `cls` is one of the pandas types that hold an array."""
    pd = sys.modules.get("pandas")
    return pd is not None and issubclass(
        cls, (pd.DataFrame, pd.Series, pd.Index, pd.api.extensions.ExtensionArray)
    )


def read(x: Any, options: Options) -> Source | None:
    """The columns of a frame, without its index, or the elements of anything else."""
    pd = sys.modules["pandas"]
    if isinstance(x, pd.DataFrame):
        return table(_frame_columns(x))
    if isinstance(x.dtype, pd.ArrowDtype):
        return arrow.read(getattr(x, "array", x).__arrow_array__(), options)
    source: Source
    if isinstance(x.dtype, np.dtype):
        source = view(np.asarray(x))
    else:
        source = _read_extension(getattr(x, "array", x), options)
    if not isinstance(source, Dense) or source.array is None:
        return source
    if isinstance(getattr(x.dtype, "categories", x).dtype, pd.StringDtype):
        source.may_hold_numbers = False
    if source.reason:
        return source
    if isinstance(x, pd.Series) and dtypes.number_kind(source.dtype):
        return view(tied_to(source.array, _snapshot(x)))
    return dataclasses.replace(source, array=read_only(source.array))


def _frame_columns(frame: Any) -> list[tuple[Hashable, object]]:
    # Making a series takes longer than converting a short column. Pandas has no public way
    # around it, so the public way remains for any version that lacks the private one.
    if not hasattr(type(frame), "_iter_column_arrays"):
        return list(frame.items())
    owner = _snapshot(frame)
    pairs: list[tuple[Hashable, object]] = []
    for name, array in zip(frame.columns.tolist(), frame._iter_column_arrays(), strict=True):
        is_plain = type(array) is np.ndarray and array.dtype.kind in "biufc"
        pairs.append((name, tied_to(array, owner) if is_plain else frame.iloc[:, len(pairs)]))
    return pairs


def copies_on_write() -> bool:
    """Whether pandas leaves a snapshot as it is. Before pandas 3, that needs an option."""
    pd = sys.modules["pandas"]
    return int(pd.__version__.split(".")[0]) >= 3 or pd.options.mode.copy_on_write is True


def _snapshot(x: Any) -> Any:
    """While this lives, a pandas that `copies_on_write` copies the data of `x` before a write.

    So a later change to `x` reaches no result of ours, be that a view or a copy.
    """
    return x.copy(deep=False)


def _read_extension(array: Any, options: Options) -> Source:
    pd = sys.modules["pandas"]
    if isinstance(array, (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)):
        return _read_nullable(array)
    if isinstance(array, pd.Categorical):
        return _read_codes(array) if options.codes else _read_categorical(array)
    if isinstance(array, pd.arrays.SparseArray):
        return fresh(np.array(array), "is sparse")
    return interfaces.read_array_method(array)


def _read_nullable(array: Any) -> Dense:
    dtype = array.dtype.numpy_dtype
    if not any(array[span].isna().any() for span in spans(len(array))):
        return view(np.asarray(array.to_numpy(dtype)))

    def blocks() -> Iterator[Block]:
        for span in spans(len(array)):
            part = array[span]
            yield Block(part.to_numpy(dtype, na_value=dtype.type(0)), part.isna())

    return in_blocks((len(array),), dtype, MISSING, blocks)


def _read_categorical(array: Any) -> Dense:
    categories = np.asarray(array.categories)
    if categories.dtype.kind == "O" and array.categories.inferred_type == "boolean":
        categories = categories.astype(bool)
    if not dtypes.number_kind(categories.dtype):
        objects = np.array(array)
        if objects.dtype.kind == "O":
            objects[array.codes < 0] = None  # pandas puts NaN, which we would take for a value
        return fresh(objects, "is categorical")
    values = np.append(categories, np.zeros(1, categories.dtype))  # a missing value has code -1

    def blocks() -> Iterator[Block]:
        for span in spans(len(array)):
            codes = array.codes[span]
            yield Block(values[codes], codes < 0)

    return in_blocks((len(array),), values.dtype, "is categorical", blocks)


def _read_codes(array: Any) -> Source:
    block = Block(array.codes, array.codes < 0)
    codes = in_blocks((len(array),), np.dtype(np.int64), MISSING, lambda: iter([block]))
    return as_codes(codes, array.categories.tolist)

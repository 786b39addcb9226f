"""Reads the numbers and the nulls of one Arrow array from its buffers."""

import importlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchferry import _memory
from torchferry._readers.libraries import arrow_types
from torchferry._readers.libraries.arrow_types import pyarrow
from torchferry._readers.source import (
    BLOCK,
    MISSING,
    Block,
    absent,
    spans,
)


def decoded(array: Any) -> Any:
    """`array` with no extension type or encoding on its outermost level."""
    if arrow_types.is_extension(array.type):
        return decoded(array.storage)
    if not arrow_types.is_encoded(array.type):
        return array
    if pyarrow().types.is_dictionary(array.type):
        values = array.dictionary
        if values.type in (pyarrow().string_view(), pyarrow().binary_view()):  # take lacks these
            values = values.cast(f"large_{values.type}".removesuffix("_view"))
        return decoded(values.take(array.indices))
    return decoded(importlib.import_module("pyarrow.compute").run_end_decode(array))


def flat_view(array: Any, dtype: np.dtype[Any]) -> np.ndarray | str:
    """All the elements of `array` as one flat view, or the reason why there is none."""
    if arrow_types.is_encoded(array.type):
        return "is stored in an encoding"
    if array.null_count:
        return MISSING
    if arrow_types.is_extension(array.type):
        return "is stored as integers" if dtype.kind == "b" else flat_view(array.storage, dtype)
    if arrow_types.is_list(array.type):
        return flat_view(array.flatten(), dtype)
    return "stores booleans as single bits" if dtype.kind == "b" else _numbers(array, dtype)


def _numbers(array: Any, dtype: np.dtype[Any]) -> np.ndarray:
    # Arrow data is immutable, even where its buffer says that it may be written to.
    memory = memoryview(array.buffers()[1]).toreadonly()
    numbers = np.frombuffer(memory, dtype, len(array), array.offset * dtype.itemsize)
    _memory.check_source(numbers)
    return numbers


def bits(array: Any, buffer: int) -> np.ndarray:
    """A bool for each bit of `array` in one of its buffers."""
    first, skip = divmod(array.offset, 8)
    count = (skip + len(array) + 7) // 8
    packed = np.frombuffer(array.buffers()[buffer], np.uint8, count, first)
    return np.unpackbits(packed, bitorder="little")[skip : skip + len(array)].view(np.bool_)


def blocks(chunk: Any, inner: tuple[int, ...], dtype: np.dtype[Any]) -> Iterator[Block]:
    """The elements of `chunk`, whose rows all have the shape `inner` or are null."""
    for span in spans(len(chunk), max(1, 4 * BLOCK // max(1, math.prod(inner)))):
        array = decoded(chunk[span])
        if array.null_count == len(array):
            yield absent((len(array), *inner), dtype)
        elif not inner:
            missing = ~bits(array, 0) if array.null_count else None
            if pyarrow().types.is_boolean(array.type):
                yield Block(bits(array, 1), missing)
            else:
                yield Block(
                    _numbers(array, np.dtype("i1") if dtype.kind == "b" else dtype), missing
                )
        elif not array.null_count:
            yield from blocks(array.flatten(), inner[1:], dtype)
        else:  # in runs of rows that are all null or all present
            edges = [0, *(np.flatnonzero(np.diff(bits(array, 0))) + 1).tolist(), len(array)]
            for start, stop in itertools.pairwise(edges):
                yield from blocks(array[start:stop], inner, dtype)

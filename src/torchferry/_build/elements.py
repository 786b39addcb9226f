"""Reads one element of nested data as a number, a tensor, a constant or a list."""

import functools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry import _readers
from torchferry._build import tables
from torchferry._convert import write
from torchferry._errors import Refusal, a_type, each
from torchferry._readers import ndarrays, tensor_memory
from torchferry._readers.alignment import Alignment
from torchferry._readers.source import Dense, OnDevice, Ragged, Source, Sparse, Table, fresh, view
from torchferry._rules import dtypes, sizes
from torchferry._rules.options import Options

NUMBERS: tuple[type, ...] = (bool, int, float, complex)
SYMBOLS = (torch.SymBool, torch.SymInt, torch.SymFloat)


class Constant(NamedTuple):
    """Numbers that were described, and are yet to be copied."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # Makes a new array of them in a dtype.
    write: Callable[[np.dtype[Any]], np.ndarray]
    # A view of them, if there is one.
    array: np.ndarray | None = None
    # The rows before they were padded, if they differ.
    ragged: Ragged | None = None


def number_types(row: Sequence[object]) -> list[type]:
    """The types in a row of nothing but numbers and symbols. Empty for any other row."""
    found = set(map(type, row))
    known: list[type] = [cls for cls in (*NUMBERS, *SYMBOLS) if cls in found]
    return known if len(known) == len(found) else []


def read(x: Any, options: Options) -> object:
    """`x`, which is no list, tuple or plain number, as one of the kinds in this module's title.

    None stands for a missing value. The items of a list are left for the caller to read.
    """
    if isinstance(x, torch.Tensor):
        tensor_memory.check_memory(x)
        return list(x.unbind()) if x.is_nested else tensor_memory.to_dense(x)
    if isinstance(x, NUMBERS) and not isinstance(x, np.generic):
        return next(base(x) for base in NUMBERS if isinstance(x, base))
    if x is getattr(sys.modules.get("pandas"), "NA", None):
        return None
    if isinstance(x, (torch.UntypedStorage, torch.TypedStorage)):
        return _storage(x, options.dtype)
    source = _range(x) if isinstance(x, range) else _readers.read(x, options)
    if source is not None:
        return source if isinstance(source, list) else _described(source, options)
    if not isinstance(x, (str, bytes, Mapping, type)):
        if hasattr(x, "__len__") and hasattr(x, "__getitem__"):
            sizes.check_size((len(x),), 8)
            return list(islice(x, len(x)))
        if any(hasattr(x, name) for name in ("__index__", "__float__", "__complex__")):
            return _number_like(x, options.dtype)
    raise not_numeric(x, options)


def aligned(x: object, alignment: Alignment, options: Options) -> object:
    """The description of `x`, aligned with the items before it, or `x` if it is no array-like."""
    source = _readers.read(x, options)
    if isinstance(source, (Dense, Ragged)):
        return alignment.aligned(source)
    if not isinstance(source, Table):
        return source or x
    by_name = alignment.columns(list(source.columns))
    columns = each(
        lambda name: aligned(source.columns[name], by_name[name], options.field(name)),
        by_name,
        by_name,
    )
    return Table(dict(zip(by_name, columns, strict=True)))


def not_numeric(x: object, options: Options) -> Refusal:
    """The refusal of an element that holds no numbers."""
    return Refusal(
        TypeError,
        f"is {a_type(x)}, not a number, an array or a sequence of those. "
        f"Convert it first.{options.keep_advice()}",
    )


def _described(source: Source, options: Options) -> object:
    if isinstance(source, OnDevice):
        return source.tensor
    if isinstance(source, Table):
        stacked = tables.stack_of_tensors(source, options)
        return Constant(*tables.matrix(source, options)) if stacked is None else stacked
    if isinstance(source, Sparse):
        sizes.check_size(source.matrix.shape, source.matrix.dtype.itemsize)
        source = fresh(source.matrix.toarray(), "is sparse")
    if source.labels is not None and source.labels.categories is not None:
        options.note_codes()
    found = _readers.numbers(source, options)
    if isinstance(found, Ragged) and options.pad is None:
        return list(found.rows)
    dtype = None if found is None else _tensor_dtype(found.dtype, options)
    if isinstance(found, Ragged) and dtype is not None:
        write_padded = functools.partial(write.padded, found, options=options)
        return Constant(write.padded_shape(found), dtype, write_padded, None, found)
    if isinstance(found, Dense) and dtype is not None:
        write_dense = functools.partial(write.dense, found, options=options)
        return Constant(found.shape, dtype, write_dense, found.array)
    if isinstance(source, Dense) and source.array is not None and source.dtype.kind == "O":
        return _objects(source.array, options)
    remedy = ndarrays.explain_bytes(source.dtype) or f"Encode it first.{options.keep_advice()}"
    if dtypes.number_kind(source.dtype):
        remedy = "Pass dtype=torch.float64."
    raise Refusal(TypeError, f"has dtype {source.dtype}, which no tensor can hold. {remedy}")


def _tensor_dtype(dtype: np.dtype[Any], options: Options) -> torch.dtype | None:
    """The dtype with which numbers of `dtype` take part in promotion, if they have one."""
    own = dtypes.TO_TORCH.get(dtypes.native(dtype))
    return dtypes.TO_TORCH.get(options.array_dtype(dtype)) if own is None else own


def _objects(array: np.ndarray, options: Options) -> object:
    # One level at a time, so that an array that holds itself is caught as a cycle.
    if array.ndim > 0:
        return list(array)
    item = array.item()
    if isinstance(item, np.ndarray):
        raise Refusal(TypeError, "is a 0-d object array around another array. Unwrap it first.")
    if isinstance(item, (list, tuple)):
        return list(item)
    return item if item is None or type(item) in NUMBERS else read(item, options)


def _storage(storage: Any, dtype: object) -> torch.Tensor:
    # An untyped storage is bytes. As in torch.tensor, `dtype` says how to read them.
    if isinstance(storage, torch.TypedStorage):
        storage, dtype = storage.untyped(), storage.dtype
    dtype = dtype if isinstance(dtype, torch.dtype) else torch.uint8
    if storage.nbytes() % dtype.itemsize:
        raise Refusal(
            ValueError,
            f"is a storage of {storage.nbytes()} bytes, which is no whole number of {dtype} "
            "elements. Pass another dtype=.",
        )
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def _range(numbers: range) -> Dense | list[int]:
    if not numbers:
        return []
    first, last = numbers[0], numbers[-1]
    sizes.check_size(((last - first) // numbers.step + 1,), 8)
    if max(abs(first), abs(last), abs(numbers.step)) >= 2**52:  # np.arange counts in floats
        return list(numbers)
    return view(np.arange(first, last + numbers.step, numbers.step, dtype=np.int64))


def _number_like(x: Any, dtype: dtypes.DType | None) -> object:
    if dtype is None:
        raise Refusal(
            TypeError,
            f"is {a_type(x)}, whose dtype cannot be inferred. "
            "Pass dtype=, for example dtype=torch.float64.",
        )
    kind = dtypes.number_kind(dtype)
    if kind != "i":
        return complex(x) if kind == "c" else float(x)
    if hasattr(x, "__index__"):
        return operator.index(x)
    return int(x) if hasattr(x, "__int__") else float(x)

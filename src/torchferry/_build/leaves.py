"""Rewrites one element of the data as a plain number, array, tensor or list."""

import operator
import sys
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from torchferry import _readers
from torchferry._build import tables
from torchferry._build.limits import check_size
from torchferry._build.numbers import NUMBERS, SYMBOLS
from torchferry._build.options import Options
from torchferry._convert import general
from torchferry._errors import Refusal, type_name
from torchferry._native import core as native
from torchferry._rules import dtypes


def simplify(x: Any, options: Options) -> Any:
    """`x` as a number, a symbol, a dense tensor, an array that the C core reads, or a list.

    The items of a list are left for the caller to simplify.
    """
    if isinstance(x, (list, tuple)):
        return list(x)
    if type(x) in NUMBERS or isinstance(x, SYMBOLS):
        return x
    if isinstance(x, torch.Tensor):
        return _dense(x)
    if torch.compiler.is_dynamo_compiling():
        return list(x) if isinstance(x, range) else _traced_other(x, options)
    if (type(x) is np.ndarray or isinstance(x, np.generic)) and x.dtype.names is None:
        return _array(np.asarray(x), options)
    if isinstance(x, NUMBERS):
        return next(base(x) for base in NUMBERS if isinstance(x, base))
    if x is None or x is getattr(sys.modules.get("pandas"), "NA", None):
        return _fill(x, options)
    return _foreign(x, options)


def _traced_other(x: Any, options: Options) -> Any:
    if x is None:
        return _fill(x, options)
    raise _not_numeric(x)


def _dense(tensor: torch.Tensor) -> Any:
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _array(array: np.ndarray[Any, Any], options: Options) -> Any:
    if array.dtype == object:
        dense = _readers.read_dense(array, options.fill_value, options.dtype)
        if isinstance(dense, list) or (dense is not None and dense.dtype != object):
            return simplify(dense, options)
        # One level at a time, so that an array that holds itself is caught as a cycle.
        if array.ndim > 0:
            return list(array)
        if isinstance(array.item(), np.ndarray):
            raise Refusal(TypeError, "is a 0-d object array around another array. Unwrap it first.")
        return simplify(array.item(), options)
    if array.dtype.char in "gG" and options.dtype is not None:
        array = array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    dtype = dtypes.TO_TORCH.get(array.dtype)
    if dtype is None:
        remedy = "Pass dtype=torch.float64." if array.dtype.char == "g" else "Encode it first."
        raise Refusal(TypeError, f"has dtype {array.dtype}, which no tensor can hold. {remedy}")
    if dtype in native.DTYPES and dtype != torch.bfloat16:
        return array
    return general.torch_leaf(array)


def _fill(x: Any, options: Options) -> Any:
    if options.fill_value is None:
        raise Refusal(
            TypeError,
            f"is {x}, and a tensor cannot hold a missing value. "
            "Replace it, or let tensor do so with fill_value=, for example fill_value=0.",
        )
    return simplify(options.fill_value, options._replace(fill_value=None))


def _foreign(x: Any, options: Options) -> Any:
    if isinstance(x, (torch.UntypedStorage, torch.TypedStorage)):
        return _storage(x, options.dtype)
    if isinstance(x, range):
        return _range(x)
    if not isinstance(x, (str, bytes, Mapping, type)):
        columns = _readers.table_columns(x)
        if columns is not None:
            return _array(tables.matrix(columns, options), options)
        dense = _readers.read_dense(x, options.fill_value, options.dtype)
        if dense is not None:
            return simplify(dense, options)
        if hasattr(x, "__len__") and hasattr(x, "__getitem__"):
            check_size((len(x),), 8)
            return list(islice(x, len(x)))
        if any(hasattr(x, name) for name in ("__index__", "__float__", "__complex__")):
            return _number_like(x, options.dtype)
    raise _not_numeric(x)


def _not_numeric(x: Any) -> Refusal:
    return Refusal(
        TypeError,
        f"is a {type_name(x)}, not a number, an array or a sequence of those. Convert it first.",
    )


def _storage(storage: Any, dtype: torch.dtype | None) -> torch.Tensor:
    # An untyped storage is bytes. As in torch.tensor, `dtype` says how to read them.
    if isinstance(storage, torch.TypedStorage):
        storage, dtype = storage.untyped(), storage.dtype
    dtype = torch.uint8 if dtype is None else dtype
    if storage.nbytes() % dtype.itemsize:
        raise Refusal(
            ValueError,
            f"is a storage of {storage.nbytes()} bytes, which is no whole number of {dtype} "
            "elements. Pass another dtype=.",
        )
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def _range(numbers: range) -> Any:
    if not numbers:
        return []
    first, last = numbers[0], numbers[-1]
    check_size(((last - first) // numbers.step + 1,), 8)
    if max(abs(first), abs(last), abs(numbers.step)) >= 2**52:  # np.arange counts in floats
        return list(numbers)
    return np.arange(first, last + numbers.step, numbers.step, dtype=np.int64)


def _number_like(x: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        raise Refusal(
            TypeError,
            f"is a {type_name(x)}, whose dtype cannot be inferred. "
            "Pass dtype=, for example dtype=torch.float64.",
        )
    if dtype.is_complex:
        return complex(x)
    if dtype.is_floating_point or dtype == torch.bool:
        return float(x)
    if hasattr(x, "__index__"):
        return operator.index(x)
    return int(x) if hasattr(x, "__int__") else float(x)

"""What an Arrow type says about its elements, their dtype and their shape."""

import functools
import re
import sys
from typing import Any

import numpy as np


def pyarrow() -> Any:
    """The module, which is imported wherever Arrow data exists."""
    return sys.modules["pyarrow"]


@functools.cache
def plain_dtypes() -> dict[int, np.dtype[Any]]:
    """The dtype of each type that Arrow stores as NumPy does, by the id of the type."""
    dtypes = map(np.dtype, ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])
    return {pyarrow().from_numpy_dtype(dtype).id: dtype for dtype in dtypes}


def is_list(kind: Any) -> bool:
    return hasattr(kind, "value_field")  # lists, large lists, fixed-size lists and list views


def is_encoded(kind: Any) -> bool:
    types = pyarrow().types
    return bool(types.is_dictionary(kind) or types.is_run_end_encoded(kind))


def is_extension(kind: Any) -> bool:
    return isinstance(kind, pyarrow().BaseExtensionType)


def decoded(kind: Any) -> Any:
    """`kind` with no extension type or encoding on its outermost level."""
    while is_extension(kind) or is_encoded(kind):
        kind = kind.storage_type if is_extension(kind) else kind.value_type
    return kind


def is_ragged_tensor(kind: Any) -> bool:
    """Whether `kind` is Arrow's or Ray's type for tensors of several shapes."""
    return (
        is_extension(kind)
        and pyarrow().types.is_struct(kind.storage_type)
        and [field.name for field in kind.storage_type] == ["data", "shape"]
        and element_dtype(kind.storage_type["data"].type) is not None
    )


def element_type(kind: Any) -> Any:
    return element_type(kind.value_type) if is_list(kind) else kind


def element_dtype(kind: Any) -> np.dtype[Any] | None:
    """The dtype of the innermost elements, or None if they are not numbers."""
    types = pyarrow().types
    if is_extension(kind):
        if kind.extension_name == "arrow.bool8":
            return np.dtype(bool)
        is_period = kind.extension_name == "pandas.period"  # dates, stored as integers
        return None if is_period else element_dtype(kind.storage_type)
    if is_list(kind) or is_encoded(kind):
        return element_dtype(kind.value_type)
    if types.is_boolean(kind):
        return np.dtype(bool)
    if types.is_null(kind):
        return np.dtype(np.float64)
    return plain_dtypes().get(kind.id)


def tensor_shape(kind: Any, inner: tuple[int, ...]) -> tuple[int, ...]:
    """Arrow's and Ray's tensor types store each tensor as a flat list."""
    shape = getattr(kind, "shape", None) if is_extension(kind) else None
    return inner if shape is None or None in shape else tuple(shape)


def permutation(kind: Any) -> list[int] | None:
    """For each axis of the tensors of an Arrow tensor type, the stored axis that it is."""
    # pyarrow shows that of a variable_shape_tensor only in the name of the type.
    found = re.search(r"permutation=\[([\d, ]+)\]", str(kind)) if is_extension(kind) else None
    return [int(axis) for axis in found[1].split(",")] if found else None

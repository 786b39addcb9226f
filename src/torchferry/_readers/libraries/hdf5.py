"""Reader of the datasets of h5py, which gives text as bytes."""

import sys
from typing import Any

import numpy as np

from torchferry._containers import is_subclass
from torchferry._errors import Refusal, a_type
from torchferry._readers import ndarrays
from torchferry._readers.labels import attribute
from torchferry._readers.protocols import interfaces
from torchferry._readers.source import Dense, Source
from torchferry._rules.options import Options


def owns(cls: type) -> bool:
    """Whether `cls` is a dataset."""
    return is_subclass(cls, "h5py", "Dataset")


def read(x: Any, options: Options) -> Source | None:
    """The elements of `x`, with a str for each string that the file marks as UTF-8."""
    dtype = attribute(x, "dtype")
    if not isinstance(dtype, np.dtype) or not _has_text(dtype) or x.shape is None:
        return interfaces.read(x, options)
    try:
        stored = x[...]
    except (OSError, RuntimeError, ValueError) as error:
        raise Refusal(TypeError, f"is {a_type(x)} that cannot be read: {error}") from error
    source = ndarrays.read(decoded(stored), options)
    if isinstance(source, Dense):
        source.reason = "is read from an HDF5 file"
    return source


def decoded(part: Any) -> Any:
    """`part` with its text decoded, if it is an array from h5py, whose dtype marks the text."""
    if type(part) is not np.ndarray or not _has_text(part.dtype):
        return part
    if part.dtype.names is None:
        # Invalid bytes are kept, as h5py keeps them in attributes.
        texts = (item.decode(errors="surrogateescape") for item in part.flat)
        return np.fromiter(texts, object, part.size).reshape(part.shape)
    fields = {name: decoded(part[name]) for name in part.dtype.names}
    records = np.empty(part.shape, [(n, f.dtype, f.shape[part.ndim :]) for n, f in fields.items()])
    for name, field in fields.items():
        records[name] = field
    return records


def _has_text(dtype: np.dtype[Any]) -> bool:
    if dtype.names is not None:
        return any(_has_text(dtype[name]) for name in dtype.names)
    h5py = sys.modules.get("h5py")
    string = h5py and h5py.check_string_dtype(dtype.base)
    return bool(string and string.encoding == "utf-8")

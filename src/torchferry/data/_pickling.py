"""Pickles a table with references to its mapped files in place of their contents."""

import io
import pickle
import sys
from typing import Any

import numpy as np
import torch

from torchferry._memory import sources
from torchferry._memory.readonly.spawning import MappedFiles


def dumps(data: object) -> tuple[bytes, list[torch.Tensor]]:
    """The pickle of `data`, and its tensors, which the pickler of a DataLoader shares itself."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(data)
    return file.getvalue(), pickler.tensors


def loads(pickled: bytes, tensors: list[torch.Tensor]) -> Any:
    """The data that `dumps` was given."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> torch.Tensor:
            return tensors[index]

    return Unpickler(io.BytesIO(pickled)).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[torch.Tensor] = []
        self._files = MappedFiles()

    def persistent_id(self, x: object) -> int | None:
        if not isinstance(x, torch.Tensor):
            return None
        self.tensors.append(x)
        return len(self.tensors) - 1

    def reducer_override(self, x: Any) -> Any:
        if type(x) is np.ma.MaskedArray:
            return np.ma.MaskedArray, (x.data, x.mask)
        pa = sys.modules.get("pyarrow")
        if pa is not None and isinstance(x, pa.Buffer) and x.is_cpu:
            return pa.py_buffer, (np.frombuffer(x, np.uint8),)
        if type(x) not in (np.ndarray, np.memmap) or x.size == 0:
            return NotImplemented
        return self._files.reduce(x) or _reduce_overlapping(x) or NotImplemented


def _reduce_overlapping(array: np.ndarray) -> tuple[Any, ...] | None:
    """Sliding windows or a broadcast as the bytes that they show, which are fewer than theirs."""
    if array.flags.forc or array.dtype.hasobject:
        return None
    rising = array[tuple(slice(None, None, -1 if step < 0 else 1) for step in array.strides)]
    span = sources.span_of(rising)
    if span.size >= array.nbytes:
        return None
    memory = np.asarray(sources.Bytes(span, readonly=True))
    offset = array.ctypes.data - span.address
    return np.ndarray, (array.shape, array.dtype, memory, offset, array.strides)

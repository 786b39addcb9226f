"""Pickles a table with references to its mapped files in place of their contents."""

import functools
import io
import mmap
import os
import pickle
import sys
import weakref
from typing import Any

import numpy as np
import torch

from torchferry._memory import linux

_maps: weakref.WeakValueDictionary[tuple[str, int, int], mmap.mmap] = weakref.WeakValueDictionary()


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
        self._regions: list[linux.Region] = []
        self._path_of = functools.cache(_path_of)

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
        if type(x) not in (np.ndarray, np.memmap) or x.size == 0 or sys.platform != "linux":
            return NotImplemented
        address = x.ctypes.data
        region = next((r for r in self._regions if r.start <= address < r.end), None)
        if region is None:
            self._regions.append(region := linux.region_at(address))
        if (path := self._path_of(region)) is None:
            return NotImplemented
        _, inode, offset = region.file_position(address)
        return _map_array, (path, inode, os.path.getsize(path), offset, x.dtype, x.shape, x.strides)


def _path_of(region: linux.Region) -> str | None:
    """The file that holds what `region` shows, if there is one."""
    try:
        path = region.path()
        if not os.path.isfile(path) or os.stat(path).st_ino != region.inode:
            return None
        may_differ = region.writable and not region.shared
        if may_differ and linux.has_private_pages(region.start, region.end - region.start):
            return None
    except OSError:
        return None
    return path


def _map_array(
    path: str,
    inode: int,
    size: int,
    offset: int,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> np.ndarray:
    with open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        if status.st_ino != inode or status.st_size < size:
            raise OSError(f"Rows: {path} was replaced or cut after it was mapped. Load it again.")
        memory = _maps.get((path, inode, size))
        if memory is None:
            memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
            _maps[path, inode, size] = memory
    return np.ndarray(shape, dtype, memory, offset, strides)

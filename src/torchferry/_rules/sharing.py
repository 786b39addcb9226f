"""When a tensor may lie on the memory of an array, and views that limit who may write."""

import numpy as np
import torch

from torchferry._rules import dtypes

_WRITEABLE = 0x400
# Set on the results of np.broadcast_arrays, where even asking `flags.writeable` warns.
_WARN_ON_WRITE = 1 << 31


def is_writable(array: np.ndarray) -> bool:
    """Whether the owner of `array` lets it be written to."""
    return array.flags.num & (_WRITEABLE | _WARN_ON_WRITE) == _WRITEABLE


def read_only(array: np.ndarray) -> np.ndarray:
    """A view of `array` that cannot be written to."""
    view = array.view()
    view.setflags(write=False)
    return view


def holdable(array: np.ndarray) -> np.ndarray | str:
    """A view of `array` that torch can hold, or the reason why there is none."""
    if array.size == 0:
        return np.empty(array.shape, array.dtype.newbyteorder("="))
    if not array.dtype.isnative:
        return "has the byte order of another machine"
    size = array.itemsize
    for stride in array.strides:
        if stride < 0 or stride % size:
            return _without_idle_strides(array)
    # NumPy's own flag asks less of complex numbers than torch's kernels assume.
    if not array.flags.aligned or (array.dtype.kind == "c" and array.ctypes.data % size):
        return f"is not aligned to {size} bytes"
    return array


def _without_idle_strides(array: np.ndarray) -> np.ndarray | str:
    """Torch refuses a bad stride even on an axis of length one, where it is never used."""
    for stride, length in zip(array.strides, array.shape, strict=True):
        if length > 1 and stride < 0:
            return "has a negative stride"
        if length > 1 and stride % array.itemsize:
            return "has a stride that is not a multiple of its element size"
    return holdable(array.squeeze()[(*(None if n == 1 else slice(None) for n in array.shape), ...)])


class _Held(np.ndarray):
    """A link in a chain of bases, which keeps one more object alive."""

    __slots__ = ("owner",)
    owner: object


def tied_to(array: np.ndarray, owner: object) -> np.ndarray:
    """A read-only view of `array` that keeps `owner` alive."""
    held = array.view(_Held)
    held.owner = owner
    held.setflags(write=False)
    # A view skips a base whose own base has the view's class, so it takes two links.
    return np.asarray(held.view())


class _Unguarded:
    """Offers the memory of a read-only array as writable, about which torch does not warn."""

    def __init__(self, array: np.ndarray) -> None:
        self.base = array
        self.__array_interface__ = {
            "version": 3,
            "shape": array.shape,
            "strides": array.strides,
            "typestr": f"|V{array.itemsize}",  # the ml_dtypes types have no string of their own
            "data": (array.ctypes.data, False),
        }


def borrow(array: np.ndarray) -> torch.Tensor:
    """A tensor on a holdable array that may be read-only. Only read it, and never hand it out."""
    if not is_writable(array):
        array = np.asarray(_Unguarded(array)).view(array.dtype)
    return dtypes.view_as_tensor(array)

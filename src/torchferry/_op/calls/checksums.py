"""A checksum of the numbers in any Python object, to notice that they have been changed."""

import collections
import gc
import types

import numpy as np
import torch

from torchferry._api import to_numpy
from torchferry._native import core as native

_SCALARS = (int, float, complex, str, bytes, np.number, np.bool_)
_SHARED = (type, types.ModuleType, types.CodeType, types.FrameType, np.ufunc)


def of(x: object) -> list[object]:
    """Covers the arrays and numbers in containers, attributes and closures, but not in C memory."""
    parts: list[object] = []
    seen: dict[int, object] = {}
    pending = collections.deque([x])
    while pending:
        item = pending.popleft()
        if isinstance(item, _SCALARS):
            parts.append((type(item), item))
        elif not (id(item) in seen or isinstance(item, _SHARED)):
            seen[id(item)] = item
            if isinstance(item, torch.Tensor):
                if item.layout == torch.strided and item.is_cpu:
                    parts.append(of_array(to_numpy(item.detach())))
            elif isinstance(item, np.ndarray) and not item.dtype.hasobject:
                parts.append(of_array(np.asarray(item)))
            else:
                pending.extend(_children(item))
    return parts


def _children(x: object) -> list[object]:
    if isinstance(x, np.ndarray):
        return list(x.ravel().tolist())
    if isinstance(x, types.FunctionType):  # and not its globals
        return [x.__closure__, x.__defaults__, x.__kwdefaults__]
    if type(x).__dictoffset__:
        getattr(x, "__dict__", None)  # Python makes it on demand, which changes the referents.
    return gc.get_referents(x)


def of_array(array: np.ndarray) -> tuple[object, ...]:
    """Equal for arrays with the same elements, if those lie in memory in the same order."""
    if array.flags.c_contiguous:
        return array.shape, array.dtype, native.checksum(array)
    # An axis that is broadcast repeats the same memory.
    stored = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    order = [axis for axis in axes if stored.shape[axis] > 1]
    found = array.shape, array.dtype, native.checksum(np.ascontiguousarray(stored.transpose(axes)))
    is_as_in_c = stored.shape == array.shape and order == sorted(order)
    return found if is_as_in_c else (*found, *order)

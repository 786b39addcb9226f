"""A checksum of the numbers in any Python object, to notice that they have been changed."""

import collections
import gc
import types
import zlib

import numpy as np
import torch

from torchferry._api import to_numpy

_SCALARS = (int, float, complex, str, bytes, np.number, np.bool_)
_SHARED = (type, types.ModuleType, types.CodeType, types.FrameType, np.ufunc)
_ROW = 1024  # words of 8 bytes


def of(x: object) -> int:
    """Covers the arrays and numbers in containers, attributes and closures, but not in C memory."""
    parts: list[object] = []
    seen: dict[int, object] = {}
    pending = collections.deque([x])
    while pending:
        item = pending.popleft()
        if isinstance(item, _SCALARS):
            parts.append(item)
        elif not (id(item) in seen or isinstance(item, _SHARED)):
            seen[id(item)] = item
            if isinstance(item, torch.Tensor):
                if item.layout == torch.strided and item.is_cpu:
                    parts.append(_of_array(to_numpy(item.detach())))
            elif isinstance(item, np.ndarray) and not item.dtype.hasobject:
                parts += [item.shape, _of_array(np.asarray(item))]
            else:
                pending.extend(_children(item))
    return hash(tuple(parts))


def _children(x: object) -> list[object]:
    if isinstance(x, np.ndarray):
        return list(x.ravel().tolist())
    if isinstance(x, types.FunctionType):  # and not its globals
        return [x.__closure__, x.__defaults__, x.__kwdefaults__]
    if type(x).__dictoffset__:
        getattr(x, "__dict__", None)  # Python makes it on demand, which changes the referents.
    return gc.get_referents(x)


def _of_array(array: np.ndarray) -> int:
    # An axis that is broadcast repeats the same memory.
    array = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    data = np.ascontiguousarray(array.ravel("K")).view(np.uint8)
    # Sums run at the speed of memory. Those of rows and columns together show a moved element,
    # and the first row and column show changes of sign, which cancel in pairs.
    end = len(data) - len(data) % (8 * _ROW)
    rows = data[:end].view(np.uint64).reshape(-1, _ROW)
    parts: list[np.ndarray] = [data[end:]]
    parts += [rows[:1], rows[:, 0], rows.sum(0), rows.sum(1)] if end else []
    return zlib.crc32(b"".join(part.tobytes() for part in parts))

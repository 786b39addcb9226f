"""The values of an ndarray subclass or an array wrapper, as indexing it gives them.

``np.asarray`` gives only the stored values. It drops a mask, and goes around a ``__getitem__``
that decodes what is stored.
"""

import functools
import numbers
import operator
from typing import Any

import numpy as np

from torchferry._readers.labels import attribute
from torchferry._readers.source import BLOCK

# Indexing their arrays gives the stored values, so they are not read a second time.
_INDEXED_AS_STORED = frozenset(
    {"array", "builtins", "mmap"}
    | {"astropy", "h5py", "jax", "jaxlib", "numpy", "pandas", "tensorflow", "zarr"}
)


def values(x: object, stored: np.ndarray) -> np.ndarray:
    """The elements of `x`, as a masked array if it has a mask. `stored` is its array form.

    The result lies on the memory of `stored` unless indexing gives other values.
    """
    array = _with_mask(stored, x)
    if not has_own_indexing(x) or array.size == 0:
        return array
    whole = item(x, ...)
    if isinstance(whole, np.ndarray) and whole.shape == array.shape:
        whole = _with_mask(whole, x)
        if not are_equal(whole, array):
            array = whole
    if all(_agrees(x, array, position) for position in _probes(array)):
        return array
    return _element_by_element(x, array)


def has_own_indexing(x: object) -> bool:
    """Whether indexing `x` by position may give other values than it stores."""
    cls: type = type(x)
    return _defines_indexing(cls)


@functools.lru_cache(maxsize=512)
def _defines_indexing(cls: type) -> bool:
    owner = next((base for base in cls.__mro__ if "__getitem__" in vars(base)), None)
    if owner is None or hasattr(cls, "iloc"):  # the index of such a class takes labels
        return False
    return owner.__module__.partition(".")[0] not in _INDEXED_AS_STORED


def item(x: Any, *keys: object) -> object:
    """``x[keys[0]][keys[1]]...``, or NotImplemented if `x` does not take those keys."""
    try:
        return functools.reduce(operator.getitem, keys, x)
    except Exception:  # foreign code, which may refuse in any way
        return NotImplemented


def mask_of(x: object, shape: tuple[int, ...]) -> np.ndarray | None:
    """The ``mask`` of `x`, if it has one bool for each element. True marks a missing one."""
    mask = None if type(x) is np.ndarray else attribute(x, "mask")
    # A Python bool is a switch, such as whether to mask at all.
    if not isinstance(mask, (np.ndarray, np.generic, list)) or mask is np.ma.nomask:
        return None
    mask = np.asarray(mask)
    # A structured array has a structured mask.
    is_bool = mask.dtype.kind == "b" or mask.dtype.names is not None
    return mask if is_bool and mask.shape == shape else None


def _with_mask(array: np.ndarray, wrapper: object) -> np.ndarray:
    """`array` under its own mask, that of `wrapper`, or that of the array inside `wrapper`."""
    data = np.asarray(array)
    holders = [array, wrapper, *arrays_inside(wrapper, data)]
    masks = [mask for holder in holders if (mask := mask_of(holder, data.shape)) is not None]
    if not masks:
        return data
    is_single = array is wrapper or data.dtype.names is not None
    return np.ma.array(data, mask=masks[0] if is_single else functools.reduce(operator.or_, masks))


def arrays_inside(wrapper: object, data: np.ndarray) -> list[np.ndarray]:
    """The attributes of `wrapper` that are `data` in a subclass, such as a masked array."""
    if isinstance(wrapper, np.ndarray) or not type(wrapper).__dictoffset__:
        return []
    arrays = [inner for inner in vars(wrapper).values() if isinstance(inner, np.ndarray)]
    return [a for a in arrays if type(a) is not np.ndarray and are_equal(np.asarray(a), data)]


def are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two plain or masked arrays have the same dtype, mask and values."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    is_masked = np.ma.is_masked(a) or np.ma.is_masked(b) if a.dtype.names is None else False
    if is_masked and not np.array_equal(np.ma.getmaskarray(a), np.ma.getmaskarray(b)):
        return False
    a, b = np.asarray(a), np.asarray(b)
    return (a.ctypes.data, a.strides) == (b.ctypes.data, b.strides) or a.tobytes() == b.tobytes()


def _probes(array: np.ndarray) -> set[tuple[int, ...]]:
    """Where a decoder is likely to show: at the ends, and at extremes, where sentinels are."""
    if array.ndim == 0 or array.dtype.kind not in "biufc":
        return set()
    head = np.asarray(array).flat[:BLOCK]
    flat = {0, array.size - 1, int(head.argmin()), int(head.argmax())}
    return {tuple(map(int, np.unravel_index(i, array.shape))) for i in flat}


def _element(x: object, array: np.ndarray, position: tuple[int, ...]) -> Any:
    """The number at `position` by indexing `x`, else that of `array`. None if it is missing."""
    found = item(x, position) if len(position) > 1 else NotImplemented
    if found is NotImplemented:
        found = item(x, *position)
    if isinstance(found, np.ndarray) and found.ndim == 0:
        found = _with_mask(found, found)[()]
    if not (
        found is None or found is np.ma.masked or isinstance(found, (numbers.Number, np.bool_))
    ):
        found = array[position]
    return None if found is np.ma.masked or array[position] is np.ma.masked else found


def _agrees(x: object, array: np.ndarray, position: tuple[int, ...]) -> bool:
    found, held = _element(x, array, position), array[position]
    if found is None:
        return held is np.ma.masked
    return bool(found == held or (found != found and held != held))


def _element_by_element(x: object, array: np.ndarray) -> np.ndarray:
    elements = [_element(x, array, position) for position in np.ndindex(array.shape)]
    missing = np.array([element is None for element in elements]).reshape(array.shape)
    present = np.array([element for element in elements if element is not None])
    data = np.zeros(array.shape, present.dtype if present.size else array.dtype)
    data[~missing] = present
    return np.ma.array(data, mask=missing) if missing.any() else data

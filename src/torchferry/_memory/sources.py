"""Where an array's memory lies, who owns it, and whether it can still be read."""

import mmap
from typing import NamedTuple

import numpy as np

from torchferry._errors import Refusal
from torchferry._memory.system import mappings, regions


class Span(NamedTuple):
    """The bytes from an array's first element to its last, and what keeps them valid."""

    address: int
    size: int
    owner: object


class Bytes:
    """Offers a span to NumPy, and is the base that keeps it alive."""

    def __init__(self, span: Span, *, readonly: bool) -> None:
        self.owner = span.owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (span.size,),
            "data": (span.address, readonly),
        }


def span_of(array: np.ndarray) -> Span:
    """The span of a non-empty array without negative strides."""
    address = array.ctypes.data
    base: object = array
    while type(base) is np.ndarray:
        base = base.base
    # Otherwise each round trip through a tensor would add a link to the chain of owners.
    return Span(address, _extent(array), base.owner if type(base) is Bytes else array)


def _extent(array: np.ndarray) -> int:
    """How many bytes lie between the address of a non-empty array and its highest byte."""
    if array.flags.forc:
        return array.nbytes
    steps = zip(array.shape, array.strides, strict=True)
    return array.itemsize + sum((length - 1) * stride for length, stride in steps if stride > 0)


def _root(array: np.ndarray) -> object:
    """The last object in the chain of bases of `array`."""
    owner: object = array
    base: object
    while True:
        if isinstance(owner, np.ndarray):
            base = owner.base
        elif isinstance(owner, memoryview):
            base = owner.obj
        else:  # The stride tricks put an object of their own between two arrays.
            base = getattr(owner, "base", None)
            base = base if isinstance(base, np.ndarray) else None
        if base is None:
            return owner
        owner = base


def _is_heap(root: object) -> bool:
    return root.flags.owndata if isinstance(root, np.ndarray) else type(root) in (bytes, bytearray)


def is_on_heap(array: np.ndarray) -> bool:
    """Whether `array` is known not to lie in a mapped file."""
    return _is_heap(_root(array))


def is_in_python_map(array: np.ndarray) -> bool:
    """Whether `array` lies in an ``mmap.mmap``."""
    return isinstance(_root(array), mmap.mmap)


def is_in_copied_file(array: np.ndarray) -> bool:
    """Whether `array` lies in a map of a file that was opened with ``ACCESS_COPY``, or mode "c"."""
    root = _root(array)
    return isinstance(root, mmap.mmap) and "ACCESS_COPY" in repr(root) and _file_length(root) > 0


def region_of(array: np.ndarray) -> regions.Region:
    """The region that holds the first element of `array`. Raises OSError."""
    if isinstance(root := _root(array), mmap.mmap):
        mappings.note(root)
    return regions.region_at(array.ctypes.data)


def keep_mapped(array: np.ndarray) -> np.ndarray:
    """`array`, or if it lies in an ``mmap.mmap``, a view that makes ``close`` refuse.

    NumPy's own arrays, ``np.memmap`` among them, let the map be closed under them.
    """
    root = _root(array)
    if not isinstance(root, mmap.mmap) or array.size == 0:
        return array
    mappings.note(root)
    whole = np.frombuffer(root, np.uint8)
    span = Span(whole.ctypes.data, whole.size, (whole, array))
    memory = np.asarray(Bytes(span, readonly=not array.flags.writeable))
    offset = array.ctypes.data - span.address
    return np.ndarray(array.shape, array.dtype, memory, offset, array.strides)


def check_source(array: np.ndarray) -> None:
    """Raise a Refusal if `array` lies in a map that was closed, or past the end of its file."""
    if array.base is None:
        return
    root = _root(array)
    if _is_heap(root) or array.size == 0:
        return
    if isinstance(root, mmap.mmap):
        if root.closed:
            raise Refusal(ValueError, "is in a memory map that was closed. Load the file again.")
        if length := _file_length(root):
            offset = mappings.offset_of(root)
            if length < offset + len(root):
                start = offset + array.ctypes.data - mappings.address_of(root)
                check_file_length(length, start + _extent(array))
            return
    if regions.read_would_fault(array.ctypes.data + _extent(array) - 1):
        raise Refusal(
            ValueError,
            "is in a memory map that was closed, or whose file has been cut. Load the file again.",
        )


def _file_length(memory: mmap.mmap) -> int:
    """The present length of the file of a map. It is 0 for a device, and where it is unknown."""
    try:
        return memory.size()
    except (OSError, ValueError):
        return 0


def check_file_length(length: int, needed: int) -> None:
    """Raise a Refusal if an array that ends at byte `needed` of its file is no longer all there."""
    if length < needed:
        raise Refusal(
            ValueError,
            f"ends at byte {needed} of a mapped file that has been cut to {length} bytes. "
            "Load the file again.",
        )

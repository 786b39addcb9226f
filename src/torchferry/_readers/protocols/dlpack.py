"""Looks inside DLPack capsules, for what neither torch nor NumPy tells."""

import ctypes
from typing import NoReturn

from torchferry._errors import Refusal

_NAMES = (b"dltensor", b"dltensor_versioned")


class _VersionedHeader(ctypes.Structure):
    """The start of DLPack's DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


class TensorHeader(ctypes.Structure):
    """The start of DLPack's DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_capsule(x: object) -> bool:
    """Whether `x` is a DLPack capsule, used or not."""
    if (type(x).__module__, type(x).__name__) != ("builtins", "PyCapsule"):
        return False
    return (_capsule_name(x) or b"").removeprefix(b"used_") in _NAMES


def header(capsule: object) -> tuple[TensorHeader, bool]:
    """The tensor in a capsule, valid until that is used, and whether it is marked read-only."""
    name = _capsule_name(capsule)
    if name not in _NAMES:
        raise Refusal(ValueError, "is a DLPack capsule that has been used. Export the array again.")
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return TensorHeader.from_address(address), False
    is_read_only = bool(_VersionedHeader.from_address(address).flags & 1)
    return TensorHeader.from_address(address + ctypes.sizeof(_VersionedHeader)), is_read_only


class Capsule:
    """Offers a bare capsule as an array would, once."""

    def __init__(self, capsule: object) -> None:
        tensor, _ = header(capsule)
        self._capsule = capsule
        self._device = tensor.device_type, tensor.device_id
        self.strides = tensor.strides[: tensor.ndim] if tensor.strides else None

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(self, **options: object) -> object:
        return self._capsule

    def copy(self) -> NoReturn:
        """Asked for in place of a negative stride that only NumPy could have read."""
        raise Refusal(ValueError, "is a DLPack capsule with a negative stride. Export a copy.")

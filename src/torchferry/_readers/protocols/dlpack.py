"""Looks inside DLPack capsules, for what neither torch nor NumPy tells."""

import ctypes
import math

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
    """DLPack's DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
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


def check_layout(tensor: TensorHeader) -> None:
    """Refuse a layout on which torch aborts the process (seen on 2.13), or reads from address 0."""
    if tensor.ndim < 0 or (tensor.ndim and not tensor.shape):
        raise Refusal(ValueError, "is a DLPack export with no valid shape.")
    shape = tensor.shape[: tensor.ndim] if tensor.ndim else []
    strides = tensor.strides[: tensor.ndim] if tensor.strides else []
    if any(stride < 0 for stride in strides):
        raise Refusal(ValueError, "is a DLPack export with a negative stride. Export a copy.")
    count = math.prod(max(size, 1) for size in shape)
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=False))
    is_too_large = max(count, span) * tensor.bits * tensor.lanes >= 8 * 2**63
    if is_too_large or any(size < 0 for size in shape) or not (tensor.data or 0 in shape):
        raise Refusal(ValueError, f"is a DLPack export of shape {shape} that no memory can hold.")


class Capsule:
    """Offers a bare capsule as an array would, once."""

    def __init__(self, capsule: object) -> None:
        tensor, _ = header(capsule)
        self._capsule = capsule
        self._device = tensor.device_type, tensor.device_id

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(self, **options: object) -> object:
        return self._capsule

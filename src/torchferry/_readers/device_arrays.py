"""Reader of arrays in the memory of an accelerator, such as CuPy's and JAX's."""

from typing import Any

from torch.utils.dlpack import from_dlpack

from torchferry._readers.source import OnDevice

# DLPack's codes for memory that the CPU can read: plain, and pinned by CUDA or ROCm.
_HOST = (1, 3, 11)


def is_on_device(x: Any) -> bool:
    """Whether `x` offers, by DLPack, memory that lies on an accelerator."""
    if not hasattr(type(x), "__dlpack_device__"):
        return False
    try:
        return x.__dlpack_device__()[0] not in _HOST
    except (BufferError, TypeError, AttributeError):  # sharded, say, or a tracer
        return False


def read(x: Any, is_immutable: bool) -> OnDevice:
    """DLPack orders the tensor after the work that makes `x`."""
    # On a negative stride, torch.from_dlpack aborts the process.
    if any(stride < 0 for stride in getattr(x, "strides", None) or ()):
        return OnDevice(from_dlpack(x.copy()), "has a negative stride", is_copy=True)
    reason = "is immutable, and a device has no copy on write" if is_immutable else ""
    return OnDevice(from_dlpack(x), reason)

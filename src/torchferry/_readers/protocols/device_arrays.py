"""Reader of arrays in the memory of an accelerator, such as CuPy's, JAX's and Numba's."""

from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from torchferry._errors import Refusal, a_type
from torchferry._readers.protocols import dlpack
from torchferry._readers.source import OnDevice
from torchferry._rules import transforms

# DLPack's codes for memory that the CPU can read: plain, and pinned by CUDA or ROCm.
_HOST = (1, 3, 11)
_CUDA, _CUDA_MANAGED = 2, 13


def is_on_device(x: Any) -> bool:
    """Whether `x` offers memory that lies on an accelerator."""
    if not hasattr(type(x), "__dlpack_device__"):
        return _has_cuda_interface(x)
    try:
        return x.__dlpack_device__()[0] not in _HOST
    except (BufferError, TypeError, AttributeError):  # sharded, say, or a tracer
        return False


def _has_cuda_interface(x: object) -> bool:
    # Not by getattr, which a proxy or a lazy module answers whatever the name.
    name, cls = "__cuda_array_interface__", type(x)
    return hasattr(cls, name) or (bool(cls.__dictoffset__) and name in vars(x))


def read(x: Any, is_immutable: bool) -> OnDevice:
    """A tensor with the values of `x`, on its memory unless a write must not reach that."""
    if hasattr(x, "copy") and any(stride < 0 for stride in getattr(x, "strides", None) or ()):
        return OnDevice(_view(x.copy())[0], "has a negative stride")
    tensor, is_read_only = _view(x)
    if not (is_immutable or is_read_only) or tensor.is_cpu:
        return OnDevice(tensor)
    copy = tensor.clone()
    # The owner of `x` does not know torch's stream, and may reuse the memory once we return.
    torch.get_device_module(copy.device).current_stream(copy.device).synchronize()
    return OnDevice(copy, "is immutable, and a device has no copy on write")


def _view(x: Any) -> tuple[torch.Tensor, bool]:
    """A tensor on the memory of `x`, and whether that is marked read-only."""
    if hasattr(type(x), "__dlpack__"):
        export = _Export(x)
        tensor = from_dlpack(export)  # which waits for the work that makes `x`
        if tensor.numel() and tensor.data_ptr() == export.address_before_offset:  # on torch 2.9
            problem = "is a DLPack export with a byte offset, which this torch ignores."
            raise Refusal(ValueError, f"{problem} Export a copy.")
        return tensor, export.is_read_only
    interface = dict(x.__cuda_array_interface__)
    if interface.get("mask") is not None:
        raise Refusal(ValueError, f"is {a_type(x)} with a mask on a device. Fill it first.")
    if any(stride < 0 for stride in interface.get("strides") or ()):
        raise Refusal(ValueError, f"is {a_type(x)} with a negative stride. Copy it first.")
    has_pending_work = interface.pop("stream", None) is not None
    address, is_read_only = interface["data"]
    offer = _CudaInterface(x, {**interface, "data": (address, False)})  # torch 2.13 refuses True
    # Given a device, or under a default one, torch copies the memory there.
    with transforms.suspended():
        tensor = torch.as_tensor(offer)
    if has_pending_work:
        torch.cuda.synchronize(tensor.device)
    return tensor, bool(is_read_only)


class _CudaInterface:
    def __init__(self, owner: object, interface: dict[str, object]) -> None:
        self.owner = owner
        self.__cuda_array_interface__ = interface


class _Export:
    """Passes on the DLPack export of an array, since torch 2.13 ignores its read-only flag.

    It also presents CUDA's managed memory, which torch 2.13 refuses, as plain CUDA memory.
    """

    def __init__(self, array: Any) -> None:
        self._array = array
        self.is_read_only = False
        self.address_before_offset: int | None = None  # if the export has an offset

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, index = self._array.__dlpack_device__()
        return _CUDA if kind == _CUDA_MANAGED else kind, index

    def __dlpack__(self, **options: object) -> object:
        capsule = self._array.__dlpack__(**options)
        tensor, self.is_read_only = dlpack.header(capsule)
        dlpack.check_layout(tensor)
        self.address_before_offset = tensor.data if tensor.byte_offset else None
        if tensor.device_type == _CUDA_MANAGED:
            tensor.device_type = _CUDA
        return capsule

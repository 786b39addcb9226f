"""The functions of libtorch through which the C core reads a tensor.

Each takes a few nanoseconds, where a call through Python takes fifty. DLPack's C exchange table
would need most of those calls: it shows neither the size of the storage nor the lazy bits, and it
counts as a write, which sets off copy on write. If anything here is missing, Python reads
tensors.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchferry._compat.names import optional

# In the order of the fields of `Libtorch` in _native/tensors.c.
_FUNCTIONS = (
    # From torch's stable C ABI.
    "aoti_torch_get_device_type",
    "aoti_torch_get_layout",
    "aoti_torch_get_dtype",
    "aoti_torch_get_dim",
    "aoti_torch_get_storage_offset",
    "aoti_torch_get_storage_size",
    "aoti_torch_get_sizes",
    "aoti_torch_get_strides",
    "aoti_torch_get_data_ptr",
    # torch 2.9 lacks this one. It has no write hook either, so it loses little by the one above.
    "torch_get_const_data_ptr" if torch.__version__ >= "2.10" else "aoti_torch_get_data_ptr",
    # The stable ABI lacks these. A C++ name spells out its arguments, so it cannot change unseen.
    "_ZN2at6native7is_conjERKNS_6TensorE",
    "_ZN2at6native6is_negERKNS_6TensorE",
    "_ZNK3c1010TensorImpl13requires_gradEv",
)

_extension_path: str | None = optional("torch._C:__file__", None)
_impl_address = optional("torch:Tensor._cdata", None)


class Libtorch(NamedTuple):
    """What the C core needs to call libtorch."""

    functions: tuple[int, ...]
    # Where a Python tensor keeps its at::Tensor, in bytes.
    handle_offset: int
    # The ABI's numbers for the CPU, for the strided layout and for each dtype.
    cpu: int
    strided: int
    dtypes: tuple[int, ...]


def find(dtype_names: Sequence[str]) -> Libtorch | None:
    """The functions of the running torch, or None if it lacks any."""
    offset, functions = _handle_offset(), addresses(*_FUNCTIONS)
    constants = ["device_type_cpu", "layout_strided", *(f"dtype_{name}" for name in dtype_names)]
    getters = addresses(*(f"aoti_torch_{name}" for name in constants))
    if offset is None or functions is None or getters is None:
        return None
    cpu, strided, *codes = (ctypes.CFUNCTYPE(ctypes.c_int32)(getter)() for getter in getters)
    return Libtorch(functions, offset, cpu, strided, tuple(codes))


def addresses(*names: str) -> tuple[int, ...] | None:
    """The addresses of functions of libtorch, or None if it lacks any."""
    if _extension_path is None:
        return None
    try:
        library = ctypes.CDLL(_extension_path)  # a look-up searches its dependencies too
        return tuple(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names)
    except (AttributeError, OSError):
        return None


def _handle_offset() -> int | None:
    """An at::Tensor is one pointer, first in a Python tensor, or after a flag in torch 2.9."""
    if _impl_address is None:
        return None
    tensor, start = torch.empty(0, device="cpu"), object.__basicsize__
    for offset in (start, start + ctypes.sizeof(ctypes.c_void_p)):
        if ctypes.c_void_p.from_address(id(tensor) + offset).value == _impl_address.__get__(tensor):
            return offset
    return None

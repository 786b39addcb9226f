"""The functions of libtorch through which the C core reads a tensor.

Each takes a few nanoseconds, where a call through Python takes fifty. If one is missing, the core
reads tensors through `exchange`, and without that too, Python reads them.
"""

import ctypes
import os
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
    # The stable ABI lacks these.
    "at::native::is_conj",
    "at::native::is_neg",
    "c10::TensorImpl::requires_grad",
)

# The exported names of C++ functions, from GCC or Clang and from Microsoft's compiler. Such a name
# spells out the function's arguments, so those cannot change unseen.
_EXPORTED = {
    "at::native::is_conj": (
        "_ZN2at6native7is_conjERKNS_6TensorE",
        "?is_conj@native@at@@YA_NAEBVTensor@2@@Z",
    ),
    "at::native::is_neg": (
        "_ZN2at6native6is_negERKNS_6TensorE",
        "?is_neg@native@at@@YA_NAEBVTensor@2@@Z",
    ),
    "c10::TensorImpl::requires_grad": (
        "_ZNK3c1010TensorImpl13requires_gradEv",
        "?requires_grad@TensorImpl@c10@@QEBA_NXZ",
    ),
    "c10::impl::cow::materialize_cow": (
        "_ZN3c104impl3cow15materialize_cowEPNS_11StorageImplE",
        "?materialize_cow@cow@impl@c10@@YAXPEAUStorageImpl@3@@Z",
    ),
    "c10::alloc_cpu": ("_ZN3c109alloc_cpuEm", "?alloc_cpu@c10@@YAPEAX_K@Z"),
    "c10::free_cpu": ("_ZN3c108free_cpuEPv", "?free_cpu@c10@@YAXPEAX@Z"),
}

_extension_path: str | None = optional("torch._C:__file__", None)
_impl_address = optional("torch:Tensor._cdata", None)
WORD = ctypes.sizeof(ctypes.c_void_p)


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
    offset, functions = handle_offset(), addresses(*_FUNCTIONS)
    constants = ["device_type_cpu", "layout_strided", *(f"dtype_{name}" for name in dtype_names)]
    getters = addresses(*(f"aoti_torch_{name}" for name in constants))
    if offset is None or functions is None or getters is None:
        return None
    cpu, strided, *codes = (ctypes.CFUNCTYPE(ctypes.c_int32)(getter)() for getter in getters)
    return Libtorch(functions, offset, cpu, strided, tuple(codes))


def words_at(address: int, count: int) -> list[int]:
    """The first `count` pointers or sizes of a struct."""
    return list((ctypes.c_size_t * count).from_address(address))


def addresses(*names: str) -> tuple[int, ...] | None:
    """The addresses of functions of libtorch, or None if it lacks any."""
    if _extension_path is None:
        return None
    try:
        return tuple(_address(name, _extension_path) for name in names)
    except (AttributeError, OSError):
        return None


def _address(name: str, extension_path: str) -> int:
    gnu, microsoft = _EXPORTED.get(name, (name, name))
    if os.name == "nt":  # torch has loaded both libraries, so their bare names find them.
        function = ctypes.CDLL("c10.dll" if name.startswith("c10::") else "torch_cpu.dll")[
            microsoft
        ]
    else:  # A look-up searches the extension's dependencies too.
        function = ctypes.CDLL(extension_path)[gnu]
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def handle_offset() -> int | None:
    """An at::Tensor is one pointer, first in a Python tensor, or after a flag in torch 2.9."""
    if _impl_address is None:
        return None
    tensor, start = torch.empty(0, device="cpu"), object.__basicsize__
    for offset in (start, start + WORD):
        if ctypes.c_void_p.from_address(id(tensor) + offset).value == _impl_address.__get__(tensor):
            return offset
    return None

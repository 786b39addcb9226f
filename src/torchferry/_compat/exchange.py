"""How the C core reads a tensor where `libtorch` lacks a function: by DLPack's C exchange table.

The table shows neither the lazy bits nor the size of the storage, and a call through Python for
each would take longer than all of ``torch.stack``. So those are found in torch's structs, by
comparing tensors that differ in one thing. An export counts as a write, which sets off copy on
write, so this is the second choice.
"""

import ctypes
from typing import NamedTuple

import torch

from torchferry._compat.libtorch import WORD, handle_offset, words_at
from torchferry._compat.names import optional

_tensor_impl = optional("torch:Tensor._cdata", None)
_storage_impl = optional("torch:UntypedStorage._cdata", None)

# A TensorImpl has at least this many words, and a StorageImpl at least 11.
_TENSOR_WORDS, _STORAGE_WORDS = 22, 8


class Exchange(NamedTuple):
    """What _native/tensors_by_dlpack.c needs. The offsets are in bytes."""

    export: int  # the address of dltensor_from_py_object_no_sync
    handle: int  # of the pointer to the c10::TensorImpl, in a Python tensor
    storage: int  # of three fields of the TensorImpl
    autograd: int
    keys: int
    data: int  # of two fields of the c10::StorageImpl
    size: int
    lazy_bits: int  # the dispatch keys of lazy conjugation and negation


def find() -> Exchange | None:
    """The table of the running torch, or None if it has none, or its structs are not as known."""
    export, handle = _export_function(), handle_offset()
    if not export or handle is None or _storage_impl is None:
        return None
    with torch.inference_mode(False):
        plain = torch.empty(1237, dtype=torch.complex64, device="cpu")
        tracked = plain.detach().requires_grad_()
        storage = _storage_impl.__get__(plain.untyped_storage())
        own, inner = _words_of(plain), words_at(storage, _STORAGE_WORDS)
        conjugate = _differences(plain.detach(), plain.conj().detach())
        negative = _differences(plain.imag.detach(), plain.conj().imag.detach())
    try:
        (keys,) = (i for i, bit in conjugate.items() if bit != negative.get(i, bit))
        (autograd,) = (i for i, word in enumerate(_words_of(tracked)) if word and not own[i])
        words = (
            own.index(storage),
            autograd,
            keys,
            *map(inner.index, (plain.data_ptr(), plain.nbytes)),
        )
    except ValueError:
        return None
    offsets = (WORD * word for word in words)
    return Exchange._make((export, handle, *offsets, conjugate[keys] | negative[keys]))


def _export_function() -> int | None:
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if capsule is None:
        return None
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    is_version_1 = ctypes.c_uint32.from_address(table).value == 1
    return words_at(table, 6)[5] if is_version_1 else None


def _words_of(tensor: torch.Tensor) -> list[int]:
    return words_at(_tensor_impl.__get__(tensor), _TENSOR_WORDS)


def _differences(a: torch.Tensor, b: torch.Tensor) -> dict[int, int]:
    """The words of `b` that are those of `a` with one more bit, by position, and that bit."""
    twin = a.detach()  # It differs from `a` in the pointers that are each tensor's own.
    words = enumerate(zip(_words_of(a), _words_of(twin), _words_of(b), strict=True))
    return {i: x ^ y for i, (x, same, y) in words if x == same < y and (x ^ y).bit_count() == 1}

"""Tensors on borrowed memory, and the record of which storages those are."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from torchferry._compat import modes
from torchferry._compat import storage as compat_storage
from torchferry._memory.support import Unavailable
from torchferry._rules import dtypes

# One item for each loan. The C core holds this list and tests whether it is empty.
ACTIVE: list[None] = []


class Span(NamedTuple):
    """The bytes from an array's first element to its last, and what keeps them valid."""

    address: int
    size: int
    owner: object


def span_size(array: np.ndarray) -> int:
    """The size of the span of a non-empty array, gaps included."""
    if array.flags.forc:
        return array.nbytes
    steps = zip(array.shape, array.strides, strict=True)
    return array.itemsize + sum((length - 1) * stride for length, stride in steps)


def span_of(array: np.ndarray) -> Span:
    """The span of a non-empty array without negative strides."""
    return Span(array.ctypes.data, span_size(array), array)


class _Loan(NamedTuple):
    span: Span
    # Whether writes land in the span itself, so that the address does not reveal them.
    written_in_place: bool


_LOANS: dict[int, _Loan] = {}


class _Bytes:
    """Offers a span to NumPy, and is the base that keeps it alive."""

    def __init__(self, span: Span, *, readonly: bool) -> None:
        self.span = span
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (span.size,),
            "data": (span.address, readonly),
        }


class _LentBytes(_Bytes):
    """Bytes that one storage alone refers to, so that they and its loan end together."""

    storage: int | None = None
    # Module globals may be gone when the last tensors die at exit.
    _loans, _active = _LOANS, ACTIVE

    def record(self, storage: int, loan: _Loan) -> None:
        self._active.append(None)
        self._loans[storage] = loan
        self.storage = storage

    def __del__(self) -> None:
        if self.storage is not None:
            self._loans.pop(self.storage, None)
            self._active.pop()


def lend(
    span: Span, like: np.ndarray, protect: Callable[[int, int], bool] | None = None
) -> torch.Tensor:
    """A tensor on `span` with the dtype, shape and strides of `like`.

    Unless the span may be written to, `protect(storage, address)` must make the
    storage leave it before the first write.
    """
    global _storage_of
    try:
        _storage_of = compat_storage.storage_impl_getter()
    except RuntimeError as error:
        raise Unavailable(str(error)) from error
    if modes.has_dispatch_modes() and protect is not None:
        raise Unavailable("a tracer or dispatch mode is active, and could keep it unprotected")
    lent = _LentBytes(span, readonly=False)
    array = np.ndarray(like.shape, like.dtype, np.asarray(lent), 0, like.strides)
    tensor = dtypes.view_as_tensor(array)
    # Under a torch.func transform the storage belongs to a tensor inside the result.
    plain = torch.func.debug_unwrap(tensor)
    if type(plain) is not torch.Tensor or _data_address(plain) != span.address:
        raise Unavailable("an active torch mode replaced the tensor")
    storage = _storage_of(plain)
    if protect is not None and not protect(storage, span.address):
        raise Unavailable("torch's storage did not take the hook")
    lent.record(storage, _Loan(span, written_in_place=protect is None))
    return tensor


# Set by the first loan; until then there is nothing to find. Calling torch's function
# directly halves the time of a miss, which every to_numpy pays.
_storage_of: Callable[[torch.Tensor], int] = id

# Where there is a write hook, data_ptr() sets it off.
_data_address = getattr(torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr)


def shared_view(tensor: torch.Tensor) -> np.ndarray | None:
    """A read-only array on `tensor` if it still shares read-only memory, else None.

    The array keeps that memory alive by itself, whatever becomes of the tensor.
    """
    try:
        if _storage_of(tensor) not in _LOANS:
            return None
    except RuntimeError:  # Sparse and wrapper tensors have no storage.
        return None
    return _view_of_loan(tensor)


def _view_of_loan(tensor: torch.Tensor) -> np.ndarray | None:
    loan = _LOANS.get(_storage_of(tensor))
    dtype = dtypes.TO_NUMPY.get(tensor.dtype)
    if loan is None or dtype is None or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return None
    if loan.written_in_place and not tensor.is_inference() and compat_storage.write_count(tensor):
        return None
    offset = 0  # An empty tensor has no address, and its offset may lie anywhere.
    if tensor.numel():
        offset = int(tensor.storage_offset()) * dtype.itemsize
        if _data_address(tensor) != loan.span.address + offset:
            return None
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    memory = np.asarray(_Bytes(loan.span, readonly=True))
    return np.ndarray(tensor.shape, dtype, memory, offset, strides)

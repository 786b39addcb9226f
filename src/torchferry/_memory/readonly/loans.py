"""Tensors on borrowed memory, and the record of which storages those are."""

import weakref
from collections.abc import Callable

import numpy as np
import torch

from torchferry._compat import modes
from torchferry._compat import storage as compat_storage
from torchferry._compat.storage import data_address
from torchferry._memory.sources import Bytes, Span
from torchferry._memory.switches import Unavailable
from torchferry._memory.system.mappings import list_while_alive
from torchferry._rules import dtypes

# The loans, by the address of their storage. The C core tests whether this is empty.
ACTIVE: dict[int, weakref.ref["Loan"]] = {}


class Loan(Bytes):
    """Bytes that one storage alone refers to, so that the loan ends when the storage lets go."""

    _storage: int | None = None
    _storage_object: Callable[[], torch.UntypedStorage | None] = staticmethod(lambda: None)
    is_written_in_place = False

    def __init__(self, span: Span) -> None:
        super().__init__(span, readonly=False)
        self.span: Span | None = span

    def tensor(
        self, like: np.ndarray, protect: Callable[[int, int], bool] | None = None
    ) -> torch.Tensor:
        """The tensor on these bytes, with the dtype, shape and strides of `like`.

        Unless they may be written to, `protect(storage, address)` must make the storage
        move to a copy before its first write. Raises Unavailable.
        """
        global _storage_of
        span = self.span
        assert span is not None
        try:
            _storage_of = compat_storage.storage_impl_getter()
        except RuntimeError as error:
            raise Unavailable(str(error)) from error
        if modes.has_dispatch_modes() and protect is not None:
            raise Unavailable("a tracer or dispatch mode is active, and could keep it unprotected")
        array = np.ndarray(like.shape, like.dtype, np.asarray(self), 0, like.strides)
        tensor = dtypes.view_as_tensor(array)
        # Under a torch.func transform the storage belongs to a tensor inside the result.
        plain = torch.func.debug_unwrap(tensor)
        if type(plain) is not torch.Tensor or data_address(plain) != span.address:
            raise Unavailable("an active torch mode replaced the tensor")
        storage = _storage_of(plain)
        if protect is not None and not protect(storage, span.address):
            raise Unavailable("torch's storage did not take the hook")
        if protect is not None:
            self._storage_object = weakref.ref(plain.untyped_storage())
        self._storage, self.is_written_in_place = storage, protect is None
        list_while_alive(ACTIVE, storage, self)
        return tensor

    def has_tensors(self) -> bool:
        """Whether a tensor may still have the storage. An array from `to_numpy` has none."""
        storage = self._storage_object()
        if storage is None or not compat_storage.can_count_references():
            return True
        return compat_storage.reference_count(storage) > 1

    def end(self) -> None:
        """Let go of the memory. Nothing may be reading it through the storage."""
        storage, self._storage = self._storage, None
        if storage is not None:
            ACTIVE.pop(storage, None)
        self.span = self.owner = None


# Set by the first loan; until then there is nothing to find. Calling torch's function
# directly halves the time of a miss, which every to_numpy pays.
_storage_of: Callable[[torch.Tensor], int] = id


def shared_view(tensor: torch.Tensor) -> np.ndarray | None:
    """A read-only array on `tensor` if it still shares read-only memory, else None.

    The array keeps that memory alive by itself, whatever becomes of the tensor.
    """
    try:
        reference = ACTIVE.get(_storage_of(tensor))
    except RuntimeError:  # Sparse and wrapper tensors have no storage.
        return None
    if reference is None or (loan := reference()) is None or (span := loan.span) is None:
        return None
    return _view(tensor, span, loan.is_written_in_place)


def _view(tensor: torch.Tensor, span: Span, written_in_place: bool) -> np.ndarray | None:
    dtype = dtypes.TO_NUMPY.get(tensor.dtype)
    if dtype is None or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return None
    if written_in_place and not tensor.is_inference() and compat_storage.write_count(tensor):
        return None
    offset = 0  # An empty tensor has no address, and its offset may lie anywhere.
    if tensor.numel():
        offset = int(tensor.storage_offset()) * dtype.itemsize
        if data_address(tensor) != span.address + offset:
            return None
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    memory = np.asarray(Bytes(span, readonly=True))
    return np.ndarray(tensor.shape, dtype, memory, offset, strides)

"""Shared variables whose current value stays on a device.

Every backend reads a shared variable straight from its cell, a list of one array, and the C
backend writes into that array. So the cell can hold no proxy, and no hook reports such a write.
But whoever can do either holds a reference to the cell or to the array. While there is such a
holder, each update is written through and each call uploads afresh. While there is none, the value
stays on the device until the variable's container is read.

On the CPU none of this is needed: the cell holds a view of the tensor.
"""

import copy
import sys
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from pytensor.link.basic import Container

from torchferry._api import to_torch
from torchferry.pytensor._core.types import Cell, Value


def shares_host_memory(device: torch.device) -> bool:
    return device.type == "cpu"


def upload(array: npt.ArrayLike, device: torch.device) -> torch.Tensor:
    tensor: torch.Tensor = to_torch(np.asarray(array), device=device, copy=True)
    return tensor


def download(tensor: torch.Tensor, dtype: str) -> npt.NDArray[Any]:
    # The array owns its memory, so its reference count shows whether anyone else can write to it.
    array = np.empty(tensor.shape, dtype)
    torch.from_numpy(array).copy_(tensor)
    return array


def _references(holder: list[Value]) -> int:
    return sys.getrefcount(holder[0])


_SOLE_REFERENCE_COUNT = _references([object()])


class DeviceContainer(Container):
    """What the container of a shared variable becomes once a device function uses it."""

    # The cell, in a list of its own for `_references`.
    _held: list[Cell]
    _tensor: torch.Tensor | None
    _cell_is_stale: bool

    @classmethod
    def adopt(cls, container: Container) -> "DeviceContainer":
        """Convert `container` in place, since every clone of the variable refers to it."""
        if not isinstance(container, cls):
            cell = vars(container).pop("storage")
            container.__class__ = cls
            container.storage = cell
        assert isinstance(container, cls)
        return container

    @property
    def storage(self) -> Cell:
        """The cell, brought up to date. The caller may change it, so the tensor is dropped."""
        if self._cell_is_stale:
            assert self._tensor is not None
            self._held[0][0] = download(self._tensor, self.type.dtype)
        self._tensor, self._cell_is_stale = None, False
        return self._held[0]

    @storage.setter
    def storage(self, cell: Cell) -> None:
        self._held, self._tensor, self._cell_is_stale = [cell], None, False

    def _overwrite(self, value: Value) -> None:
        # A value that is about to be replaced need not be fetched.
        plain = self._plain([None])
        plain.value = value
        self._held[0][0] = plain.storage[0]
        self._tensor, self._cell_is_stale = None, False

    data = value = property(Container.__get__, _overwrite)

    def read(self, device: torch.device) -> torch.Tensor:
        """The current value, on `device`."""
        if self._tensor is not None:
            return self._tensor.to(device)
        tensor = upload(self._held[0][0], device)
        if not self._others_hold_cell() and not self._others_hold_array():
            self._tensor = tensor
        return tensor

    def peek(self) -> Value:
        """The current value, as the tensor or the array that holds it."""
        return self._held[0][0] if self._tensor is None else self._tensor

    def prepare(self, tensor: torch.Tensor) -> Value:
        """The part of an update that can fail. Pass the result to `commit`."""
        if self._others_hold_cell():
            return download(tensor, self.type.dtype)
        return tensor

    def commit(self, value: Value) -> None:
        if isinstance(value, torch.Tensor):
            self._tensor, self._cell_is_stale = value, True
        else:
            self._held[0][0] = value
            self._tensor, self._cell_is_stale = None, False

    def _others_hold_cell(self) -> bool:
        return _references(self._held) > _SOLE_REFERENCE_COUNT

    def _others_hold_array(self) -> bool:
        return (
            _references(self._held[0]) > _SOLE_REFERENCE_COUNT or not self._held[0][0].flags.owndata
        )

    def _plain(self, cell: Cell) -> Container:
        return Container(
            self.type,
            cell,
            readonly=self.readonly,
            strict=self.strict,
            allow_downcast=self.allow_downcast,
            name=self.name,
        )

    def __reduce__(self) -> tuple[object, ...]:
        return object.__new__, (Container,), vars(self._plain(self.storage))

    def __deepcopy__(self, memo: dict[int, object]) -> Container:
        # The memo goes by id, so it must keep this temporary alive, and deepcopy sees to that.
        return copy.deepcopy(self._plain(self.storage), memo)


class ForwardingContainer(Container):
    """A function's own container for such a variable, which holds no reference to the cell."""

    def __init__(self, target: DeviceContainer) -> None:
        super().__init__(target.type, [None], name=target.name)
        self.target = target

    data = value = property(
        lambda self: self.target.value, lambda self, value: setattr(self.target, "value", value)
    )

    def __reduce__(self) -> tuple[object, ...]:
        return self.target.__reduce__()

    def __deepcopy__(self, memo: dict[int, object]) -> Container:
        return copy.deepcopy(self.target, memo)

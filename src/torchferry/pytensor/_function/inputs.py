"""Where a function reads each of its inputs, and writes the updates of its state."""

from typing import TypeAlias

import torch
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.link.basic import Container

from torchferry.pytensor._core import forms
from torchferry.pytensor._core.types import Cell, Value, Var
from torchferry.pytensor._function import device_state
from torchferry.pytensor._function.arguments import AcceptsTensors


class HostInput:
    """An input whose value lies in a cell on the host: an argument, or state on the CPU."""

    def __init__(self, variable: Var, cell: Cell, is_optional: bool) -> None:
        self.variable = variable
        self.is_optional = is_optional
        self.cell = cell
        self.dtype = forms.dtype_of(variable) if forms.is_dense(variable) else None

    def read(self, device: torch.device) -> Value:
        value = self.cell[0]
        if self.dtype is None or (value is None and self.is_optional):
            return value
        return forms.as_tensor(value, self.dtype, device)

    def peek(self) -> Value:
        return self.cell[0]

    def prepare(self, value: Value) -> Value:
        return forms.as_host(value, self.variable)

    def commit(self, value: Value) -> None:
        self.cell[0] = value


Input: TypeAlias = HostInput | device_state.DeviceContainer


def open_input(
    variable: Var, cell: Cell, device: torch.device, is_optional: bool
) -> tuple[Input, Container]:
    """How we read `variable`, and the container through which PyTensor sets it."""
    is_shared = isinstance(variable, SharedVariable)
    if (
        isinstance(variable, SharedVariable)
        and forms.is_dense(variable)
        and not device_state.shares_host_memory(device)
        and variable.container.storage is cell
    ):
        on_device = device_state.DeviceContainer.adopt(variable.container)
        return on_device, device_state.ForwardingContainer(on_device)
    container = Container(variable, cell)
    if forms.is_dense(variable) and not is_shared:
        container.type = AcceptsTensors(variable.type)
    return HostInput(variable, cell, is_optional), container

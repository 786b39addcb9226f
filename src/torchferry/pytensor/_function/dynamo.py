"""A PyTensor function for callers under torch.compile. Importing this module loads Dynamo.

A function from tensors to tensors becomes one operator of the graph. For any other the graph
breaks, and the ordinary code runs hidden from Dynamo.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from torchferry._compat import dynamo
from torchferry._compile import inputs, snapshots
from torchferry.pytensor._function import graph_operator
from torchferry.pytensor._function.links import GRAPHS, LinkedGraph


class _Filter(Protocol):
    """The type of an input's container."""

    torch_dtype: torch.dtype
    exact_number: type | None

    def filter(self, data: Any, strict: bool, downcast: bool | None, /) -> Any: ...
    def filter_tensor(self, data: torch.Tensor, strict: bool, downcast: bool | None, /) -> Any: ...


class _Machine(Protocol):
    """The callable behind a function."""

    graph: LinkedGraph
    device: torch.device
    fits_in_graph: bool
    inputs: list[Any]
    updates: list[tuple[int, int]]

    def __call__(self) -> Any: ...
    def call_on(self, given: Mapping[int, Any], mapped: tuple[bool, ...], /) -> Any: ...


def filter_input(type_: _Filter, data: Any, strict: bool, downcast: bool | None) -> Any:
    """An argument of the function, checked against its declared type."""
    if is_dynamo_compiling():
        tensor = inputs.array_as_tensor(data)
        if tensor is not None:
            return type_.filter_tensor(snapshots.take(tensor), strict, downcast)
        if isinstance(data, torch.Tensor):
            return type_.filter_tensor(data, strict, downcast)
        if type(data) is type_.exact_number and not strict:
            return type_.filter_tensor(torch.tensor(data, dtype=type_.torch_dtype), strict, False)
        dynamo.break_graph(
            "torchferry.pytensor: a graph can hold only tensors and plain arrays as arguments of "
            "a PyTensor function. Make this argument a tensor."
        )
    return _run_hidden(type_.filter, data, strict, downcast)


def call(vm: _Machine) -> Any:
    """The outputs of the function on the values in its cells. It also makes the updates."""
    if is_dynamo_compiling():
        if vm.fits_in_graph:
            results = _trace_call(vm, {}, ())
            for position, i in vm.updates:
                vm.inputs[i].commit(results[position].detach().numpy())
            return results[: len(results) - len(vm.updates)]
        dynamo.break_graph(
            "torchferry.pytensor: a graph can hold a PyTensor function only if it was made with "
            "coerce_to_numpy=False, has dense inputs and outputs, draws no random numbers, and "
            "updates no state on a GPU. Call this one outside the compiled code."
        )
    return _run_hidden(vm.__call__)


def call_on(vm: _Machine, given: Mapping[int, torch.Tensor], mapped: tuple[bool, ...]) -> Any:
    """The outputs on `given` in place of some inputs, for a batch if any input is `mapped`."""
    if is_dynamo_compiling():
        return _trace_call(vm, given, mapped)
    return _run_hidden(vm.call_on, given, mapped)


def _trace_call(
    vm: _Machine, given: Mapping[int, torch.Tensor], mapped: tuple[bool, ...]
) -> Sequence[torch.Tensor]:
    _bring_up_to_date(vm.graph.key)
    # Dynamo guards on the link's key, and so traces again once there is a new link.
    link = vm.graph.latest
    values = [given[i] if i in given else _as_tensor(x.peek()) for i, x in enumerate(vm.inputs)]
    tensors = [x.to(vm.device) for x in (*values, *link.program.captured)]
    results: Sequence[torch.Tensor] = _operator(link.key, mapped, *tensors)
    return results


def _as_tensor(value: Any) -> torch.Tensor:
    tensor = inputs.array_as_tensor(value)
    if tensor is None and isinstance(value, (torch.Tensor, np.generic)):
        return torch.as_tensor(value)
    if tensor is None:
        dynamo.break_graph("torchferry.pytensor: a graph cannot hold an input that is no array.")
        return torch.as_tensor(value)
    # A copy, since other backends update shared variables in place.
    return snapshots.take(tensor)


@torch.compiler.assume_constant_result
def _bring_up_to_date(key: str) -> None:
    GRAPHS[key].current()


@torch.compiler.allow_in_graph
def _operator(key: str, mapped: tuple[bool, ...], *values: torch.Tensor) -> list[torch.Tensor]:
    return graph_operator.call(key, mapped, values)


@torch.compiler.disable
def _run_hidden(function: Callable[..., object], *arguments: object) -> object:
    return function(*arguments)

"""A PyTensor function for callers under torch.compile.

A function from tensors to tensors becomes one operator of the graph. For any other the graph
breaks, and the ordinary code runs hidden from Dynamo.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from torchferry._compat import dynamo
from torchferry._compile import inputs

if TYPE_CHECKING:
    from torchferry.pytensor._inputs import AcceptsTensors
    from torchferry.pytensor._vm import VM


def filter_input(type_: "AcceptsTensors", data: Any, strict: bool, downcast: bool | None) -> Any:
    """An argument of the function, checked against its declared type."""
    if is_dynamo_compiling():
        tensor = inputs.array_as_tensor(data)
        if tensor is not None:
            return type_.filter_tensor(tensor.clone(), strict, downcast)
        if isinstance(data, torch.Tensor):
            return type_.filter_tensor(data, strict, downcast)
        if type(data) is type_.exact_number and not strict:
            return type_.filter_tensor(torch.tensor(data, dtype=type_.torch_dtype), strict, False)
        dynamo.break_graph(
            "torchferry.pytensor: a graph can hold only tensors and plain arrays as arguments of "
            "a PyTensor function. Make this argument a tensor."
        )
    return _run_hidden(type_.filter, data, strict, downcast)


def call(vm: "VM") -> Any:
    """The outputs of the function on the values in its cells. It also makes the updates."""
    if is_dynamo_compiling():
        if vm.graph_key is not None:
            results = _operator(vm.graph_key, (), *_read_inputs(vm, {}))
            for position, i in vm.updates:
                vm.inputs[i].commit(results[position].detach().numpy())
            return results[: len(results) - len(vm.updates)]
        dynamo.break_graph(
            "torchferry.pytensor: a graph can hold a PyTensor function only if it was made with "
            "coerce_to_numpy=False, has dense inputs and outputs, draws no random numbers, and "
            "updates no state on a GPU. Call this one outside the compiled code."
        )
    return _run_hidden(vm.__call__)


def call_on(vm: "VM", given: Mapping[int, torch.Tensor], mapped: tuple[bool, ...]) -> Any:
    """The outputs on `given` in place of some inputs, for a batch if any input is `mapped`."""
    if is_dynamo_compiling():
        return _operator(vm.graph_key, mapped, *_read_inputs(vm, given))
    return _run_hidden(vm.call_on, given, mapped)


def _read_inputs(vm: "VM", given: Mapping[int, torch.Tensor]) -> list[torch.Tensor]:
    values = [given[i] if i in given else _as_tensor(x.peek()) for i, x in enumerate(vm.inputs)]
    return [x.to(vm.context.device) for x in (*values, *vm.program.captured)]


def _as_tensor(value: Any) -> torch.Tensor:
    tensor = inputs.array_as_tensor(value)
    if tensor is None and isinstance(value, (torch.Tensor, np.generic)):
        return torch.as_tensor(value)
    if tensor is None:
        dynamo.break_graph("torchferry.pytensor: a graph cannot hold an input that is no array.")
        return torch.as_tensor(value)
    # A copy, since other backends update shared variables in place.
    return tensor.clone()


@torch.compiler.allow_in_graph
def _operator(key: str, mapped: tuple[bool, ...], *values: torch.Tensor) -> list[torch.Tensor]:
    from torchferry.pytensor._graph_op import TARGETS
    from torchferry.pytensor._transforms import batch_path

    return TARGETS[key].call(batch_path(mapped), values)


@torch.compiler.disable
def _run_hidden(function: Callable[..., object], *arguments: object) -> object:
    return function(*arguments)

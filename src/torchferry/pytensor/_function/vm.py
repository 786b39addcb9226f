"""The callable behind a PyTensor function: it reads inputs, runs, and updates state."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.link.basic import Container
from torch.compiler import is_dynamo_compiling

from torchferry._api import to_numpy
from torchferry._compat.modes import has_transforms, is_dynamo_waiting
from torchferry.pytensor._core import forks, forms
from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.types import Cell, Value, Var
from torchferry.pytensor._function import device_state
from torchferry.pytensor._function.array_path import ArrayPath, ArrayPaths
from torchferry.pytensor._function.inputs import HostInput, open_input
from torchferry.pytensor._function.links import Link, LinkedGraph
from torchferry.pytensor._graph.complex_factors import retyped
from torchferry.pytensor._program import transforms


class VM:
    """Follows the protocol of PyTensor's virtual machines."""

    allow_gc = True
    # `Function` would put the outputs in the cells, whatever device they are on.
    need_update_inputs = False

    def __init__(
        self,
        graph: FunctionGraph,
        input_cells: Sequence[Cell] | None,
        output_cells: Sequence[Cell] | None,
        context: Context,
    ) -> None:
        forks.use_one_thread_if_forked()
        self.device = device = context.device
        self._differentiable = context.differentiable
        self._outputs = graph.outputs
        self._device_type = device.type
        self._may_autocast = torch.amp.autocast_mode.is_autocast_available(device.type)
        self.storage_map: dict[Var, Cell] = {}
        self.graph = LinkedGraph(graph.inputs, retyped(graph.inputs, graph.outputs), context)
        optional = [_has_default(graph, variable) for variable in graph.inputs]
        cells = input_cells or [[None] for _ in graph.inputs]
        opened = [
            open_input(variable, cell, device, is_optional)
            for variable, cell, is_optional in zip(graph.inputs, cells, optional, strict=True)
        ]
        self.inputs = [source for source, _ in opened]
        self.input_containers = [container for _, container in opened]
        self._output_cells = output_cells or [[None] for _ in graph.outputs]
        self.output_containers = [
            Container(variable, cell, readonly=True)
            for variable, cell in zip(graph.outputs, self._output_cells, strict=True)
        ]
        # Pairs of positions: an output, and the input that it replaces.
        self.updates = sorted(cast("dict[int, int]", graph.update_mapping or {}).items())
        self._returned = len(graph.outputs) - len(self.updates)
        self.shared = [i for i, v in enumerate(graph.inputs) if isinstance(v, SharedVariable)]
        # Whether a graph of torch.compile can hold this function.
        self.fits_in_graph = (
            context.differentiable
            and all(map(forms.is_dense, graph.inputs + graph.outputs))
            and not any(optional)
            and (not self.updates or device_state.shares_host_memory(device))
        )
        self._use(self.graph.latest)

    def _use(self, link: Link) -> None:
        self._link, self._watches = link, link.context.findings.watches
        self._array_paths = ArrayPaths(link, [x.storage for x in self.input_containers])
        # That of the last layout, which the next call will most likely have too.
        self._array_path: ArrayPath | None = None

    def __call__(self, output_subset: object = None) -> list[Value]:
        if is_dynamo_compiling() or is_dynamo_waiting():
            from torchferry.pytensor._function import dynamo

            return list(dynamo.call(self))
        if forks.just_forked:
            forks.use_one_thread_if_forked()
        if self._may_autocast and torch.is_autocast_enabled(self._device_type):
            # The graph declares its dtypes, and compiled code counts on them.
            with torch.autocast(self._device_type, enabled=False):
                return self()
        if self._watches and (link := self.graph.current()) is not self._link:
            self._use(link)
        outputs = None if self._array_path is None else self._array_path()
        if outputs is None:
            outputs = self._run()
        elif self.updates:
            for position, i in self.updates:
                self.inputs[i].commit(outputs[position])
            del outputs[self._returned :]
        # A Scan in another backend reads the cells of its inner function.
        for cell, output in zip(self._output_cells, outputs):  # noqa: B905
            cell[0] = output
        return outputs

    def call_on(self, given: Mapping[int, Value], mapped: tuple[bool, ...]) -> list[Value]:
        """The outputs on tensors that stand for some inputs, by position. It makes no updates.

        `mapped` says which inputs have a batch axis in front. Threads may call this at once.
        """
        if is_dynamo_compiling() or is_dynamo_waiting():
            from torchferry.pytensor._function import dynamo

            return list(dynamo.call_on(self, given, mapped))
        if forks.just_forked:
            forks.use_one_thread_if_forked()
        if self._may_autocast and torch.is_autocast_enabled(self._device_type):
            with torch.autocast(self._device_type, enabled=False):
                return self.call_on(given, mapped)
        link = self.graph.current()
        values = self._kept_for_backward(link, self.read_inputs(link, given))
        return link.program.runner.call(transforms.batch_path(mapped, len(values)), values)

    def fallbacks(self) -> list[Op]:
        return list(self.graph.latest.context.findings.fallen_back)

    def read_inputs(self, link: Link, given: Mapping[int, Value]) -> list[Value]:
        """The program's inputs: arguments, state and captured tensors."""
        device = self.device
        values = [given[i] if i in given else x.read(device) for i, x in enumerate(self.inputs)]
        return values + [tensor.to(device) for tensor in link.program.captured]

    def _run(self) -> list[Value]:
        runner, values = self._link.program.runner, self.read_inputs(self._link, {})
        if self._differentiable:
            results = runner.call((), self._kept_for_backward(self._link, values))
            outputs = results[: self._returned]
        else:
            with torch.no_grad():
                results = runner.call((), values)
            outputs = _as_numpy(results[: self._returned], self._outputs)
        # Everything that can fail comes before the first write to state.
        staged = [self.inputs[i].prepare(forms.detached(results[out])) for out, i in self.updates]
        for (_, i), value in zip(self.updates, staged, strict=True):
            self.inputs[i].commit(value)
        self._array_path = self._array_paths.find(values) or self._array_path
        return outputs

    def _kept_for_backward(self, link: Link, values: list[Value]) -> list[Value]:
        """`values`, with copies of those that may lie on arrays if a backward pass may read them.

        Autograd cannot see a write to an array, by the caller or by the C backend to its state.
        """
        if torch.is_grad_enabled() and (
            has_transforms()
            or link.context.findings.unknown_closures
            or any(map(forms.carries_gradient, values))
        ):
            for i, source in enumerate(self.inputs):
                is_array = isinstance(source, HostInput) and not torch.is_tensor(source.peek())
                if is_array and isinstance(values[i], torch.Tensor):
                    values[i] = values[i].clone()
        return values


def _has_default(graph: FunctionGraph, variable: Var) -> bool:
    """Whether `variable` may be None, because ``pt.default`` gives a value in its place."""
    # By name, since PyTensor 3 has no such Op.
    return any(type(node.op).__name__ == "Default" for node, _ in graph.clients[variable])


def _as_numpy(values: list[Value], variables: Sequence[Var]) -> list[Value]:
    # In one call, so that a device is waited for once.
    arrays = iter(to_numpy([value for value in values if isinstance(value, torch.Tensor)]))
    return [
        forms.as_host(forms.with_settable_flags(next(arrays)), variable)
        if isinstance(value, torch.Tensor)
        else value
        for value, variable in zip(values, variables, strict=False)
    ]

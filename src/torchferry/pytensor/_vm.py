"""The callable behind a PyTensor function: it reads inputs, runs, and updates state."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.fg import FunctionGraph
from pytensor.link.basic import Container
from torch.compiler import is_dynamo_compiling

from torchferry._api import to_numpy
from torchferry._compat import modes
from torchferry._compat.modes import is_dynamo_waiting
from torchferry._rules import dtypes
from torchferry.pytensor import _forks, _shared_variables, _tensors, _transforms
from torchferry.pytensor._complex_factors import retyped
from torchferry.pytensor._graph_op import GraphTarget
from torchferry.pytensor._inductor import Compiled
from torchferry.pytensor._inputs import AcceptsTensors
from torchferry.pytensor._plan import plan
from torchferry.pytensor._program import Segment
from torchferry.pytensor._registry import Context
from torchferry.pytensor._shortcut import Shortcut
from torchferry.pytensor._types import Cell, Value, Var


class _HostInput:
    """An input whose value lies in a cell on the host: an argument, or state on the CPU."""

    def __init__(self, variable: Var, cell: Cell, is_optional: bool) -> None:
        self.variable = variable
        self.is_optional = is_optional
        self.cell = cell
        self.dtype = _tensors.dtype_of(variable) if _tensors.is_dense(variable) else None
        self.container = Container(variable, cell)
        if self.dtype is not None and not isinstance(variable, SharedVariable):
            self.container.type = AcceptsTensors(variable.type)

    def read(self, device: torch.device) -> Value:
        value = self.cell[0]
        if self.dtype is None or (value is None and self.is_optional):
            return value
        return _tensors.as_tensor(value, self.dtype, device)

    def peek(self) -> Value:
        return self.cell[0]

    def prepare(self, value: Value) -> Value:
        return _tensors.as_host(value, self.variable)

    def commit(self, value: Value) -> None:
        self.cell[0] = value


class _TensorCell:
    """A captured tensor, read as if it were the cell of an input."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __getitem__(self, index: int) -> Value:
        return self._tensor.numpy(force=True)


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
        _forks.use_one_thread_if_forked()
        self.context = context
        self._graph = graph
        self._device_type = context.device.type
        self._may_autocast = torch.amp.autocast_mode.is_autocast_available(self._device_type)
        self.storage_map: dict[Var, Cell] = {}
        outputs = retyped(graph.inputs, graph.outputs)
        self.program = plan(graph.inputs, outputs, context, copy_outputs=True, outermost=True)
        self.inputs: list[_HostInput | _shared_variables.DeviceContainer] = []
        self.input_containers: list[Container] = []
        for variable, cell in zip(
            graph.inputs, input_cells or [[None] for _ in graph.inputs], strict=True
        ):
            self._add_input(variable, cell)
        self._output_cells = output_cells or [[None] for _ in graph.outputs]
        self.output_containers = [
            Container(variable, cell, readonly=True)
            for variable, cell in zip(graph.outputs, self._output_cells, strict=True)
        ]
        # Pairs of positions: an output, and the input that it replaces.
        self.updates = sorted(cast("dict[int, int]", graph.update_mapping or {}).items())
        self._returned = len(graph.outputs) - len(self.updates)
        self._shared = [i for i, v in enumerate(graph.inputs) if isinstance(v, SharedVariable)]
        self._gives_tensors = all(map(_tensors.is_dense, graph.outputs))
        self._only_segment = self._segment_for_shortcut(graph)
        self._shortcuts: dict[Compiled, Shortcut] = {}
        self._shortcut: Shortcut | None = None
        self._target = GraphTarget(graph.inputs, outputs, self.program, context)
        # The name of this function in a graph of torch.compile, if one can hold it.
        self.graph_key = self._target.key if self._fits_in_graph() else None

    def _fits_in_graph(self) -> bool:
        return (
            self.context.differentiable
            and all(map(_tensors.is_dense, self._graph.inputs + self._graph.outputs))
            and not any(map(self._has_default, self._graph.inputs))
            and (not self.updates or _shared_variables.shares_host_memory(self.context.device))
        )

    def _add_input(self, variable: Var, cell: Cell) -> None:
        if (
            isinstance(variable, SharedVariable)
            and _tensors.is_dense(variable)
            and not _shared_variables.shares_host_memory(self.context.device)
            and variable.container.storage is cell
        ):
            container = _shared_variables.DeviceContainer.adopt(variable.container)
            self.inputs.append(container)
            self.input_containers.append(_shared_variables.ForwardingContainer(container))
        else:
            source = _HostInput(variable, cell, self._has_default(variable))
            self.inputs.append(source)
            self.input_containers.append(source.container)

    def _has_default(self, variable: Var) -> bool:
        """Whether `variable` may be None, because ``pt.default`` gives a value in its place."""
        # By name, since PyTensor 3 has no such Op.
        return any(type(node.op).__name__ == "Default" for node, _ in self._graph.clients[variable])

    def __call__(self, output_subset: object = None) -> list[Value]:
        if is_dynamo_compiling() or is_dynamo_waiting():
            from torchferry._compile import linked

            return list(linked.call(self))
        if _forks.just_forked:
            _forks.use_one_thread_if_forked()
        if self._may_autocast and torch.is_autocast_enabled(self._device_type):
            # The graph declares its dtypes, and compiled code counts on them.
            with torch.autocast(self._device_type, enabled=False):
                return self()
        outputs = None if self._shortcut is None else self._shortcut()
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

    def call_on(self, given: Mapping[int, torch.Tensor], mapped: tuple[bool, ...]) -> list[Value]:
        """The outputs on tensors that stand for some inputs, by position. It makes no updates.

        `mapped` says which of the program's inputs have a batch axis in front.
        """
        if is_dynamo_compiling() or is_dynamo_waiting():
            from torchferry._compile import linked

            return list(linked.call_on(self, given, mapped))
        if _forks.just_forked:
            _forks.use_one_thread_if_forked()
        if self._may_autocast and torch.is_autocast_enabled(self._device_type):
            with torch.autocast(self._device_type, enabled=False):
                return self.call_on(given, mapped)
        values = self._kept_for_backward(self._read_inputs(given))
        return self.program.variants.call(_transforms.batch_path(mapped), values)

    def _read_inputs(self, given: Mapping[int, torch.Tensor]) -> list[Value]:
        """The program's inputs: arguments, state and captured tensors."""
        device = self.context.device
        values = [given[i] if i in given else x.read(device) for i, x in enumerate(self.inputs)]
        return values + [tensor.to(device) for tensor in self.program.captured]

    def _run(self) -> list[Value]:
        values = self._read_inputs({})
        if not self.context.differentiable:
            with torch.no_grad():
                results = self.program(values)
        elif self._gives_tensors and modes.has_transforms():
            # As a whole, so that a graph that vmap cannot follow can be run slice by slice.
            results = self.program.variants.call((), self._kept_for_backward(values))
        else:
            results = self.program(self._kept_for_backward(values))
        outputs = results[: self._returned]
        if not self.context.differentiable:
            outputs = _as_numpy(outputs, self._graph.outputs)
        # Everything that can fail comes before the first write to state.
        staged = [
            self.inputs[i].prepare(_tensors.detached(results[out])) for out, i in self.updates
        ]
        for (_, i), value in zip(self.updates, staged, strict=True):
            self.inputs[i].commit(value)
        if self._only_segment is not None and self._only_segment.latest is not None:
            self._select_shortcut(self._only_segment, self._only_segment.latest, values)
        return outputs

    def _segment_for_shortcut(self, graph: FunctionGraph) -> Segment | None:
        """The segment that is the whole program, if only NumPy arrays go in and out."""
        if (
            self.context.differentiable
            or not _shared_variables.shares_host_memory(self.context.device)
            or not all(map(_tensors.is_array, graph.inputs + graph.outputs))
            or not all(tensor.dtype in dtypes.TO_NUMPY for tensor in self.program.captured)
            or not (self.program.traceable and self.program.segments)
        ):
            return None
        return self.program.segments[0]

    def _select_shortcut(self, segment: Segment, compiled: Compiled, values: list[Value]) -> None:
        if compiled not in self._shortcuts:
            used = [self.program.inputs.index(slot) for slot in segment.inputs]
            sources = [container.storage for container in self.input_containers]
            sources += [cast("Cell", _TensorCell(tensor)) for tensor in self.program.captured]
            cells = [sources[i] for i in used]
            # Buffers made in inference mode could not be written to outside it.
            with torch.inference_mode(False):
                self._shortcuts[compiled] = Shortcut(compiled, cells, [values[i] for i in used])
        self._shortcut = self._shortcuts[compiled]

    def _kept_for_backward(self, values: list[Value]) -> list[Value]:
        # The C backend may overwrite state in place before the backward pass reads it.
        if self._shared and any(map(_tensors.carries_gradient, values)):
            for i in self._shared:
                if isinstance(self.inputs[i], _HostInput) and isinstance(values[i], torch.Tensor):
                    values[i] = values[i].clone()
        return values


def _as_numpy(values: list[Value], variables: Sequence[Var]) -> list[Value]:
    # In one call, so that a device is waited for once.
    arrays = iter(to_numpy([value for value in values if isinstance(value, torch.Tensor)]))
    return [
        _tensors.as_host(_tensors.as_output(next(arrays)), variable)
        if isinstance(value, torch.Tensor)
        else value
        for value, variable in zip(values, variables, strict=False)
    ]

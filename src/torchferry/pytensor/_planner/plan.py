"""From a PyTensor graph to a program of steps.

A value is static if it follows from shapes and constants alone. Static values are computed on the
host, so they cost no device round trip and compiled code can hold them as constants. A step that
needs any other value on the host cannot be traced, and the program is split around it.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.shape import Shape, Shape_i

from torchferry.pytensor._core import forms, registry
from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.registry import CapturingKernel, Kernel, as_step_function
from torchferry.pytensor._core.steps import Routine, Step
from torchferry.pytensor._core.types import Node, StepFunction, Value, Var
from torchferry.pytensor._graph import graphs, own_gradients
from torchferry.pytensor._planner import perform
from torchferry.pytensor._planner.branches import Branches
from torchferry.pytensor._planner.symbolic_gradient import SymbolicGradient, fresh_inputs
from torchferry.pytensor._program import captured_inputs
from torchferry.pytensor._program.program import Program


def plan(
    inputs: Sequence[Var],
    outputs: Sequence[Var],
    context: Context,
    *,
    copy_outputs: bool = False,
    outermost: bool = False,
) -> Program:
    """The program that computes `outputs`. Dense inputs and outputs are tensors.

    The `outermost` program of a function also takes the captured tensors, last.
    """
    planner = _Planner(context, outermost)
    given = [planner.new_value(variable) for variable in inputs]
    input_slots = [planner.device_form(value) for value in given]
    results = planner.add_graph(dict(zip(inputs, given, strict=True)), outputs)
    take = planner.add_copy if copy_outputs else planner.device_form
    output_slots = [take(value) for value in results]
    captured = []
    if planner.captured_slots is not None:
        captured = list(context.findings.captured.values())
        input_slots += [planner.captured_slots[id(tensor)] for tensor in captured]
    routine = Routine(planner.steps, input_slots, output_slots, planner.constants)
    return Program(routine, context, captured, all(map(forms.is_dense, outputs)))


def plan_nested(inputs: Sequence[Var], outputs: Sequence[Var], context: Context) -> Program:
    """The program inside one step. If it can be traced, it is compiled only with that step."""
    program = plan(inputs, outputs, dataclasses.replace(context, compile=False))
    return program if program.traceable else plan(inputs, outputs, context)


def _plan_derivative(inputs: Sequence[Var], outputs: Sequence[Var], context: Context) -> Program:
    # Torch may differentiate this graph in turn.
    optimizer = graphs.FAST_RUN.including(own_gradients.REWRITE)
    return plan_nested(*graphs.rewritten(inputs, outputs, optimizer), context)


@dataclasses.dataclass
class _Slots:
    """The slots that hold a variable, in the forms made so far."""

    variable: Var
    tensor: int | None = None
    host: int | None = None
    static: bool = False


class _Planner:
    def __init__(self, context: Context, outermost: bool) -> None:
        self.context = context
        self.steps: list[Step] = []
        self.constants: dict[int, Value] = {}
        self._slots = itertools.count()
        # The input slot of each captured tensor, by id. An inner program has none.
        self.captured_slots: dict[int, int] | None = (
            collections.defaultdict(self._slots.__next__) if outermost else None
        )

    def new_value(self, variable: Var) -> _Slots:
        if forms.is_dense(variable):
            return _Slots(variable, tensor=next(self._slots))
        return _Slots(variable, host=next(self._slots))

    def add_graph(self, values: dict[Var, _Slots], outputs: Sequence[Var]) -> list[_Slots]:
        def value_of(variable: Var) -> _Slots:
            if variable not in values:
                assert isinstance(variable, Constant)
                values[variable] = _Slots(variable, host=self._constant(variable.data), static=True)
            return values[variable]

        for node in graphs.unconditional_nodes(values, outputs):
            if graphs.is_conditional(node):
                results = self._add_branches(node, value_of(node.inputs[0]), values)
            else:
                results = self._add_node(node, [value_of(variable) for variable in node.inputs])
            values.update(zip(node.outputs, results, strict=True))
        return [value_of(variable) for variable in outputs]

    def add_copy(self, value: _Slots) -> int:
        slot = self.device_form(value)
        return slot if value.tensor is None else self._convert(forms.copy_of, slot, True)

    def device_form(self, value: _Slots) -> int:
        """The slot of `value` as a tensor, or as it is if no tensor can hold it."""
        if not forms.is_dense(value.variable):
            return self._host_form(value)
        if value.tensor is None:
            dtype, device = forms.dtype_of(value.variable), self.context.device
            if isinstance(value.variable, Constant):
                value.tensor = self._constant(forms.as_tensor(value.variable.data, dtype, device))
            else:
                convert = functools.partial(forms.literal, dtype=dtype, device=device)
                value.tensor = self._convert(convert, self._host_form(value), value.static)
        return value.tensor

    def _host_form(self, value: _Slots) -> int:
        if value.host is None:
            convert = functools.partial(forms.read_on_host, variable=value.variable)
            value.host = self._convert(convert, self.device_form(value), False)
        return value.host

    def _nearest_form(self, value: _Slots) -> int:
        return self._host_form(value) if value.static else self.device_form(value)

    def _constant(self, data: Value) -> int:
        slot = next(self._slots)
        self.constants[slot] = data
        return slot

    def _convert(self, convert: Callable[[Value], Value], slot: int, traceable: bool) -> int:
        result = next(self._slots)
        self.steps.append(Step(lambda value: (convert(value),), [slot], [result], traceable))
        return result

    def _add_step(
        self, node: Node, run: StepFunction, slots: Sequence[int], traceable: bool
    ) -> list[_Slots]:
        results = [self.new_value(variable) for variable in node.outputs]
        self.steps.append(Step(run, slots, list(map(self.device_form, results)), traceable, node))
        return results

    def _add_static(self, node: Node, run: StepFunction, slots: Sequence[int]) -> list[_Slots]:
        results = [_Slots(out, host=next(self._slots), static=True) for out in node.outputs]
        self.steps.append(Step(run, slots, list(map(self._host_form, results)), True, node))
        return results

    def _add_node(self, node: Node, inputs: Sequence[_Slots]) -> list[_Slots]:
        if isinstance(node.op, (Shape, Shape_i)) and forms.is_dense(node.inputs[0]):
            axes = node.op.i if isinstance(node.op, Shape_i) else slice(None)
            return self._add_static(
                node,
                lambda x: (np.array(x.shape[axes], dtype=np.int64),),
                [self._nearest_form(inputs[0])],
            )
        if isinstance(node.op, own_gradients.OwnGradient):
            return self._add_own_gradient(node, inputs)
        kernel = registry.lower(node, self.context)
        if kernel is None and isinstance(node.op, OpFromGraph):
            inner_inputs, inner_outputs = graphs.inner_graph(node.op)
            return self.add_graph(dict(zip(inner_inputs, inputs, strict=True)), inner_outputs)
        if kernel is None:
            return self._add_fallback(node, inputs)
        if all(value.static for value in inputs) and graphs.is_shape_arithmetic(node):
            slots = list(map(self._host_form, inputs))
            return self._add_static(node, perform.on_host(node), slots)
        return self._add_kernel(node, kernel, inputs)

    def _add_kernel(self, node: Node, kernel: Kernel, inputs: Sequence[_Slots]) -> list[_Slots]:
        traceable = kernel.traceable and all(map(forms.is_compilable, node.outputs))
        captured = kernel.captured if isinstance(kernel, CapturingKernel) else ()
        slots = list(map(self._captured_slot, captured))
        for position, value in enumerate(inputs):
            if position in kernel.host_inputs or not forms.is_dense(value.variable):
                slots.append(self._host_form(value))
                traceable &= value.static
            elif position in kernel.static_inputs and value.static:
                slots.append(self._host_form(value))
            else:
                slots.append(self.device_form(value))
                traceable &= forms.is_compilable(value.variable)
        run = as_step_function(kernel, node)
        if not kernel.autograd:
            run = self._with_gradient(node, run)
        return self._add_step(node, run, slots, traceable)

    def _add_fallback(self, node: Node, inputs: Sequence[_Slots]) -> list[_Slots]:
        # Draws are made by NumPy on purpose, so that a seed means the same in every backend.
        if not isinstance(node.op, RNGConsumerOp):
            if self.context.fallback == "raise":
                raise NotImplementedError(
                    f"torchferry.pytensor: there is no torch lowering for {node.op} on "
                    f"{[variable.type for variable in node.inputs]}. Add one with "
                    'register_lowering, or pass fallback="allow" to run it through NumPy.'
                )
            if node.op not in self.context.findings.fallen_back:
                self.context.findings.fallen_back.append(node.op)
        run = self._with_gradient(node, perform.on_device(node, self.context), on_host=True)
        return self._add_step(node, run, list(map(self._nearest_form, inputs)), False)

    def _add_own_gradient(self, node: Node, inputs: Sequence[_Slots]) -> list[_Slots]:
        arguments = fresh_inputs(node)
        hidden = node.op.hidden_node(*arguments)
        given = [i for i, variable in enumerate(arguments) if not isinstance(variable, Constant)]
        graph = graphs.rewritten([arguments[i] for i in given], hidden.outputs)
        program = plan_nested(*graph, self.context)
        run = self._with_gradient(hidden, lambda *values: program([values[i] for i in given]))
        return self._add_step(node, run, list(map(self.device_form, inputs)), program.traceable)

    def _with_gradient(self, node: Node, run: StepFunction, on_host: bool = False) -> StepFunction:
        if not self.context.differentiable:
            return run
        return SymbolicGradient(node, run, self.context, _plan_derivative, on_host=on_host)

    def _add_branches(self, node: Node, test: _Slots, values: dict[Var, _Slots]) -> list[_Slots]:
        branches = Branches(node, values, functools.partial(plan, context=self.context))
        slots = [self._nearest_form(test), *(self.device_form(values[v]) for v in branches.inputs)]
        return self._add_step(node, branches, slots, False)

    def _captured_slot(self, tensor: torch.Tensor) -> int:
        self.context.findings.captured[id(tensor)] = tensor
        if self.captured_slots is not None:
            return self.captured_slots[id(tensor)]
        slot, device = next(self._slots), self.context.device
        self.steps.append(
            Step(lambda: (captured_inputs.current(tensor, device),), [], [slot], False)
        )
        return slot

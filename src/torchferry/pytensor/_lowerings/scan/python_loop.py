"""Scan: a Python loop around an inner program, until that is compiled and a C loop takes over."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import pytensor.tensor as pt
import torch
from pytensor.compile.mode import Mode, get_mode
from pytensor.graph.rewriting.db import RewriteDatabaseQuery

from torchferry.pytensor._core import forms
from torchferry.pytensor._core.context import BaseLinker, Context
from torchferry.pytensor._core.registry import Kernel, lowers
from torchferry.pytensor._core.types import Node, StepFunction, Value, Var
from torchferry.pytensor._graph import graphs
from torchferry.pytensor._lowerings import validation
from torchferry.pytensor._lowerings.aliases import Host
from torchferry.pytensor._lowerings.scan import batching
from torchferry.pytensor._lowerings.scan.native_loop import NativeLoops
from torchferry.pytensor._lowerings.scan.operands import Operands, Taps, taps_of
from torchferry.pytensor._lowerings.scan.traced import Filler, TracedLoop
from torchferry.pytensor._planner.plan import plan
from torchferry.pytensor._program import transforms
from torchferry.pytensor._program.program import Program

# Sequences are split into rows this many at a time, since a loop may stop long before their end.
_ROWS_AT_A_TIME = 512


@lowers("scan.Scan")
def _scan(node: Node, context: Context) -> Kernel | None:
    optimizer, own_context = None, context
    if node.op.mode is not None:
        mode = get_mode(node.op.mode)
        # A mode that watches each node, such as NanGuardMode, must run the body itself.
        if type(mode) is not Mode or not isinstance(mode.provided_optimizer, RewriteDatabaseQuery):
            return None
        optimizer = mode.provided_optimizer.including("minimum_compile")
        if isinstance(mode.linker, BaseLinker):
            own_context = dataclasses.replace(context, compile=mode.linker.compile)
    info = node.op.info
    first_length = len(node.inputs) - info.n_non_seqs - info.n_nit_sot
    inputs, outputs = graphs.inner_graph(node.op, optimizer)
    if info.as_while:
        outputs = [*outputs[:-1], pt.cast(outputs[-1], "bool")]
    closures = len(context.findings.unknown_closures)
    body = plan(inputs, outputs, own_context, copy_outputs=True)
    is_native = (
        context.device.type == "cpu"
        and body.only_stretch is not None
        and all(map(forms.is_dense, [*inputs, *outputs]))
    )
    if not is_native:
        own_context.note_python_loop(node.op)
    # The op that stands for a Scan in compiled code has fixed shapes and no derivative.
    traceable = (
        is_native and context.compile is not False and not (info.as_while or context.differentiable)
    )
    scan = _Scan(node, body, own_context, is_native)
    # With a condition, each member of a batch has a length of its own.
    is_batchable = is_native and not (info.as_while or context.may_hide_gradient(closures))
    return Kernel(
        scan.as_step(traceable) if is_batchable else scan,
        host_inputs=[0, *range(first_length, first_length + info.n_nit_sot)],
        traceable=traceable,
    )


@lowers("torchferry.ScanBuffer")
def _scan_buffer(node: Node, context: Context) -> Kernel:
    def allocate(initial: torch.Tensor, stop: Host, *sizes: Host) -> torch.Tensor:
        buffer = initial.new_empty([int(size) for size in sizes])
        buffer[: int(stop)] = initial
        return buffer

    # Compiled code would write every row.
    return Kernel(allocate, host_inputs=range(1, len(node.inputs)), traceable=False)


class _Scan:
    def __init__(self, node: Node, body: Program, context: Context, is_native: bool) -> None:
        self._node, self._body, self._context = node, body, context
        self._outputs = node.outputs
        self._info = node.op.info
        self._taps = taps_of(self._info)
        self.native = None
        if is_native and body.only_stretch is not None:
            self.native = NativeLoops(body, body.only_stretch, self._taps, self._info.as_while)

    def as_step(self, traceable: bool) -> StepFunction:
        """This loop with a rule for vmap, and if `traceable` with an op for compiled code."""

        @functools.cache
        def batched(mapped: tuple[bool, ...]) -> StepFunction:
            body = batching.batched_body(self._info, self._body, mapped, self._context)
            return _Scan(self._node, body, self._context, is_native=True).as_step(traceable)

        def on_batch(mapped: tuple[bool, ...], inputs: Sequence[Value]) -> list[torch.Tensor]:
            # With no steps, the results have shapes of their own.
            if int(inputs[0]) == 0:
                return transforms.vectorised(lambda row: self(*row), mapped, inputs)
            results = batched(mapped)(*batching.batch_last(self._info, mapped, inputs))
            return [result.movedim(-1, 0) for result in results]

        run = TracedLoop(self, self.prepare) if traceable else self
        return batching.with_vmap_rule(run, on_batch)

    def __call__(self, *inputs: Value) -> list[Value]:
        operands = Operands.split(self._info, inputs)
        if operands.steps == 0:
            mapped = self._outputs[len(operands.buffers) : len(self._taps)]
            return [*operands.buffers, *map(self._no_rows, mapped), *operands.carried]
        native = self.native
        if forms.is_recorded(inputs if self._context.differentiable else ()):
            native = None
        results = None if native is None else native.run(operands)
        # After a failed check in the C loop, the Python loop raises the proper error.
        return self._loop(operands, native) if results is None else results

    def prepare(self, inputs: Sequence[Value], outputs: Sequence[torch.Tensor]) -> Filler | None:
        assert self.native is not None
        return self.native.prepare(Operands.split(self._info, inputs), outputs)

    def _loop(self, operands: Operands, native: NativeLoops | None) -> list[Value]:
        # Every step gets contiguous inputs, so that one compiled version of the body serves all.
        columns = list(map(_rows, operands.sequences))
        histories = [
            _History(*parts)
            for parts in itertools.zip_longest(self._taps, operands.capacities, operands.buffers)
        ]
        carried, fixed = (list(map(_contiguous, xs)) for xs in (operands.carried, operands.fixed))
        for step in range(operands.steps):
            past = [row for history in histories for row in history.read(step)]
            values = [*map(next, columns), *past, *carried, *fixed]
            results = iter(self._body(values))
            # The body has no side effects, so the C loop can start again from the first step.
            if native and native.learn(operands, values) and (outputs := native.run(operands)):
                return outputs
            for history in histories:
                history.write(step, results)
            carried = list(itertools.islice(results, len(carried)))
            if self._info.as_while and next(results):
                break
        if native is None or native.has_given_up(operands):
            self._context.note_python_loop(self._node.op)
        stacks = [
            history.stacked(operands, step + 1) if history.rows else self._no_rows(variable)
            for history, variable in zip(histories, self._outputs, strict=False)
        ]
        return [*stacks, *carried]

    def _no_rows(self, variable: Var) -> torch.Tensor:
        shape = (0,) * variable.type.ndim
        return torch.zeros(shape, dtype=forms.dtype_of(variable), device=self._context.device)


class _History:
    """The latest rows of one output, oldest first.

    Rows are tensors of their own, so that no step writes to memory that autograd has saved.
    """

    def __init__(self, taps: Taps, capacity: int, buffer: torch.Tensor | None) -> None:
        self._taps = taps
        self._lead = taps.lead
        self._capacity = capacity
        given = () if buffer is None else _rows(buffer if taps.in_place else buffer[: taps.lead])
        self.rows = list(given) if taps.in_place else collections.deque(given, capacity)

    def read(self, step: int) -> list[torch.Tensor]:
        if self._taps.in_place:
            return [self.rows[self._position(step, tap)] for tap in self._taps.reads]
        return [self.rows[tap] for tap in self._taps.reads]

    def write(self, step: int, results: Iterator[torch.Tensor]) -> None:
        for tap in self._taps.writes:
            row = next(results)
            if self.rows and row.shape != self.rows[0].shape:
                row = validation.broadcast_to(row, self.rows[0].shape)
            if self._taps.in_place:
                self.rows[self._position(step, tap)] = row
            else:
                self.rows.append(row)

    def _position(self, step: int, tap: int) -> int:
        return (step + self._lead + tap) % self._capacity

    def stacked(self, operands: Operands, taken: int) -> torch.Tensor:
        length = operands.final_length(self._capacity, self._taps, taken)
        rows = torch.stack(list(self.rows))
        if length <= len(rows):
            return rows[:length]
        return torch.cat([rows, rows.new_zeros((length - len(rows), *rows.shape[1:]))])


def _rows(x: torch.Tensor) -> Iterator[torch.Tensor]:
    for start in range(0, len(x), _ROWS_AT_A_TIME):
        yield from x[start : start + _ROWS_AT_A_TIME].contiguous().unbind()


def _contiguous(value: Value) -> Value:
    return value.contiguous() if isinstance(value, torch.Tensor) else value

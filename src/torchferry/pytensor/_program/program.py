"""A planned graph, split into stretches that can be compiled and steps that cannot."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import torch

from torchferry.pytensor._core import tracing
from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.steps import Routine, Step, prune, run_steps
from torchferry.pytensor._core.types import Value
from torchferry.pytensor._program import captured_inputs
from torchferry.pytensor._program.runner import Runner

# Between two eager steps, a shorter stretch saves less than its guards cost.
_MIN_STRETCH_STEPS = 4


class Program:
    """A function from a list of values to a list of values. It writes to none of them.

    Its last inputs stand for the tensors in `captured`.
    """

    def __init__(
        self,
        routine: Routine,
        context: Context,
        captured: Sequence[torch.Tensor],
        gives_tensors: bool,
    ) -> None:
        steps = prune(routine.steps, routine.outputs)
        used = {*routine.outputs, *(slot for step in steps for slot in step.inputs)}
        self.constants = {slot: x for slot, x in routine.constants.items() if slot in used}
        self.inputs, self.outputs = routine.inputs, routine.outputs
        self.captured = captured
        self.traceable = all(step.traceable for step in steps)
        self.stretches: list[Stretch] = []
        self._stages: list[Callable[[dict[int, Value]], None]] = []
        shortest = 1 if self.traceable else _MIN_STRETCH_STEPS
        for traceable, group in itertools.groupby(steps, key=lambda step: step.traceable):
            part = list(group)
            if traceable and context.compile is not False and len(part) >= shortest:
                self.stretches.append(Stretch(part, self.constants, context))
                self._stages.append(self.stretches[-1])
            else:
                self._stages.append(functools.partial(run_steps, part))
        whole = Routine(steps, self.inputs, self.outputs, self.constants)
        self.runner = Runner(whole, context, self, gives_tensors)

    @property
    def only_stretch(self) -> "Stretch | None":
        """The stretch that is the whole program, if there is one."""
        return self.stretches[0] if self.traceable and self.stretches else None

    def __call__(self, values: Sequence[Value]) -> list[Value]:
        """Run each stage in turn, in any context."""
        if not self.traceable:
            if tracing.is_active():
                raise tracing.Untraceable
            if self.captured:
                with captured_inputs.provided(self.captured, values[-len(self.captured) :]):
                    return self._run(values)
        return self._run(values)

    def _run(self, values: Sequence[Value]) -> list[Value]:
        slots = dict(self.constants)
        slots.update(zip(self.inputs, values, strict=True))
        for stage in self._stages:
            stage(slots)
        return [slots[slot] for slot in self.outputs]


class Stretch:
    """Traceable steps in a row, which compile together."""

    def __init__(
        self, steps: Sequence[Step], constants: Mapping[int, Value], context: Context
    ) -> None:
        read = dict.fromkeys(slot for step in steps for slot in step.inputs)
        written = dict.fromkeys(slot for step in steps for slot in step.outputs)
        released = {slot for step in steps for slot in step.last_uses}
        self.inputs = [slot for slot in read if slot not in written and slot not in constants]
        self.outputs = [slot for slot in written if slot not in released]
        own = {slot: constants[slot] for slot in read if slot in constants}
        self.runner = Runner(Routine(steps, self.inputs, self.outputs, own), context)
        self._released = released.intersection(self.inputs)

    def __call__(self, slots: dict[int, Value]) -> None:
        results = self.runner.call((), [slots[slot] for slot in self.inputs])
        slots.update(zip(self.outputs, results, strict=True))
        for slot in self._released:
            del slots[slot]

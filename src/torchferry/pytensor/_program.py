"""A planned graph, split into stretches that can be compiled and steps that cannot."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torchferry.pytensor._registry import Context
from torchferry.pytensor._segment import Segment
from torchferry.pytensor._steps import Step, prune, run_steps

# Between two eager steps, a shorter stretch saves less than its guards cost.
_SHORTEST_SEGMENT = 4


class Program:
    """A function from a list of values to a list of values. It writes to none of them."""

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Sequence[int],
        outputs: Sequence[int],
        constants: Mapping[int, Any],
        context: Context,
    ) -> None:
        steps = prune(steps, outputs)
        self.inputs = inputs
        self.outputs = outputs
        self.constants = constants
        self.traceable = all(step.traceable for step in steps)
        self.segments: list[Segment] = []
        self._stages: list[Callable[[dict[int, Any]], None]] = []
        shortest = 1 if self.traceable else _SHORTEST_SEGMENT
        for traceable, group in itertools.groupby(steps, key=lambda step: step.traceable):
            stretch = list(group)
            if traceable and context.compile is not False and len(stretch) >= shortest:
                self.segments.append(Segment(stretch, constants, context))
                self._stages.append(self.segments[-1])
            else:
                self._stages.append(functools.partial(run_steps, stretch))

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        slots = dict(self.constants)
        slots.update(zip(self.inputs, values, strict=True))
        for stage in self._stages:
            stage(slots)
        return [slots[slot] for slot in self.outputs]

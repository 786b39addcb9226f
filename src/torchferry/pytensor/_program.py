"""A planned graph, split into stretches that can be compiled and steps that cannot."""

import functools
import itertools
import time
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
import torch

from torchferry.pytensor import _inductor, _tensors
from torchferry.pytensor._registry import Context
from torchferry.pytensor._steps import Step, prune, run_steps
from torchferry.pytensor._types import Value

# "auto" compiles once eager runs have cost about as much as compiling will: this long, and
# as long again for every hundred steps.
COMPILE_SECONDS = 3.0
# Shapes that keep changing would otherwise compile for ever.
MOST_VERSIONS = 8
_MAX_TIMED_LAYOUTS = 256
# Between two eager steps, a shorter stretch saves less than its guards cost.
_MIN_SEGMENT_STEPS = 4


class Program:
    """A function from a list of values to a list of values. It writes to none of them."""

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Sequence[int],
        outputs: Sequence[int],
        constants: Mapping[int, Value],
        context: Context,
    ) -> None:
        steps = prune(steps, outputs)
        self.inputs = inputs
        self.outputs = outputs
        self.constants = constants
        self.traceable = all(step.traceable for step in steps)
        self.segments: list[Segment] = []
        self._stages: list[Callable[[dict[int, Value]], None]] = []
        shortest = 1 if self.traceable else _MIN_SEGMENT_STEPS
        for traceable, group in itertools.groupby(steps, key=lambda step: step.traceable):
            stretch = list(group)
            if traceable and context.compile is not False and len(stretch) >= shortest:
                self.segments.append(Segment(stretch, constants, context))
                self._stages.append(self.segments[-1])
            else:
                self._stages.append(functools.partial(run_steps, stretch))

    def __call__(self, values: Sequence[Value]) -> list[Value]:
        slots = dict(self.constants)
        slots.update(zip(self.inputs, values, strict=True))
        for stage in self._stages:
            stage(slots)
        return [slots[slot] for slot in self.outputs]


class Segment:
    """Runs its steps on a dict of slots. Compiled code serves only the layouts it was made for."""

    def __init__(
        self, steps: Sequence[Step], constants: Mapping[int, Value], context: Context
    ) -> None:
        read = dict.fromkeys(slot for step in steps for slot in step.inputs)
        written = dict.fromkeys(slot for step in steps for slot in step.outputs)
        released = {slot for step in steps for slot in step.last_uses}
        self.steps = steps
        self.constants = {slot: constants[slot] for slot in read if slot in constants}
        self.inputs = [slot for slot in read if slot not in written and slot not in constants]
        self.outputs = [slot for slot in written if slot not in released]
        self.versions: dict[Hashable, _inductor.Compiled] = {}
        self.latest: _inductor.Compiled | None = None
        self._released = released.intersection(self.inputs)
        self._context = context
        self._eager_seconds: dict[Hashable, float] = {}
        self._failed = False

    def __call__(self, slots: dict[int, Value]) -> None:
        self.latest = None
        values = [slots[slot] for slot in self.inputs]
        if self._failed or self._is_recorded(values):
            run_steps(self.steps, slots)
            return
        key = tuple(map(_signature, values))
        compiled = self.versions.get(key)
        results = None if compiled is None else compiled(values)
        if results is not None:
            slots.update(zip(self.outputs, results, strict=True))
            for slot in self._released:
                del slots[slot]
            self.latest = compiled
            return
        # After a failed check in compiled code, this run raises the proper error.
        start = time.perf_counter()
        run_steps(self.steps, slots)
        if compiled is None and self._is_worth_compiling(key, time.perf_counter() - start):
            self._compile(key, values, [slots[slot] for slot in self.outputs])

    def _is_recorded(self, values: Sequence[Value]) -> bool:
        return _tensors.is_recorded(values if self._context.differentiable else ())

    def _is_worth_compiling(self, key: Hashable, seconds: float) -> bool:
        if len(self.versions) >= MOST_VERSIONS or self._context.device.type == "meta":
            return False
        if self._context.compile is True:
            return True
        if len(self._eager_seconds) > _MAX_TIMED_LAYOUTS:
            self._eager_seconds.clear()
        if key not in self._eager_seconds:
            # The first run pays for warming up, and may be the only one.
            self._eager_seconds[key] = 0.0
            return False
        self._eager_seconds[key] += seconds
        return self._eager_seconds[key] >= COMPILE_SECONDS * (1 + len(self.steps) / 100)

    def _compile(self, key: Hashable, values: Sequence[Value], expected: Sequence[Value]) -> None:
        try:
            self.versions[key] = _inductor.Compiled(
                self.steps,
                self.constants,
                dict(zip(self.inputs, values, strict=True)),
                dict(zip(self.outputs, expected, strict=True)),
                self._context.device,
            )
        except Exception as error:
            self._failed = True
            self._context.compile_errors.append(repr(error))
            if len(self._context.compile_errors) == 1:
                warnings.warn(
                    "torchferry.pytensor could not compile this function, and runs it in eager "
                    f"torch. Pass compile=False not to try. {type(error).__name__}: {error}",
                    RuntimeWarning,
                    stacklevel=2,
                )


def _signature(value: Value) -> Hashable:
    """What compiled code assumes about `value`: a tensor's layout, a host value's contents."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride(), value.is_neg()
    if isinstance(value, (np.ndarray, np.generic)):
        return value.shape, value.tobytes()
    return repr(value)

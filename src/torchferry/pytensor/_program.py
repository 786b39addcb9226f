"""A planned graph, split into stretches that can be compiled and steps that cannot."""

import functools
import itertools
import time
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
import torch

from torchferry._compat import modes, wrappers
from torchferry.pytensor import _captured, _checks, _inductor, _opaque, _tensors, _transforms
from torchferry.pytensor._registry import Context
from torchferry.pytensor._steps import Step, prune, run_steps
from torchferry.pytensor._transforms import Path, Pullback
from torchferry.pytensor._types import Function, Value

# "auto" compiles once eager runs have cost about as much as compiling will: this long, and
# as long again for every hundred steps.
COMPILE_SECONDS = 3.0
# Shapes that keep changing would otherwise compile for ever.
MOST_VERSIONS = 8
_MAX_TIMED_LAYOUTS = 256
# Between two eager steps, a shorter stretch saves less than its guards cost.
_MIN_SEGMENT_STEPS = 4


_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class _Untraceable(Exception):
    """Ends a trace that has reached a program, in a step's gradient, that it cannot record."""


class Program:
    """A function from a list of values to a list of values. It writes to none of them."""

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Sequence[int],
        outputs: Sequence[int],
        constants: Mapping[int, Value],
        context: Context,
        captured: Sequence[torch.Tensor] = (),
    ) -> None:
        self.steps = steps = prune(steps, outputs)
        self.captured = captured
        self.inputs = inputs
        self.outputs = outputs
        used = {*outputs, *(slot for step in steps for slot in step.inputs)}
        self.constants = {slot: value for slot, value in constants.items() if slot in used}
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
        self.variants = Variants(self, self, context)

    def __call__(self, values: Sequence[Value]) -> list[Value]:
        if not self.traceable:
            if _checks.are_deferred() and modes.has_dispatch_modes():
                raise _Untraceable
            if self.captured:
                with _captured.provided(self.captured, values[-len(self.captured) :]):
                    return self._run(values)
        return self._run(values)

    def _run(self, values: Sequence[Value]) -> list[Value]:
        slots = dict(self.constants)
        slots.update(zip(self.inputs, values, strict=True))
        for stage in self._stages:
            stage(slots)
        return [slots[slot] for slot in self.outputs]


class Segment:
    """A stretch of traceable steps. Compiled code serves only the layouts it was made for.

    `size` is about how many nodes the steps stand for, if that is not their number.
    """

    def __init__(
        self, steps: Sequence[Step], constants: Mapping[int, Value], context: Context, size: int = 0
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
        self._size = size or len(steps)
        self._released = released.intersection(self.inputs)
        self._context = context
        self._eager_seconds: dict[Hashable, float] = {}
        self._stays_eager = False

    @functools.cached_property
    def variants(self) -> "Variants":
        return Variants(self, self.run, self._context)

    def __call__(self, slots: dict[int, Value]) -> None:
        """Run on a dict of slots, in any context."""
        self.latest = None
        results = self.variants.call((), [slots[slot] for slot in self.inputs])
        slots.update(zip(self.outputs, results, strict=True))
        for slot in self._released:
            del slots[slot]

    def run(self, values: Sequence[Value]) -> list[Value]:
        """The outputs of a call that nothing records, from eager or compiled code."""
        key = tuple(map(_signature, values))
        compiled = self.versions.get(key)
        results = None if compiled is None else compiled(values)
        if results is not None:
            self.latest = compiled
            return results
        # After a failed check in compiled code, this run raises the proper error.
        start = time.perf_counter()
        results = _run_eagerly(self, self.constants, values)
        if compiled is None and self._is_worth_compiling(key, time.perf_counter() - start):
            self._compile(key, values, results)
        return results

    def _is_worth_compiling(self, key: tuple[Hashable, ...], seconds: float) -> bool:
        if self._stays_eager or None in key or self._context.device.type == "meta":
            return False
        if len(self.versions) >= MOST_VERSIONS:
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
        return self._eager_seconds[key] >= COMPILE_SECONDS * (1 + self._size / 100)

    def _compile(self, key: Hashable, values: Sequence[Value], expected: Sequence[Value]) -> None:
        try:
            self.versions[key] = _inductor.Compiled(
                self.steps,
                self.constants,
                dict(zip(self.inputs, values, strict=True)),
                dict(zip(self.outputs, expected, strict=True)),
                self._context.device,
            )
        except _Untraceable:
            self._stays_eager = True
        except Exception as error:
            self._stays_eager = True
            self._context.compile_errors.append(repr(error))
            if len(self._context.compile_errors) == 1:
                warnings.warn(
                    "torchferry.pytensor could not compile this function, and runs it in eager "
                    f"torch. Pass compile=False not to try. {type(error).__name__}: {error}",
                    RuntimeWarning,
                    stacklevel=2,
                )


def _signature(value: Value) -> Hashable:
    """What compiled code assumes about `value`: a tensor's layout, a host value's contents.

    It is None for a tensor whose memory compiled code cannot read.
    """
    if isinstance(value, torch.Tensor):
        if type(value) not in _PLAIN_TENSORS or wrappers.is_legacy_batch(value):
            return None
        return value.dtype, value.shape, value.stride(), value.is_neg()
    if isinstance(value, (np.ndarray, np.generic)):
        return value.shape, value.tobytes()
    return repr(value)


def _run_eagerly(
    part: Program | Segment, constants: Mapping[int, Value], values: Sequence[Value]
) -> list[Value]:
    slots = dict(constants)
    slots.update(zip(part.inputs, values, strict=True))
    run_steps(part.steps, slots)
    return [slots[slot] for slot in part.outputs]


class Variants:
    """A program or a segment, with its pullbacks and batched forms. Each compiles by itself.

    `untransformed` runs `part` where nothing records the call.
    """

    def __init__(self, part: Program | Segment, untransformed: Function, context: Context) -> None:
        self._part = part
        self._context = context
        self._traceable = all(step.traceable for step in part.steps)
        self._functions: dict[Path, Function] = {(): untransformed}
        self._hides_gradient: bool | None = None
        self.segments: list[Segment] = []

    def call(self, path: Path, values: Sequence[Value]) -> list[Value]:
        """The results, in any context."""
        if not _tensors.is_recorded(values if self._context.differentiable else ()):
            return self.run(path, values)
        if self._may_be_opaque(values) and not self.hides_gradient(path, values):
            return _opaque.call(self, path, values)
        return self.run_visibly(path, values)

    def run(self, path: Path, values: Sequence[Value]) -> list[Value]:
        """The results, where nothing records the call."""
        function = self._functions.get(path)
        if function is None:
            function = self._functions[path] = self._derive(path, len(values))
        return function(values)

    def run_visibly(self, path: Path, values: Sequence[Value]) -> list[Value]:
        """The results, from torch calls that any transform or tracer can see."""
        return self._run_with(self._part.constants, path, values)

    def hides_gradient(self, path: Path, values: Sequence[Value]) -> bool:
        """Whether a user's lowering closes over a tensor that requires grad."""
        if not self._context.unknown_closures:
            return False
        if self._hides_gradient is None:
            try:
                with torch.enable_grad(), _checks.deferred():
                    results = self.run_visibly(path, list(map(_tensors.detached, values)))
            except RuntimeError:
                # The running transform cannot follow this code, so only an opaque call can work.
                return False
            tensors = [result for result in results if isinstance(result, torch.Tensor)]
            self._hides_gradient = any(torch.func.debug_unwrap(t).requires_grad for t in tensors)
        return self._hides_gradient

    def _may_be_opaque(self, values: Sequence[Value]) -> bool:
        return (
            self._context.differentiable
            and not (modes.has_dispatch_modes() or modes.has_jit_tracer() or _checks.are_deferred())
            and _opaque.is_possible()
            and not any(isinstance(v, torch.Tensor) and wrappers.is_legacy_batch(v) for v in values)
        )

    def _run_with(
        self, constants: Mapping[int, Value], path: Path, values: Sequence[Value]
    ) -> list[Value]:
        function = self._functions[()]
        if self._traceable:
            function = functools.partial(_run_eagerly, self._part, constants)
        return _transforms.transformed(function, path)(values)

    def _derive(self, path: Path, count: int) -> Function:
        if not self._traceable or self._context.compile is False:
            return functools.partial(self.run_visibly, path)
        # One step, which takes the constants as inputs so that they are not copied into the code.
        constants = self._part.constants

        def run(*values: Value) -> list[Value]:
            return self._run_with(
                dict(zip(constants, values[count:], strict=True)), path, values[:count]
            )

        pullbacks = [transform for transform in path if isinstance(transform, Pullback)]
        results = len(pullbacks[-1].wanted if pullbacks else self._part.outputs)
        end = count + len(constants)
        step = Step(run, range(end), range(end, end + results), True)
        size = len(self._part.steps) * 2 ** len(pullbacks)
        self.segments.append(
            Segment([step], dict(enumerate(constants.values(), count)), self._context, size)
        )
        return self.segments[-1].run

"""The one place that chooses how steps run.

============  =====================================================================
in stages     a whole program, called plainly: each stretch in it chooses again
as one node   autograd or vmap follows the call: they see one operation, run inside
visibly       a tracer, forward mode or a hidden weight must see each torch call
compiled      nothing follows the call, and there is code for this layout
eagerly       nothing follows the call, and there is no such code, or a check failed
============  =====================================================================

The array path and Scan's loop in C only repeat a compiled run. They ask `Runner.code_for`.
"""

import functools
import time
from collections.abc import Mapping, Sequence

import torch

from torchferry._compat import modes, wrappers
from torchferry.pytensor._core import checks, forms
from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.steps import Routine, Step
from torchferry.pytensor._core.types import ListFunction, Value
from torchferry.pytensor._inductor.compiled import Compiled
from torchferry.pytensor._program import autograd_node, transforms
from torchferry.pytensor._program.code_cache import CodeCache, layout_of
from torchferry.pytensor._program.transforms import Path, Pullback


class Runner:
    """Runs a routine, its pullbacks and its batched forms. Each compiles by itself.

    For a whole program, `stages` runs its stretches in turn. `gives_tensors` says whether all its
    outputs are tensors.
    """

    def __init__(
        self,
        routine: Routine,
        context: Context,
        stages: ListFunction | None = None,
        gives_tensors: bool = True,
    ) -> None:
        self.routine = routine
        self.caches: dict[Path, CodeCache] = {}
        self._context = context
        self._stages = stages
        self._gives_tensors = gives_tensors
        self._traceable = all(step.traceable for step in routine.steps)
        self._compiles = self._traceable and context.compile is not False
        self._has_hidden_gradient = False

    def call(self, path: Path, values: Sequence[Value]) -> list[Value]:
        """The results under the transforms of `path`, in any context."""
        if path:
            if isinstance(path[-1], Pullback) and self._context.findings.watches:
                self._require_same_code()
        # Under torch.func a program stays whole, so that vmap can run it slice by slice.
        elif self._stages is not None and not (self._gives_tensors and modes.has_transforms()):
            return self._stages(values)
        if not forms.is_recorded(values if self._context.differentiable else ()):
            return self.run(path, values)
        if self._may_be_one_node(path, values):
            return autograd_node.call(self, path, values)
        return self._run_visibly(self.routine.constants, path, values)

    def run(self, path: Path, values: Sequence[Value]) -> list[Value]:
        """The results, where nothing records the call."""
        if self._stages is not None and not path:
            return self._stages(values)
        if not self._compiles:
            return self._run_visibly(self.routine.constants, path, values)
        cache = self.caches.get(path) or self.caches.setdefault(path, self._new_cache(path, values))
        layout = layout_of(values)
        compiled = cache.versions.get(layout)
        if compiled is not None and (results := compiled(values)) is not None:
            return results
        # After a failed check in compiled code, this run raises the proper error.
        start = time.perf_counter()
        results = cache.routine.run(values)
        if compiled is None:
            cache.note_eager_run(layout, time.perf_counter() - start, values, results)
        return results

    def has_code(self) -> bool:
        """Whether `code_for` can give any."""
        return () in self.caches and bool(self.caches[()].versions)

    def is_closed(self) -> bool:
        """Whether `code_for` will never give more than it does now."""
        return () in self.caches and self.caches[()].is_closed

    def code_for(self, values: Sequence[Value]) -> Compiled | None:
        """The code that a plain call on `values` runs, if nothing records it."""
        return self.caches[()].versions.get(layout_of(values)) if self.has_code() else None

    def hides_gradient(self, path: Path, values: Sequence[Value]) -> bool:
        """Whether the user's code reads a tensor that requires grad and is none of `values`."""
        if not any(
            not self._traceable if watch is None else any(x.requires_grad for x in watch.tensors)
            for _, watch in self._context.findings.unknown_closures
        ):
            return False
        detached = list(map(forms.detached, values))
        try:
            with torch.enable_grad(), checks.deferred():
                results = self._run_visibly(self.routine.constants, path, detached)
        except RuntimeError:
            # The running transform cannot follow this code. Its rule asks again, one level down.
            return False
        tensors = [result for result in results if isinstance(result, torch.Tensor)]
        return any(torch.func.debug_unwrap(tensor).requires_grad for tensor in tensors)

    def _may_be_one_node(self, path: Path, values: Sequence[Value]) -> bool:
        if (
            not self._context.differentiable
            or self._has_hidden_gradient
            or modes.has_dispatch_modes()
            or modes.has_jit_tracer()
            or checks.are_deferred()
            or not autograd_node.is_possible()
            or any(isinstance(v, torch.Tensor) and wrappers.is_legacy_batch(v) for v in values)
        ):
            return False
        if self._context.findings.unknown_closures and self.hides_gradient(path, values):
            self._has_hidden_gradient = True
        return not self._has_hidden_gradient

    def _require_same_code(self) -> None:
        # A backward pass runs the user's code again.
        if self._context.findings.are_outdated():
            raise RuntimeError(
                "torchferry.pytensor: a wrapped function or a lowering reads an attribute, a "
                "global or a weight that was replaced since the forward pass, so the gradient "
                "would not be that of the value. Call backward before changing it."
            )

    def _run_visibly(
        self, constants: Mapping[int, Value], path: Path, values: Sequence[Value]
    ) -> list[Value]:
        """The results, from torch calls that any transform or tracer can see."""
        function = self._stages
        if self._traceable or function is None:
            function = self.routine._replace(constants=constants).run
        return transforms.transformed(function, path)(values)

    def _new_cache(self, path: Path, values: Sequence[Value]) -> CodeCache:
        if not path:
            return CodeCache(self.routine, self._context, len(self.routine.steps))
        # One step, which takes the constants as inputs so that they are not copied into the code.
        count, constants = len(values), self.routine.constants
        pullbacks = [transform for transform in path if isinstance(transform, Pullback)]
        end = count + len(constants)
        outputs = range(end, end + len(pullbacks[-1].wanted if pullbacks else self.routine.outputs))
        step = Step(functools.partial(self._run_as_step, path, count), range(end), outputs, True)
        routine = Routine([step], range(count), outputs, dict(enumerate(constants.values(), count)))
        return CodeCache(routine, self._context, len(self.routine.steps) * 2 ** len(pullbacks))

    def _run_as_step(self, path: Path, count: int, *values: Value) -> list[Value]:
        constants = dict(zip(self.routine.constants, values[count:], strict=True))
        return self._run_visibly(constants, path, values[:count])

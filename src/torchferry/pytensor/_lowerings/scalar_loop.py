"""ScalarLoop: each element iterates until it stops. PyTensor sums its series this way.

One step is compiled for a block of elements of a fixed width, so its code serves every shape. C
repeats that step until the whole block has stopped.
"""

import functools
import math
import sys
import threading
import time
from collections.abc import Sequence

import numpy as np
import torch

from torchferry._native import core
from torchferry.pytensor._core import forms
from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.registry import Kernel, lowers
from torchferry.pytensor._core.steps import Routine, Step
from torchferry.pytensor._core.types import Node
from torchferry.pytensor._inductor.compiled import Compiled
from torchferry.pytensor._inductor.replay import Replay
from torchferry.pytensor._lowerings.aliases import Host
from torchferry.pytensor._lowerings.elemwise import lower_inner_graph
from torchferry.pytensor._lowerings.scan.batching import with_vmap_rule
from torchferry.pytensor._lowerings.scan.traced import Filler, TracedLoop
from torchferry.pytensor._program.code_cache import CodeCache, layout_of

# A block runs as long as its slowest element, and costs some calls from Python. The narrow one is
# a single vector, for loops over a few parameters.
_NARROW, _WIDE = 16, 256


@lowers("scalar.ScalarLoop")
def _scalar_loop(node: Node, context: Context) -> Kernel | None:
    closures = len(context.findings.unknown_closures)
    body = lower_inner_graph(node, context)
    if body is None:
        return None
    is_native = (
        context.compile is not False
        and context.device.type == "cpu"
        and body.traceable
        and all(map(forms.is_compilable, node.inputs))
        and not context.may_hide_gradient(closures)
    )
    loop = _ScalarLoop(node, body, context, is_native)
    if not is_native:
        context.note_python_loop(node.op)
        return Kernel(loop, traceable=False, autograd=body.autograd)
    # The op that stands for a loop in compiled code has no derivative.
    traceable = not context.differentiable

    def on_batch(mapped: tuple[bool, ...], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        pairs = zip(inputs, mapped, strict=True)
        last = [x.movedim(0, -1) if is_mapped else x[..., None] for x, is_mapped in pairs]
        return [result.movedim(-1, 0) for result in run(*last)]

    run = with_vmap_rule(TracedLoop(loop, loop.prepare) if traceable else loop, on_batch)
    return Kernel(run, traceable=traceable, autograd=body.autograd)


class _ScalarLoop:
    def __init__(self, node: Node, body: Kernel, context: Context, is_native: bool) -> None:
        self._op, self._body, self._context, self._is_native = node.op, body.run, context, is_native
        self._dtypes = list(map(forms.dtype_of, node.outputs))
        self._count = len(node.outputs) - node.op.is_while
        inputs = range(len(node.inputs))
        outputs = range(len(inputs), len(inputs) + self._count + 2)
        routine = Routine([Step(self._step, inputs, outputs, True)], inputs, outputs, {})
        self._cache = CodeCache(routine, context, size=1)
        # By width, the compiled step and inputs on which it was checked.
        self._code: dict[int, tuple[Compiled, list[torch.Tensor]]] = {}
        self._blocks = threading.local()

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        if not self._is_native or forms.is_recorded(inputs if self._context.differentiable else ()):
            self._context.note_python_loop(self._op)
            return self._in_python(*inputs)
        shape = np.broadcast_shapes(*[x.shape for x in inputs])
        outputs = [torch.empty(shape, dtype=dtype, device="cpu") for dtype in self._dtypes]
        if self.prepare(inputs, outputs)():
            return outputs
        # After a failed check in the C loop, this raises the proper error.
        start = time.perf_counter()
        outputs = self._in_python(*inputs)
        self._note_eager_run(torch.broadcast_tensors(*inputs), time.perf_counter() - start)
        return outputs

    def _in_python(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        steps, *values = torch.broadcast_tensors(*inputs)
        carried, fixed = values[: self._count], values[self._count :]
        done = torch.zeros_like(steps, dtype=torch.bool)
        taken = 0
        while (active := (steps > taken) & ~done).any():
            carried, stopped = self._advance(active, carried, fixed)
            done = done | stopped
            taken += 1
        return [*carried, done] if self._op.is_while else carried

    def _advance(
        self, active: torch.Tensor, carried: Sequence[torch.Tensor], fixed: Sequence[torch.Tensor]
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        """The state after one step of the `active` elements, and which of them have now stopped."""
        results = self._body(*carried, *fixed)
        stopped = active & results[-1].bool() if self._op.is_while else torch.zeros_like(active)
        return [torch.where(active, *pair) for pair in zip(results, carried, strict=False)], stopped

    def _step(self, left: torch.Tensor, *values: torch.Tensor) -> list[torch.Tensor]:
        """`left` counts the steps to go. It is minus infinity where the condition has been met."""
        carried, stopped = self._advance(left > 0, values[: self._count], values[self._count :])
        left = torch.where(stopped, -math.inf, left - 1)
        return [left, *carried, left.clamp(min=0).sum() == 0]

    def _note_eager_run(self, inputs: Sequence[torch.Tensor], seconds: float) -> None:
        width = _width(inputs[0].numel())
        first = int(inputs[0].argmax())
        block = [x.detach().reshape(-1)[first].repeat(width) for x in inputs]
        block[0] = block[0].double()
        layout = layout_of(block)
        self._cache.note_eager_run(layout, seconds, block, self._step(*block))
        if layout in self._cache.versions:
            self._code[width] = self._cache.versions[layout], block
        elif self._cache.is_closed:
            self._context.note_python_loop(self._op)

    def _block(self, width: int) -> "_Block | None":
        blocks = vars(self._blocks).setdefault("by_width", {})
        if width not in blocks and width in self._code:
            compiled, examples = self._code[width]
            blocks[width] = _Block(compiled, examples, self._step(*examples))
        block: _Block | None = blocks.get(width)
        return block

    def prepare(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> Filler:
        """A function that fills `outputs`. It fails if a check does, or if there is no code yet."""
        sources = [x.numpy(force=True) for x in inputs]
        results = [x.numpy() for x in outputs]
        empty = functools.partial(np.empty, results[0].shape)
        fixed = [empty(x.dtype) for x in sources[self._count + 1 :]]
        arrays = [empty(np.float64), *results[: self._count], *fixed]
        columns = [array.reshape(-1) for array in arrays]
        left, width = columns[0], _width(len(columns[0]))

        def fill() -> bool:
            for array, source in zip(arrays, sources, strict=True):
                array[...] = source
            (active,) = (left > 0).nonzero()
            if len(active):
                block = self._block(width)
                if block is None or not block.run(columns, active):
                    return False
            if self._op.is_while:
                np.equal(arrays[0], -math.inf, out=results[-1])
            return True

        return fill


def _width(size: int) -> int:
    return _NARROW if size <= 4 * _NARROW else _WIDE


class _Block:
    """The compiled step, with memory for one thread."""

    def __init__(
        self, compiled: Compiled, examples: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]
    ) -> None:
        replay = Replay(compiled.code, examples, compiled.bound, expected)
        *state, stop = replay.outputs[: len(expected)]
        self._cells, self._state = replay.inputs, replay.inputs[: len(state)]
        stores = tuple((new, old[None], 0) for new, old in zip(state, self._state, strict=True))
        valid = replay.outputs[-1] if compiled.has_checks else None
        self._arguments = sys.maxsize, replay.calls, (), stores, valid, stop
        self._lanes = np.arange(len(examples[0]))

    def run(self, columns: Sequence[Host], active: Host) -> bool:
        """Run the `active` elements of `columns` to their end. False if a check failed."""
        for start in range(0, len(active), len(self._lanes)):
            # The last block repeats its last element.
            chosen = active.take(self._lanes + start, mode="clip")
            for cell, column in zip(self._cells, columns, strict=True):
                column.take(chosen, out=cell, mode="clip")
            if core.run_loop(*self._arguments) is None:
                return False
            for cell, column in zip(self._state, columns, strict=False):
                column[chosen] = cell
        return True

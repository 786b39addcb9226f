"""A Scan's loop in C, around the kernels that Inductor made for its body."""

import itertools
import warnings
from collections.abc import Hashable, Sequence

import numpy as np
import torch

from torchferry._api import to_numpy
from torchferry._native import core
from torchferry.pytensor._inductor import Compiled
from torchferry.pytensor._lowerings.aliases import Host
from torchferry.pytensor._lowerings.scan_operands import Operands, Taps
from torchferry.pytensor._program import Program
from torchferry.pytensor._replay import Replay
from torchferry.pytensor._steps import run_steps

# A step on more data than this takes far longer than Python does, and its buffers should be freed.
_MOST_BYTES = 2**22


class NativeLoops:
    """The C loops of one Scan, by the shapes of its operands. `body` is a single segment."""

    def __init__(self, body: Program, taps: Sequence[Taps], stops_early: bool) -> None:
        self._body = body
        self._taps = taps
        self._stops_early = stops_early
        self._loops: dict[Hashable, _Loop | None] = {}

    def run(self, operands: Operands) -> list[torch.Tensor] | None:
        """The outputs, or None if there is no loop for these shapes or a check on values failed."""
        loop = self._loops.get(_shapes(operands))
        return None if loop is None or 0 in operands.capacities else loop(operands)

    def learn(self, operands: Operands, step: Sequence[torch.Tensor]) -> bool:
        """Make a loop from the step that the body has just run, if compiled code served it.

        `step` holds the body's inputs. Returns whether a new loop was made.
        """
        compiled = self._body.segments[0].latest
        if compiled is None or (key := _shapes(operands)) in self._loops:
            return False
        self._loops[key] = None
        try:
            self._loops[key] = self._make_loop(compiled, operands, step)
        except Exception as error:
            warnings.warn(
                "torchferry.pytensor could not run the loop of a Scan in C, and runs it in Python. "
                f"{type(error).__name__}: {error}",
                RuntimeWarning,
                stacklevel=2,
            )
        return self._loops[key] is not None

    def _make_loop(
        self, compiled: Compiled, operands: Operands, step: Sequence[torch.Tensor]
    ) -> "_Loop | None":
        body, segment = self._body, self._body.segments[0]
        slots = {**body.constants, **dict(zip(body.inputs, step, strict=True))}
        examples = [slots[slot] for slot in segment.inputs]
        run_steps(segment.steps, slots)
        if not (
            self._keeps_shapes(operands, step, [slots[slot] for slot in body.outputs])
            and all(x.is_contiguous() and not x.is_neg() for x in examples)
            and sum(x.nbytes for x in examples + [slots[i] for i in body.outputs]) <= _MOST_BYTES
        ):
            return None
        replay = Replay(
            compiled.code, examples, compiled.bound, [slots[i] for i in segment.outputs]
        )
        cells = dict(zip(segment.inputs, replay.inputs, strict=True))
        results = [replay.outputs[segment.outputs.index(slot)] for slot in body.outputs]
        stop = results.pop() if self._stops_early else None
        valid = replay.outputs[-1] if len(replay.outputs) > compiled.tensor_count else None
        return _Loop(replay, self._taps, list(map(cells.get, body.inputs)), results, valid, stop)

    def _keeps_shapes(
        self, operands: Operands, step: Sequence[torch.Tensor], results: Sequence[torch.Tensor]
    ) -> bool:
        """Whether the state has the shapes that it started with, before this step and after."""
        written = iter(results)
        for taps, buffer in itertools.zip_longest(self._taps, operands.buffers):
            rows = list(itertools.islice(written, len(taps.writes)))
            if buffer is not None and any(row.shape != buffer.shape[1:] for row in rows):
                return False
        carried = step[len(step) - len(operands.fixed) - len(operands.carried) :]
        states = zip(operands.carried, carried, written, strict=False)
        return all(first.shape == old.shape == new.shape for first, old, new in states)


def _shapes(operands: Operands) -> Hashable:
    return (
        *[x.shape[1:] for x in operands.sequences + operands.buffers],
        *[x.shape for x in operands.carried + operands.fixed],
    )


class _Loop:
    """`cells` and `results` are where the replay has the body's inputs and outputs."""

    def __init__(
        self,
        replay: Replay,
        taps: Sequence[Taps],
        cells: Sequence[Host | None],
        results: Sequence[Host],
        valid: Host | None,
        stop: Host | None,
    ) -> None:
        self._calls = replay.calls
        self._taps = taps
        self._cells = cells
        self._results = results
        self._flags = valid, stop

    def __call__(self, operands: Operands) -> list[torch.Tensor] | None:
        sequences, buffers, carried, fixed = to_numpy(
            [operands.sequences, operands.buffers, operands.carried, operands.fixed]
        )
        results = iter(self._results)
        # For each input of the body, its rows and the one that the first step reads.
        sources = [(np.ascontiguousarray(rows[: operands.steps]), 0) for rows in sequences]
        stores, rings = [], []
        for taps, capacity, buffer in itertools.zip_longest(
            self._taps, operands.capacities, buffers
        ):
            written = list(itertools.islice(results, len(taps.writes)))
            ring, lead = np.empty((capacity, *written[0].shape), written[0].dtype), taps.lead
            if buffer is not None:
                given = slice(None if taps.in_place else lead)
                ring[given] = buffer[given]
            sources += [(ring, lead + tap) for tap in taps.reads]
            stores += [(x, ring, lead + tap) for x, tap in zip(written, taps.writes, strict=True)]
            rings.append(ring)
        states = [value[None].copy() for value in carried]
        sources += [(state, 0) for state in states]
        stores += [(result, state, 0) for result, state in zip(results, states, strict=True)]
        for cell, value in zip(self._cells[len(sources) :], fixed, strict=True):
            if cell is not None:
                cell[...] = value
        pairs = zip(self._cells, sources, strict=False)
        loads = [(cell, *source) for cell, source in pairs if cell is not None]

        taken = core.run_loop(operands.steps, self._calls, (*loads,), (*stores,), *self._flags)
        if taken is None:
            return None
        histories = [
            _in_order(*pair, operands, taken) for pair in zip(rings, self._taps, strict=True)
        ]
        return [torch.from_numpy(x) for x in histories + [state[0, ...] for state in states]]


def _in_order(ring: Host, taps: Taps, operands: Operands, taken: int) -> Host:
    filled = taken + taps.lead
    if taps.in_place or filled == len(ring):
        return ring
    if filled > len(ring):
        oldest = filled % len(ring)
        return np.concatenate([ring[oldest:], ring[:oldest]])
    history = ring[: operands.final_length(len(ring), taps, taken)]
    history[filled:] = 0
    return history

"""A Scan's loop in C, around the kernels that Inductor made for its body."""

import itertools
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from torchferry._api import to_numpy
from torchferry._native import core
from torchferry.pytensor._core.steps import run_steps
from torchferry.pytensor._inductor.compiled import Compiled
from torchferry.pytensor._inductor.replay import RecordedCall, Replay, Unsuitable
from torchferry.pytensor._lowerings.aliases import Host
from torchferry.pytensor._lowerings.scan.operands import Operands, Taps
from torchferry.pytensor._program.program import Program, Stretch


class NativeLoops:
    """The C loops of one Scan, by the shapes of its operands. `stretch` is all of `body`."""

    def __init__(
        self, body: Program, stretch: Stretch, taps: Sequence[Taps], stops_early: bool
    ) -> None:
        self._body, self._stretch = body, stretch
        self._taps = taps
        self._stops_early = stops_early
        self._local = threading.local()

    @property
    def _loops(self) -> "dict[Hashable, _Loop | None]":
        # A loop has one set of buffers, so each thread makes its own.
        loops: dict[Hashable, _Loop | None] = vars(self._local).setdefault("loops", {})
        return loops

    def has_given_up(self, operands: Operands) -> bool:
        """Whether there will never be a loop for these shapes."""
        if (key := _shapes(operands)) in self._loops:
            return self._loops[key] is None
        return self._stretch.runner.is_closed()

    def run(self, operands: Operands) -> list[torch.Tensor] | None:
        """The outputs, or None if there is no loop for these shapes or a check on values failed."""
        run = self._start(operands)
        taken = None if run is None else run()
        if run is None or taken is None:
            return None
        return [
            torch.from_numpy(parts[0] if len(parts) == 1 else np.concatenate(parts))
            for parts in run.output_parts(taken)
        ]

    def prepare(
        self, operands: Operands, outputs: Sequence[torch.Tensor]
    ) -> Callable[[], bool] | None:
        """A function that fills `outputs` from what `operands` hold then, if there is a loop.

        It returns whether the checks on values passed. The loop must not stop early.
        """
        run = self._start(operands)
        if run is None:
            return None
        copies: list[tuple[Host, Host]] = []
        for output, parts in zip(to_numpy(outputs), run.output_parts(operands.steps), strict=True):
            ends = np.cumsum([len(part) for part in parts[:-1]], dtype=int)
            copies += zip(np.split(output, ends) if len(ends) else [output], parts, strict=True)

        def fill() -> bool:
            passed = run() is not None
            for target, source in copies:
                target[...] = source
            return passed

        return fill

    def _start(self, operands: Operands) -> "_Run | None":
        loop = self._loops.get(_shapes(operands))
        if loop is None or operands.steps == 0 or 0 in operands.capacities:
            return None
        return _Run(loop, self._taps, operands)

    def learn(self, operands: Operands, step: Sequence[torch.Tensor]) -> bool:
        """Make a loop from the step that the body has just run, if compiled code served it.

        `step` holds the body's inputs. Returns whether a new loop was made.
        """
        if not self._stretch.runner.has_code() or (key := _shapes(operands)) in self._loops:
            return False
        slots = dict(zip(self._body.inputs, step, strict=True))
        compiled = self._stretch.runner.code_for([slots[slot] for slot in self._stretch.inputs])
        if compiled is None:
            return False
        self._loops[key] = None
        try:
            self._loops[key] = self._make_loop(compiled, operands, step)
        except Unsuitable:
            pass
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
        body, stretch = self._body, self._stretch
        slots = {**body.constants, **dict(zip(body.inputs, step, strict=True))}
        examples = [slots[slot] for slot in stretch.inputs]
        run_steps(stretch.runner.routine.steps, slots)
        if not (
            self._keeps_shapes(operands, step, [slots[slot] for slot in body.outputs])
            and all(x.is_contiguous() for x in examples)
        ):
            return None
        replay = Replay(
            compiled.code, examples, compiled.bound, [slots[i] for i in stretch.outputs]
        )
        cells = dict(zip(stretch.inputs, replay.inputs, strict=True))
        results = [replay.outputs[stretch.outputs.index(slot)] for slot in body.outputs]
        stop = results.pop() if self._stops_early else None
        valid = replay.outputs[-1] if compiled.has_checks else None
        inputs = list(map(cells.get, body.inputs))
        return _Loop(replay.calls, inputs, results, valid, stop, threading.Lock())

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


class _Loop(NamedTuple):
    """The replay of a body. `cells` and `results` are where it has its inputs and outputs."""

    calls: tuple[RecordedCall, ...]
    cells: Sequence[Host | None]
    results: Sequence[Host]
    valid: Host | None
    stop: Host | None
    lock: threading.Lock


class _Run:
    """A loop with memory for its histories. Each call reads what the operands hold then."""

    def __init__(self, loop: _Loop, all_taps: Sequence[Taps], operands: Operands) -> None:
        self._lock = loop.lock
        self._taps = all_taps
        self._operands = operands
        sequences, buffers, carried, fixed = to_numpy(
            [operands.sequences, operands.buffers, operands.carried, operands.fixed]
        )
        # Targets and sources, to copy before the first step.
        self._copies: list[tuple[Host, Host]] = []
        # For each input of the body, its rows and the one that the first step reads.
        sources = [(self._contiguous(rows[: operands.steps]), 0) for rows in sequences]
        results = iter(loop.results)
        stores, self._rings = [], []
        for taps, capacity, buffer in itertools.zip_longest(all_taps, operands.capacities, buffers):
            written = list(itertools.islice(results, len(taps.writes)))
            ring, lead = np.empty((capacity, *written[0].shape), written[0].dtype), taps.lead
            if buffer is not None:
                given = slice(None if taps.in_place else lead)
                self._copies.append((ring[given], buffer[given]))
            sources += [(ring, lead + tap) for tap in taps.reads]
            stores += [(x, ring, lead + tap) for x, tap in zip(written, taps.writes, strict=True)]
            self._rings.append(ring)
        self._states = [self._copied(value[None]) for value in carried]
        sources += [(state, 0) for state in self._states]
        stores += [(x, state, 0) for x, state in zip(results, self._states, strict=True)]
        pairs = zip(loop.cells[len(sources) :], fixed, strict=True)
        self._copies += [(cell, value) for cell, value in pairs if cell is not None]
        inputs = zip(loop.cells, sources, strict=False)
        loads = [(cell, *source) for cell, source in inputs if cell is not None]
        self._arguments = operands.steps, loop.calls, (*loads,), (*stores,), loop.valid, loop.stop

    def _contiguous(self, source: Host) -> Host:
        return source if source.flags.c_contiguous else self._copied(source)

    def _copied(self, source: Host) -> Host:
        target = np.empty(source.shape, source.dtype)
        self._copies.append((target, source))
        return target

    def __call__(self) -> int | None:
        """The number of steps taken. None if a check failed, or another thread is in the loop."""
        if not self._lock.acquire(False):
            return None
        try:
            for target, source in self._copies:
                target[...] = source
            return core.run_loop(*self._arguments)
        finally:
            self._lock.release()

    def output_parts(self, taken: int) -> list[list[Host]]:
        """For each output after `taken` steps, the views that make it up, in order."""
        pairs = zip(self._rings, self._taps, strict=True)
        histories = [self._history_parts(ring, taps, taken) for ring, taps in pairs]
        return histories + [[state[0, ...]] for state in self._states]

    def _history_parts(self, ring: Host, taps: Taps, taken: int) -> list[Host]:
        filled = taken + taps.lead
        if taps.in_place or filled == len(ring):
            return [ring]
        if filled > len(ring):
            oldest = filled % len(ring)
            return [ring[oldest:], ring[:oldest]]
        history = ring[: self._operands.final_length(len(ring), taps, taken)]
        return [history[:filled], np.zeros_like(history[filled:])]

"""Keeps the state that a function returns until its NumPy rules need it.

The dispatcher lies between autograd and the kernel, and cannot carry a state. Transforms reshape
and copy tensors on the way, so a state is found again by the values that it was computed from.
One that has been changed since, by a rule or as the function's work buffer, is made again.
"""

import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from torchferry._op.calls import checksums, readings
from torchferry._op.calls.call import Call


class _Kept(NamedTuple):
    """The states of one call."""

    reading: readings.Reading | None
    # Holding these keeps the ids in the key from being used again.
    objects: Sequence[object]
    # By the checksums of the inputs: a state, and its own checksum.
    states: dict[tuple[object, ...], tuple[object, list[object]]]


States = dict[tuple[object, ...], _Kept]

_states: contextvars.ContextVar[States | None] = contextvars.ContextVar("states", default=None)


@contextmanager
def keeping(states: States | None = None) -> Iterator[States]:
    """Within this, runs of a function keep their states in `states`, and NumPy rules look there."""
    states = _states.get() if states is None else states
    states = {} if states is None else states
    token = _states.set(states)
    try:
        yield states
    finally:
        _states.reset(token)


def keep(call: Call, arrays: Sequence[np.ndarray], state: object) -> None:
    if call.definition.state and (states := _states.get()) is not None:
        _keep(states, call, tuple(map(checksums.of_array, arrays)), state)


def _keep(states: States, call: Call, inputs: tuple[object, ...], state: object) -> None:
    if (kept := states.get(key := _key(call))) is None:
        kept = _Kept(readings.read(call, runs_again=True), list(call.objects), {})
        kept = states.setdefault(key, kept)
    kept.states[inputs] = state, checksums.of(state)


def find(call: Call, arrays: Sequence[np.ndarray], compute: Callable[[], object]) -> object:
    """The state of the function at `arrays`. If it was not kept, `compute` makes it.

    Autograd does not see a write through ``.data`` or NumPy, so all elements are compared.
    """
    states, inputs = _states.get(), tuple(map(checksums.of_array, arrays))
    assert states is not None
    if kept := states.get(_key(call)):
        state, checksum = kept.states.get(inputs, (None, None))
        if checksums.of(state) == checksum:
            return state
        if kept.reading:
            kept.reading.check(call, compute := functools.cache(compute))
    _keep(states, call, inputs, state := compute())
    return state


def _key(call: Call) -> tuple[object, ...]:
    return call.definition, repr((call.args, call.kwargs)), *map(id, call.objects)

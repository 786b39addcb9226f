"""Keeps the state that a function returns until its NumPy rules need it.

The dispatcher lies between autograd and the kernel, and cannot carry a state. Transforms reshape
and copy tensors on the way, so a state is found again by the arrays that it was computed from.
One that has been changed since, by a rule or as the function's work buffer, is made again.
"""

import contextvars
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from torchferry._op.calls import variables
from torchferry._op.calls.call import Call
from torchferry._op.kernel import checksums

# An array of up to this many elements is known by all of them, and a larger one by a sample.
_SAMPLE = 1024


class _Kept(NamedTuple):
    state: object
    checksum: int
    reading: variables.Reading | None
    # Holding these keeps their addresses, and the ids in the key, from being used again.
    arrays: Sequence[np.ndarray]
    objects: Sequence[object]


# By the call and the samples, then by where the large arrays lie.
States = dict[tuple[object, ...], dict[tuple[object, ...], _Kept]]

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
        objects, large = list(call.objects), _large(arrays)
        alike = states.setdefault(_key(call, objects, arrays), {})
        reading = variables.read(call, runs_again=True)
        alike[_places(large)] = _Kept(state, checksums.of(state), reading, large, objects)


def find(call: Call, arrays: Sequence[np.ndarray], compute: Callable[[], object]) -> object:
    """The state of the function at `arrays`. If it was not kept, `compute` makes it.

    Autograd refuses an input that was changed in place, so the same memory has the same values.
    """
    states, large = _states.get(), _large(arrays)
    assert states is not None
    alike = states.get(_key(call, list(call.objects), arrays), {})
    equal = (k for k in list(alike.values()) if all(map(np.array_equal, k.arrays, large)))
    if kept := alike.get(_places(large)) or next(equal, None):
        if checksums.of(kept.state) == kept.checksum:
            return kept.state
        if kept.reading:
            kept.reading.check(call)
    state = compute()
    keep(call, arrays, state)
    return state


def _key(call: Call, objects: Sequence[object], arrays: Sequence[np.ndarray]) -> tuple[object, ...]:
    samples = [(array.shape, array.dtype, _sample(array)) for array in arrays]
    return call.definition, repr((call.args, call.kwargs)), *map(id, objects), *samples


def _sample(array: np.ndarray) -> bytes:
    if array.size <= _SAMPLE:
        return array.tobytes()
    return array.flat[np.linspace(0, array.size - 1, _SAMPLE).astype(np.intp)].tobytes()


def _large(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [array for array in arrays if array.size > _SAMPLE]


def _places(arrays: Sequence[np.ndarray]) -> tuple[object, ...]:
    return tuple((array.ctypes.data, array.strides) for array in arrays)

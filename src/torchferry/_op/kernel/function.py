"""Calls the function of an op on arrays, checks its results, and keeps its state for the rules."""

import contextvars
import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from torchferry import _readers
from torchferry._api import to_numpy
from torchferry._convert.arrays import as_array as dense_as_array
from torchferry._errors import Refusal, a_type
from torchferry._op.calls import structure
from torchferry._op.calls.call import Call
from torchferry._op.calls.definition import Definition
from torchferry._op.signature import Shape
from torchferry._readers.source import Dense
from torchferry._rules.options import Options

Array = np.ndarray
# States by the values that they were computed from. The Call keeps the ids in the key valid.
States = dict[tuple[object, ...], tuple[Call, object]]

_states: contextvars.ContextVar[States | None] = contextvars.ContextVar("states", default=None)
# How NumPy, Cython, Numba, f2py and ctypes refuse a read-only array.
_READ_ONLY = re.compile(r"read-?only|not writ(e)?able|must be writ(e)?able", re.IGNORECASE)


def apply(call: Call, loop: Shape, arrays: Sequence[Array]) -> tuple[object, object]:
    """What the function returns for inputs with the leading dimensions `loop`, and its state."""
    definition = call.definition
    arguments = call.arguments(prepared(definition, loop, arrays))
    try:
        returned = call.bind(definition.function)(*arguments)
    except Exception as error:
        explain_read_only(definition, error)
        raise
    if not definition.state:
        return returned, None
    if not (isinstance(returned, tuple) and len(returned) == 2):
        found = f"{len(returned)} items" if isinstance(returned, tuple) else a_type(returned)
        raise TypeError(
            f"{definition.name}: with state=True the function must return the pair "
            f"(output, state), but it returned {found}."
        )
    return returned[0], returned[1]


def prepared(definition: Definition, loop: Shape, arrays: Sequence[Array]) -> Sequence[Array]:
    """`arrays` as the function and the NumPy rules get them."""
    if loop and not (definition.signature or definition.out):
        # The arguments broadcast against each other, so their batch dimensions must line up.
        ndim, start = max(array.ndim for array in arrays), len(loop)
        arrays = [np.expand_dims(a, tuple(range(start, start + ndim - a.ndim))) for a in arrays]
    return [np.array(array, order="C") for array in arrays] if definition.writable else arrays


def explain_read_only(definition: Definition, error: Exception) -> None:
    """If `error` complains of a read-only array, add the remedy to it."""
    if definition.writable or not _READ_ONLY.search(str(error)):
        return
    remedy = (
        f"{definition.name} is given read-only arrays. "
        "Pass writable=True to numpy_op to give it private copies."
    )
    if type(error) in (TypeError, ValueError) and len(error.args) == 1:
        error.args = (f"{str(error).rstrip('.')}. {remedy}",)
    else:
        error.add_note(remedy)


def split(call: Call, count: int, returned: object) -> list[Array]:
    """The `count` outputs in what the function returned."""
    name = call.definition.name
    layout, objects = call.result_layout(count)
    try:
        values = structure.pick(layout, returned, objects)
    except Refusal as refusal:
        raise refusal.error(name, "the function's result") from None
    return [as_array(value, name, "output", index) for index, value in enumerate(values)]


def as_array(value: object, name: str, kind: str, index: int) -> Array:
    """The array for a result. The other arguments say which result it is."""
    if isinstance(value, torch.Tensor):
        value = to_numpy(value)
    elif type(value) is not np.ndarray and not isinstance(value, (np.generic, int, float)):
        value = _read(value, name, f"{kind} {index}")
    array = np.asarray(value)
    if array.dtype.hasobject:
        raise TypeError(
            f"{name}: {kind} {index} is {a_type(value)} that does not hold numbers. Return arrays."
        )
    return array


def _read(value: object, name: str, place: str) -> object:
    """The values of a foreign array, as its own library gives them. Any other value is itself."""
    options = Options(name)
    try:
        source = _readers.read(value, options)
        if not isinstance(source, Dense):
            return value
        return dense_as_array(source, source.dtype, options)
    except Refusal as refusal:
        problem = refusal.problem
        if "fill_value" in problem:  # which an op does not take
            problem = "has masked values, and a tensor cannot hold them. Return them filled."
        raise refusal.kind(f"{name}: {place} {problem}") from None


def check(call: Call, loop: Shape, cores: Sequence[Shape], results: Sequence[Array]) -> None:
    """Hold the outputs to their declared shapes."""
    for index, result in enumerate(results):
        if result.shape != loop + cores[index]:
            signature = call.definition.signature
            source = f"signature {signature}" if signature else "out="
            if not (signature or call.definition.out):
                source = "the default, the broadcast shape of the arguments,"
            raise ValueError(
                f"{call.definition.name}: output {index} has shape {result.shape}, but {source} "
                f"calls for {loop + cores[index]}. Fix the function, signature= or out=."
            )


def evaluate(
    call: Call, loop: Shape, cores: Sequence[Shape], arrays: Sequence[Array]
) -> tuple[list[Array], object]:
    """The checked outputs of the function, and its state."""
    returned, state = apply(call, loop, arrays)
    results = split(call, len(cores), returned)
    check(call, loop, cores, results)
    return results, state


@contextmanager
def keeping_states(states: States | None = None) -> Iterator[States]:
    """Within this, runs of a function keep their states in `states`, and NumPy rules look there.

    The dispatcher lies between autograd and the kernel, and cannot carry them. They are found by
    value, since transforms reshape and copy tensors on the way.
    """
    states = _states.get() if states is None else states
    states = {} if states is None else states
    token = _states.set(states)
    try:
        yield states
    finally:
        _states.reset(token)


def keep_state(call: Call, arrays: Sequence[Array], state: object) -> None:
    if call.definition.state and (states := _states.get()) is not None:
        states[_state_key(call, arrays)] = call, state


def state_at(call: Call, loop: Shape, cores: Sequence[Shape], arrays: Sequence[Array]) -> object:
    """The state of the function at `arrays`. If it was not kept, the function runs again."""
    states, key = _states.get(), _state_key(call, arrays)
    assert states is not None
    if key not in states:
        states[key] = call, evaluate(call, loop, cores, arrays)[1]
    return states[key][1]


def _state_key(call: Call, arrays: Sequence[Array]) -> tuple[object, ...]:
    values = [(a.shape, a.dtype, hashlib.sha256(a.tobytes()).digest()) for a in arrays]
    return call.definition, repr((call.args, call.kwargs)), *map(id, call.objects), *values

"""Calls the function of an op on arrays, and checks its results."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torchferry import _readers
from torchferry._api import to_numpy
from torchferry._compat import modes, wrappers
from torchferry._convert.arrays import as_array as dense_as_array
from torchferry._errors import Refusal, a_type
from torchferry._op.calls import structure
from torchferry._op.calls.call import Call
from torchferry._op.calls.definition import Definition
from torchferry._op.calls.signature import Shape
from torchferry._op.kernel import closures
from torchferry._readers.source import Dense
from torchferry._rules.fill import MissingValues
from torchferry._rules.options import Options

Array = np.ndarray


def apply(call: Call, loop: Shape, arrays: Sequence[Array]) -> tuple[object, object]:
    """What the function returns for inputs with the leading dimensions `loop`, and its state."""
    definition = call.definition
    arguments = call.arguments(prepared(definition, loop, arrays))
    returned = run(call, call.bind(definition.function), arguments)
    if not definition.state:
        return returned, None
    if not (isinstance(returned, tuple) and len(returned) == 2):
        found = f"{len(returned)} items" if isinstance(returned, tuple) else a_type(returned)
        raise TypeError(
            f"{definition.name}: with state=True the function must return the pair "
            f"(output, state), but it returned {found}."
        )
    return returned[0], returned[1]


def run(call: Call, function: Callable[..., object], arguments: Sequence[Any]) -> object:
    """``function(*arguments)``, for the function of the op with its static arguments."""
    definition, watch = call.definition, None
    if call.may_read_tensors and (torch.is_grad_enabled() or wrappers.forward_ad_level() >= 0):
        modes.function_modes.push(watch := closures.ClosureWatch())
    try:
        returned = function(*arguments)
    except closures.TrackedRead as read:
        raise closures.refusal(definition.name, read.args[0]) from None
    except Exception as error:
        add_context(definition, error)
        raise
    finally:
        if watch is not None:
            modes.function_modes.pop()
    if watch is not None and (watch.read or type(returned) is not np.ndarray):
        watch.check(definition.name, returned)
    return returned


def prepared(definition: Definition, loop: Shape, arrays: Sequence[Array]) -> Sequence[Array]:
    """`arrays` as the function and the NumPy rules get them."""
    if loop and not (definition.signature or definition.out):
        # The arguments broadcast against each other, so their batch dimensions must line up.
        ndim, start = max(array.ndim for array in arrays), len(loop)
        arrays = [np.expand_dims(a, tuple(range(start, start + ndim - a.ndim))) for a in arrays]
    return [np.array(array, order="C") for array in arrays] if definition.writable else arrays


def add_context(definition: Definition, error: Exception) -> None:
    """Add a remedy to an error of the function or of a NumPy rule.

    Cython, Numba, f2py and ctypes each refuse a read-only array in their own words.
    """
    if not (definition.writable or definition.is_built_in or isinstance(error, RuntimeError)):
        error.add_note(
            f"The numpy_op {definition.name} is given read-only arrays. If its code needs "
            "writable ones, pass writable=True to numpy_op."
        )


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
        if isinstance(refusal, MissingValues):  # An op takes no fill_value.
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

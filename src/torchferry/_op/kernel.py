"""Runs the function of an op on real tensors, and holds its results to the declaration.

Compiled code trusts the declared shape, dtype and strides, and reuses the memory of an
output as its own. So every result is checked, and copied into a fresh array.
"""

import contextvars
import dataclasses
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchferry import _dtypes
from torchferry._convert.api import to_numpy
from torchferry._errors import Refusal, type_name
from torchferry._op import differences, layout, outputs
from torchferry._op.call import Call
from torchferry._op.outputs import Plan
from torchferry._op.signature import Shape

Array = NDArray[Any]

_KINDS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


def run(call: Call, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    definition = call.definition
    arrays = [_read(call, tensor) for tensor in tensors]
    shapes = tuple([array.shape for array in arrays])
    dtypes = tuple([tensor.dtype for tensor in tensors])
    results = None
    if definition.signature:
        plan = _signature_plan(call, shapes, dtypes)
    else:
        sizes = outputs.DynamicSizes(call, shapes, dtypes)
        plan = sizes.plan()
        if sizes.bounds:
            results = _evaluate(call, len(plan.dtypes), arrays)
            plan = sizes.learn(plan, [result.shape for result in results])
            _check(call, plan, (), results)

    if results is not None and not call.wrt:
        results = _store(call, plan, results)
    elif plan.loop and (0 in plan.loop or not definition.vectorized):
        results = _run_slices(call, plan, _broadcast(plan, arrays))
    else:
        results = _store(call, plan, _compute(call, plan, plan.loop, _broadcast(plan, arrays)))

    made = [_as_tensor(result) for result in results]
    for tensor in tensors:
        if not tensor.is_cpu:
            device = outputs.result_device(definition.name, tensors)
            return [output.to(device) for output in made]
    return made


def _read(call: Call, tensor: torch.Tensor) -> Array:
    if tensor.layout is not torch.strided:
        raise TypeError(
            f"{call.definition.name}: an argument has layout {tensor.layout}, and a numpy_op "
            "takes dense tensors. Call .to_dense() on it, or pass its parts."
        )
    array: Array = to_numpy(tensor)
    if array.itemsize < 4 and tensor.is_floating_point():
        # SciPy and Numba refuse these types, and NumPy would accumulate in them.
        array = array.astype(np.float32)
    array.setflags(False)
    return array


_cached_plan = functools.lru_cache(maxsize=1024)(
    lambda default_dtype, name, signature, dtype, args, shapes, dtypes: outputs.plan_signature(
        name, signature, dtype, [part[0] == "scalar" for part in args[1:]], shapes, dtypes
    )
)


def _signature_plan(call: Call, shapes: Sequence[Shape], dtypes: Sequence[torch.dtype]) -> Plan:
    d = call.definition
    plan: Plan = _cached_plan(
        torch.get_default_dtype(), d.name, d.signature, d.dtype, call.args, shapes, dtypes
    )
    return plan


def _broadcast(plan: Plan, arrays: list[Array]) -> list[Array]:
    for index, core in enumerate(plan.inputs):
        if arrays[index].shape != plan.loop + core:
            arrays[index] = np.broadcast_to(arrays[index], plan.loop + core)
    return arrays


def _run_slices(call: Call, plan: Plan, arrays: list[Array]) -> list[Array]:
    declared = plan.of_derivative(call.wrt)
    results = [
        np.empty(plan.loop + shape, _dtypes.TO_NUMPY[dtype])
        for shape, dtype in zip(declared.outputs, declared.dtypes, strict=True)
    ]

    def fill(index: tuple[int, ...]) -> None:
        at = (*index, ...)
        values = _store(call, plan, _compute(call, plan, (), [array[at] for array in arrays]))
        for result, value in zip(results, values, strict=True):
            result[at] = value

    if call.definition.workers == 1:
        for index in np.ndindex(plan.loop):
            fill(index)
        return results
    # A pool that outlived the call would hang in a forked child. The context holds np.errstate.
    context = contextvars.copy_context()
    with ThreadPoolExecutor(call.definition.workers, call.definition.name) as pool:
        for _ in pool.map(lambda index: context.copy().run(fill, index), np.ndindex(plan.loop)):
            pass
    return results


def _compute(call: Call, plan: Plan, loop: Shape, arrays: Sequence[Array]) -> list[Array]:
    """The results for inputs that have the leading dimensions `loop`."""
    if call.wrt:
        function = functools.partial(_compute, dataclasses.replace(call, wrt=()), plan, loop)
        return differences.jacobians(function, arrays, call.wrt, len(loop))
    results = _evaluate(call, len(plan.dtypes), arrays)
    _check(call, plan, loop, results)
    return results


def _evaluate(call: Call, count: int, arrays: Sequence[Array]) -> list[Array]:
    returned = call.bind(call.definition.function)(*call.arguments(arrays))
    if type(returned) is np.ndarray and count == 1 and not call.definition.out:
        return [returned]
    description, objects = call.result_layout(count)
    try:
        values = layout.pick(description, returned, objects)
    except Refusal as refusal:
        raise refusal.error(call.definition.name, "the function's result") from None
    return [_as_array(call, index, value) for index, value in enumerate(values)]


def _as_array(call: Call, index: int, value: Any) -> Array:
    if isinstance(value, np.ndarray) and type(value) is not np.ndarray and np.ma.is_masked(value):
        raise ValueError(
            f"{call.definition.name}: output {index} has masked values, and a tensor cannot "
            "hold them. Return array.filled(value)."
        )
    array = np.asarray(to_numpy(value) if isinstance(value, torch.Tensor) else value)
    if array.dtype.hasobject:
        raise TypeError(
            f"{call.definition.name}: output {index} is a {type_name(value)} that does not hold "
            "numbers. The function must return arrays."
        )
    return array


def _check(call: Call, plan: Plan, loop: Shape, results: Sequence[Array]) -> None:
    for index, result in enumerate(results):
        if result.shape != loop + plan.outputs[index]:
            signature = call.definition.signature
            source = f"signature {signature}" if signature else "out="
            if not (signature or call.definition.out):
                source = "the default, the broadcast shape of the arguments,"
            raise ValueError(
                f"{call.definition.name}: output {index} has shape {result.shape}, but {source} "
                f"calls for {loop + plan.outputs[index]}. Fix the function, signature= or out=."
            )


def _store(call: Call, plan: Plan, results: Sequence[Array]) -> list[Array]:
    """Fresh C-ordered copies of `results` with the declared dtypes."""
    stored = []
    for index, dtype in enumerate(plan.of_derivative(call.wrt).dtypes):
        result, target = results[index], _dtypes.TO_NUMPY[dtype]
        if result.dtype != target:
            _check_cast(f"{call.definition.name}: output {index}", result, dtype)
        stored.append(result.astype(target, "C"))
    return stored


def _check_cast(place: str, result: Array, dtype: torch.dtype) -> None:
    known = _dtypes.TO_TORCH.get(result.dtype)
    found = outputs.kind(known) if known else _KINDS.get(result.dtype.kind)
    if found is None or found > outputs.kind(dtype):
        raise TypeError(
            f"{place} has dtype {result.dtype}, which cannot become the declared {dtype} "
            "without loss. Pass dtype= to numpy_op, or convert the arguments."
        )
    if found == outputs.kind(dtype) == 1 and result.size:
        limits = np.iinfo(_dtypes.TO_NUMPY[dtype])
        for value in (int(result.min()), int(result.max())):
            if not limits.min <= value <= limits.max:
                raise OverflowError(
                    f"{place} holds {value}, which does not fit the declared {dtype}. "
                    "Pass a wider dtype= to numpy_op."
                )


def _as_tensor(array: Array) -> torch.Tensor:
    if array.size:
        return _dtypes.view_as_tensor(array)
    # NumPy and torch give an empty array different strides.
    return torch.empty(array.shape, dtype=_dtypes.TO_TORCH[array.dtype], device="cpu")

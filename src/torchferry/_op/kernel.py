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

from torchferry import _memory
from torchferry._api import to_numpy
from torchferry._errors import Refusal, type_name
from torchferry._op import differences, layout, outputs
from torchferry._op.call import NO_KEYWORDS, Call
from torchferry._op.differences import Array
from torchferry._op.outputs import Plan
from torchferry._op.signature import Shape
from torchferry._rules import dtypes as _dtypes

_MAX_PLANS = 256
_KINDS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


def run(call: Call, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    definition = call.definition
    arrays: list[Array] = []
    traits: tuple[Any, ...] = (call.args, torch.get_default_dtype())
    on_cpu = True
    array: Any
    for tensor in tensors:
        on_cpu = on_cpu and tensor.is_cpu
        try:
            # No transform is left at this depth, so torch's own bridge will do, in half the
            # time. But it would copy a tensor that shares read-only memory.
            array = tensor.numpy() if on_cpu and not _memory.ACTIVE else to_numpy(tensor)
        except (TypeError, RuntimeError):
            array = to_numpy(tensor)
        dtype = tensor.dtype
        if array.itemsize < 4 and dtype.is_floating_point:
            # SciPy and Numba refuse these types, and NumPy would accumulate in them.
            array = array.astype(np.float32)
        array.setflags(False)
        arrays.append(array)
        traits += array.shape, dtype

    if definition.signature:
        plan = definition.plans.get(traits) or _new_plan(call, traits, traits[3::2])
        results = _run_planned(call, plan, arrays)
    else:
        results = _run_with_out(call, arrays, traits[3::2])
    if on_cpu:
        return results
    device = outputs.result_device(definition.name, tensors)
    return [result.to(device) for result in results]


def run_on_views(call: Call, arrays: list[Array]) -> list[torch.Tensor] | None:
    """`run` for an op with a signature, given read-only views. None if they need widening."""
    traits: tuple[Any, ...] = (None, torch.get_default_dtype())
    for array in arrays:
        traits += array.shape, array.dtype
    plan = call.definition.plans.get(traits)
    if plan is None:
        if any(array.dtype == np.float16 for array in arrays):
            return None
        plan = _new_plan(call, traits, [_dtypes.TO_TORCH[array.dtype] for array in arrays])
    return _run_planned(call, plan, arrays)


def _new_plan(call: Call, traits: tuple[Any, ...], dtypes: Sequence[torch.dtype]) -> Plan:
    """Make and keep the plan for `traits`, which has a shape and a dtype for each input."""
    plans = call.definition.plans
    if len(plans) >= _MAX_PLANS:
        plans.clear()
    plan = plans[traits] = outputs.plan(call, traits[2::2], dtypes)
    return plan


def _run_with_out(
    call: Call, arrays: list[Array], dtypes: Sequence[torch.dtype]
) -> list[torch.Tensor]:
    sizes = outputs.DynamicSizes(call, [array.shape for array in arrays], dtypes)
    plan = sizes.plan()
    if sizes.bounds:
        results = _split(call, len(plan.dtypes), _apply(call, arrays))
        plan = sizes.learn(plan, [result.shape for result in results])
        _check(call, plan, (), results)
        if not call.wrt:
            return [_as_tensor(result) for result in _store(call, plan, results)]
    return _run_planned(call, plan, arrays)


def _run_planned(call: Call, plan: Plan, arrays: list[Array]) -> list[torch.Tensor]:
    definition, loop = call.definition, plan.loop
    for index in plan.broadcast:
        arrays[index] = _broadcast_to(arrays[index], loop + plan.inputs[index])
    if loop and (0 in loop or not definition.vectorized):
        results = _run_slices(call, plan, arrays)
    elif call.wrt:
        results = _store(call, plan, _compute(call, plan, loop, arrays))
    else:
        plain = call.kwargs is NO_KEYWORDS and definition.signature
        returned = definition.function(*arrays) if plain else _apply(call, arrays)
        if plan.sole_output and type(returned) is np.ndarray:
            # The usual case, in which the steps below would find nothing to do but copy.
            shape, dtype = plan.sole_output
            if returned.shape == shape and returned.dtype is dtype:
                return [torch.from_numpy(returned.copy())]
            if returned.shape == shape and returned.dtype.kind == "f":
                return [torch.from_numpy(returned.astype(dtype, "C"))]
        results = _split(call, len(plan.dtypes), returned)
        _check(call, plan, loop, results)
        results = _store(call, plan, results)
    return [_as_tensor(result) for result in results]


def _broadcast_to(array: Array, shape: Shape) -> Array:
    if array.ndim == 0:  # five times as fast, for a common case
        return np.ndarray(shape, array.dtype, array, 0, (0,) * len(shape))
    return np.broadcast_to(array, shape)


def _run_slices(call: Call, plan: Plan, arrays: list[Array]) -> list[Array]:
    declared = plan.of_derivative(call.wrt)
    results = [
        np.empty(plan.loop + shape, _dtypes.TO_NUMPY[dtype])
        for shape, dtype in zip(declared.outputs, declared.dtypes, strict=True)
    ]

    def fill(index: tuple[int, ...]) -> None:
        at: Any = (*index, ...)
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
    results = _split(call, len(plan.dtypes), _apply(call, arrays))
    _check(call, plan, loop, results)
    return results


def _apply(call: Call, arrays: Sequence[Array]) -> Any:
    if call.batch and call.definition.vectorized and not call.definition.out:
        # The arguments broadcast against each other, so their batch dimensions must line up.
        ndim = max(array.ndim for array in arrays)
        arrays = [
            np.expand_dims(array, tuple(range(call.batch, call.batch + ndim - array.ndim)))
            for array in arrays
        ]
    return call.bind(call.definition.function)(*call.arguments(arrays))


def _split(call: Call, count: int, returned: Any) -> list[Array]:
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

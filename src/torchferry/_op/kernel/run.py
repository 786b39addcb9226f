"""Runs a call on real tensors: converts them, loops over slices, and stores the results.

Compiled code trusts the declared shape, dtype and strides, and reuses the memory of an
output as its own. So every result is checked, and copied into a fresh array.
"""

import contextlib
import contextvars
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import EllipsisType

import numpy as np
import torch

from torchferry._api import to_numpy
from torchferry._compat import autograd
from torchferry._errors import Refusal
from torchferry._finite_differences.derivatives import jacobian_too_large
from torchferry._op.calls import outputs
from torchferry._op.calls.call import NO_KEYWORDS, Call
from torchferry._op.calls.plan import Plan
from torchferry._op.calls.signature import Shape
from torchferry._op.calls.structure import SCALAR
from torchferry._op.kernel import function, states
from torchferry._op.kernel.derivatives import DerivativeKernel
from torchferry._op.kernel.function import Array
from torchferry._rules import casts, promotion, sizes
from torchferry._rules import dtypes as _dtypes

_MAX_PLANS = 256
# SciPy and Numba refuse the narrower types, and NumPy would accumulate in them.
_WIDER = {
    dtype: np.dtype(np.complex64 if dtype.is_complex else np.float32)
    for dtype in _dtypes.PLAIN
    if promotion.kind_rank(dtype) >= 2 and dtype.to_real().itemsize < 4
}

# From the C core: read-only arrays, a key of their shapes and dtypes, and if any requires grad.
Views = tuple[list[Array], bytes, bool]
_Index = tuple[int, ...]
_Compute = Callable[[Sequence[Array]], list[Array]]


def run(
    call: Call, tensors: Sequence[torch.Tensor], views: Views | None = None
) -> list[torch.Tensor]:
    """The outputs of `call`. `views` save converting the tensors."""
    # A number may take the default dtype.
    default = torch.get_default_dtype() if SCALAR in call.args else None
    traits: object = views and (views[1] if default is None else (views[1], default))
    if views and (plan := call.plans.get(traits)):
        return _run_planned(call, plan, views[0])
    call.definition.prepare_to_run()
    arrays = views[0] if views else _arrays(call.definition.name, tensors)
    dtypes = [tensor.dtype for tensor in tensors]
    traits = traits or (*[array.shape for array in arrays], *dtypes, default)
    if not call.definition.signature:
        results = _run_unplanned(call, arrays, dtypes)
    elif plan := call.plans.get(traits):
        results = _run_planned(call, plan, arrays)
    else:
        if len(call.plans) >= _MAX_PLANS:
            call.plans.clear()
        plan = call.plans[traits] = outputs.plan(call, [array.shape for array in arrays], dtypes)
        results = _run_planned(call, plan, arrays)
    if all(tensor.is_cpu for tensor in tensors):
        return results
    device = outputs.result_device(call.definition.name, tensors)
    return [result.to(device) for result in results]


def run_with_grad(
    call: Call, tensors: Sequence[torch.Tensor], views: Views | None = None
) -> list[torch.Tensor]:
    """`run` in grad mode, where the caller had it on and a node or a compiled graph has not."""
    was_enabled = torch.is_grad_enabled()
    autograd.set_grad_enabled(True)
    try:
        return run(call, tensors, views)
    finally:
        autograd.set_grad_enabled(was_enabled)


def _arrays(name: str, tensors: Sequence[torch.Tensor]) -> list[Array]:
    try:
        arrays: list[Array] = to_numpy(list(tensors))
    except (TypeError, ValueError) as error:
        if isinstance(error.__context__, Refusal):
            raise error.__context__.error(name, "tensors") from None
        raise
    for index, tensor in enumerate(tensors):
        if tensor.dtype in _WIDER:
            arrays[index] = arrays[index].astype(_WIDER[tensor.dtype])
        arrays[index].setflags(write=False)
    return arrays


def _run_unplanned(
    call: Call, arrays: list[Array], dtypes: Sequence[torch.dtype]
) -> list[torch.Tensor]:
    """Run an op with no signature. Its shapes may depend on static arguments, or on the data."""
    shapes = [array.shape for array in arrays]
    if not call.definition.out:
        return _run_planned(call, outputs.plan(call, shapes, dtypes), arrays)
    if call.rule:
        count = call.rule.inputs
        outputs.learn_layout(call, shapes[:count], dtypes[:count], call.rule.outputs)
    dynamic = outputs.DynamicSizes(call, shapes, dtypes)
    plan = dynamic.plan()
    if dynamic.bounds:
        returned, state = function.apply(call, (), arrays)
        results = function.split(call, len(plan.dtypes), returned)
        plan = dynamic.learn(plan, [result.shape for result in results])
        function.check(call, (), plan.outputs, results)
        if not call.is_derivative:
            states.keep(call, arrays, state)
            return [_as_tensor(result) for result in _store(call, plan, results)]
    return _run_planned(call, plan, arrays)


def _run_planned(call: Call, plan: Plan, arrays: list[Array]) -> list[torch.Tensor]:
    if plan.is_plain and call.kwargs is NO_KEYWORDS and not call.is_derivative:
        return [run_plain(call, plan, arrays)]
    definition, loop = call.definition, plan.loop
    for index in plan.broadcast:
        arrays[index] = _broadcast_to(arrays[index], loop + plan.inputs[index])
    if call.is_derivative:
        return [_as_tensor(result) for result in _run_derivative(call, plan, arrays)]
    if loop and (0 in loop or not definition.vectorized):
        results = _run_slices(call, plan, arrays, functools.partial(_run_slice, call, plan))
        return [_as_tensor(result) for result in results]
    returned, state = function.apply(call, loop, arrays)
    states.keep(call, arrays, state)
    return _as_tensors(call, plan, returned)


def run_plain(call: Call, plan: Plan, arrays: list[Array]) -> torch.Tensor:
    """`run`, for a plan that `is_plain` and a call with no keywords."""
    assert plan.sole_output
    definition, (shape, dtype) = call.definition, plan.sole_output
    for index in plan.broadcast:
        arrays[index] = _broadcast_to(arrays[index], plan.loop + plan.inputs[index])
    returned = function.run(call, definition.function, arrays)
    if type(returned) is np.ndarray and returned.dtype is dtype and returned.shape == shape:
        return torch.from_numpy(returned.copy())
    return _as_tensors(call, plan, returned)[0]


def _as_tensors(call: Call, plan: Plan, returned: object) -> list[torch.Tensor]:
    if plan.sole_output and type(returned) is np.ndarray:
        # The usual case, in which the steps below would find nothing to do but copy.
        shape, dtype = plan.sole_output
        if returned.shape == shape and returned.dtype.kind == "f":
            return [torch.from_numpy(returned.astype(dtype, "C"))]
    results = function.split(call, len(plan.dtypes), returned)
    function.check(call, plan.loop, plan.outputs, results)
    return [_as_tensor(result) for result in _store(call, plan, results)]


def _broadcast_to(array: Array, shape: Shape) -> Array:
    if array.ndim == 0:  # five times as fast, for a common case
        return np.ndarray(shape, array.dtype, array, 0, (0,) * len(shape))
    return np.broadcast_to(array, shape)


def _run_slice(call: Call, plan: Plan, arrays: Sequence[Array]) -> list[Array]:
    results, state = function.evaluate(call, (), plan.outputs, arrays)
    states.keep(call, arrays, state)
    return results


def _run_derivative(call: Call, plan: Plan, arrays: list[Array]) -> list[Array]:
    definition, declared = (
        call.definition,
        plan.differenced(call.wrt) if call.is_differenced else plan,
    )
    # A rule is written for one slice, unless its state covers the whole batch.
    rule_is_vectorized = not call.rule or definition.is_elementwise or definition.state
    at_once = not plan.loop or (definition.vectorized and rule_is_vectorized and all(plan.loop))
    kernel = DerivativeKernel(call, plan, plan.loop if at_once else ())
    with states.keeping() if definition.state else contextlib.nullcontext():
        if at_once:
            results = _store(call, declared, kernel.compute(arrays))
        else:
            pairs = zip(declared.outputs, declared.dtypes, strict=True)
            nbytes = sum(math.prod(plan.loop + core) * d.itemsize for core, d in pairs)
            if not sizes.fits_in_memory(nbytes):
                raise jacobian_too_large(nbytes)
            results = _run_slices(call, declared, arrays, kernel.compute)
    kernel.warn_of_problems()
    return results


def _run_slices(call: Call, plan: Plan, arrays: list[Array], compute: _Compute) -> list[Array]:
    results = [
        np.empty(plan.loop + shape, _dtypes.TO_NUMPY[dtype])
        for shape, dtype in zip(plan.outputs, plan.dtypes, strict=True)
    ]

    def fill(index: _Index) -> None:
        at: tuple[int | EllipsisType, ...] = (*index, ...)
        values = _store(call, plan, compute([array[at] for array in arrays]))
        for result, value in zip(results, values, strict=True):
            result[at] = value

    indices = itertools.product(*map(range, plan.loop))
    threads = min(call.definition.workers, math.prod(plan.loop))
    if threads > 1:
        _share(fill, indices, threads, call.definition.name)
    else:
        for index in indices:
            fill(index)
    return results


def _share(
    fill: Callable[[_Index], None], indices: Iterator[_Index], threads: int, name: str
) -> None:
    """Each thread takes the next index when it is free, and an error in one stops them all."""
    stop, grad_enabled = threading.Event(), torch.is_grad_enabled()

    def work() -> None:
        autograd.set_grad_enabled(grad_enabled)
        try:
            for index in indices:
                if stop.is_set():
                    break
                fill(index)
        except BaseException:
            stop.set()
            raise

    # A pool that outlived the call would hang in a forked child.
    with ThreadPoolExecutor(threads - 1, name) as pool:
        try:
            # The context holds np.errstate and the kept states.
            tasks = [pool.submit(contextvars.copy_context().run, work) for _ in range(threads - 1)]
            work()  # also here, where Ctrl-C arrives
            for task in tasks:
                task.result()
        finally:
            stop.set()


def _store(call: Call, plan: Plan, results: Sequence[Array]) -> list[Array]:
    """Fresh C-ordered copies of `results` with the declared dtypes."""
    stored = []
    for index, dtype in enumerate(plan.dtypes):
        result, target = results[index], _dtypes.TO_NUMPY[dtype]
        if result.dtype != target:
            try:
                _check_cast(result, dtype)
            except Refusal as refusal:
                raise refusal.error(call.definition.name, f"output {index}") from None
        stored.append(result.astype(target, "C"))
    return stored


def _check_cast(result: Array, dtype: torch.dtype) -> None:
    # Stricter than a cast that the user asks for, since the dtype may be only a default.
    if promotion.kind_rank(result.dtype) > promotion.kind_rank(dtype):
        raise Refusal(
            TypeError,
            f"has dtype {result.dtype}, which cannot become the declared {dtype} "
            "without loss. Pass dtype= to numpy_op, or convert the arguments.",
        )
    casts.check_array(result, dtype)


def _as_tensor(array: Array) -> torch.Tensor:
    if array.size:
        return _dtypes.view_as_tensor(array)
    # NumPy and torch give an empty array different strides.
    return torch.empty(array.shape, dtype=_dtypes.TO_TORCH[array.dtype], device="cpu")

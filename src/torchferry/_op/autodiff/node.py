"""The autograd node of a call."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from torchferry._compat import autograd, dispatcher, wrappers
from torchferry._native import core as native
from torchferry._op.autodiff import both_modes, deferred, torch_rules
from torchferry._op.autodiff.points import (
    Point,
    Tensors,
)
from torchferry._op.calls import keys, readings, rules
from torchferry._op.calls.call import Call
from torchferry._op.kernel import run as kernel
from torchferry._op.kernel import states

Compute = Callable[[Call, Tensors], list[torch.Tensor]]


def evaluate(call: Call, tensors: Tensors) -> Tensors:
    """The outputs of a call, with their derivatives attached."""
    views = None if dispatcher.is_profiling() else native.view_op_inputs(tuple(tensors))
    if views is None and dispatcher.is_needed(tensors):
        return keys.dispatch(call, tensors)
    return evaluate_directly(call, tensors, views)


def evaluate_directly(call: Call, tensors: Tensors, views: kernel.Views | None) -> Tensors:
    """`evaluate`, for a call that nothing but autograd observes.

    The dispatcher's two trips from C++ into Python take longer than most small functions.
    """
    requires_grad = views[2] if views else any(tensor.requires_grad for tensor in tensors)
    # The C core gives no views in forward mode.
    grad_enabled = torch.is_grad_enabled()
    if (requires_grad and grad_enabled) or (not views and wrappers.forward_ad_level() >= 0):
        is_watched = grad_enabled and call.may_read_tensors and not call.is_derivative
        run = kernel.run_with_grad if is_watched else kernel.run
        return node_class().apply(call, functools.partial(run, views=views), *tensors)
    return kernel.run(call, tensors, views)


def rerun(call: Call, inputs: Tensors) -> None:
    """Run a call for what it does to its own buffers."""
    with torch.no_grad():
        evaluate(call, [x.detach() for x in inputs])


@functools.cache
def node_class() -> autograd.NodeClass:
    """Its ``apply(call, compute, *inputs)`` records a call whose outputs `compute` gives."""
    dispatcher.hide_from_dynamo(_backward)
    return autograd.single_level_function("NumpyOp", forward=_forward, backward=_backward, jvp=_jvp)


@functools.cache
def computed_node_class() -> autograd.NodeClass:
    """Its ``apply(call, [output], *inputs)`` records, in reverse mode, a call that has run."""
    dispatcher.hide_from_dynamo(_backward)
    return autograd.single_level_function("NumpyOp", forward=_record, backward=_backward)


# The methods of the node. torch's type for `ctx` lacks most of its attributes.


def _forward(ctx: Any, call: Call, compute: Compute, *inputs: torch.Tensor) -> Tensors:
    holders = []
    if call.definition.state:
        with states.keeping() as kept:
            outputs = compute(call, inputs)
        if kept:
            # On a saved tensor, the states are freed when autograd frees the rest.
            holders.append(torch.empty(0, device="cpu"))
            vars(holders[0])["states"] = kept
    else:
        outputs = compute(call, inputs)
    ctx.site = call, len(inputs), len(inputs) + len(outputs), _reading(call)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs, *outputs, *holders)
    ctx.save_for_forward(*inputs, *outputs, *holders)
    return tuple(outputs)


def _reading(call: Call) -> readings.Reading | None:
    # The node of a compiled graph is gone when that runs, so its kernel takes the reading.
    return None if deferred.is_compiling() else readings.read(call)


def _record(
    ctx: Any, call: Call, outputs: list[torch.Tensor], *inputs: torch.Tensor
) -> torch.Tensor:
    count = len(inputs)
    ctx.site = call, count, count + 1, readings.read(call)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs, outputs[0])
    return outputs[0]


def _backward(ctx: Any, *grad_outputs: torch.Tensor | None) -> Sequence[torch.Tensor | None]:
    call, count, end, reading = ctx.site
    definition = call.definition
    if reading:
        reading.check(call, lambda: rerun(call, ctx.saved_tensors[:count]))
    if end == count + 1 and (grad := grad_outputs[0]) is not None and _is_simple(call, grad):
        return _simple_backward(ctx, call, grad)
    grads = {index: grad for index, grad in enumerate(grad_outputs) if grad is not None}
    results: list[torch.Tensor | None] = [None] * count
    wanted = [index for index, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
    if len(wanted) > 1 or call.is_derivative or not (definition.vjp or definition.jvp):
        # An input may require grad although this pass does not ask for its gradient.
        edges, ignored = ctx.next_functions, _ignored_inputs(call)
        wanted = [
            i for i in wanted if i not in ignored and autograd.backward_will_reach(edges[i][0])
        ]
    if grads and wanted:
        saved = ctx.saved_tensors
        point = Point(call, saved[:count], saved[count:end], evaluate)
        pull_back = deferred.pull_back if _is_deferred(call) else both_modes.pull_back
        with _with_states(call, saved):
            found = pull_back(point, grads, wanted)
        for index in wanted:
            results[index] = found[index]
    return None, None, *results


def _ignored_inputs(call: Call) -> range:
    return call.rule.saved if call.rule and not call.deferred else range(0)


def _is_deferred(call: Call) -> bool:
    return bool(call.deferred) or deferred.is_compiling()


def _with_states(call: Call, saved: Tensors) -> contextlib.AbstractContextManager[object]:
    if not call.definition.state:
        return contextlib.nullcontext()
    return states.keeping(getattr(saved[-1], "states", None))


def _is_simple(call: Call, grad: torch.Tensor) -> bool:
    """Whether one call of a torch rule, which nothing observes, is the whole backward pass."""
    definition = call.definition
    if not definition.has_plain_vjp or call.is_derivative or not grad.is_cpu:
        return False
    assert definition.signature
    takes_batches = definition.vectorized and definition.is_elementwise
    if not takes_batches and grad.ndim != len(definition.signature.outputs[0]):
        return False
    return not (torch.is_autocast_enabled("cpu") or torch_rules.may_be_differentiated())


def _simple_backward(ctx: Any, call: Call, grad: torch.Tensor) -> Sequence[torch.Tensor | None]:
    """`_backward` for the usual case. The general steps take as long as a small rule."""
    saved = ctx.saved_tensors
    inputs = saved[:-1]
    returned = rules.bind(call, "vjp")(inputs, saved[-1], grad)
    if len(inputs) == 1 and type(returned) is torch.Tensor:
        return None, None, torch_rules.as_gradient(call, 0, returned, inputs[0])
    needed, edges = ctx.needs_input_grad, None
    results: list[torch.Tensor | None] = [None] * len(needed)
    for index, found in enumerate(rules.gradients_in(call, len(inputs), returned)):
        if not needed[2 + index]:
            continue
        if found is not None:
            results[2 + index] = torch_rules.as_gradient(call, index, found, inputs[index])
            continue
        edges = edges or ctx.next_functions  # which makes the whole tuple at each access
        if autograd.backward_will_reach(edges[index][0]):
            raise rules.missing_derivative(call, index)
    return tuple(results)


def _jvp(ctx: Any, *all_tangents: torch.Tensor | None) -> Sequence[torch.Tensor | None]:
    call, count, end, _ = ctx.site
    tangents = {
        index: tangent
        for index, tangent in enumerate(all_tangents[2:])
        if tangent is not None and index not in _ignored_inputs(call)
    }
    # torch turns forward mode off here, which would hide the rule from an outer jvp.
    # With it on, the rule must not see the tangents of this level.
    with autograd.forward_grad_mode(True):
        saved = ctx.saved_tensors
        inputs = [forward_ad.unpack_dual(x, level=0).primal for x in saved[:count]]
        point = Point(call, inputs, saved[count:end], evaluate)
        push_forward = deferred.push_forward if _is_deferred(call) else both_modes.push_forward
        with _with_states(call, saved):
            found = push_forward(point, tangents)
    return tuple(found.get(index) for index in range(end - count))

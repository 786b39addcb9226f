"""The autograd node of a call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from torchferry._compat import autograd, dispatcher, wrappers
from torchferry._native import core as native
from torchferry._op.autodiff import modes, torch_rules
from torchferry._op.autodiff.points import (
    Point,
    Tensors,
    Vectors,
)
from torchferry._op.calls import keys, rules
from torchferry._op.calls.call import Call
from torchferry._op.kernel import function
from torchferry._op.kernel import run as kernel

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
    if (requires_grad and torch.is_grad_enabled()) or (
        not views and wrappers.forward_ad_level() >= 0
    ):
        return node_class().apply(call, functools.partial(kernel.run, views=views), *tensors)
    return kernel.run(call, tensors, views)


def is_needed(tensors: Tensors) -> bool:
    """Whether a call needs a node."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return True
    # Compiled graphs enter a dual level without telling Python, hence the explicit level.
    return autograd.is_forward_grad_enabled() and any(
        forward_ad.unpack_dual(tensor, level=0).tangent is not None for tensor in tensors
    )


@functools.cache
def node_class() -> autograd.Function:
    """Its ``apply(call, compute, *inputs)`` records a call whose outputs `compute` gives."""
    dispatcher.hide_from_dynamo(_backward)
    return autograd.single_level_function("NumpyOp", forward=_forward, backward=_backward, jvp=_jvp)


# The methods of the node. torch's type for `ctx` lacks most of its attributes.


def _forward(ctx: Any, call: Call, compute: Compute, *inputs: torch.Tensor) -> Tensors:
    holders = []
    if call.definition.state:
        with function.keeping_states() as states:
            outputs = compute(call, inputs)
        if states:
            # On a saved tensor, the states are freed when autograd frees the rest.
            holders.append(torch.empty(0, device="cpu"))
            vars(holders[0])["states"] = states
    else:
        outputs = compute(call, inputs)
    ctx.site = call, len(inputs), len(inputs) + len(outputs)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs, *outputs, *holders)
    ctx.save_for_forward(*inputs, *outputs, *holders)
    return tuple(outputs)


def _backward(ctx: Any, *grad_outputs: torch.Tensor | None) -> Sequence[torch.Tensor | None]:
    call, count, end = ctx.site
    definition = call.definition
    if end == count + 1 and (grad := grad_outputs[0]) is not None and _is_simple(call, grad):
        return _simple_backward(ctx, call, grad)
    grads = {index: grad for index, grad in enumerate(grad_outputs) if grad is not None}
    results: list[torch.Tensor | None] = [None] * count
    wanted = [index for index, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
    if len(wanted) > 1 or call.rule or not (definition.vjp or definition.jvp):
        # An input may require grad although this pass does not ask for its gradient.
        wanted = [
            index
            for index in wanted
            if autograd.backward_will_reach(ctx.next_functions[index][0])
            and not (call.rule and index in call.rule.saved)
        ]
    if grads and wanted:
        saved = ctx.saved_tensors
        point = Point(call, saved[:count], saved[count:end], evaluate)
        if definition.state:
            with function.keeping_states(getattr(saved[-1], "states", None)):
                found = modes.pull_back(point, grads, wanted)
        else:
            found = modes.pull_back(point, grads, wanted)
        for index in wanted:
            results[index] = found[index] if index in found else _refuse(point, index, grads)
    return None, None, *results


def _is_simple(call: Call, grad: torch.Tensor) -> bool:
    """Whether one call of a torch rule, which nothing observes, is the whole backward pass."""
    definition, signature = call.definition, call.definition.signature
    return bool(
        signature
        and definition.vjp
        and not (definition.numpy_vjp or definition.state or definition.finite_differences)
        and not call.is_derivative
        and (
            (definition.vectorized and definition.is_elementwise)
            or grad.ndim == len(signature.outputs[0])
        )
        and grad.is_cpu
        and not (torch.is_autocast_enabled("cpu") or torch_rules.may_be_differentiated())
    )


def _simple_backward(ctx: Any, call: Call, grad: torch.Tensor) -> Sequence[torch.Tensor | None]:
    """`_backward` for the usual case. The general steps take as long as a small rule."""
    saved = ctx.saved_tensors
    inputs = saved[:-1]
    returned = rules.bind(call, "vjp")(inputs, saved[-1], grad)
    needed = ctx.needs_input_grad
    results: list[torch.Tensor | None] = [None] * len(needed)
    for index, found in enumerate(rules.gradients_in(call, len(inputs), returned)):
        if not needed[2 + index]:
            continue
        if found is not None:
            results[2 + index] = torch_rules.as_gradient(call, index, found, inputs[index])
        elif autograd.backward_will_reach(ctx.next_functions[index][0]):
            raise rules.missing_derivative(call, index)
    return tuple(results)


def _jvp(ctx: Any, *all_tangents: torch.Tensor | None) -> Sequence[torch.Tensor | None]:
    call, count, end = ctx.site
    tangents = {
        index: tangent
        for index, tangent in enumerate(all_tangents[2:])
        if tangent is not None and not (call.rule and index in call.rule.saved)
    }
    # torch turns forward mode off here, which would hide the rule from an outer jvp.
    # With it on, the rule must not see the tangents of this level.
    with autograd.forward_grad_mode(True):
        saved = ctx.saved_tensors
        inputs = [forward_ad.unpack_dual(x, level=0).primal for x in saved[:count]]
        point = Point(call, inputs, saved[count:end], evaluate)
        if call.definition.state:
            with function.keeping_states(getattr(saved[-1], "states", None)):
                found = modes.push_forward(point, tangents)
        else:
            found = modes.push_forward(point, tangents)
    return tuple(found.get(index) for index in range(end - count))


def _refuse(point: Point, index: int, grads: Vectors) -> torch.Tensor:
    error = rules.missing_derivative(point.call, index)
    if not (dispatcher.is_faking() and dispatcher.is_inside_torch_compile()):
        raise error
    # The compiler traces a backward pass in case one is wanted. Only running it is an error.
    with torch.no_grad():
        return _refusing_op()(point.inputs[index], next(iter(grads.values())), str(error))


@functools.cache
def _refusing_op() -> Callable[[torch.Tensor, torch.Tensor, str], torch.Tensor]:
    @torch.library.custom_op("torchferry::no_derivative", mutates_args=())
    def refuse(like: torch.Tensor, grad: torch.Tensor, message: str) -> torch.Tensor:
        raise NotImplementedError(message)

    refuse.register_fake(lambda like, grad, message: torch.empty_like(like))
    return refuse

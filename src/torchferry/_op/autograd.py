"""The node that an op adds to the autograd graph, at one level of differentiation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from torchferry._compat import ops as compat_ops
from torchferry._op import derivatives
from torchferry._op.call import Call
from torchferry._op.rules import Point

Compute = Callable[[Call, Sequence[torch.Tensor]], list[torch.Tensor]]


def is_needed(tensors: Sequence[torch.Tensor]) -> bool:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return True
    # Compiled graphs enter a dual level without telling Python, hence the explicit level.
    return compat_ops.is_forward_grad_enabled() and any(
        forward_ad.unpack_dual(tensor, level=0).tangent is not None for tensor in tensors
    )


@functools.cache
def function() -> Any:
    """``function().apply(call, compute, *inputs)`` records a call whose outputs `compute` gives."""
    compat_ops.hide_from_dynamo(_backward)
    return compat_ops.single_level_function(
        "NumpyOp", forward=_forward, backward=_backward, jvp=_jvp
    )


def _forward(ctx: Any, call: Call, compute: Compute, *inputs: torch.Tensor) -> Any:
    outputs = compute(call, inputs)
    ctx.call = call
    ctx.count = len(inputs)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs, *outputs)
    ctx.save_for_forward(*inputs, *outputs)
    return tuple(outputs)


def _backward(ctx: Any, *grad_outputs: torch.Tensor | None) -> Any:
    grads = {index: grad for index, grad in enumerate(grad_outputs) if grad is not None}
    results: list[torch.Tensor | None] = [None] * ctx.count
    wanted = [index for index, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
    if len(wanted) > 1 or not (ctx.call.definition.vjp or ctx.call.definition.jvp):
        # An input may require grad although this pass does not ask for its gradient.
        wanted = [i for i in wanted if compat_ops.backward_will_reach(ctx.next_functions[i][0])]
    if grads and wanted:
        saved = ctx.saved_tensors
        point = Point(ctx.call, saved[: ctx.count], saved[ctx.count :])
        found = derivatives.pull_back(point, grads, wanted)
        for index in wanted:
            results[index] = found[index] if index in found else _refuse(point, index, grads)
    return None, None, *results


def _jvp(ctx: Any, *all_tangents: torch.Tensor | None) -> Any:
    tangents = {i: tangent for i, tangent in enumerate(all_tangents[2:]) if tangent is not None}
    # torch turns forward mode off here, which would hide the rule from an outer jvp.
    # With it on, the rule must not see the tangents of this level.
    with compat_ops.forward_grad_mode(True):
        saved = ctx.saved_tensors
        inputs = [forward_ad.unpack_dual(x, level=0).primal for x in saved[: ctx.count]]
        outputs = saved[ctx.count :]
        found = derivatives.push_forward(Point(ctx.call, inputs, outputs), tangents)
    return tuple(found.get(index) for index in range(len(outputs)))


def _refuse(point: Point, index: int, grads: dict[int, torch.Tensor]) -> torch.Tensor:
    message = derivatives.missing_derivative(point.call, index)
    if not (compat_ops.is_faking() and compat_ops.is_inside_torch_compile()):
        raise NotImplementedError(message)
    # The compiler traces a backward pass in case one is wanted. Only running it is an error.
    like = point.inputs[index]
    with torch.no_grad():
        stand_in: torch.Tensor = _refusing_op()(like, next(iter(grads.values())), message)
    return stand_in


@functools.cache
def _refusing_op() -> Any:
    @torch.library.custom_op("torchferry::no_derivative", mutates_args=())
    def refuse(like: torch.Tensor, grad: torch.Tensor, message: str) -> torch.Tensor:
        raise NotImplementedError(message)

    refuse.register_fake(lambda like, grad, message: torch.empty_like(like))
    return refuse

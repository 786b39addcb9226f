"""Calls the rules that are written with tensors, and holds their results to the right form."""

import contextlib
from collections.abc import Iterable

import torch

from torchferry import _tree
from torchferry._compat import modes, wrappers
from torchferry._errors import a_type
from torchferry._op.autodiff import hidden_inputs
from torchferry._op.autodiff.points import Point, Vectors, conform, is_differentiable, with_zeros
from torchferry._op.calls import rules
from torchferry._op.calls.call import Call, Mode


def apply_vjp(point: Point, wanted: Iterable[int], grads: Vectors) -> Vectors:
    """The gradients of those `wanted` inputs for which the torch rule gives one."""
    call, inputs, outputs, _ = point
    filled, watch = with_zeros(grads, outputs), None
    if may_be_differentiated():
        watch = hidden_inputs.RuleWatch([*inputs, *outputs, *filled])
    returned = _run(point, "vjp", call.result(filled), watch)
    found = rules.gradients_in(call, len(inputs), returned)
    results = {i: as_gradient(call, i, found[i], inputs[i]) for i in wanted if found[i] is not None}
    return hidden_inputs.guarded(point, results, watch)


def as_gradient(call: Call, index: int, grad: object, like: torch.Tensor) -> torch.Tensor:
    """The gradient of the input `like`, from what a torch rule returned for it."""
    if (
        type(grad) is torch.Tensor
        and grad.is_cpu
        and like.is_cpu
        and grad.dtype is like.dtype
        and grad.shape == like.shape
    ):
        return grad
    return conform(_checked(call, "vjp", index, grad, like), like)


def apply_jvp(point: Point, ignored: set[int], tangents: Vectors) -> Vectors:
    """As `apply_vjp`, for the tangents of those outputs for which the torch rule gives one.

    A jvp rule cannot answer None for an input. Where it reads other tangents but not that
    input's, the input is added to `ignored`, rather than taken to have derivative zero.
    """
    call, inputs, outputs, _ = point
    filled = with_zeros(tangents, inputs)
    watch = hidden_inputs.RuleWatch([*inputs, *outputs, *filled])
    returned = _run(point, "jvp", call.arguments(filled), watch)
    watch.read.update(map(id, _tree.flatten(returned).leaves))
    unread = {index for index, tangent in enumerate(filled) if id(tangent) not in watch.read}
    if len(unread) < len(inputs):
        ignored |= unread & tangents.keys()
    results = {}
    for index, tangent in enumerate(rules.tangents_in(call, len(outputs), returned)):
        like = outputs[index]
        if tangent is not None and is_differentiable(like):
            tangent = _checked(call, "jvp", index, tangent, like)
            results[index] = conform(tangent.expand(like.shape), like)
    return hidden_inputs.guarded(point, results, watch)


def may_be_differentiated() -> bool:
    """Whether anything could record the torch calls of a rule that runs now."""
    return torch.is_grad_enabled() or wrappers.forward_ad_level() >= 0 or modes.is_intercepted()


def _run(
    point: Point, mode: Mode, vectors: object, watch: hidden_inputs.RuleWatch | None
) -> object:
    call, inputs, outputs, _ = point
    rule, arguments = rules.bind(call, mode), (call.arguments(inputs), call.result(outputs))
    with watch or contextlib.nullcontext():
        return rule(*arguments, vectors)


def _checked(
    call: Call, mode: Mode, index: int, vector: object, like: torch.Tensor
) -> torch.Tensor:
    if not isinstance(vector, torch.Tensor):
        raise TypeError(
            f"{call.definition.name}: the {mode} rule returned {a_type(vector)} for "
            f"{rules.place(mode, index)}. Return tensors, or register the rule with numpy=True."
        )
    rules.check_shape(call, mode, index, vector.shape, like.shape)
    return vector

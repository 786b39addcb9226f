"""Reverse and forward mode, each from whichever rules an op has."""

import functools
from collections.abc import Sequence

import torch

from torchferry._op.autodiff import differences, slices, torch_rules
from torchferry._op.autodiff.points import (
    Point,
    Tensors,
    Vectors,
    conform,
    fit,
    is_differentiable,
    with_zeros,
)
from torchferry._op.autodiff.transpose import transpose
from torchferry._op.calls import rules
from torchferry._op.calls.call import Mode, NumpyRule
from torchferry._rules import dtypes

# Both modes, for a whole call.


def pull_back(point: Point, grads: Vectors, wanted: Sequence[int]) -> Vectors:
    """The gradients of the `wanted` inputs."""
    if point.call.definition.numpy_vjp and not point.call.is_derivative:
        return _vjp_rule(point, wanted, grads)
    found = _apply(functools.partial(_pull_back_slice, wanted), point, grads, False, wanted)
    for index in wanted:
        if index not in found:
            raise rules.missing_derivative(point.call, index)
    return found


def push_forward(point: Point, tangents: Vectors) -> Vectors:
    """The tangents of all floating-point and complex outputs."""
    targets = [i for i, output in enumerate(point.outputs) if is_differentiable(output)]
    if not targets:
        return {}
    if point.call.definition.numpy_jvp and not point.call.is_derivative:
        return _jvp_rule(point, set(), tangents)
    return _apply(_push_forward_slice, point, tangents, True, targets)


def _apply(
    rule: slices.SliceRule, point: Point, vectors: Vectors, forward: bool, targets: Sequence[int]
) -> Vectors:
    """Run `rule` in full precision, on the device of the outputs, once per core slice."""
    call, inputs, outputs, _ = point
    device = "cpu" if outputs[0].is_cpu else outputs[0].device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            return _apply(rule, point, vectors, forward, targets)
    if device != "cpu" and any(x.is_cpu for x in inputs):
        moved = point._replace(inputs=[_beside(x, point) for x in inputs])
        vectors = {index: _beside(vector, point) for index, vector in vectors.items()}
        found = _apply(rule, moved, vectors, forward, targets)
        return found if forward else {i: conform(grad, inputs[i]) for i, grad in found.items()}
    if call.definition.vectorized and call.definition.is_elementwise:
        return rule(point, vectors)
    return slices.per_slice(rule, point, vectors, forward, targets)


def _beside(tensor: torch.Tensor, point: Point) -> torch.Tensor:
    """`tensor` on the device of the outputs."""
    device = point.outputs[0].device
    return tensor.to(dtypes.on_device(tensor.dtype, device)).to(device)


# Both modes, for one core slice: by a rule, by the transpose of one, or by finite differences.


def _pull_back_slice(wanted: Sequence[int], point: Point, grads: Vectors) -> Vectors:
    call = point.call
    found: Vectors = {}
    if call.is_derivative:
        found = {} if call.is_differenced else _gradients_of_vectors(point, wanted, grads)
    elif call.definition.vjp:
        found = _vjp_rule(point, wanted, grads)
    elif call.definition.jvp:
        found = _transposed_jvp(point, wanted, grads)
    if call.definition.finite_differences:
        found |= {
            i: differences.differenced_gradient(point, i, grads) for i in wanted if i not in found
        }
    return found


def _push_forward_slice(point: Point, tangents: Vectors) -> Vectors:
    call, inputs, outputs, _ = point
    definition = call.definition
    targets = {i: output for i, output in enumerate(outputs) if is_differentiable(output)}
    terms: list[Vectors] = []
    if call.rule and not call.is_differenced:
        # A rule is linear in its vectors.
        start = call.rule.saved.stop
        if linear := {i - start: tangent for i, tangent in tangents.items() if i >= start}:
            vectors = with_zeros(linear, inputs[start:])
            terms.append(dict(enumerate(point.evaluate(call, [*inputs[:start], *vectors]))))
        tangents = {i: tangent for i, tangent in tangents.items() if i < start}
    if definition.jvp and not call.is_derivative:
        ignored: set[int] = set()
        images = _jvp_rule(point, ignored, tangents)
        if images.keys() == targets.keys():
            terms.append(images)
            tangents = {i: tangents[i] for i in ignored}
    if tangents and definition.vjp and not call.is_derivative:
        images, tangents = _transposed_vjp(point, targets, tangents)
        terms.append(images)
    if tangents and not definition.finite_differences:
        raise rules.missing_derivative(call, next(iter(tangents)))
    terms += differences.differenced_tangents(point, tangents)
    # The sum is a new tensor, so a write to an output cannot reach the tangent of an input.
    return {i: fit(sum(term[i] for term in terms), point, like) for i, like in targets.items()}


def _vjp_rule(point: Point, wanted: Sequence[int], grads: Vectors) -> Vectors:
    if not point.call.definition.numpy_vjp:
        return torch_rules.apply_vjp(point, wanted, grads)
    results = _numpy_rule(point, "vjp", wanted, with_zeros(grads, point.outputs))
    return {i: conform(grad, point.inputs[i]) for i, grad in zip(wanted, results, strict=True)}


def _jvp_rule(point: Point, ignored: set[int], tangents: Vectors) -> Vectors:
    if not point.call.definition.numpy_jvp:
        return torch_rules.apply_jvp(point, ignored, tangents)
    results = _numpy_rule(point, "jvp", list(tangents), list(tangents.values()))
    return {i: conform(results[i], y) for i, y in enumerate(point.outputs) if is_differentiable(y)}


def _numpy_rule(point: Point, mode: Mode, of: Sequence[int], vectors: Tensors) -> Tensors:
    """A NumPy rule is a call of its own, so transforms and tracers treat it as any other."""
    call, inputs, outputs, _ = point
    rule = NumpyRule(mode, len(inputs), len(outputs), tuple(of))
    return point.evaluate(call.derive(rule=rule), [*inputs, *outputs, *vectors])


def _gradients_of_vectors(point: Point, wanted: Sequence[int], grads: Vectors) -> Vectors:
    """A NumPy rule is linear in its vectors, and its transpose is the other mode of the op."""
    call, tensors, results, _ = point
    assert call.rule
    rule, start = call.rule, call.rule.saved.stop
    likes = {index: rule.vectors_like[index - start] for index in wanted if index >= start}
    if not likes:
        return {}
    if call.definition.is_elementwise:
        tensors = [x.expand(results[0].shape) for x in tensors]
    plain = Point(
        call.of_function(), tensors[: rule.inputs], tensors[rule.inputs : start], point.evaluate
    )
    if rule.mode == "vjp":
        images = _push_forward_slice(plain, {rule.of[i]: grad for i, grad in grads.items()})
        found = {rule.inputs + index: image for index, image in images.items()}
    else:
        found = _pull_back_slice(list(likes.values()), plain, grads)
    return {
        i: fit(found[like], point, point.inputs[i]) for i, like in likes.items() if like in found
    }


def _transposed_jvp(point: Point, wanted: Sequence[int], grads: Vectors) -> Vectors:
    definition, inputs = point.call.definition, point.inputs
    ignored: set[int] = set()

    def jvp(tangents: Vectors) -> Vectors:
        images = _jvp_rule(point, ignored, tangents)
        if not grads.keys() <= images.keys():
            ignored.update(tangents)
        return images

    domain = {index: inputs[index] for index in wanted}
    found = transpose(jvp, domain, grads, definition.is_elementwise, definition.numpy_jvp)
    return {i: fit(grad, point, inputs[i]) for i, grad in found.items() if i not in ignored}


def _transposed_vjp(point: Point, targets: Vectors, tangents: Vectors) -> tuple[Vectors, Vectors]:
    """The tangents of the outputs, and those input tangents for which the rule gives None."""
    definition = point.call.definition
    if definition.is_elementwise:
        # At the full shape, no gradient is summed over a broadcast dimension.
        shape = point.outputs[0].shape
        inputs = [x.expand(shape) if i in tangents else x for i, x in enumerate(point.inputs)]
        point = point._replace(inputs=inputs)
    declined: Vectors = {}

    def vjp(grads: Vectors) -> Vectors:
        images = _vjp_rule(point, list(tangents), grads)
        declined.update({i: tangent for i, tangent in tangents.items() if i not in images})
        return images

    found = transpose(vjp, targets, tangents, definition.is_elementwise, definition.numpy_vjp)
    return found, declined

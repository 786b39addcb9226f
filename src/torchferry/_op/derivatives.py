"""Both modes of differentiation, from whichever of the rules an op has."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from torchferry._op import rules
from torchferry._op.call import Call
from torchferry._op.rows import Vectors, map_rows
from torchferry._op.rules import Point, conform, is_differentiable
from torchferry._op.transpose import transpose

SliceRule = Callable[[Point, Vectors], Vectors]


def pull_back(point: Point, grads: Vectors, wanted: Sequence[int]) -> Vectors:
    """The gradients of those `wanted` inputs that have a derivative."""
    rule = functools.partial(_pull_back, wanted)
    return _apply(rule, point, grads, forward=False, targets=wanted)


def push_forward(point: Point, tangents: Vectors) -> Vectors:
    """The tangents of all floating-point and complex outputs."""
    targets = [i for i, output in enumerate(point.outputs) if is_differentiable(output)]
    return _apply(_push_forward, point, tangents, forward=True, targets=targets) if targets else {}


def missing_derivative(call: Call, index: int) -> str:
    definition = call.definition
    name = definition.name
    if definition.vjp:
        cause = "its vjp rule gives None for it. Return a gradient from the rule in register_vjp"
    elif definition.jvp:
        cause = (
            "its jvp rule gives None, or does not use that input's tangent. Use the tangent in "
            "register_jvp (0 * tangent, if the derivative is zero), add a rule with register_vjp"
        )
    else:
        cause = f"it has no rule. Add one with @{name}.register_vjp or @{name}.register_jvp"
    return (
        f"{name} has no derivative for input {index}: {cause}, pass finite_differences=True to "
        "numpy_op, or detach that input."
    )


def _is_elementwise(call: Call) -> bool:
    signature = call.definition.signature
    return bool(signature and not any(signature.inputs) and not any(signature.outputs))


def _pull_back(wanted: Sequence[int], point: Point, grads: Vectors) -> Vectors:
    call, inputs, _ = point
    found: Vectors = {}
    if call.definition.vjp and not call.wrt:
        found = rules.apply_vjp(point, wanted, grads)
    elif call.definition.jvp and not call.wrt:
        ignored: set[int] = set()

        def jvp(tangents: Vectors) -> Vectors:
            images = rules.apply_jvp(point, ignored, tangents)
            if not grads.keys() <= images.keys():
                ignored.update(tangents)
            return images

        found = transpose(jvp, {i: inputs[i] for i in wanted}, grads, _is_elementwise(call))
        found = {i: _fit(grad, point, inputs[i]) for i, grad in found.items() if i not in ignored}
    if call.definition.finite_differences:
        found |= {i: _differenced_gradient(point, i, grads) for i in wanted if i not in found}
    return found


def _push_forward(point: Point, tangents: Vectors) -> Vectors:
    call, _, outputs = point
    targets = {i: output for i, output in enumerate(outputs) if is_differentiable(output)}
    terms: list[Vectors] = []
    if call.definition.jvp and not call.wrt:
        ignored: set[int] = set()
        images = rules.apply_jvp(point, ignored, tangents)
        if images.keys() == targets.keys():
            terms.append(images)
            tangents = {i: tangents[i] for i in ignored}
    if tangents and call.definition.vjp and not call.wrt:
        images, tangents = _transposed_vjp(point, targets, tangents)
        terms.append(images)
    for index, tangent in tangents.items():
        if not call.definition.finite_differences:
            raise NotImplementedError(missing_derivative(call, index))
        terms.append(_differenced_tangents(point, index, tangent))
    # The sum is a new tensor, so a write to an output cannot reach the tangent of an input.
    return {i: _fit(sum(term[i] for term in terms), point, like) for i, like in targets.items()}


def _transposed_vjp(point: Point, targets: Vectors, tangents: Vectors) -> tuple[Vectors, Vectors]:
    """The tangents of the outputs, and those input tangents for which the rule gives None."""
    elementwise = _is_elementwise(point.call)
    if elementwise:
        # At the full shape, no gradient is summed over a broadcast dimension.
        shape = point.outputs[0].shape
        inputs = [x.expand(shape) if i in tangents else x for i, x in enumerate(point.inputs)]
        point = point._replace(inputs=inputs)
    declined: Vectors = {}

    def vjp(grads: Vectors) -> Vectors:
        images = rules.apply_vjp(point, tangents, grads)
        declined.update({i: tangent for i, tangent in tangents.items() if i not in images})
        return images

    return transpose(vjp, targets, tangents, elementwise), declined


def _fit(vector: torch.Tensor | int, point: Point, like: torch.Tensor) -> torch.Tensor:
    assert isinstance(vector, torch.Tensor)
    if _is_elementwise(point.call):
        vector = vector.expand(point.outputs[0].shape)
    return conform(vector, like)


def _jacobians(point: Point, index: int) -> Iterator[tuple[bool, list[torch.Tensor]]]:
    """The Jacobians by the real part of an input, then by its imaginary part if it has one."""
    call, inputs, _ = point
    for imaginary in (False, True) if inputs[index].is_complex() else (False,):
        # The point is one slice, whatever batch the call that led here had.
        derivative = call.derive(batch=0, wrt=(*call.wrt, (index, imaginary)))
        yield imaginary, derivative.dispatch(inputs)


def _sum(tensor: torch.Tensor, dims: range) -> torch.Tensor:
    return tensor.sum(tuple(dims)) if dims else tensor


def _differenced_gradient(point: Point, index: int, grads: Vectors) -> torch.Tensor:
    like = point.inputs[index]
    total: torch.Tensor | int = 0
    for imaginary, jacobians in _jacobians(point, index):
        for output, grad in grads.items():
            if _is_elementwise(point.call):
                term = (grad.conj() * jacobians[output]).real
            else:
                aligned = grad.conj().reshape((*grad.shape, *[1] * like.ndim))
                term = _sum((aligned * jacobians[output]).real, range(grad.ndim))
            total = total + (1j * term if imaginary else term)
    return _fit(total, point, like)


def _differenced_tangents(point: Point, index: int, tangent: torch.Tensor) -> Vectors:
    dims = range(0 if _is_elementwise(point.call) else -tangent.ndim, 0)
    totals: Vectors = {}
    for imaginary, jacobians in _jacobians(point, index):
        for output, jacobian in enumerate(jacobians):
            term = _sum(jacobian * (tangent.imag if imaginary else tangent.real), dims)
            totals[output] = totals[output] + term if imaginary else term
    return totals


def _apply(
    rule: SliceRule, point: Point, vectors: Vectors, forward: bool, targets: Sequence[int]
) -> Vectors:
    """Run `rule` in full precision, on the device of the outputs, once per core slice."""
    call, inputs, outputs = point
    device = outputs[0].device
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        with torch.autocast(device.type, enabled=False):
            return _apply(rule, point, vectors, forward, targets)
    if device.type != "cpu":
        point = Point(call, [x.to(device) for x in inputs], outputs)
        vectors = {index: vector.to(device) for index, vector in vectors.items()}
    if call.definition.vectorized and _is_elementwise(call):
        found = rule(point, vectors)
    else:
        found = _per_slice(rule, point, vectors, forward, targets)
    if forward or device.type == "cpu":
        return found
    return {index: grad.to(inputs[index].device) for index, grad in found.items()}


def _per_slice(
    rule: SliceRule, point: Point, vectors: Vectors, forward: bool, targets: Sequence[int]
) -> Vectors:
    # A rule that was written for one slice would mix up a batch with no error, and vmap
    # makes batches that the rule's author never sees.
    call, inputs, outputs = point
    signature = call.definition.signature
    if signature:
        leading = [x.ndim - len(core) for x, core in zip(inputs, signature.inputs, strict=True)]
    else:
        leading = [call.batch] * len(inputs)
    loop = outputs[0].shape[: max(leading)]
    if not loop:
        return rule(point, vectors)
    likes = outputs if forward else inputs
    size = math.prod(loop)
    if isinstance(size, int) and size == 0:
        return {index: torch.zeros_like(likes[index]) for index in targets}

    def rows(tensor: torch.Tensor, count: int) -> tuple[torch.Tensor, int | None]:
        core = tensor.shape[count:]
        if all(isinstance(n, int) and n == 1 for n in tensor.shape[:count]) and size != 1:
            return tensor.reshape(core), None
        return tensor.expand((*loop, *core)).reshape((size, *core)), 0

    def on_slice(*tensors: torch.Tensor) -> Vectors:
        middle, end = len(inputs), len(inputs) + len(outputs)
        sliced = Point(call, tensors[:middle], tensors[middle:end])
        return rule(sliced, dict(zip(vectors, tensors[end:], strict=True)))

    arguments = [
        *map(rows, inputs, leading),
        *(rows(output, len(loop)) for output in outputs),
        *(rows(v, leading[i] if forward else len(loop)) for i, v in vectors.items()),
    ]
    found = map_rows(on_slice, [tensor for tensor, _ in arguments], [dim for _, dim in arguments])
    return {i: conform(v.reshape((*loop, *v.shape[1:])), likes[i]) for i, v in found.items()}

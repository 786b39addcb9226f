"""Asks for finite differences. A derivative of one is a new call that takes all orders at once."""

from collections.abc import Iterator

import torch

from torchferry._op.autodiff.points import (
    Point,
    Tensors,
    Vectors,
    fit,
)
from torchferry._op.calls.call import Call


def _without_direction(point: Point, index: int) -> tuple[Call, Tensors, int]:
    """The call, its tensors and the input to differentiate by, for a derivative by tensor `index`.

    A directional derivative is linear in its direction. So the derivative by one of its tangents
    is that of the call without the direction, by the input that the tangent belongs to.
    """
    call, tensors, _, _ = point
    start = call.count_operands(len(tensors))
    for position, moves in enumerate(call.along):
        end = start + len(moves)
        if start <= index < end:
            others = call.derive(along=call.along[:position] + call.along[position + 1 :])
            return others, [*tensors[:start], *tensors[end:]], moves[index - start]
        start = end
    return call, tensors, index


def _jacobians(point: Point, index: int) -> Iterator[tuple[bool, Tensors]]:
    """The Jacobians by the real part of an input, then by its imaginary part if it has one."""
    call, tensors, operand = _without_direction(point, index)
    for imaginary in (False, True) if point.inputs[index].is_complex() else (False,):
        yield imaginary, point.evaluate(call.derive(wrt=(*call.wrt, (operand, imaginary))), tensors)


def _sum(tensor: torch.Tensor, dims: range) -> torch.Tensor:
    return tensor.sum(tuple(dims)) if dims else tensor


def differenced_gradient(point: Point, index: int, grads: Vectors) -> torch.Tensor:
    like = point.inputs[index]
    total: torch.Tensor | int = 0
    for imaginary, jacobians in _jacobians(point, index):
        for output, grad in grads.items():
            if point.call.definition.is_elementwise:
                term = (grad.conj() * jacobians[output]).real
            else:
                aligned = grad.conj().reshape((*grad.shape, *[1] * like.ndim))
                term = _sum((aligned * jacobians[output]).real, range(grad.ndim))
            total = total + (1j * term if imaginary else term)
    return fit(total, point, like)


def differenced_tangents(point: Point, tangents: Vectors) -> Iterator[Vectors]:
    """Terms whose sum is the tangent of each output."""
    call, tensors, _, _ = point
    definition = call.definition
    # An elementwise Jacobian is diagonal, and serves a whole batch of tangents. Outputs whose
    # size depends on the data cannot be computed for such a batch.
    if definition.is_elementwise or definition.has_dynamic_sizes:
        for index, tangent in tangents.items():
            dims = range(0 if definition.is_elementwise else -tangent.ndim, 0)
            for imaginary, jacobians in _jacobians(point, index):
                part = tangent.imag if imaginary else tangent.real
                yield {i: _sum(jacobian * part, dims) for i, jacobian in enumerate(jacobians)}
        return

    def along(call: Call, tensors: Tensors, direction: Vectors) -> Vectors:
        derivative = call.derive(along=(*call.along, tuple(direction)))
        return dict(enumerate(point.evaluate(derivative, [*tensors, *direction.values()])))

    count = call.count_operands(len(tensors))
    if direction := {index: tangent for index, tangent in tangents.items() if index < count}:
        yield along(call, tensors, direction)
    for index, tangent in tangents.items():
        if index >= count:
            others, rest, operand = _without_direction(point, index)
            yield along(others, rest, {operand: tangent})

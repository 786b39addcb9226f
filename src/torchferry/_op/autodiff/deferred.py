"""Derivatives in the graphs of torch.compile, which run their rules when the graph runs.

The function of an op runs at that time too. A rule that was traced would go on with the globals,
attributes and code of the day it was compiled, and so stop matching the function.
"""

import functools
from collections.abc import Callable, Sequence

import torch

from torchferry._compat import dispatcher, modes
from torchferry._op.autodiff import both_modes
from torchferry._op.autodiff.points import Point, Tensors, Vectors, is_differentiable
from torchferry._op.calls import keys, outputs
from torchferry._op.calls.call import Call, DeferredStep, Mode
from torchferry._op.calls.signature import Shape
from torchferry._rules import vmap

_Function = Callable[[Tensors], Tensors]


def is_compiling() -> bool:
    """Whether a call that is made now goes into a graph of torch.compile."""
    return dispatcher.is_faking() and dispatcher.is_compiling_graph()


def pull_back(point: Point, grads: Vectors, wanted: Sequence[int]) -> Vectors:
    return _defer("vjp", point, grads, wanted)


def push_forward(point: Point, tangents: Vectors) -> Vectors:
    wanted = [index for index, output in enumerate(point.outputs) if is_differentiable(output)]
    return _defer("jvp", point, tangents, wanted) if wanted else {}


def _defer(mode: Mode, point: Point, vectors: Vectors, wanted: Sequence[int]) -> Vectors:
    call, inputs = point.call, point.inputs
    saved = () if call.deferred else point.outputs
    step = DeferredStep(mode, len(inputs), len(saved), tuple(vectors), tuple(wanted))
    derivative = call.derive(deferred=(*call.deferred, step))
    results = keys.dispatch(derivative, [*inputs, *saved, *vectors.values()])
    return dict(zip(wanted, results, strict=True))


def empty_results(steps: Sequence[DeferredStep], tensors: Tensors) -> list[torch.Tensor]:
    """Tensors with the shapes, dtypes and devices of the results."""
    likes = _likes(steps, [tuple(tensor.shape) for tensor in tensors])
    return [tensors[index].new_empty(shape) for index, shape in likes]


def _likes(steps: Sequence[DeferredStep], shapes: Sequence[Shape]) -> list[tuple[int, Shape]]:
    """For each result: the tensor whose dtype and device it has, and its shape."""
    *before, step = steps
    if step.kind == "vmap":
        rows = [shape[1:] if i in step.given else shape for i, shape in enumerate(shapes)]
        size = shapes[step.given[0]][0]
        return [(index, (size, *shape)) for index, shape in _likes(before, rows)]
    if step.kind == "jvp" and before:
        likes = _likes(before, shapes[: step.inputs])
        return [likes[index] for index in step.wanted]
    start = step.inputs if step.kind == "jvp" else 0
    return [(start + index, shapes[start + index]) for index in step.wanted]


def run(
    call: Call, tensors: Tensors, evaluate: Callable[[Call, Tensors], Tensors]
) -> list[torch.Tensor]:
    """The results of a deferred derivative, as new tensors with the strides that were declared."""
    first, *later = call.deferred
    plain = call.derive(deferred=(), grad_enabled=False, has_backward=False)
    function: _Function = functools.partial(_differentiate_op, plain, first, evaluate)
    for count, step in enumerate(later, 2):
        if step.kind == "vmap":
            function = functools.partial(_map, function, call.deferred[:count])
        else:
            function = functools.partial(_differentiate, function, step)
    with modes.full_dispatch(), torch.no_grad():
        results = function([tensor.detach() for tensor in tensors])
        return [result.clone(memory_format=torch.contiguous_format) for result in results]


def _differentiate_op(
    call: Call, step: DeferredStep, evaluate: Callable[[Call, Tensors], Tensors], tensors: Tensors
) -> Tensors:
    end = step.inputs + step.outputs
    point = Point(call, tensors[: step.inputs], tensors[step.inputs : end], evaluate)
    if not call.is_derivative:
        shapes, dtypes = [tuple(x.shape) for x in point.inputs], [x.dtype for x in point.inputs]
        outputs.learn_layout(call, shapes, dtypes, step.outputs)
    vectors = dict(zip(step.given, tensors[end:], strict=True))
    if step.kind == "vjp":
        found = both_modes.pull_back(point, vectors, step.wanted)
    else:
        found = both_modes.push_forward(point, vectors)
    return [found[index] for index in step.wanted]


def _differentiate(function: _Function, step: DeferredStep, tensors: Tensors) -> Tensors:
    inputs, vectors = tensors[: step.inputs], tuple(tensors[step.inputs :])
    moved, kept = (step.wanted, step.given) if step.kind == "vjp" else (step.given, step.wanted)

    def restricted(*primals: torch.Tensor) -> tuple[torch.Tensor, ...]:
        replaced = dict(zip(moved, primals, strict=True))
        results = function([replaced.get(index, x) for index, x in enumerate(inputs)])
        return tuple(results[index] for index in kept)

    # A tangent takes the strides of its primal, so those may not overlap.
    primals = tuple(inputs[index].contiguous() for index in moved)
    if step.kind == "vjp":
        found: Tensors = torch.func.vjp(restricted, *primals)[1](vectors)
    else:
        found = torch.func.jvp(restricted, primals, vectors)[1]
    return found


def _map(function: _Function, steps: Sequence[DeferredStep], tensors: Tensors) -> Tensors:
    given = steps[-1].given
    if len(tensors[given[0]]) == 0:
        return empty_results(steps, tensors)
    return vmap.vectorised_or_looped(function, [i in given for i in range(len(tensors))], tensors)

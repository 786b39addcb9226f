"""The autograd node of an op, and both modes of differentiation from whichever rules it has."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from torchferry._compat import autograd, dispatcher, wrappers
from torchferry._native import core as native
from torchferry._op import batching, function, kernel, rules, signature, stored, structure
from torchferry._op import definition as definitions
from torchferry._op.call import Call, Mode, NumpyRule
from torchferry._op.rules import Point, Vectors, conform, is_differentiable
from torchferry._op.transpose import transpose

Tensors = Sequence[torch.Tensor]
Compute = Callable[[Call, Tensors], list[torch.Tensor]]

_SINGLE = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def evaluate(call: Call, tensors: Tensors) -> Tensors:
    """The outputs of a call, with their derivatives attached."""
    views = None if dispatcher.is_profiling() else native.view_op_inputs(tuple(tensors))
    if views is None and dispatcher.is_needed(tensors):
        return stored.dispatch(call, tensors)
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
        return node().apply(call, functools.partial(kernel.run, views=views), *tensors)
    return kernel.run(call, tensors, views)


def is_needed(tensors: Tensors) -> bool:
    """Whether a call needs a `node`."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return True
    # Compiled graphs enter a dual level without telling Python, hence the explicit level.
    return autograd.is_forward_grad_enabled() and any(
        forward_ad.unpack_dual(tensor, level=0).tangent is not None for tensor in tensors
    )


@functools.cache
def node() -> autograd.Function:
    """``node().apply(call, compute, *inputs)`` records a call whose outputs `compute` gives."""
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
        point = Point(call, saved[:count], saved[count:end])
        if definition.state:
            with function.keeping_states(getattr(saved[-1], "states", None)):
                found = _pull_back(point, grads, wanted)
        else:
            found = _pull_back(point, grads, wanted)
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
        and not (torch.is_autocast_enabled("cpu") or rules.may_be_differentiated())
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
            results[2 + index] = rules.as_gradient(call, index, found, inputs[index])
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
        point = Point(call, inputs, saved[count:end])
        if call.definition.state:
            with function.keeping_states(getattr(saved[-1], "states", None)):
                found = _push_forward(point, tangents)
        else:
            found = _push_forward(point, tangents)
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


# Both modes, for a whole call.


def _pull_back(point: Point, grads: Vectors, wanted: Sequence[int]) -> Vectors:
    """The gradients of those `wanted` inputs that have a derivative."""
    if point.call.definition.numpy_vjp and not point.call.is_derivative:
        return _vjp_rule(point, wanted, grads)
    return _apply(functools.partial(_pull_back_slice, wanted), point, grads, False, wanted)


def _push_forward(point: Point, tangents: Vectors) -> Vectors:
    """The tangents of all floating-point and complex outputs."""
    targets = [i for i, output in enumerate(point.outputs) if is_differentiable(output)]
    if not targets:
        return {}
    if point.call.definition.numpy_jvp and not point.call.is_derivative:
        return _jvp_rule(point, set(), tangents)
    return _apply(_push_forward_slice, point, tangents, True, targets)


def _apply(
    rule: batching.SliceRule, point: Point, vectors: Vectors, forward: bool, targets: Sequence[int]
) -> Vectors:
    """Run `rule` in full precision, on the device of the outputs, once per core slice."""
    call, inputs, outputs = point
    device = "cpu" if outputs[0].is_cpu else outputs[0].device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            return _apply(rule, point, vectors, forward, targets)
    if device != "cpu" and any(x.is_cpu for x in inputs):
        moved = Point(call, [_beside(x, point) for x in inputs], outputs)
        vectors = {index: _beside(vector, point) for index, vector in vectors.items()}
        found = _apply(rule, moved, vectors, forward, targets)
        return found if forward else {i: conform(grad, inputs[i]) for i, grad in found.items()}
    if call.definition.vectorized and call.definition.is_elementwise:
        return rule(point, vectors)
    return batching.per_slice(rule, point, vectors, forward, targets)


def _beside(tensor: torch.Tensor, point: Point) -> torch.Tensor:
    """`tensor` on the device of the outputs. It brings no float64 there, which MPS lacks."""
    if not any(x.dtype in _SINGLE and not x.is_cpu for x in (*point.inputs, *point.outputs)):
        tensor = tensor.to(_SINGLE.get(tensor.dtype, tensor.dtype))
    return tensor.to(point.outputs[0].device)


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
        found |= {i: _differenced_gradient(point, i, grads) for i in wanted if i not in found}
    return found


def _push_forward_slice(point: Point, tangents: Vectors) -> Vectors:
    call, inputs, outputs = point
    definition = call.definition
    targets = {i: output for i, output in enumerate(outputs) if is_differentiable(output)}
    terms: list[Vectors] = []
    if call.rule and not call.is_differenced:
        # A rule is linear in its vectors.
        start = call.rule.saved.stop
        if linear := {i - start: tangent for i, tangent in tangents.items() if i >= start}:
            vectors = rules.with_zeros(linear, inputs[start:])
            terms.append(dict(enumerate(evaluate(call, [*inputs[:start], *vectors]))))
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
    terms += _differenced_tangents(point, tangents)
    # The sum is a new tensor, so a write to an output cannot reach the tangent of an input.
    return {i: _fit(sum(term[i] for term in terms), point, like) for i, like in targets.items()}


def _fit(vector: torch.Tensor | int, point: Point, like: torch.Tensor) -> torch.Tensor:
    assert isinstance(vector, torch.Tensor)
    if point.call.definition.is_elementwise:
        vector = vector.expand(point.outputs[0].shape)
    return conform(vector, like)


def _vjp_rule(point: Point, wanted: Sequence[int], grads: Vectors) -> Vectors:
    if not point.call.definition.numpy_vjp:
        found, detached = rules.apply_vjp(point, wanted, grads)
        return _with_alarm(point.call, found, detached) if detached else found
    results = _numpy_rule(point, "vjp", wanted, rules.with_zeros(grads, point.outputs))
    return {i: conform(grad, point.inputs[i]) for i, grad in zip(wanted, results, strict=True)}


def _jvp_rule(point: Point, ignored: set[int], tangents: Vectors) -> Vectors:
    if not point.call.definition.numpy_jvp:
        found, detached = rules.apply_jvp(point, ignored, tangents)
        return _with_alarm(point.call, found, detached) if detached else found
    results = _numpy_rule(point, "jvp", list(tangents), list(tangents.values()))
    return {i: conform(results[i], y) for i, y in enumerate(point.outputs) if is_differentiable(y)}


def _numpy_rule(point: Point, mode: Mode, of: Sequence[int], vectors: Tensors) -> Tensors:
    """A NumPy rule is a call of its own, so transforms and tracers treat it as any other."""
    call, inputs, outputs = point
    rule = NumpyRule(mode, len(inputs), len(outputs), tuple(of))
    return evaluate(call.derive(rule=rule), [*inputs, *outputs, *vectors])


def _gradients_of_vectors(point: Point, wanted: Sequence[int], grads: Vectors) -> Vectors:
    """A NumPy rule is linear in its vectors, and its transpose is the other mode of the op."""
    call, tensors, results = point
    assert call.rule
    rule, start = call.rule, call.rule.saved.stop
    likes = {index: rule.vectors_like[index - start] for index in wanted if index >= start}
    if not likes:
        return {}
    if call.definition.is_elementwise:
        tensors = [x.expand(results[0].shape) for x in tensors]
    plain = Point(call.of_function(), tensors[: rule.inputs], tensors[rule.inputs : start])
    if rule.mode == "vjp":
        images = _push_forward_slice(plain, {rule.of[i]: grad for i, grad in grads.items()})
        found = {rule.inputs + index: image for index, image in images.items()}
    else:
        found = _pull_back_slice(list(likes.values()), plain, grads)
    return {
        i: _fit(found[like], point, point.inputs[i]) for i, like in likes.items() if like in found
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
    return {i: _fit(grad, point, inputs[i]) for i, grad in found.items() if i not in ignored}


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


# Finite differences. A derivative of one is a new call that takes all the orders at once.


def _without_direction(point: Point, index: int) -> tuple[Call, Tensors, int]:
    """The call, its tensors and the input to differentiate by, for a derivative by tensor `index`.

    A directional derivative is linear in its direction. So the derivative by one of its tangents
    is that of the call without the direction, by the input that the tangent belongs to.
    """
    call, tensors, _ = point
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
        yield imaginary, evaluate(call.derive(wrt=(*call.wrt, (operand, imaginary))), tensors)


def _sum(tensor: torch.Tensor, dims: range) -> torch.Tensor:
    return tensor.sum(tuple(dims)) if dims else tensor


def _differenced_gradient(point: Point, index: int, grads: Vectors) -> torch.Tensor:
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
    return _fit(total, point, like)


def _differenced_tangents(point: Point, tangents: Vectors) -> Iterator[Vectors]:
    """Terms whose sum is the tangent of each output."""
    call, tensors, _ = point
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
        return dict(enumerate(evaluate(derivative, [*tensors, *direction.values()])))

    count = call.count_operands(len(tensors))
    if direction := {index: tangent for index, tangent in tangents.items() if index < count}:
        yield along(call, tensors, direction)
    for index, tangent in tangents.items():
        if index >= count:
            others, rest, operand = _without_direction(point, index)
            yield along(others, rest, {operand: tangent})


# A rule that detaches a tensor is right at first order. Only differentiating it is wrong.


def _with_alarm(call: Call, results: Vectors, detached: Tensors) -> Vectors:
    """`results` times a one that warns if it is differentiated by a `detached` tensor.

    A factor, unlike an added zero, survives when the rule is transposed.
    """
    alarm = Call(_ALARM, ("tuple", structure.TENSOR), ("dict", ("op", call.definition.name)))
    for tensor in {id(tensor): tensor for tensor in detached}.values():
        (zero,) = evaluate(alarm, [tensor.reshape(-1)[:0].sum().real])
        results = {i: x * (1 + zero.to(x.device, x.dtype)) for i, x in results.items()}
    return results


def _warn_of_detached(inputs: Tensors, output: object, tangents: Tensors, op: str) -> torch.Tensor:
    warnings.warn(
        f"{op}: its rule takes a tensor out of autograd, with to_numpy, .numpy(), .item() or "
        ".detach(), so this higher derivative treats that tensor as a constant and may be wrong. "
        "Register a NumPy rule with numpy=True and pass finite_differences=True to numpy_op, or "
        "write the rule with torch functions and other ops.",
        RuntimeWarning,
        stacklevel=2,
    )
    return tangents[0]


_ALARM = definitions.Definition(
    "torchferry.detached",
    lambda zero, op: zero,
    signature.parse("()->()"),
    vectorized=True,
    jvp=_warn_of_detached,
    version="1",
)
definitions.revise(_ALARM)

"""Takes a call through one level of torch.func, and on to the next.

Handling each level here, rather than under torch's own fallback, leaves the dispatcher in the
state that user code sees. A jvp rule can then use vmap, grad and other ops.
"""

from collections.abc import Callable, Sequence

import torch

from torchferry._compat import autograd, dispatcher, levels, wrappers
from torchferry._compat.levels import Transform
from torchferry._op.autodiff import node, transpose
from torchferry._op.autodiff.points import Tensors
from torchferry._op.calls import keys
from torchferry._op.calls.call import Call, DeferredStep


def through_transform(tensors: Tensors, key: str) -> list[torch.Tensor]:
    """Take a call through the innermost transform, and on to the next."""
    transform = levels.innermost_transform()
    tensors = [levels.without_dead_wrappers(tensor) for tensor in tensors]
    return _HANDLERS[transform.key().name](transform, keys.lookup(key), tensors)


def _through_autodiff(transform: Transform, call: Call, tensors: Tensors) -> list[torch.Tensor]:
    level = transform.level()
    grad, forward_grad = torch.is_grad_enabled(), autograd.is_forward_grad_enabled()

    def compute(call: Call, tensors: Tensors) -> list[torch.Tensor]:
        inner = [levels.unwrap(tensor, level) for tensor in tensors]
        # A Function turns both modes off, but the outer transforms need them.
        with (
            torch.set_grad_enabled(grad),
            autograd.forward_grad_mode(forward_grad),
            transform.lower(),
        ):
            if grad and not (torch.is_grad_enabled() or dispatcher.may_be_recording_graph()):
                call = call.derive(grad_enabled=True)  # for this transform, inside no_grad
            results = keys.dispatch(call, inner)
        return [levels.wrap_for_autodiff(result, level) for result in results]

    tensors = [
        x if wrappers.level(x) == level else levels.wrap_for_autodiff(x, level) for x in tensors
    ]
    definition = call.definition
    if not (definition.has_outputs and autograd.needs_node(tensors)):
        return compute(call, tensors)
    if transpose.is_being_transposed(level) and not definition.vjp:
        # Such as a jvp rule that calls its own op on the tangent, which would never end.
        raise RuntimeError(f"{definition.name} has no vjp rule to transpose with.")
    return list(autograd.apply_at_one_level(node.node_class(), call, compute, *tensors))


def _through_functionalize(
    transform: Transform, call: Call, tensors: Tensors
) -> list[torch.Tensor]:
    level = transform.level()
    inner = [levels.unwrap(tensor, level) for tensor in tensors]
    with transform.lower():
        results = keys.dispatch(call, inner)
    return [levels.wrap_for_functionalize(result, level) for result in results]


def _through_vmap(transform: Transform, call: Call, tensors: Tensors) -> list[torch.Tensor]:
    level = transform.level()
    unwrapped = [levels.unwrap_batch(tensor, level) for tensor in tensors]
    with transform.lower():
        if all(dim is None for _, dim in unwrapped):
            return keys.dispatch(call, tensors)
        results = _dispatch_batch(call, tensors, unwrapped)
    return [levels.wrap_batch(result, level) for result in results]


def through_legacy_vmap(tensors: Tensors, key: str) -> list[torch.Tensor]:
    level = levels.legacy_vmap_level()
    unwrapped = [levels.unwrap_legacy_batch(tensor, level) for tensor in tensors]
    if any(wrappers.is_legacy_batch(tensor) for tensor, _ in unwrapped):
        raise RuntimeError("numpy_op cannot nest is_grads_batched=True. Use torch.vmap.")
    results = _dispatch_batch(keys.lookup(key), tensors, unwrapped)
    return [levels.wrap_legacy_batch(result, level) for result in results]


def _dispatch_batch(
    call: Call,
    examples: Sequence[torch.Tensor],
    unwrapped: Sequence[tuple[torch.Tensor, int | None]],
) -> list[torch.Tensor]:
    """One call for the whole batch, which becomes the first loop dimension."""
    if call.deferred:
        mapped = tuple(index for index, (_, dim) in enumerate(unwrapped) if dim is not None)
        steps = (*call.deferred, DeferredStep("vmap", len(unwrapped), 0, mapped, ()))
        batches = [x if dim is None else x.movedim(dim, 0) for x, dim in unwrapped]
        return keys.dispatch(call.derive(deferred=steps), batches)
    if not call.definition.signature:
        batches = [x.unsqueeze(0) if dim is None else x.movedim(dim, 0) for x, dim in unwrapped]
        return keys.dispatch(call.derive(batch=call.batch + 1), batches)
    loops = call.loop_shapes([x.shape for x in examples])
    depth = max(map(len, loops))
    batches = []
    for (tensor, dim), loop in zip(unwrapped, loops, strict=True):
        if dim is not None:
            tensor = tensor.movedim(dim, 0)
            for _ in range(depth - len(loop)):
                tensor = tensor.unsqueeze(1)
        batches.append(tensor)
    return keys.dispatch(call, batches)


_HANDLERS: dict[str, Callable[[Transform, Call, Tensors], list[torch.Tensor]]] = {
    "Grad": _through_autodiff,
    "Jvp": _through_autodiff,
    "Functionalize": _through_functionalize,
    "Vmap": _through_vmap,
}

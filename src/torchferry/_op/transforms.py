"""Takes a call through the innermost transform of torch.func, and on to the next.

Handling each level here, rather than under torch's own fallback, leaves the dispatcher in
the state that user code sees. A jvp rule can then use vmap, grad and other ops.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torchferry._compat import ops as compat_ops
from torchferry._compat import wrappers
from torchferry._op import autograd, transpose
from torchferry._op.call import Call, lookup

Tensors = Sequence[torch.Tensor]


def through_transform(tensors: Tensors, key: str) -> list[torch.Tensor]:
    transform = compat_ops.innermost_transform()
    tensors = [compat_ops.without_dead_wrappers(tensor) for tensor in tensors]
    return _HANDLERS[transform.key().name](transform, lookup(key), tensors)


def _through_autodiff(transform: Any, call: Call, tensors: Tensors) -> list[torch.Tensor]:
    level = transform.level()
    grad, forward_grad = torch.is_grad_enabled(), compat_ops.is_forward_grad_enabled()

    def compute(call: Call, tensors: Tensors) -> list[torch.Tensor]:
        inner = [compat_ops.unwrap_for_autodiff(tensor, level) for tensor in tensors]
        # A Function turns both modes off, but the outer transforms need them.
        with (
            torch.set_grad_enabled(grad),
            compat_ops.forward_grad_mode(forward_grad),
            transform.lower(),
        ):
            outputs = call.dispatch(inner)
        return [compat_ops.wrap_for_autodiff(output, level) for output in outputs]

    tensors = [
        x if wrappers.level(x) == level else compat_ops.wrap_for_autodiff(x, level) for x in tensors
    ]
    definition = call.definition
    if not (definition.has_outputs and autograd.is_needed(tensors)):
        return compute(call, tensors)
    if transpose.is_being_transposed(level) and not definition.vjp:
        # Such as a jvp rule that calls its own op on the tangent, which would never end.
        raise RuntimeError(f"{definition.name} has no vjp rule to transpose with.")
    return list(compat_ops.apply_at_one_level(autograd.function(), call, compute, *tensors))


def _through_functionalize(transform: Any, call: Call, tensors: Tensors) -> list[torch.Tensor]:
    level = transform.level()
    inner = [
        compat_ops.unwrap_for_functionalize(x) if wrappers.level(x) == level else x for x in tensors
    ]
    with transform.lower():
        outputs = call.dispatch(inner)
    return [compat_ops.wrap_for_functionalize(output, level) for output in outputs]


def _through_vmap(transform: Any, call: Call, tensors: Tensors) -> list[torch.Tensor]:
    level = transform.level()
    unwrapped = [compat_ops.unwrap_batch(tensor, level) for tensor in tensors]
    with transform.lower():
        if all(dim is None for _, dim in unwrapped):
            return call.dispatch(tensors)
        outputs = _dispatch_batch(call, tensors, unwrapped)
    return [compat_ops.wrap_batch(output, level) for output in outputs]


def through_legacy_vmap(tensors: Tensors, key: str) -> list[torch.Tensor]:
    level = compat_ops.legacy_vmap_level()
    unwrapped = [
        (compat_ops.unwrap_legacy_batch(x, level), 0)
        if compat_ops.is_legacy_batch(x)
        else (x, None)
        for x in tensors
    ]
    if any(compat_ops.is_legacy_batch(tensor) for tensor, _ in unwrapped):
        raise RuntimeError("numpy_op cannot nest is_grads_batched=True. Use torch.vmap.")
    outputs = _dispatch_batch(lookup(key), tensors, unwrapped)
    return [compat_ops.wrap_legacy_batch(output, level) for output in outputs]


def _dispatch_batch(
    call: Call, examples: Tensors, unwrapped: Sequence[tuple[torch.Tensor, int | None]]
) -> list[torch.Tensor]:
    """One call for the whole batch, which becomes the first loop dimension."""
    signature = call.definition.signature
    if not signature:
        batches = [x.unsqueeze(0) if dim is None else x.movedim(dim, 0) for x, dim in unwrapped]
        batched = call.derive(batch=call.batch + 1)
        outputs = batched.dispatch(batches)
        call.results.update(batched.results)
        return outputs
    loops = signature.loop_shapes(call.definition.name, [x.shape for x in examples])
    depth = max(map(len, loops))
    batches = []
    for (tensor, dim), loop in zip(unwrapped, loops, strict=True):
        if dim is not None:
            tensor = tensor.movedim(dim, 0)
            for _ in range(depth - len(loop)):
                tensor = tensor.unsqueeze(1)
        batches.append(tensor)
    return call.dispatch(batches)


_HANDLERS = {
    "Grad": _through_autodiff,
    "Jvp": _through_autodiff,
    "Functionalize": _through_functionalize,
    "Vmap": _through_vmap,
}

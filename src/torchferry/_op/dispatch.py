"""Registers operators with torch's dispatcher, and takes their calls through torch.func.

Handling each level of torch.func here, rather than under torch's own fallback, leaves the
dispatcher in the state that user code sees. A jvp rule can then use vmap, grad and other ops.
"""

import functools
from collections.abc import Callable
from typing import NoReturn

import torch

from torchferry._compat import autograd, dispatcher, levels, wrappers
from torchferry._compat.levels import Transform
from torchferry._native import core as native
from torchferry._op import autodiff, batching, kernel, outputs, rules, stored, transpose
from torchferry._op import definition as definitions
from torchferry._op.autodiff import Tensors
from torchferry._op.call import Call
from torchferry._op.definition import Definition

# An operator takes 20 kB and cannot be freed, so most are defined when torch.ops is first asked
# for them. torch.jit.load does not ask there, so it finds only these first ones.
_OPERATORS_DEFINED_AT_ONCE = 128

_operators: set[str] = set()


def install(definition: Definition) -> None:
    """Make `definition` callable through the dispatcher."""
    with definitions.lock:
        library()
        if len(_operators) < _OPERATORS_DEFINED_AT_ONCE:
            _define_operator(definition.operator_name)
    definitions.revise(definition)
    stored.forget_loaded()


def invoke_on_tensors(call: Call, args: tuple[torch.Tensor, ...]) -> object:
    """The result of a call with a tensor for each input of the signature, if nothing observes it.

    Otherwise NotImplemented.
    """
    views = None if dispatcher.is_profiling() else native.view_op_inputs(args)
    if views is None:
        if dispatcher.is_needed(args):
            return NotImplemented
        _require_dense(call, args)
    if views and not (views[2] and torch.is_grad_enabled()):
        results: Tensors = kernel.run(call, args, views)
    else:
        results = autodiff.evaluate_directly(call, args, views)
    return results[0] if len(results) == 1 else tuple(results)


def invoke(call: Call, tensors: Tensors) -> object:
    """The result of a call from code that Dynamo is not tracing."""
    _require_dense(call, tensors)
    caller = rules.running.get()
    if caller and caller is not call.definition and dispatcher.may_be_recording_graph():
        definitions.note_traced_call(call.definition, caller)
    return call.result(autodiff.evaluate(call, tensors))


def _require_dense(call: Call, tensors: Tensors) -> None:
    for tensor in tensors:
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise TypeError(
                f"{call.definition.name}: an argument is sparse or nested, and a numpy_op takes "
                "dense tensors. Call .to_dense() or .to_padded_tensor() on it, or pass its parts."
            )


@functools.cache
def library() -> torch.library.Library:
    # If Dynamo gives up on a caller, it would go on to compile the user's NumPy code.
    dispatcher.hide_from_dynamo(_real_kernel, _autograd_kernel, through_transform)
    vars(torch.ops.torchferry)["__getattr__"] = _define_on_demand
    return torch.library.Library("torchferry", "FRAGMENT")


def _define_on_demand(name: str) -> NoReturn:
    if name.partition("_")[0] == "numpy":
        _define_operator(name)
    raise AttributeError(name)  # upon which the namespace asks the dispatcher, as usual


def _define_operator(name: str) -> None:
    """The operator for all ops of one name. Its string argument says which op is meant."""
    with definitions.lock:
        if name in _operators:
            return
        _operators.add(name)
        lib = library()
        tags = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)
        lib.define(f"{name}(Tensor[] tensors, str call) -> Tensor[]", tags=tags)
        lib.impl(name, _real_kernel, "CompositeExplicitAutograd")
        lib.impl(name, functools.partial(_autograd_kernel, name), "Autograd", with_keyset=True)
        lib.impl(name, through_transform, "FuncTorchDynamicLayerFrontMode")
        lib.impl(name, _through_legacy_vmap, "Batched")
        torch.library.register_fake(f"torchferry::{name}", _fake_kernel, lib=lib)


def _real_kernel(tensors: Tensors, key: str) -> list[torch.Tensor]:
    return kernel.run(stored.lookup(key), tensors)


def _autograd_kernel(
    name: str, keyset: torch.DispatchKeySet, tensors: Tensors, key: str
) -> list[torch.Tensor]:
    def compute(call: Call, tensors: Tensors) -> list[torch.Tensor]:
        overload = getattr(torch.ops.torchferry, name).default
        return dispatcher.redispatch_below_autograd(overload, keyset, list(tensors), key)

    call = stored.lookup(key)
    if autodiff.is_needed(tensors):
        return list(autodiff.node().apply(call, compute, *tensors))
    return compute(call, tensors)


def _fake_kernel(tensors: Tensors, key: str) -> list[torch.Tensor]:
    call = stored.lookup(key)
    if call.exported and dispatcher.is_inside_torch_compile() and not torch.compiler.is_exporting():
        definitions.note_unguarded_compile(call.definition)
    plan = outputs.plan(call, [tuple(x.shape) for x in tensors], [x.dtype for x in tensors])
    plan = plan.differenced(call)
    device = outputs.result_device(call.definition.name, tensors)
    return [
        torch.empty((*plan.loop, *shape), dtype=dtype, device=device)
        for shape, dtype in zip(plan.outputs, plan.dtypes, strict=True)
    ]


def through_transform(tensors: Tensors, key: str) -> list[torch.Tensor]:
    """Take a call through the innermost transform, and on to the next."""
    transform = levels.innermost_transform()
    tensors = [levels.without_dead_wrappers(tensor) for tensor in tensors]
    return _HANDLERS[transform.key().name](transform, stored.lookup(key), tensors)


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
            results = stored.dispatch(call, inner)
        return [levels.wrap_for_autodiff(result, level) for result in results]

    tensors = [
        x if wrappers.level(x) == level else levels.wrap_for_autodiff(x, level) for x in tensors
    ]
    definition = call.definition
    if not (definition.has_outputs and autodiff.is_needed(tensors)):
        return compute(call, tensors)
    if transpose.is_being_transposed(level) and not definition.vjp:
        # Such as a jvp rule that calls its own op on the tangent, which would never end.
        raise RuntimeError(f"{definition.name} has no vjp rule to transpose with.")
    return list(autograd.apply_at_one_level(autodiff.node(), call, compute, *tensors))


def _through_functionalize(
    transform: Transform, call: Call, tensors: Tensors
) -> list[torch.Tensor]:
    level = transform.level()
    inner = [levels.unwrap(tensor, level) for tensor in tensors]
    with transform.lower():
        results = stored.dispatch(call, inner)
    return [levels.wrap_for_functionalize(result, level) for result in results]


def _through_vmap(transform: Transform, call: Call, tensors: Tensors) -> list[torch.Tensor]:
    level = transform.level()
    unwrapped = [levels.unwrap_batch(tensor, level) for tensor in tensors]
    with transform.lower():
        if all(dim is None for _, dim in unwrapped):
            return stored.dispatch(call, tensors)
        results = batching.dispatch_batch(call, tensors, unwrapped)
    return [levels.wrap_batch(result, level) for result in results]


def _through_legacy_vmap(tensors: Tensors, key: str) -> list[torch.Tensor]:
    level = levels.legacy_vmap_level()
    unwrapped = [levels.unwrap_legacy_batch(tensor, level) for tensor in tensors]
    if any(wrappers.is_legacy_batch(tensor) for tensor, _ in unwrapped):
        raise RuntimeError("numpy_op cannot nest is_grads_batched=True. Use torch.vmap.")
    results = batching.dispatch_batch(stored.lookup(key), tensors, unwrapped)
    return [levels.wrap_legacy_batch(result, level) for result in results]


_HANDLERS: dict[str, Callable[[Transform, Call, Tensors], list[torch.Tensor]]] = {
    "Grad": _through_autodiff,
    "Jvp": _through_autodiff,
    "Functionalize": _through_functionalize,
    "Vmap": _through_vmap,
}

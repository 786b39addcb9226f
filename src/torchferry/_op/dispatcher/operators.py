"""Defines the operators of ops, with a kernel for each part of torch's dispatcher."""

import functools
import weakref
from typing import NoReturn

import torch

from torchferry._compat import autograd, dispatcher
from torchferry._op.autodiff import deferred, node
from torchferry._op.autodiff.points import Tensors
from torchferry._op.calls import definition as definitions
from torchferry._op.calls import keys, outputs, readings
from torchferry._op.calls.call import Call
from torchferry._op.calls.definition import Definition
from torchferry._op.dispatcher.transforms import through_legacy_vmap, through_transform
from torchferry._op.kernel import run as kernel

# An operator takes 20 kB and cannot be freed, so most are defined when torch.ops is first asked
# for them. The first ones do not wait, for stored traces of torch.jit that name them.
_OPERATORS_DEFINED_AT_ONCE = 128

_operators: set[str] = set()


def install(definition: Definition) -> None:
    """Make `definition` callable through the dispatcher."""
    with definitions.lock:
        _define_operator(keys.SHARED_OPERATOR)
        if len(_operators) <= _OPERATORS_DEFINED_AT_ONCE:
            _define_operator(definition.operator_name)
    definitions.register(definition)
    keys.forget_loaded()


@functools.cache
def library() -> torch.library.Library:
    # If Dynamo gives up on a caller, it would go on to compile the user's NumPy code.
    dispatcher.hide_from_dynamo(_real_kernel, _autograd_kernel, through_transform)
    vars(torch.ops.torchferry)["__getattr__"] = _define_on_demand
    return torch.library.Library("torchferry", "FRAGMENT")


def _define_on_demand(name: str) -> NoReturn:
    is_ours = name.partition("_")[0] == keys.SHARED_OPERATOR
    if is_ours and any(op.operator_name == name for op in definitions.living()):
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
        lib.impl(name, through_legacy_vmap, "Batched")
        torch.library.register_fake(f"torchferry::{name}", _fake_kernel, lib=lib)


def _real_kernel(tensors: Tensors, key: str) -> list[torch.Tensor]:
    call = keys.lookup(key)
    if call.deferred:
        step = call.deferred[0]
        for output in tensors[step.inputs : step.inputs + step.outputs][:1]:
            if reading := getattr(output.untyped_storage(), "torchferry_reading", None):
                plain = call.derive(deferred=(), grad_enabled=False, has_backward=False)
                reading.check(call, functools.partial(kernel.run, plain, tensors[: step.inputs]))
        return deferred.run(call, tensors, node.evaluate)
    results = (kernel.run_with_grad if call.grad_enabled else kernel.run)(call, tensors)
    if call.has_backward:
        # The graph saves the outputs for its backward pass, which needs the op and its objects.
        kept = vars(results[0].untyped_storage())
        kept["torchferry_call"] = call, list(call.objects)
        kept["torchferry_reading"] = readings.read(call, runs_again=call.definition.state)
    return results


def _autograd_kernel(
    name: str, keyset: torch.DispatchKeySet, tensors: Tensors, key: str
) -> list[torch.Tensor]:
    call, needs_node = keys.lookup(key), autograd.needs_node(tensors)
    grad_enabled, is_compiling = torch.is_grad_enabled(), deferred.is_compiling()
    if is_compiling and grad_enabled and not call.is_derivative:
        key = keys.intern(call.derive(grad_enabled=True, has_backward=needs_node), True).key

    def compute(call: Call, tensors: Tensors) -> list[torch.Tensor]:
        overload = getattr(torch.ops.torchferry, name).default
        return list(dispatcher.redispatch_below_autograd(overload, keyset, list(tensors), key))

    def compute_in_node(call: Call, tensors: Tensors) -> list[torch.Tensor]:
        # A tracer would record a change of the grad mode.
        with torch.set_grad_enabled(grad_enabled and not dispatcher.may_be_recording_graph()):
            return compute(call, tensors)

    if needs_node:
        # Dynamo keeps the nodes of its example values, and these must not keep the op.
        call = weakref.proxy(call) if is_compiling else call
        return list(node.node_class().apply(call, compute_in_node, *tensors))
    return compute(call, tensors)


def _fake_kernel(tensors: Tensors, key: str) -> list[torch.Tensor]:
    call = keys.lookup(key)
    keys.keep_for_graph(call)  # for a graph that is traced from another
    if call.deferred:
        return deferred.empty_results(call.deferred, tensors)
    plan = outputs.plan(call, [tuple(x.shape) for x in tensors], [x.dtype for x in tensors])
    if call.is_differenced:
        plan = plan.differenced(call.wrt)
    device = outputs.result_device(call.definition.name, tensors)
    return [
        torch.empty((*plan.loop, *shape), dtype=dtype, device=device)
        for shape, dtype in zip(plan.outputs, plan.dtypes, strict=True)
    ]

"""Registers ops with torch's dispatcher, and goes around it when nothing is listening."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch

from torchferry._compat import ops as compat_ops
from torchferry._compat import wrappers
from torchferry._native import core as native
from torchferry._op import autograd, kernel, outputs, rules, transforms
from torchferry._op import call as calls
from torchferry._op import definition as definitions
from torchferry._op.call import Call
from torchferry._op.definition import Definition

lock = threading.RLock()  # an operator can be defined only once


def install(definition: Definition) -> None:
    """Make `definition` callable through the dispatcher."""
    with lock:
        definition.overload = _overload(definition.operator_name)
    definitions.register(definition)
    calls.forget_loaded()


def invoke_on_tensors(call: Call, args: tuple[Any, ...]) -> Any:
    """The result of a call with a tensor for each input of the signature, if nothing observes it.

    Otherwise NotImplemented.
    """
    arrays = None if compat_ops.is_profiling() else native.untracked_views(args)
    results = None if arrays is None else kernel.run_on_views(call, arrays)
    if results is not None:
        return results[0] if len(results) == 1 else tuple(results)
    return NotImplemented if compat_ops.needs_dispatcher(args) else invoke_directly(call, args)


def invoke_directly(call: Call, tensors: Sequence[torch.Tensor]) -> Any:
    """The result of a call that nothing observes.

    The dispatcher's two trips from C++ into Python take longer than most small functions.
    """
    tracked = wrappers.forward_ad_level() >= 0
    for tensor in tensors:
        if tensor.requires_grad and torch.is_grad_enabled():
            tracked = True
    if tracked:
        return call.result(autograd.function().apply(call, kernel.run, *tensors))
    return call.result(kernel.run(call, tensors))


def invoke(call: Call, tensors: Sequence[torch.Tensor]) -> Any:
    """The result of a call from code that Dynamo is not tracing."""
    if not compat_ops.needs_dispatcher(tensors):
        return invoke_directly(call, tensors)
    for tensor in tensors:
        if tensor.layout is not torch.strided:
            raise TypeError(
                f"{call.definition.name}: an argument has layout {tensor.layout}, and a numpy_op "
                "takes dense tensors. Call .to_dense() on it, or pass its parts."
            )
    caller = rules.running_rule_of()
    if caller and caller is not call.definition and compat_ops.may_be_recording_graph():
        call.definition.dependents.add(caller)
    call = calls.intern(call, torch.compiler.is_exporting())
    return call.result(call.dispatch(tensors))


@functools.cache
def library() -> torch.library.Library:
    compat_ops.require_names_for_ops()
    # If Dynamo gives up on a caller, it would go on to compile the user's NumPy code.
    for function in (
        compat_ops.needs_dispatcher,
        invoke_on_tensors,
        invoke_directly,
        _real_kernel,
        _autograd_kernel,
        transforms.through_transform,
    ):
        compat_ops.hide_from_dynamo(function)
    return torch.library.Library("torchferry", "FRAGMENT")


@functools.cache
def _overload(name: str) -> Any:
    """The operator for all ops of one name. Its string argument says which op is meant."""
    lib = library()
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)
    lib.define(f"{name}(Tensor[] tensors, str call) -> Tensor[]", tags=tags)
    lib.impl(name, _real_kernel, "CompositeExplicitAutograd")
    lib.impl(name, _autograd_kernel, "Autograd", with_keyset=True)
    lib.impl(name, transforms.through_transform, "FuncTorchDynamicLayerFrontMode")
    lib.impl(name, transforms.through_legacy_vmap, "Batched")
    torch.library.register_fake(f"torchferry::{name}", _fake_kernel, lib=lib)
    return getattr(torch.ops.torchferry, name).default


def _real_kernel(tensors: Sequence[torch.Tensor], key: str) -> list[torch.Tensor]:
    return kernel.run(calls.lookup(key), tensors)


def _autograd_kernel(keyset: Any, tensors: Sequence[torch.Tensor], key: str) -> list[torch.Tensor]:
    def compute(call: Call, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        results: list[torch.Tensor] = compat_ops.redispatch_below_autograd(
            call.definition.overload, keyset, list(tensors), key
        )
        return results

    call = calls.lookup(key)
    if autograd.is_needed(tensors):
        return list(autograd.function().apply(call, compute, *tensors))
    return compute(call, tensors)


def _fake_kernel(tensors: Sequence[torch.Tensor], key: str) -> list[torch.Tensor]:
    call = calls.lookup(key)
    if call.exported and compat_ops.is_inside_torch_compile() and not torch.compiler.is_exporting():
        definitions.note_unguarded_compile(call.definition)
    plan = outputs.plan(call, [tuple(x.shape) for x in tensors], [x.dtype for x in tensors])
    plan = plan.of_derivative(call.wrt)
    device = outputs.result_device(call.definition.name, tensors)
    return [
        torch.empty((*plan.loop, *shape), dtype=dtype, device=device)
        for shape, dtype in zip(plan.outputs, plan.dtypes, strict=True)
    ]

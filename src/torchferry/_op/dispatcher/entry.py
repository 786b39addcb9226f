"""Starts an eager call: through the dispatcher if anything observes it, and otherwise around it."""

import torch

from torchferry._compat import dispatcher
from torchferry._native import core as native
from torchferry._op.autodiff import node
from torchferry._op.autodiff.points import Tensors
from torchferry._op.calls.call import Call
from torchferry._op.kernel import run as kernel


def invoke_on_tensors(call: Call, args: tuple[torch.Tensor, ...]) -> object:
    """The result of a call with a tensor for each input of the signature, if nothing observes it.

    Otherwise NotImplemented.
    """
    views = None if dispatcher.is_profiling() else native.view_op_inputs(args)
    if views is None:
        if dispatcher.is_needed(args):
            return NotImplemented
        _require_dense(call, args)
    elif (plan := call.plans.get(views[1])) and plan.is_plain:
        result = kernel.run_plain(call, plan, views[0])
        if views[2] and torch.is_grad_enabled():
            return node.computed_node_class().apply(call, [result], *args)
        return result
    results = node.evaluate_directly(call, args, views)
    return results[0] if len(results) == 1 else tuple(results)


def invoke(call: Call, tensors: Tensors) -> object:
    """The result of a call from code that Dynamo is not tracing."""
    _require_dense(call, tensors)
    return call.result(node.evaluate(call, tensors))


def _require_dense(call: Call, tensors: Tensors) -> None:
    for tensor in tensors:
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise TypeError(
                f"{call.definition.name}: an argument is sparse or nested, and a numpy_op takes "
                "dense tensors. Call .to_dense() or .to_padded_tensor() on it, or pass its parts."
            )

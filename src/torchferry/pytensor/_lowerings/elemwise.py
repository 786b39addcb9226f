"""Elemwise, and the graphs of scalar Ops inside it."""

import dataclasses
from collections.abc import Sequence

import torch
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import toposort
from pytensor.scalar.basic import ScalarOp, get_scalar_type

from torchferry.pytensor._core import forms, registry
from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.registry import Kernel, as_step_function, lowers
from torchferry.pytensor._core.types import Node
from torchferry.pytensor._lowerings import validation
from torchferry.pytensor._lowerings.aliases import KernelFunction, Tensors


def lower_scalar_op(op: ScalarOp, dtypes: Sequence[str], context: Context) -> Kernel | None:
    """The kernel of a scalar Op on operands of `dtypes`."""
    node = op.make_node(*[get_scalar_type(dtype)() for dtype in dtypes])
    return registry.lower(node, context)


@lowers("tensor.Elemwise")
def _elemwise(node: Node, context: Context) -> Kernel | None:
    kernel = lower_scalar_op(node.op.scalar_op, [v.type.dtype for v in node.inputs], context)
    if kernel is None:
        return None
    # For each axis, the inputs that must have one length along it, if types cannot show that.
    groups = []
    for axis in range(node.outputs[0].type.ndim):
        lengths = {
            i: v.type.shape[axis] for i, v in enumerate(node.inputs) if v.type.shape[axis] != 1
        }
        if len(lengths) > 1 and None in lengths.values():
            groups.append((axis, list(lengths)))
    if not groups:
        return kernel
    run: KernelFunction = kernel.run

    def checked(*inputs: torch.Tensor) -> Tensors:
        for axis, positions in groups:
            if len({inputs[i].shape[axis] for i in positions}) > 1:
                _raise_mismatch(node, inputs)
        return run(*inputs)

    return dataclasses.replace(kernel, run=checked)


def _raise_mismatch(node: Node, inputs: Sequence[torch.Tensor]) -> None:
    shapes = [tuple(x.shape) for x in inputs]
    longest = [max(sizes, key=lambda size: size != 1) for sizes in zip(*shapes, strict=True)]
    for variable, x in zip(node.inputs, inputs, strict=True):
        validation.forbid_runtime_broadcast(variable, x, longest)
    raise ValueError(f"Input dimension mismatch: the shapes are {shapes}.")


def lower_inner_graph(outer: Node, context: Context) -> Kernel | None:
    """A kernel for the inner graph of a node. Its results have the inputs' common shape."""
    op = outer.op
    nodes = list(toposort(op.outputs, blockers=op.inputs))
    kernels = [registry.lower(node, context) for node in nodes]
    found = [kernel for kernel in kernels if kernel is not None]
    if len(found) < len(nodes):
        return None
    constants = {
        v: forms.literal(v.data, forms.dtype_of(v), context.device)
        for v in [*op.outputs, *(v for node in nodes for v in node.inputs)]
        if isinstance(v, Constant)
    }
    steps = [
        (node, as_step_function(kernel, node, check_ndim=False))
        for node, kernel in zip(nodes, found, strict=True)
    ]

    def run(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        values = constants | dict(zip(op.inputs, inputs, strict=True))
        for node, step in steps:
            values.update(zip(node.outputs, step(*[values[v] for v in node.inputs]), strict=True))
        outputs: Sequence[torch.Tensor]
        outputs = torch.broadcast_tensors(*[values[v] for v in op.outputs], *inputs)
        return outputs[: len(op.outputs)]

    return Kernel(
        run,
        traceable=all(kernel.traceable for kernel in found),
        autograd=all(kernel.autograd for kernel in found),
    )


@lowers("scalar.Composite")
def _composite(node: Node, context: Context) -> Kernel | None:
    return lower_inner_graph(node, context)

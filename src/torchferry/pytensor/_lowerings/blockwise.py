"""Blockwise: a core Op over leading batch axes."""

from collections.abc import Sequence

import numpy as np
import torch
from pytensor.graph.basic import Constant
from pytensor.scan.op import Scan
from pytensor.tensor.basic import constant
from pytensor.tensor.math import Dot

from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.registry import Kernel, lowers
from torchferry.pytensor._core.types import ListFunction, Node, Value
from torchferry.pytensor._graph.complex_factors import refuse_misdeclared, retyped
from torchferry.pytensor._lowerings import casts, validation
from torchferry.pytensor._lowerings.linalg import products
from torchferry.pytensor._planner.plan import plan_nested
from torchferry.pytensor._program import transforms


@lowers("tensor.Blockwise")
def _blockwise(node: Node, context: Context) -> Kernel:
    refuse_misdeclared(node)
    ndim = node.op.batch_ndim(node)
    if type(node.op.core_op) is Dot:
        multiply = casts.in_output_dtype(node, products.matmul)

        def product(*inputs: torch.Tensor) -> torch.Tensor:
            _batch_shape(node, inputs, ndim)
            return multiply(*inputs)

        return Kernel(product)

    batched = [any(size != 1 for size in v.type.shape[:ndim]) for v in node.inputs]
    core_inputs = [v.type.clone(shape=v.type.shape[ndim:])() for v in node.inputs]
    # An axis or a size that is constant lets the core be traced.
    arguments = [
        constant(v.data[(0,) * ndim], dtype=v.type.dtype)
        if isinstance(v, Constant) and not varies
        else core
        for v, core, varies in zip(node.inputs, core_inputs, batched, strict=True)
    ]
    core_outputs = retyped(core_inputs, node.op.core_op.make_node(*arguments).outputs)
    core = plan_nested(core_inputs, core_outputs, context)
    # A Scan reads its lengths on the host, and has a rule for vmap all the same.
    is_scan = isinstance(node.op.core_op, Scan) and not node.op.core_op.info.as_while
    is_listed = node.op.core_op in context.findings.fallen_back
    if any(batched) and not (core.traceable or is_scan or is_listed):
        context.note_python_loop(node.op)

    def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
        shape = _batch_shape(node, inputs, ndim)
        # One batch axis for the inputs that vary, and none for the others.
        flat = [
            x.expand(shape + x.shape[ndim:]).flatten(0, ndim - 1) if varies else x[(0,) * ndim]
            for x, varies in zip(inputs, batched, strict=True)
        ]
        if not any(batched):
            results = [result[None] for result in core(flat)]
        elif core.traceable and 0 not in shape:
            results = transforms.vectorised_then_checked(core, batched, flat)
        elif is_scan:
            path = transforms.batch_path(tuple(batched), len(flat))
            results = transforms.transformed(_with_same_shapes(core), path)(flat)
        else:
            results = transforms.looped(_with_same_shapes(core), batched, flat)
        return [result.reshape(shape + result.shape[1:]) for result in results]

    return Kernel(run, traceable=core.traceable)


def _batch_shape(node: Node, inputs: Sequence[torch.Tensor], ndim: int) -> tuple[int, ...]:
    shape: tuple[int, ...] = np.broadcast_shapes(*[x.shape[:ndim] for x in inputs])
    for variable, x in zip(node.inputs, inputs, strict=True):
        validation.forbid_runtime_broadcast(variable, x, shape + x.shape[ndim:])
    return shape


def _with_same_shapes(core: ListFunction) -> ListFunction:
    """`core`, which raises unless all its calls give results of the same shapes."""
    first: list[tuple[int, ...]] = []

    def checked(values: Sequence[Value]) -> list[Value]:
        results = core(values)
        shapes = [tuple(result.shape) for result in results]
        first[:] = first or shapes
        if shapes != first:
            raise ValueError(f"The results in a batch have different shapes: {first}, {shapes}.")
        return results

    return checked

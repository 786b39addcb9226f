"""Blockwise: a core Op over leading batch axes."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from pytensor.graph.basic import Constant
from pytensor.tensor.basic import constant
from pytensor.tensor.math import Dot

from torchferry.pytensor import _checks
from torchferry.pytensor._complex_factors import refuse_misdeclared, retyped
from torchferry.pytensor._lowerings import casts, products, validation
from torchferry.pytensor._plan import plan
from torchferry.pytensor._program import Program
from torchferry.pytensor._registry import Context, Kernel, lowers
from torchferry.pytensor._types import Node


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
    core = plan(core_inputs, core_outputs, dataclasses.replace(context, compile=False))

    def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
        shape = _batch_shape(node, inputs, ndim)
        # One batch axis for the inputs that vary, and none for the others.
        flat = [
            x.expand(shape + x.shape[ndim:]).flatten(0, ndim - 1) if varies else x[(0,) * ndim]
            for x, varies in zip(inputs, batched, strict=True)
        ]
        if not any(batched):
            results = [result[None] for result in core(flat)]
        elif 0 in shape:
            results = _empty_batch(core, flat, batched)
        else:
            results = (_vectorised if core.traceable else _looped)(core, flat, batched)
        return [result.reshape(shape + result.shape[1:]) for result in results]

    return Kernel(run, traceable=core.traceable)


def _batch_shape(node: Node, inputs: Sequence[torch.Tensor], ndim: int) -> tuple[int, ...]:
    shape: tuple[int, ...] = np.broadcast_shapes(*[x.shape[:ndim] for x in inputs])
    for variable, x in zip(node.inputs, inputs, strict=True):
        validation.forbid_runtime_broadcast(variable, x, shape + x.shape[ndim:])
    return shape


def _vectorised(
    core: Program, inputs: Sequence[torch.Tensor], batched: Sequence[bool]
) -> list[torch.Tensor]:
    errors: list[Callable[[], Exception]] = []

    def call(*values: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        with _checks.deferred() as checks:
            results = core(values)
        errors.extend(check.error for check in checks)
        return results, [check.holds for check in checks]

    results: list[torch.Tensor]
    results, outcomes = torch.vmap(call, tuple(0 if varies else None for varies in batched))(
        *inputs
    )
    for holds, error in zip(outcomes, errors, strict=True):
        _checks.require(holds, error)
    return results


def _looped(
    core: Program, inputs: Sequence[torch.Tensor], batched: Sequence[bool]
) -> list[torch.Tensor]:
    columns = [
        x if varies else itertools.repeat(x) for x, varies in zip(inputs, batched, strict=True)
    ]
    rows = [core(values) for values in zip(*columns, strict=False)]
    outputs = list(zip(*rows, strict=True))
    for results in outputs:
        if len(shapes := {tuple(result.shape) for result in results}) > 1:
            raise ValueError(f"The results in a batch have different shapes: {sorted(shapes)}.")
    return [torch.stack(results) for results in outputs]


def _empty_batch(
    core: Program, inputs: Sequence[torch.Tensor], batched: Sequence[bool]
) -> list[torch.Tensor]:
    # Only running the core tells its shapes. The made-up values may fail its checks.
    values = [
        x.new_ones(x.shape[1:]) if varies else x for x, varies in zip(inputs, batched, strict=True)
    ]
    with _checks.deferred():
        return [result[None][:0] for result in core(values)]

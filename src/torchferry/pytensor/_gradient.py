"""Gradients where torch's autograd, left alone, would give none or a wrong one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from pytensor.gradient import NullTypeGradError, grad
from pytensor.graph.basic import Constant
from pytensor.graph.utils import MethodNotDefined
from pytensor.tensor.random.type import RandomType

from torchferry.pytensor import _tensors
from torchferry.pytensor._registry import Context
from torchferry.pytensor._types import Node, StepFunction, Value, Var

Run = StepFunction
Build = Callable[[Sequence[Any], Sequence[Any], Context], Callable[[Sequence[Any]], list[Any]]]


class SymbolicGradient:
    """Runs a node unseen by autograd, and differentiates it by the Op's PyTensor gradient.

    `build` turns the inputs and outputs of a graph into a function.
    """

    def __init__(self, node: Node, run: Run, context: Context, build: Build) -> None:
        self.context = context
        self.node = node
        self.run = run
        self.smooth_outputs = [i for i, out in enumerate(node.outputs) if _is_float(out)]
        self.pullback = functools.cache(functools.partial(self._make_pullback, build))
        self._drops_gradient = any(map(_cannot_carry_gradient, node.outputs))

    def __call__(self, *values: Value) -> Sequence[Value]:
        if not _tensors.is_recorded(values):
            return self.run(*values)
        if self._drops_gradient and any(map(_tensors.carries_gradient, values)):
            raise self._no_gradient("its result is not a real, dense tensor")
        results: Sequence[Any] = _Apply.apply(self, *values)  # type: ignore[no-untyped-call]
        return results

    def _make_pullback(self, build: Build, wanted: tuple[int, ...]) -> Value:
        inputs = [variable.type() for variable in self.node.inputs]
        # Some gradients are defined only for a constant axis or order.
        arguments = [
            old if isinstance(old, Constant) else new
            for old, new in zip(self.node.inputs, inputs, strict=True)
        ]
        outputs = self.node.clone_with_new_inputs(arguments).outputs
        cotangents = {outputs[i]: outputs[i].type() for i in self.smooth_outputs}
        if not all(_is_float(inputs[i]) for i in wanted):
            raise self._no_gradient("PyTensor has no complex gradients")
        try:
            gradients: Any = grad(
                None,
                [inputs[i] for i in wanted],
                known_grads=cotangents,
                disconnected_inputs="ignore",
            )
        except (NotImplementedError, MethodNotDefined, NullTypeGradError) as error:
            raise self._no_gradient("PyTensor has no gradient for it") from error
        return build([*inputs, *cotangents.values()], gradients, self.context)

    def _no_gradient(self, reason: str) -> NotImplementedError:
        return NotImplementedError(
            f"torchferry.pytensor: a gradient must flow through {self.node.op}, but {reason}. "
            "Give the Op a gradient or a lowering (register_lowering), or detach the inputs."
        )


def _is_float(variable: Var) -> bool:
    return _tensors.is_dense(variable) and variable.type.dtype.startswith("float")


def _cannot_carry_gradient(variable: Var) -> bool:
    if _tensors.is_dense(variable):
        return bool(variable.type.dtype.startswith("complex"))
    return not isinstance(variable.type, RandomType)


class _Apply(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(rule: SymbolicGradient, *values: Value) -> tuple[Any, ...]:
        return tuple(rule.run(*values))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.rule, *values = inputs
        ctx.others = {i: v for i, v in enumerate(values) if not isinstance(v, torch.Tensor)}
        ctx.save_for_backward(*[None if i in ctx.others else v for i, v in enumerate(values)])

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        values = [ctx.others.get(i, tensor) for i, tensor in enumerate(ctx.saved_tensors)]
        for i, variable in enumerate(ctx.rule.node.inputs):
            if i in ctx.others and _tensors.is_dense(variable):
                dtype = _tensors.dtype_of(variable)
                values[i] = _tensors.as_tensor(values[i], dtype, ctx.rule.context.device)
        wanted = tuple(i for i, needed in enumerate(ctx.needs_input_grad[1:]) if needed)
        seeds = [cotangents[i] for i in ctx.rule.smooth_outputs]
        gradients = dict(zip(wanted, ctx.rule.pullback(wanted)(values + seeds), strict=True))
        return None, *map(gradients.get, range(len(values)))


def ignoring_unused(run: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Make an elementwise function give a zero gradient wherever it receives one.

    A switch sends zeros to the branch that it did not take. If that branch is infinite or NaN,
    as a log-density is outside its support, autograd's product is NaN. PyTensor rewrites its own
    gradients to avoid that, and this does the same for torch's.
    """

    def guarded(*inputs: torch.Tensor) -> torch.Tensor:
        if not torch.is_grad_enabled() or not any(x.requires_grad for x in inputs):
            return run(*inputs)
        # Views of the full shape, whose hooks see this use alone and see it before any sum.
        shape = torch.broadcast_shapes(*[x.shape for x in inputs])
        inputs = tuple(x.expand(shape) if x.requires_grad else x for x in inputs)
        output = run(*inputs)
        unused: list[torch.Tensor] = []

        def note(cotangent: torch.Tensor | None) -> None:
            unused[:] = [] if cotangent is None else [cotangent == 0]

        def mend(gradient: torch.Tensor | None) -> torch.Tensor | None:
            if gradient is None or not unused:
                return None
            return torch.where(unused[0] & gradient.isnan(), 0, gradient)

        if output.requires_grad:
            output.register_hook(note)
            for x in inputs:
                if x.requires_grad:
                    x.register_hook(mend)
        return output

    return guarded

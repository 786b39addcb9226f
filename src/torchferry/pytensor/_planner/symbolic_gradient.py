"""Gradients where torch's autograd, left alone, would give none or a wrong one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from pytensor.gradient import DisconnectedType, grad
from pytensor.graph.basic import Constant
from pytensor.graph.replace import clone_replace
from pytensor.tensor.basic import zeros_like
from pytensor.tensor.random.type import RandomType
from torch.autograd import forward_ad

from torchferry._compat import linked
from torchferry.pytensor._core import forms
from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.types import ListFunction, Node, StepFunction, Value, Var
from torchferry.pytensor._graph.own_gradients import NO_GRADIENT
from torchferry.pytensor._program import autograd_node, transforms
from torchferry.pytensor._program.transforms import Pullback

Build = Callable[[Sequence[Var], Sequence[Var], Context], ListFunction]


class _Derivative(NamedTuple):
    """A linear map of a node. `run` takes the node's inputs, and then the vectors to map."""

    run: ListFunction
    # The inputs or outputs of the node that its results belong to. The others are disconnected.
    positions: list[int]


class SymbolicGradient:
    """Runs a node unseen by autograd, and differentiates it by the Op's PyTensor gradient.

    `build` turns the inputs and outputs of a graph into a function. If `run` works `on_host`, vmap
    calls it for each slice.
    """

    def __init__(
        self, node: Node, run: StepFunction, context: Context, build: Build, *, on_host: bool
    ) -> None:
        self.node = node
        self.run = run
        self.pullback = functools.cache(self._make_pullback)
        self._pushforward = functools.cache(self._make_pushforward)
        self._context = context
        self._build = build
        self._function = _ApplyPerSlice if on_host else _Apply
        self._smooth_outputs = tuple(i for i, out in enumerate(node.outputs) if _is_float(out))
        self._drops_gradient = any(map(_cannot_carry_gradient, node.outputs))

    def __call__(self, *values: Value) -> Sequence[Value]:
        if not forms.is_recorded(values):
            return self.run(*values)
        if self._drops_gradient and any(map(forms.carries_gradient, values)):
            raise self._no_gradient("its result is not a real, dense tensor")
        results: Sequence[Value] = self._function.apply(self, *values)  # type: ignore[no-untyped-call]
        return results

    def as_tensors(self, values: Sequence[Value]) -> list[Value]:
        """The node's inputs as a program takes them. The step gets some of them on the host."""
        return [
            forms.as_tensor(value, forms.dtype_of(variable), self._context.device)
            if forms.is_dense(variable) and value is not None
            else value
            for value, variable in zip(values, self.node.inputs, strict=True)
        ]

    def push_forward(
        self, values: Sequence[Value], tangents: dict[int, torch.Tensor], outputs: Sequence[Value]
    ) -> list[torch.Tensor | None]:
        """The tangent of each output, given those of some inputs."""
        derivative = self._pushforward(tuple(tangents))
        if derivative is None:
            found = {
                i: self._from_rows(values, tangents, i, outputs[i]) for i in self._smooth_outputs
            }
        else:
            results = derivative.run([*values, *tangents.values()])
            found = dict(zip(derivative.positions, results, strict=True))
        found |= {i: torch.zeros_like(outputs[i]) for i in self._smooth_outputs if i not in found}
        return [
            forms.cast(found[i], output.dtype) if i in found else None
            for i, output in enumerate(outputs)
        ]

    def _from_rows(
        self,
        values: Sequence[Value],
        tangents: dict[int, torch.Tensor],
        i: int,
        output: torch.Tensor,
    ) -> torch.Tensor:
        """The tangent of output `i`, with one pullback for each of its elements."""
        pullback = self.pullback(Pullback(tuple(tangents), (i,)))
        tangent = torch.zeros(output.shape, dtype=output.dtype, device=output.device)
        basis = torch.eye(tangent.numel(), dtype=output.dtype, device=output.device)
        seeds = basis.reshape(len(basis), *output.shape)
        rows = transforms.looped(pullback.run, [False] * len(values) + [True], [*values, seeds])
        for position, jacobian in zip(pullback.positions, rows, strict=True):
            products = (jacobian * tangents[position]).reshape(*output.shape, -1)
            tangent = tangent + products.sum(-1)
        return tangent

    def _symbolic_pullback(
        self, pullback: Pullback
    ) -> tuple[list[Var], Node, list[Var], dict[int, Var]]:
        """Fresh inputs, the node on them, its cotangents, and the connected gradients."""
        arguments = fresh_inputs(self.node)
        inputs = [v.type() if isinstance(v, Constant) else v for v in arguments]
        node = self.node.clone_with_new_inputs(arguments)
        seeded = [node.outputs[i] for i in pullback.seeded]
        cotangents = [output.type() for output in seeded]
        if not all(_is_float(inputs[i]) for i in pullback.wanted):
            raise self._no_gradient("PyTensor has no complex gradients")
        try:
            gradients = _connected_gradients(
                dict(zip(seeded, cotangents, strict=True)), {i: inputs[i] for i in pullback.wanted}
            )
        except NO_GRADIENT as error:
            raise self._no_gradient("PyTensor has no gradient for it") from error
        return inputs, node, cotangents, gradients

    def _make_pullback(self, pullback: Pullback) -> _Derivative:
        inputs, _, cotangents, gradients = self._symbolic_pullback(pullback)
        run = self._build(inputs + cotangents, list(gradients.values()), self._context)
        return _Derivative(run, list(gradients))

    def _make_pushforward(self, given: tuple[int, ...]) -> _Derivative | None:
        """The transpose of the pullback, or None if that has no gradient of its own."""
        pullback = Pullback(given, self._smooth_outputs)
        inputs, node, cotangents, gradients = self._symbolic_pullback(pullback)
        tangents = {i: inputs[i].type() for i in given}
        seeds: dict[Var, Var] = {}
        for i, gradient in gradients.items():
            # Two inputs may have one and the same gradient.
            seeds[gradient] = seeds[gradient] + tangents[i] if gradient in seeds else tangents[i]
        try:
            images = _connected_gradients(
                seeds, dict(zip(pullback.seeded, cotangents, strict=True))
            )
        except NO_GRADIENT:
            return None
        zeros = [zeros_like(node.outputs[i]) for i in pullback.seeded]
        results = clone_replace(list(images.values()), list(zip(cotangents, zeros, strict=True)))
        run = self._build([*inputs, *tangents.values()], results, self._context)
        return _Derivative(run, list(images))

    def _no_gradient(self, reason: str) -> NotImplementedError:
        return NotImplementedError(
            f"torchferry.pytensor: a gradient must flow through {self.node.op}, but {reason}. "
            "Give the Op a gradient or a lowering (register_lowering), or detach the inputs."
        )


def fresh_inputs(node: Node) -> list[Var]:
    """New variables for the inputs of `node`. Constants stay, since some gradients need them."""
    return [v if isinstance(v, Constant) else v.type() for v in node.inputs]


def _connected_gradients(seeds: dict[Var, Var], wanted: dict[int, Var]) -> dict[int, Var]:
    if not seeds:
        return {}
    gradients: Any = grad(
        None,
        list(wanted.values()),
        known_grads=seeds,
        disconnected_inputs="ignore",
        return_disconnected="disconnected",
    )
    pairs = zip(wanted, gradients, strict=True)
    return {i: gradient for i, gradient in pairs if not isinstance(gradient.type, DisconnectedType)}


def _is_float(variable: Var) -> bool:
    return forms.is_dense(variable) and variable.type.dtype.startswith("float")


def _cannot_carry_gradient(variable: Var) -> bool:
    if forms.is_dense(variable):
        return bool(variable.type.dtype.startswith("complex"))
    return not isinstance(variable.type, RandomType)


class _Apply(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(rule: SymbolicGradient, *values: Value) -> tuple[Value, ...]:
        # Copies, since a result may be an input or a constant, which autograd must not mark.
        results = rule.run(*values)
        return tuple(r.clone() if isinstance(r, torch.Tensor) else r for r in results)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Value, ...], output: tuple[Value, ...]) -> None:
        ctx.rule, *values = inputs
        # A generated vmap rule needs the same tensors saved for both modes.
        ctx.save_for_forward(*autograd_node.save_values(ctx, [*values, *map(_shape_only, output)]))

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        rule: SymbolicGradient = ctx.rule
        values = rule.as_tensors(autograd_node.saved_values(ctx)[: len(rule.node.inputs)])
        request = autograd_node.requested_pullback(ctx, cotangents)
        gradients = {}
        if request.seeded:
            pullback = rule.pullback(request)
            results = pullback.run(values + [cotangents[i] for i in request.seeded])
            gradients = dict(zip(pullback.positions, results, strict=True))
        return None, *map(gradients.get, range(len(values)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        rule: SymbolicGradient = ctx.rule
        saved = autograd_node.saved_values(ctx)
        given = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
        values, outputs = rule.as_tensors(saved[: len(tangents)]), saved[len(tangents) :]
        if linked.active_transforms().count("Jvp") < 2:
            return tuple(rule.push_forward(values, given, outputs))
        # The outer jvp must follow this computation, and the one that called it must not.
        with linked.forward_grad_enabled():
            primals = [
                forward_ad.unpack_dual(value).primal if i in given else value
                for i, value in enumerate(values)
            ]
            return tuple(rule.push_forward(primals, given, outputs))


def _shape_only(value: Value) -> torch.Tensor | None:
    """A tensor with the shape, dtype and device of `value`, and one element of memory."""
    if not isinstance(value, torch.Tensor):
        return None
    return torch.zeros((), dtype=value.dtype, device=value.device).expand(value.shape)


class _ApplyPerSlice(_Apply):
    generate_vmap_rule = False

    @staticmethod
    def vmap(
        info: object, axes: Sequence[int | None], rule: SymbolicGradient, *values: Value
    ) -> tuple[tuple[Value, ...], tuple[int | None, ...]]:
        if not all(map(forms.is_dense, rule.node.outputs)):
            raise RuntimeError(
                f"torchferry.pytensor: vmap cannot batch {rule.node.op}, which has a result that "
                "is not a tensor. Use pytensor.graph.vectorize_graph, or call in a loop."
            )
        mapped, moved = transforms.batch_first(values, axes[1:])
        results = transforms.looped(lambda row: list(rule(*row)), mapped, moved)
        return tuple(results), transforms.batch_axes(results)

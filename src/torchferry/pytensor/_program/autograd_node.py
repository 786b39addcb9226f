"""Calls that autograd and vmap see as one node, so that compiled code can run inside.

The backward pass and the batched form of such a call are calls of the same kind, under a longer
path of transforms. So any nesting of them is compiled too.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from torchferry._compat import linked, modes, wrappers
from torchferry.pytensor._core import forms
from torchferry.pytensor._core.types import Value
from torchferry.pytensor._program import transforms
from torchferry.pytensor._program.transforms import Batch, Path, Pullback


class Transformable(Protocol):
    """A function, together with its pullbacks and batched forms."""

    def call(self, path: Path, values: Sequence[Value]) -> list[Value]:
        """The results, in any context."""

    def run(self, path: Path, values: Sequence[Value]) -> list[Value]:
        """The results, where nothing records the call."""


def is_possible() -> bool:
    """Whether the running transforms accept a call as one node."""
    if wrappers.forward_ad_level() >= 0:
        return False
    return not modes.has_transforms() or {"Grad", "Vmap"}.issuperset(linked.active_transforms())


def call(function: Transformable, path: Path, values: Sequence[Value]) -> list[Value]:
    """Run `function`, and let autograd and vmap follow it."""
    kind = _UnderTransforms if modes.has_transforms() else _UnderAutograd
    return list(kind.apply((function, path), *values))  # type: ignore[no-untyped-call]


def save_values(ctx: Any, values: Sequence[Value]) -> list[torch.Tensor | None]:
    """Keep `values` for the backward pass of an autograd.Function. Returns the tensors."""
    ctx.others = {i: v for i, v in enumerate(values) if not isinstance(v, torch.Tensor)}
    tensors = [None if i in ctx.others else v for i, v in enumerate(values)]
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)
    return tensors


def saved_values(ctx: Any) -> list[Value]:
    """What `save_values` kept."""
    return [ctx.others.get(i, tensor) for i, tensor in enumerate(ctx.saved_tensors)]


def requested_pullback(ctx: Any, cotangents: Sequence[torch.Tensor | None]) -> Pullback:
    """What a backward pass asks of an autograd.Function whose first argument is no tensor."""
    return Pullback(
        tuple([i for i, needed in enumerate(ctx.needs_input_grad[1:]) if needed]),
        tuple([i for i, cotangent in enumerate(cotangents) if cotangent is not None]),
    )


def _forward(function: Transformable, path: Path, values: Sequence[Value]) -> tuple[Value, ...]:
    # New objects, since autograd marks its results, and one may be a constant of the function.
    return tuple([forms.detached(result) for result in function.run(path, values)])


def _backward(
    ctx: Any, values: list[Value], cotangents: Sequence[torch.Tensor | None]
) -> tuple[torch.Tensor | None, ...]:
    function, path = ctx.target
    pullback = requested_pullback(ctx, cotangents)
    gradients = {}
    if pullback.seeded:
        # A cotangent may be expanded, or a zero tensor with no memory. Its copy is neither.
        seeds = [forms.copy_of(seed) for seed in cotangents if seed is not None]
        results = function.call((*path, pullback), values + seeds)
        gradients = dict(zip(pullback.wanted, results, strict=True))
    return None, *map(gradients.get, range(len(values)))


class _UnderAutograd(torch.autograd.Function):
    """A Function with no setup_context, which torch applies several times faster."""

    @staticmethod
    def forward(ctx: Any, target: tuple[Transformable, Path], *values: Value) -> tuple[Value, ...]:
        ctx.target = function, path = target
        save_values(ctx, values)
        return _forward(function, path, values)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return _backward(ctx, saved_values(ctx), cotangents)


class _UnderTransforms(torch.autograd.Function):
    @staticmethod
    def forward(target: tuple[Transformable, Path], *values: Value) -> tuple[Value, ...]:
        return _forward(*target, values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Value, ...], output: object) -> None:
        ctx.target, *values = inputs
        save_values(ctx, values)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        # The transform may have returned, and compiled code cannot read its wrappers. A view can.
        values = [v.view_as(v) if isinstance(v, torch.Tensor) else v for v in saved_values(ctx)]
        return _backward(ctx, values, cotangents)

    @staticmethod
    def vmap(
        info: object, axes: Sequence[int | None], target: tuple[Transformable, Path], *values: Value
    ) -> tuple[tuple[Value, ...], tuple[int | None, ...]]:
        function, path = target
        mapped, moved = transforms.batch_first(values, axes[1:])
        results = function.call((*path, Batch(mapped)), moved)
        return tuple(results), transforms.batch_axes(results)

"""Calls the rules that are written with tensors, and holds their results to the right form."""

import contextvars
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchferry import _tree
from torchferry._compat import levels, modes, wrappers
from torchferry._errors import a_type
from torchferry._op.autodiff.points import Point, Vectors, conform, is_differentiable, with_zeros
from torchferry._op.calls import rules
from torchferry._op.calls.call import Call, Mode
from torchferry._op.calls.definition import Definition

# The op whose rule is running, wherever a graph could be recording it.
running: contextvars.ContextVar[Definition | None] = contextvars.ContextVar("rule", default=None)

_LEAVE_AUTOGRAD = {"detach", "numpy", "__array__", "item", "tolist", "__float__", "__complex__"}


def apply_vjp(
    point: Point, wanted: Iterable[int], grads: Vectors
) -> tuple[Vectors, list[torch.Tensor]]:
    """The gradients of those `wanted` inputs for which the torch rule gives one.

    With them come the tensors that the rule took out of autograd.
    """
    call, inputs, outputs, _ = point
    watch = _Watch() if may_be_differentiated() else None
    returned = _run(point, "vjp", call.result(with_zeros(grads, outputs)), watch)
    found = rules.gradients_in(call, len(inputs), returned)
    results = {i: as_gradient(call, i, found[i], inputs[i]) for i in wanted if found[i] is not None}
    return results, watch.detached if watch else []


def as_gradient(call: Call, index: int, grad: object, like: torch.Tensor) -> torch.Tensor:
    """The gradient of the input `like`, from what a torch rule returned for it."""
    if (
        type(grad) is torch.Tensor
        and grad.is_cpu
        and like.is_cpu
        and grad.dtype is like.dtype
        and grad.shape == like.shape
    ):
        return grad
    return conform(_checked(call, "vjp", index, grad, like), like)


def apply_jvp(
    point: Point, ignored: set[int], tangents: Vectors
) -> tuple[Vectors, list[torch.Tensor]]:
    """As `apply_vjp`, for the tangents of those outputs for which the torch rule gives one.

    A jvp rule cannot answer None for an input. Where it reads other tangents but not that
    input's, the input is added to `ignored`, rather than taken to have derivative zero.
    """
    call, inputs, outputs, _ = point
    filled = with_zeros(tangents, inputs)
    watch = _Watch(notes_reads=len(inputs) > 1)
    returned = _run(point, "jvp", call.arguments(filled), watch)
    watch.note(returned)
    unread = {index for index, tangent in enumerate(filled) if id(tangent) not in watch.read}
    if len(unread) < len(inputs):
        ignored |= unread & tangents.keys()
    results = {}
    for index, tangent in enumerate(rules.tangents_in(call, len(outputs), returned)):
        like = outputs[index]
        if tangent is not None and is_differentiable(like):
            tangent = _checked(call, "jvp", index, tangent, like)
            results[index] = conform(tangent.expand(like.shape), like)
    return results, watch.detached


def may_be_differentiated() -> bool:
    """Whether anything could record the torch calls of a rule that runs now."""
    return torch.is_grad_enabled() or wrappers.forward_ad_level() >= 0 or modes.is_intercepted()


def _run(point: Point, mode: Mode, vectors: object, watch: "_Watch | None") -> object:
    call, inputs, outputs, _ = point
    arguments = call.arguments(inputs), call.result(outputs), vectors
    if watch is None:
        return rules.bind(call, mode)(*arguments)
    token = running.set(call.definition)
    try:
        with watch:
            return rules.bind(call, mode)(*arguments)
    finally:
        running.reset(token)


def _checked(
    call: Call, mode: Mode, index: int, vector: object, like: torch.Tensor
) -> torch.Tensor:
    if not isinstance(vector, torch.Tensor):
        raise TypeError(
            f"{call.definition.name}: the {mode} rule returned {a_type(vector)} for "
            f"{rules.place(mode, index)}. Return tensors, or register the rule with numpy=True."
        )
    rules.check_shape(call, mode, index, vector.shape, like.shape)
    return vector


def _depth() -> int:
    return levels.innermost_transform().level() if modes.has_transforms() else 0


class _Watch(TorchFunctionMode):
    """Sees which tensors a rule takes out of autograd and, if asked, which ones it reads."""

    def __init__(self, notes_reads: bool = False) -> None:
        super().__init__()
        self.detached: list[torch.Tensor] = []
        self.read: set[int] = set()
        self._notes_reads = notes_reads
        self._depth = _depth()

    def note(self, values: object) -> None:
        if self._notes_reads:
            self.read.update(map(id, _tree.flatten(values).leaves))

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        self.note((args, kwargs))
        if getattr(func, "__name__", "") in _LEAVE_AUTOGRAD and args:
            x = args[0]
            has_tangents = self._depth or wrappers.forward_ad_level() >= 0
            # A transform that the rule has started itself is the rule's own business.
            if _depth() == self._depth and is_differentiable(x):
                self.detached += [x] if has_tangents or x.requires_grad else []
        return func(*args, **(kwargs or {}))

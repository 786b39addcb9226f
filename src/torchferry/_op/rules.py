"""Calls the rules that the user registered, and holds their results to the right form."""

import contextvars
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from torchferry import _tree
from torchferry._compat import levels, modes, wrappers
from torchferry._errors import Refusal, a_type
from torchferry._op import structure
from torchferry._op.call import Call, Mode, parameters
from torchferry._op.definition import Definition
from torchferry._op.signature import Shape

# Tensors by the index of the input or output that they belong to.
Vectors = dict[int, torch.Tensor]

# The op whose rule is running, wherever a graph could be recording it.
running: contextvars.ContextVar[Definition | None] = contextvars.ContextVar("rule", default=None)

_LEAVE_AUTOGRAD = {"detach", "numpy", "__array__", "item", "tolist", "__float__", "__complex__"}


class Point(NamedTuple):
    """Where a derivative is taken."""

    call: Call
    inputs: Sequence[torch.Tensor]
    outputs: Sequence[torch.Tensor]


def is_differentiable(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def apply_vjp(
    point: Point, wanted: Iterable[int], grads: Vectors
) -> tuple[Vectors, list[torch.Tensor]]:
    """The gradients of those `wanted` inputs for which the torch rule gives one.

    With them come the tensors that the rule took out of autograd.
    """
    call, inputs, outputs = point
    watch = _Watch() if may_be_differentiated() else None
    returned = _run(point, "vjp", call.result(with_zeros(grads, outputs)), watch)
    found = gradients_in(call, len(inputs), returned)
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
    call, inputs, outputs = point
    filled = with_zeros(tangents, inputs)
    watch = _Watch(notes_reads=len(inputs) > 1)
    returned = _run(point, "jvp", call.arguments(filled), watch)
    watch.note(returned)
    unread = {index for index, tangent in enumerate(filled) if id(tangent) not in watch.read}
    if len(unread) < len(inputs):
        ignored |= unread & tangents.keys()
    results = {}
    for index, tangent in enumerate(tangents_in(call, len(outputs), returned)):
        like = outputs[index]
        if tangent is not None and is_differentiable(like):
            tangent = _checked(call, "jvp", index, tangent, like)
            results[index] = conform(tangent.expand(like.shape), like)
    return results, watch.detached


def conform(vector: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`vector` summed to the shape of `like`, with its dtype and on its device."""
    if vector.shape != like.shape:
        vector = vector.sum_to_size(like.shape)
    if vector.device != like.device:  # before the cast, since a device may lack float64
        vector = vector.to(like.device)
    if vector.dtype != like.dtype:
        vector = (vector if like.is_complex() else vector.real).to(like.dtype)
    return vector


def with_zeros(vectors: Vectors, likes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [vectors[i] if i in vectors else torch.zeros_like(x) for i, x in enumerate(likes)]


def bind(call: Call, mode: Mode) -> Callable[..., object]:
    """A rule of the op, with the static arguments of `call`."""
    definition = call.definition
    rule = definition.vjp if mode == "vjp" else definition.jvp
    assert rule
    if mode not in definition.rule_defaults:
        definition.rule_defaults[mode] = _shared_defaults(definition.function, rule)
    bound, defaults = call.bind(rule), definition.rule_defaults[mode]
    if not defaults:
        return bound
    given = getattr(bound, "keywords", {})
    return functools.partial(bound, **{k: v for k, v in defaults.items() if k not in given})


def gradients_in(call: Call, count: int, returned: object) -> Sequence[object]:
    """What a vjp rule returned for each of the `count` inputs."""
    if len(call.args) == 2 and not _is_single(returned):
        returned = (returned,)
    if call.definition.signature and type(returned) is tuple and len(returned) == count:
        return returned
    return _pick(call, "vjp", call.args, returned, call.objects)


def tangents_in(call: Call, count: int, returned: Any) -> Sequence[Any]:
    """What a jvp rule returned for each of the `count` outputs."""
    layout, objects = call.result_layout(count)
    if layout == structure.TENSOR and _is_single(returned):
        returned = returned[0]
    return _pick(call, "jvp", layout, returned, objects)


def check_shape(call: Call, mode: Mode, index: int, shape: Shape, like: Shape) -> None:
    """A gradient may be summed to the shape `like`, and a tangent may be broadcast to it."""
    small, large = (like, shape) if mode == "vjp" else (shape, like)
    if small != large and (
        len(small) > len(large)
        or any(a != b and a != 1 for a, b in zip(reversed(small), reversed(large), strict=False))
    ):
        raise ValueError(
            f"{call.definition.name}: the {mode} rule returned shape {tuple(shape)} for "
            f"{_place(mode, index)}, which has shape {tuple(like)}."
        )


def missing_derivative(call: Call, index: int, mode: Mode | None = None) -> NotImplementedError:
    """The error for an input that no rule covers. `mode` is the rule at fault, if that is known."""
    definition = call.definition
    name = definition.name
    if call.rule:
        return NotImplementedError(
            f"{name} has no derivative beyond the first, since its {call.rule.mode} rule is "
            "written in NumPy. Pass finite_differences=True to numpy_op, or write the rule with "
            "tensors."
        )
    if definition.vjp and mode != "jvp":
        cause = "its vjp rule gives None for it. Return a gradient from the rule in register_vjp"
    elif definition.jvp:
        cause = (
            "its jvp rule gives None, or does not use that input's tangent. Use the tangent in "
            "register_jvp (0 * tangent, if the derivative is zero), add a rule with register_vjp"
        )
    else:
        cause = f"it has no rule. Add one with @{name}.register_vjp or @{name}.register_jvp"
    return NotImplementedError(
        f"{name} has no derivative for input {index}: {cause}, pass finite_differences=True to "
        "numpy_op, or detach that input."
    )


def may_be_differentiated() -> bool:
    """Whether anything could record the torch calls of a rule that runs now."""
    return torch.is_grad_enabled() or wrappers.forward_ad_level() >= 0 or modes.is_intercepted()


def _run(point: Point, mode: Mode, vectors: object, watch: "_Watch | None") -> object:
    call, inputs, outputs = point
    arguments = call.arguments(inputs), call.result(outputs), vectors
    if watch is None:
        return bind(call, mode)(*arguments)
    token = running.set(call.definition)
    try:
        with watch:
            return bind(call, mode)(*arguments)
    finally:
        running.reset(token)


def _shared_defaults(
    function: Callable[..., object], rule: Callable[..., object]
) -> dict[str, object]:
    """The function's defaults for the keywords that the rule names, so that the two agree."""
    if not hasattr(rule, "__code__"):
        return {}
    theirs = parameters(function)
    names = [name for name in parameters(rule) if name != "self"][3:]
    defaults = {name: theirs[name].default for name in names if name in theirs}
    return {k: v for k, v in defaults.items() if v is not inspect.Parameter.empty}


def _is_single(returned: Any) -> bool:
    return type(returned) in (tuple, list) and len(returned) == 1


def _place(mode: Mode, index: int) -> str:
    return f"input {index}" if mode == "vjp" else f"output {index}"


def _pick(
    call: Call, mode: Mode, layout: structure.Layout, returned: object, objects: Sequence[object]
) -> list[Any]:
    try:
        return structure.pick(layout, returned, objects)
    except Refusal as refusal:
        raise refusal.error(call.definition.name, f"the {mode} rule's result") from None


def _checked(
    call: Call, mode: Mode, index: int, vector: object, like: torch.Tensor
) -> torch.Tensor:
    if not isinstance(vector, torch.Tensor):
        raise TypeError(
            f"{call.definition.name}: the {mode} rule returned {a_type(vector)} for "
            f"{_place(mode, index)}. Return tensors, or register the rule with numpy=True."
        )
    check_shape(call, mode, index, vector.shape, like.shape)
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

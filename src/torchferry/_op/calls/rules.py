"""What torch rules and NumPy rules share: their static arguments, and the form of their results."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torchferry._errors import Refusal
from torchferry._op.calls import structure
from torchferry._op.calls.call import Call, Mode, parameters
from torchferry._op.calls.signature import Shape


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
            f"{place(mode, index)}, which has shape {tuple(like)}."
        )


def missing_derivative(call: Call, index: int, mode: Mode | None = None) -> NotImplementedError:
    """The error for an input that no rule covers. `mode` is the rule at fault, if that is known."""
    error = NotImplementedError(_why_missing(call, index, mode))
    vars(error)["is_missing_derivative"] = True
    return error


def is_missing_derivative(error: Exception) -> bool:
    return "is_missing_derivative" in vars(error)


def _why_missing(call: Call, index: int, mode: Mode | None) -> str:
    definition = call.definition
    name = definition.name
    if call.rule:
        return (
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
    return (
        f"{name} has no derivative for input {index}: {cause}, pass finite_differences=True to "
        "numpy_op, or detach that input."
    )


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


def place(mode: Mode, index: int) -> str:
    return f"input {index}" if mode == "vjp" else f"output {index}"


def _pick(
    call: Call, mode: Mode, layout: structure.Layout, returned: object, objects: Sequence[object]
) -> list[Any]:
    try:
        return structure.pick(layout, returned, objects)
    except Refusal as refusal:
        raise refusal.error(call.definition.name, f"the {mode} rule's result") from None

"""Calls the rules that the user registered, and holds their results to the right form."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from torchferry import _tree
from torchferry._errors import Refusal, type_name
from torchferry._op import layout
from torchferry._op.call import Call, parameters
from torchferry._op.definition import Definition
from torchferry._op.rows import Vectors

_running = threading.local()


class Point(NamedTuple):
    """Where a derivative is taken."""

    call: Call
    inputs: Sequence[torch.Tensor]
    outputs: Sequence[torch.Tensor]


def is_differentiable(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def running_rule_of() -> Definition | None:
    """The op whose rule this thread is running."""
    return getattr(_running, "definition", None)


def apply_vjp(point: Point, wanted: Iterable[int], grads: Vectors) -> Vectors:
    """The gradients of those `wanted` inputs for which the rule gives one."""
    call, inputs, outputs = point
    assert call.definition.vjp
    returned = _run(point, call.definition.vjp, call.result(_with_zeros(grads, outputs)))
    if len(call.args) == 2 and not (type(returned) in (tuple, list) and len(returned) == 1):
        returned = (returned,)
    if call.definition.signature and type(returned) is tuple and len(returned) == len(inputs):
        found: Sequence[Any] = returned
    else:
        found = _pick(call, "vjp", call.args, returned, call.objects)
    results = {}
    for index in wanted:
        grad, like = found[index], inputs[index]
        if grad is not None:
            _check(call, "vjp", f"input {index}", grad, like, reducing=True)
            results[index] = conform(grad, like)
    return results


def apply_jvp(point: Point, ignored: set[int], tangents: Vectors) -> Vectors:
    """The tangents of those outputs for which the rule gives one.

    A jvp rule cannot answer None for an input. Where it reads other tangents but not that
    input's, the input is added to `ignored`, rather than taken to have derivative zero.
    """
    call, inputs, outputs = point
    assert call.definition.jvp
    filled = _with_zeros(tangents, inputs)
    if len(inputs) == 1:
        returned = _run(point, call.definition.jvp, call.arguments(filled))
    else:
        with _Reads() as reads:
            returned = _run(point, call.definition.jvp, call.arguments(filled))
        reads.note(returned)
        unread = {index for index, tangent in enumerate(filled) if id(tangent) not in reads.ids}
        if len(unread) < len(inputs):
            ignored |= unread & tangents.keys()
    description, objects = call.result_layout(len(outputs))
    if description == layout.TENSOR and type(returned) in (tuple, list) and len(returned) == 1:
        returned = returned[0]
    results = {}
    for index, tangent in enumerate(_pick(call, "jvp", description, returned, objects)):
        like = outputs[index]
        if tangent is not None and is_differentiable(like):
            _check(call, "jvp", f"output {index}", tangent, like, reducing=False)
            results[index] = conform(tangent.expand(like.shape), like)
    return results


def conform(vector: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`vector` summed to the shape of `like`, with its dtype and on its device."""
    if vector.shape != like.shape:
        vector = vector.sum_to_size(like.shape)
    if vector.dtype != like.dtype:
        vector = (vector if like.is_complex() else vector.real).to(like.dtype)
    return vector if vector.device == like.device else vector.to(like.device)


def _with_zeros(vectors: Vectors, likes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [vectors[i] if i in vectors else torch.zeros_like(x) for i, x in enumerate(likes)]


def _run(point: Point, rule: Callable[..., Any], vectors: Any) -> Any:
    call, inputs, outputs = point
    bound = call.bind(rule)
    defaults = _shared_defaults(call.definition.function, rule)
    if defaults:
        given = getattr(bound, "keywords", {})
        bound = functools.partial(bound, **{k: v for k, v in defaults.items() if k not in given})
    outer, _running.definition = running_rule_of(), call.definition
    try:
        return bound(call.arguments(inputs), call.result(outputs), vectors)
    finally:
        _running.definition = outer


def _shared_defaults(function: Callable[..., Any], rule: Callable[..., Any]) -> dict[str, Any]:
    """The function's defaults for the keywords that the rule names, so that the two agree."""
    code = getattr(rule, "__code__", None)
    if code is None or code.co_argcount + code.co_kwonlyargcount == 3:
        return {}
    theirs = parameters(function)
    names = [name for name in parameters(rule) if name != "self"][3:]
    defaults = {name: theirs[name].default for name in names if name in theirs}
    return {k: v for k, v in defaults.items() if v is not inspect.Parameter.empty}


def _pick(call: Call, rule: str, description: Any, returned: Any, objects: Any) -> list[Any]:
    try:
        return layout.pick(description, returned, objects)
    except Refusal as refusal:
        raise refusal.error(call.definition.name, f"the {rule} rule's result") from None


def _check(
    call: Call, rule: str, place: str, vector: Any, like: torch.Tensor, reducing: bool
) -> None:
    if not isinstance(vector, torch.Tensor):
        raise TypeError(
            f"{call.definition.name}: the {rule} rule returned a {type_name(vector)} for {place}. "
            "Rules are written with tensors; wrap NumPy code in another numpy_op."
        )
    small, large = (like.shape, vector.shape) if reducing else (vector.shape, like.shape)
    if small != large and (
        len(small) > len(large)
        or any(a != b and a != 1 for a, b in zip(reversed(small), reversed(large), strict=False))
    ):
        raise ValueError(
            f"{call.definition.name}: the {rule} rule returned shape {tuple(vector.shape)} for "
            f"{place}, which has shape {tuple(like.shape)}."
        )


class _Reads(TorchFunctionMode):
    """Collects the ids of the tensors that torch functions are given."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def note(self, values: Any) -> None:
        self.ids.update(map(id, _tree.flatten(values).leaves))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note((args, kwargs))
        return func(*args, **(kwargs or {}))

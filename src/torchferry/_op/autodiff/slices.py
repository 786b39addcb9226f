"""Runs a rule that is written for one core slice on all of them."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchferry._op.autodiff.points import Point, Vectors, conform
from torchferry._rules import vmap

SliceRule = Callable[[Point, Vectors], Vectors]


def per_slice(
    rule: SliceRule, point: Point, vectors: Vectors, forward: bool, targets: Sequence[int]
) -> Vectors:
    """Run `rule` on each core slice. Its results are like the outputs if `forward`, else inputs.

    A rule that was written for one slice would mix up a batch with no error, and vmap makes
    batches that the rule's author never sees.
    """
    call, inputs, outputs, _ = point
    leading = [len(loop) for loop in call.loop_shapes([x.shape for x in inputs])]
    loop = outputs[0].shape[: max(leading)]
    if not loop:
        return rule(point, vectors)
    likes = outputs if forward else inputs
    size = math.prod(loop)
    if isinstance(size, int) and size == 0:
        return {index: torch.zeros_like(likes[index]) for index in targets}

    def rows(tensor: torch.Tensor, count: int) -> tuple[torch.Tensor, bool]:
        core = tensor.shape[count:]
        if all(isinstance(n, int) and n == 1 for n in tensor.shape[:count]) and size != 1:
            return tensor.reshape(core), False
        return tensor.expand((*loop, *core)).reshape((size, *core)), True

    def on_slice(*tensors: torch.Tensor) -> Vectors:
        middle, end = len(inputs), len(inputs) + len(outputs)
        sliced = Point(call.derive(batch=0), tensors[:middle], tensors[middle:end], point.evaluate)
        return rule(sliced, dict(zip(vectors, tensors[end:], strict=True)))

    arguments = [
        *map(rows, inputs, leading),
        *(rows(output, len(loop)) for output in outputs),
        *(rows(v, leading[i] if forward else len(loop)) for i, v in vectors.items()),
    ]
    tensors, mapped = zip(*arguments, strict=True)
    found = map_rows(on_slice, tensors, mapped, targets)
    return {i: conform(v.reshape((*loop, *v.shape[1:])), likes[i]) for i, v in found.items()}


def map_rows(
    function: Callable[..., Vectors],
    tensors: Sequence[torch.Tensor],
    mapped: Sequence[bool],
    targets: Sequence[int],
) -> Vectors:
    """Those `targets` that `function` gives for every row of the `mapped` tensors."""
    declined: set[int] = set()

    def on_row(row: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
        found = function(*row)
        declined.update(index for index in targets if index not in found)
        return [found.get(index) for index in targets]

    results = vmap.vectorised_or_looped(on_row, mapped, tensors, vectorise=_vectorised)
    return {i: result for i, result in zip(targets, results, strict=True) if i not in declined}


def _vectorised(
    function: vmap.RowFunction, mapped: Sequence[bool], tensors: Sequence[torch.Tensor]
) -> list[Any]:
    size = tensors[list(mapped).index(True)].shape[0]
    with _JoinByPadding() if isinstance(size, torch.SymInt) else contextlib.nullcontext():
        return vmap.vectorised(function, mapped, tensors)


class _JoinByPadding(TorchFunctionMode):
    """Under vmap, cat and stack fix a symbolic batch size (torch 2.9 and 2.13)."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in (torch.cat, torch.stack) and args and kwargs.keys() <= {"dim"}:
            tensors, dim = args[0], args[1] if len(args) > 1 else kwargs.get("dim", 0)
            if func is torch.stack:
                tensors = [tensor.unsqueeze(dim) for tensor in tensors]
            if _fit_together(tensors, dim):
                return _cat(tensors, dim % tensors[0].ndim)
        return func(*args, **kwargs)


def _fit_together(tensors: Sequence[torch.Tensor], dim: int) -> bool:
    if not tensors or not all(-t.ndim <= dim < t.ndim for t in tensors):
        return False
    kinds = [(t.dtype, t.shape[: dim % t.ndim], t.shape[dim % t.ndim + 1 :]) for t in tensors]
    return all(kind == kinds[0] for kind in kinds)


def _cat(tensors: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
    total = sum(tensor.shape[dim] for tensor in tensors)
    start, padded = 0, []
    for tensor in tensors:
        end = start + tensor.shape[dim]
        untouched = (0, 0) * (tensor.ndim - 1 - dim)
        padded.append(torch.nn.functional.pad(tensor, (*untouched, start, total - end)))
        start = end
    return sum(padded[1:], padded[0])

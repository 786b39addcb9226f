"""Pullbacks and batched forms of a function of tensors, described as data.

A path lists the transforms to apply, innermost first. It can be hashed, compared and pickled, so
it can key compiled code and be a property of an Op.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from torchferry._compat import modes, wrappers
from torchferry._rules import vmap
from torchferry.pytensor._core import checks
from torchferry.pytensor._core.types import ListFunction, Value


class Pullback(NamedTuple):
    """Takes the inputs, then a cotangent for each `seeded` output. Gives the `wanted` gradients."""

    wanted: tuple[int, ...]
    seeded: tuple[int, ...]


class Batch(NamedTuple):
    """Maps over the first axis of each input that is `mapped`."""

    mapped: tuple[bool, ...]


Path: TypeAlias = tuple[Pullback | Batch, ...]


def transformed(function: ListFunction, path: Path, *, zeros: bool = False) -> ListFunction:
    """`function` under the transforms of `path`.

    A gradient that nothing contributes to is None, or with `zeros` a tensor.
    """
    if not path:
        return function
    under = functools.partial(transformed, function, zeros=zeros)
    inner, last = path[:-1], path[-1]
    if isinstance(last, Batch):
        return functools.partial(_vectorised_or_looped, under(inner), last.mapped)
    if not inner or isinstance(inner[-1], Pullback):
        return functools.partial(_pull_back, under(inner), last, zeros)
    # The batch goes outside, since the gradient hooks of lowerings cannot attach to its tensors.
    mapped = inner[-1].mapped
    per_slice = under((*inner[:-1], last, Batch(mapped + (True,) * len(last.seeded))))
    return lambda values: [
        gradient if mapped[i] or gradient is None else gradient.sum(0)
        for i, gradient in zip(last.wanted, per_slice(values), strict=True)
    ]


def batch_path(mapped: tuple[bool, ...], count: int) -> Path:
    """The path of a batch, or of a plain call. `mapped` covers the first of `count` inputs."""
    return (Batch(mapped + (False,) * (count - len(mapped))),) if any(mapped) else ()


def with_zeros(results: Sequence[Value], path: Path, values: Sequence[Value]) -> list[Value]:
    """The `results` of a call on `values`, with zeros for each gradient that is None."""
    if all(result is not None for result in results):
        return list(results)

    def zeros(path: Path, inputs: Sequence[Value]) -> list[Value]:
        if isinstance(last := path[-1], Batch):
            return vectorised(functools.partial(zeros, path[:-1]), last.mapped, inputs)
        return [torch.zeros_like(inputs[i]) for i in last.wanted]

    return [z if r is None else r for r, z in zip(results, zeros(path, values), strict=True)]


def batch_first(
    values: Sequence[Value], axes: Sequence[int | None]
) -> tuple[tuple[bool, ...], list[Value]]:
    """The arguments of a vmap rule: which have a batch axis, and all with that axis first."""
    # For a container, torch gives a container of Nones.
    mapped = tuple(isinstance(axis, int) for axis in axes)
    return mapped, [
        value.movedim(axis, 0) if is_mapped else value
        for value, axis, is_mapped in zip(values, axes, mapped, strict=True)
    ]


def batch_axes(results: Sequence[Value]) -> tuple[int | None, ...]:
    """The axes that a vmap rule reports for the results of a `Batch`."""
    return tuple(0 if isinstance(result, torch.Tensor) else None for result in results)


def looped(
    function: vmap.RowFunction, mapped: Sequence[bool], values: Sequence[Value]
) -> list[Value]:
    """`function` on each slice in turn. Results that are not tensors must not vary."""
    if next(len(value) for value, is_mapped in zip(values, mapped, strict=True) if is_mapped):
        return vmap.looped(function, mapped, values)
    # Only a run tells the shapes of the results. Its made-up values may fail checks.
    ones = [v.new_ones(1, *v.shape[1:]) if m else v for v, m in zip(values, mapped, strict=True)]
    with checks.deferred():
        results = vmap.looped(function, mapped, ones)
    return [result[:0] if isinstance(result, torch.Tensor) else result for result in results]


def vectorised(
    function: vmap.RowFunction, mapped: Sequence[bool], values: Sequence[Value]
) -> list[Value]:
    """`function` under vmap. Checks that the caller defers are carried out of the vmap."""
    if not checks.are_deferred():
        return vmap.vectorised(function, mapped, values)
    return vectorised_then_checked(function, mapped, values)


def vectorised_then_checked(
    function: vmap.RowFunction, mapped: Sequence[bool], values: Sequence[Value]
) -> list[Value]:
    """`function` under vmap, with its checks made afterwards on the whole batch."""
    errors: list[Callable[[], Exception]] = []

    def with_outcomes(row: Sequence[Value]) -> list[Value]:
        with checks.deferred() as pending:
            results = function(row)
        errors.extend(check.error for check in pending)
        return [*(check.holds for check in pending), *results]

    results = vmap.vectorised(with_outcomes, mapped, values)
    for holds, error in zip(results, errors, strict=False):
        checks.require(holds, error)
    return results[len(errors) :]


_vectorised_or_looped = functools.partial(
    vmap.vectorised_or_looped, vectorise=vectorised, loop=looped
)


def _pull_back(
    function: ListFunction, pullback: Pullback, zeros: bool, values: Sequence[Value]
) -> list[Value]:
    count = len(values) - len(pullback.seeded)

    def gradients_at(primals: Sequence[torch.Tensor], create_graph: bool) -> list[Value]:
        replaced = dict(zip(pullback.wanted, primals, strict=True))
        outputs = function([replaced.get(i, values[i]) for i in range(count)])
        seeds = [
            (outputs[i], cotangent)
            for i, cotangent in zip(pullback.seeded, values[count:], strict=True)
            if outputs[i] is not None and outputs[i].requires_grad
        ]
        found: Sequence[torch.Tensor | None] = [None] * len(primals)
        if seeds:
            used, cotangents = zip(*seeds, strict=True)
            found = torch.autograd.grad(
                used, primals, cotangents, create_graph=create_graph, allow_unused=True
            )
        pairs = zip(found, primals, strict=True)
        return [torch.zeros_like(x) if zeros and g is None else g for g, x in pairs]

    primals = [values[i] for i in pullback.wanted]
    if modes.has_transforms() or wrappers.forward_ad_level() >= 0:
        return _under_grad_transform(gradients_at, primals)
    # Plain autograd is faster, and also accepts an autograd.Function with no setup_context.
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    with torch.inference_mode(False), torch.enable_grad():
        if any(tensor.is_inference() for tensor in tensors):
            values = [v.clone() if isinstance(v, torch.Tensor) else v for v in values]
            primals = [values[i] for i in pullback.wanted]
        # Aliases, so that one tensor given twice gets two gradients.
        primals = [
            x.view_as(x) if is_recorded and x.requires_grad else x.detach().requires_grad_()
            for x in primals
        ]
        gradients = gradients_at(primals, is_recorded)
    return [g if is_recorded or g is None or not g.requires_grad else g.detach() for g in gradients]


def _under_grad_transform(
    gradients_at: Callable[[Sequence[torch.Tensor], bool], list[Value]],
    primals: Sequence[torch.Tensor],
) -> list[Value]:
    # vjp only makes the primals differentiable here. Its own pullback would turn None into zeros.
    create_graph = torch.is_grad_enabled()

    def run(*primals: torch.Tensor) -> tuple[torch.Tensor, dict[int, torch.Tensor]]:
        gradients = gradients_at(primals, create_graph)
        return primals[0], {i: g for i, g in enumerate(gradients) if g is not None}

    found: Any = torch.func.vjp(run, *primals, has_aux=True)[-1]
    return list(map(found.get, range(len(primals))))

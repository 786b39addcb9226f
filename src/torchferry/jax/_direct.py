"""The usual call, of CPU tensors that only autograd follows, as one plain autograd node.

The op would take three times as long, mostly to find out again what shapes it returns.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from torchferry._compat import dispatcher
from torchferry._native import core as native
from torchferry._op.calls import readings
from torchferry._op.calls.definition import Definition
from torchferry._rules import dtypes
from torchferry.jax._jitted import Form, Jitted, traced

_STATIC = (bool, int, float, str)

# From the arguments, the cotangents, `varied` and `keywords` to the gradients, under any transform.
Pullback = Callable[..., Sequence[torch.Tensor]]


class _Saved(NamedTuple):
    form: Form
    tree: Any
    leaves: list[Any]  # with None for each tensor
    places: list[int]  # of the tensors among the leaves
    pullback: Pullback
    name: str
    reading: readings.Reading | None

    def filled(self, values: Sequence[object]) -> list[Any]:
        leaves = self.leaves.copy()
        for place, value in zip(self.places, values, strict=True):
            leaves[place] = value
        return leaves


def call(
    jitted: Jitted, definition: Definition, pullback: Pullback, args: Any, kwargs: dict[str, Any]
) -> Any:
    """The result, or NotImplemented if the call needs the op."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    places = [place for place, leaf in enumerate(leaves) if type(leaf) not in _STATIC]
    if dispatcher.is_profiling() or (kwargs and not _are_static(kwargs)):
        return NotImplemented
    tensors = tuple([leaves[place] for place in places])
    if not tensors or (views := native.view_op_inputs(tensors)) is None:
        return NotImplemented
    for place, array in zip(places, views[0], strict=True):
        leaves[place] = array
    form = jitted.form(leaves, tree, 0)
    results = _as_tensors(jax.tree.leaves(form.function(*jitted.values(leaves))))
    if views[2] and torch.is_grad_enabled():
        for place in places:
            leaves[place] = None
        if form.reading is None or form.watch is None:
            form.reading = readings.read_for(definition)
        saved = _Saved(form, tree, leaves, places, pullback, definition.name, form.reading)
        results = _Node.apply(saved, results, *tensors)  # type: ignore[no-untyped-call]
    return form.result_tree.unflatten(results)


def _are_static(kwargs: dict[str, Any]) -> bool:
    return all(type(leaf) in _STATIC for leaf in jax.tree.leaves(kwargs))


def _as_tensors(arrays: Sequence[Any]) -> list[torch.Tensor]:
    return [dtypes.view_as_tensor(np.array(array)) for array in arrays]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Saved, results: list[torch.Tensor], *tensors: torch.Tensor) -> Any:
        ctx.call = call
        ctx.save_for_backward(*tensors)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        call, tensors = ctx.call, ctx.saved_tensors
        wanted = [index for index, needs in enumerate(ctx.needs_input_grad[2:]) if needs]
        varied = tuple([call.places[index] for index in wanted])
        cotangents = [grads[index] for index in call.form.inexact]
        views = None if torch.is_grad_enabled() else native.view_op_inputs((*tensors, *cotangents))
        # Only a compiled form still has the values that the forward pass read. Its trace refers
        # to arrays and does not copy them.
        watch = call.form.watch
        is_written = watch is not None and watch.was_written_to()
        if call.reading and (views is None or watch is None or is_written):
            call.reading.check()
        if is_written:
            raise readings.changed(call.name, "an array that the function reads")
        if views is None:
            args, kwargs = call.tree.unflatten(call.filled(tensors))
            found = call.pullback(args, cotangents, varied=varied, keywords=kwargs)
        else:
            arrays = views[0]
            values = traced(call.filled(arrays[: len(tensors)]))
            found = _as_tensors(call.form.pullback(varied)(values, arrays[len(tensors) :]))
        results: list[torch.Tensor | None] = [None] * (2 + len(tensors))
        for index, grad in zip(wanted, found, strict=True):
            results[2 + index] = grad
        return tuple(results)

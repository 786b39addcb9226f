"""Calls of an op and of debug_callback, as Dynamo traces them.

If the graph breaks anywhere in here, the whole call runs uncompiled.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchferry._compat import captures, modes
from torchferry._compile import building, inputs, snapshots
from torchferry._op import arguments
from torchferry._op.calls import definition as definitions
from torchferry._op.calls import keys, structure
from torchferry._op.calls.call import NO_KEYWORDS, Call
from torchferry._op.calls.definition import Definition
from torchferry._op.calls.structure import Layout
from torchferry._op.dispatcher import callback


class _TracedSplitter(structure.Splitter):
    """Its `objects` are the numbers of captures.

    Dynamo makes an array writable when it first looks at it, so inputs are screened before that.
    """

    is_traced = True

    def is_array(self, x: object) -> bool:
        return inputs.array_as_tensor(x) is not None or isinstance(x, (np.ndarray, np.generic))

    def array_as_tensor(self, x: object) -> torch.Tensor | None:
        tensor = inputs.array_as_tensor(x)
        if tensor is None and isinstance(x, (np.ndarray, np.generic)):
            tensor = torch.as_tensor(x)
        # A graph that was traced with a read-only array also serves writable ones.
        if tensor is not None:
            self.borrow_next()
        return tensor

    def rows_as_tensor(self, rows: object, place: dict[str, str]) -> torch.Tensor:
        return building.call(structure.exact_tensor, place["function"], rows, place)

    def refer(self, x: object) -> Layout:
        self.objects.append(captures.capture(x))
        return ("object", len(self.objects) - 1)


def call(definition: Definition, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    splitter = _TracedSplitter()
    positional = arguments.split_positional(definition, splitter, args)
    keywords = arguments.split_keywords(definition.name, splitter, kwargs)
    # An exported program holds its arrays as constants.
    if len(splitter.borrowed) > 0 and not modes.is_exporting():
        splitter.tensors = arguments.to_save(splitter, snapshots.take)
    # Dynamo guards on the token, so a new op gets a new graph.
    key, outputs = _record(definition.token, positional, keywords, splitter)
    layout, objects = _result_layout(key, len(outputs))
    return structure.join(layout, iter(outputs), objects)


def debug_callback(
    fn: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> None:
    splitter = _TracedSplitter()
    layout = arguments.split_callback(splitter, fn, args, kwargs)
    _record(_callback_token(), layout, NO_KEYWORDS, splitter)


def _record(
    token: str, args: Layout, kwargs: Layout, splitter: _TracedSplitter
) -> tuple[str, list[torch.Tensor]]:
    operator, key = _intern(token, args, kwargs, tuple(splitter.objects))
    return key, getattr(torch.ops.torchferry, operator).default(splitter.tensors, key)


# Dynamo runs these as it traces, and puts their results in the graph.


@torch.compiler.assume_constant_result
def _intern(token: str, args: Layout, kwargs: Layout, numbers: Sequence[Any]) -> tuple[str, str]:
    definition = definitions.with_token(token)
    call = Call(definition, args, kwargs, keys.CapturedObjects(captures.take(numbers)))
    getattr(torch.ops.torchferry, definition.operator_name)  # which defines the operator
    return definition.operator_name, keys.intern(call, in_graph=True).key


@torch.compiler.assume_constant_result
def _result_layout(key: str, count: int) -> tuple[Layout, tuple[object, ...]]:
    layout, objects = keys.lookup(key).result_layout(count)
    return layout, tuple(objects)


@torch.compiler.assume_constant_result
def _callback_token() -> str:
    return callback.callback_definition().token

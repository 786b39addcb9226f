"""Turns the arguments of an op into a Call and its tensors. Dynamo traces this."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchferry._api import exact_tensor, to_torch
from torchferry._compat import ops as compat_ops
from torchferry._errors import type_name
from torchferry._op import call as calls
from torchferry._op import dispatch, layout
from torchferry._op.call import Call
from torchferry._op.definition import Definition
from torchferry._op.outputs import NUMBER_DTYPES


def call(definition: Definition, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    splitter = layout.Splitter()
    positional = _split_positional(definition, splitter, args)
    keywords = _split_keywords(definition.name, splitter, kwargs)
    return dispatch.invoke(
        Call(definition, positional, keywords, splitter.objects), splitter.tensors
    )


def call_under_dynamo(definition: Definition, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    splitter = layout.Splitter()
    positional = _split_positional(definition, splitter, args)
    keywords = _split_keywords(definition.name, splitter, kwargs)
    # Dynamo guards on the revision, so a new op or a new rule gets a new graph.
    key = calls.key_for_dynamo(definition.revision, positional, keywords, tuple(splitter.objects))
    outputs = definition.overload(splitter.tensors, key)
    description, objects = _result_layout(key, len(outputs))
    return layout.join(description, iter(outputs), objects)


@functools.cache
def hide_from_dynamo() -> None:
    """Once Dynamo has given up on a caller, it must not compile parts of an uncompiled call."""
    for function in (call, calls.key_for_dynamo, _result_layout):
        compat_ops.hide_from_dynamo(function)


def _split_positional(
    definition: Definition, splitter: layout.Splitter, args: Sequence[Any]
) -> layout.Layout:
    if definition.signature is None:
        return splitter.split(args, arrays_as_tensors=True)
    count = len(definition.signature.inputs)
    if len(args) != count:
        raise TypeError(
            f"{definition.name}: the signature has {count} inputs, but {len(args)} positional "
            "arguments were given. Pass arrays by position, and static options by keyword."
        )
    parts = []
    for position, arg in enumerate(args):
        tensor = _as_operand(definition.name, position, arg)
        splitter.tensors.append(tensor)
        scalar = not isinstance(arg, torch.Tensor) and tensor.ndim == 0
        parts.append(layout.SCALAR if scalar else layout.TENSOR)
    return ("tuple", *parts)


def _as_operand(name: str, position: int, arg: Any) -> torch.Tensor:
    if isinstance(arg, torch.Tensor):
        return arg
    if isinstance(arg, (np.ndarray, np.generic)):
        return layout.array_as_tensor(arg)
    for kinds, dtype in NUMBER_DTYPES:
        if isinstance(arg, kinds):
            return torch.scalar_tensor(arg, dtype=dtype, device="cpu")  # type: ignore[arg-type]
    if isinstance(arg, (list, tuple)) and arg:
        place = {"function": name, "argument": f"argument {position}"}
        if torch.compiler.is_dynamo_compiling():
            from torchferry._compile import building

            return building.call(exact_tensor, name, arg, place)
        return exact_tensor(arg, place)
    converted = None if isinstance(arg, (list, tuple)) else to_torch(arg)
    if not isinstance(converted, torch.Tensor):
        raise TypeError(
            f"{name}: argument {position} is a {type_name(arg)}, but the signature calls for a "
            "tensor, an array or a number. Pass static options by keyword, or use out=."
        )
    return converted


def _split_keywords(name: str, splitter: layout.Splitter, kwargs: dict[str, Any]) -> layout.Layout:
    if not kwargs:
        return calls.NO_KEYWORDS
    count = len(splitter.tensors)
    items = []
    for key, value in kwargs.items():
        if key == calls.RECEIVER:
            items.append((key, splitter.refer(value)))
        else:
            items.append((key, splitter.split(value, arrays_as_tensors=False)))
        if len(splitter.tensors) > count:
            raise TypeError(
                f"{name}: {key}= holds a tensor, but keyword arguments are static and get no "
                "gradient. Pass it by position."
            )
    return ("dict", *items)


@compat_ops.constant_under_dynamo
def _result_layout(key: str, count: int) -> tuple[layout.Layout, Any]:
    description, objects = calls.lookup(key).result_layout(count)
    return description, tuple(objects)

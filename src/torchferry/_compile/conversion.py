"""to_numpy and to_torch for callers under torch.compile.

What a graph can hold goes into it. For the rest the graph breaks, and the ordinary code runs
hidden from Dynamo.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from torchferry import _tree
from torchferry._compat import dynamo
from torchferry._compile import inputs
from torchferry._compile.inputs import NoGraph
from torchferry._convert import tensor_casts
from torchferry._convert import to_numpy as numpy_path
from torchferry._convert import to_torch as torch_path
from torchferry._errors import Refusal
from torchferry._rules import sharing, transforms
from torchferry._rules.options import Options, parse

_MAX_LEVELS = 32  # Dynamo takes many Python frames for each of ours


def to_numpy(x: object, arguments: dict[str, Any]) -> Any:
    """`to_numpy`, between two graphs."""
    if is_dynamo_compiling():
        dynamo.break_graph(f"to_numpy: x {transforms.TRACED}")
    return _run_hidden("to_numpy", _writable_arrays, x, arguments)


def to_torch(x: object, arguments: dict[str, Any]) -> Any:
    """`to_torch`, within the graph for tensors and plain arrays."""
    if is_dynamo_compiling():
        is_plain = arguments["flat"] is None and arguments["stack"] is None
        is_plain = is_plain and isinstance(arguments["categories"], str)
        known = inputs.with_torch_dtypes(arguments) if is_plain else None
        options = parse("to_torch", known or {})
        result = inputs.map_tensors(_traced_tensor, x, options, _MAX_LEVELS)
        if known is not None and not isinstance(result, NoGraph):
            try:
                options.check_names()
            except Refusal as refusal:
                raise refusal.error("to_torch", "x") from None
            return result
        dynamo.break_graph(
            "to_torch: a graph can hold only tensors and plain arrays of numbers, in dicts, lists, "
            "tuples and dataclasses, and with no Pad, Flat, stack or listed categories. "
            "Convert this input before the compiled code."
        )
    return _run_hidden("to_torch", _private_tensors, x, arguments)


def _traced_tensor(x: torch.Tensor, options: Options, was_array: bool) -> object:
    dtype = options.tensor_dtype(x.dtype)
    moves = options.device is not None and options.device != x.device
    # No guard would notice if a later call brought a read-only array, so none is shared.
    is_copy = was_array or moves or dtype != x.dtype
    if options.arrangement is not None or (is_copy and options.copy is False):
        return NoGraph()
    try:
        result = tensor_casts.move_in_graph(x, dtype, options)
    except Refusal:
        return NoGraph()  # the ordinary code reports it with its place
    return x.clone() if result is x and options.copy and not was_array else result


@torch.compiler.disable
def _run_hidden(
    name: str, convert: Callable[[object, Options], object], x: object, arguments: dict[str, Any]
) -> object:
    # Dynamo would compile the way here anew for each kind of input, until it hits its limit.
    for module in ("torchferry._api", __name__):
        dynamo.never_compile_alone(getattr(sys.modules[module], name))
    options = parse(name, arguments)
    try:
        return convert(x, options)
    except Refusal as refusal:
        raise refusal.error(name, "x") from None


def _writable_arrays(x: object, options: Options) -> object:
    """Dynamo sets the writable flag of each array that it meets, and fails if it cannot."""

    def writable(leaf: object) -> object:
        if not isinstance(leaf, np.ndarray) or leaf.flags.writeable:
            return leaf
        return _copied(leaf, options, "would be a read-only array")

    return _tree.map_leaves(writable, numpy_path.structure(x, options))


def _private_tensors(x: object, options: Options) -> object:
    """An array that is writable now may have been read-only until Dynamo met it."""

    def private(leaf: object) -> object:
        if type(leaf) is np.ndarray and leaf.dtype.kind in "biufc" and sharing.is_writable(leaf):
            return _copied(leaf, options, "may be read-only")
        return leaf

    return torch_path.structure(x if options.copy else _tree.map_leaves(private, x), options)


def _copied(array: np.ndarray, options: Options, reason: str) -> np.ndarray:
    options.allow_copy(f"{reason}, which torch.compile does not respect")
    return array.copy(order="K")

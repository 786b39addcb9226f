"""to_numpy and to_torch for callers under torch.compile.

Dynamo traces this module. What a graph can hold goes into it. For the rest the graph breaks, and
the ordinary code runs out of Dynamo's sight.
"""

import dataclasses
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from torchferry import _tree
from torchferry._compat import dynamo as compat_dynamo
from torchferry._compat import modes
from torchferry._containers import Node
from torchferry._convert import general
from torchferry._errors import Attribute, Refusal
from torchferry._rules import dtypes, sharing, transforms

# After a graph break, Dynamo compiles whatever eager code calls. Callers ask this to know.
is_watched = modes.is_dynamo_waiting

_MAX_DEPTH = 32  # Dynamo takes many Python frames for each of ours


class NoGraph:
    """Stands for data that a graph cannot hold. Older Dynamos cannot test a sentinel with `is`."""


def to_numpy(x: Any, dtype: Any, copy: bool | None) -> Any:
    """`to_numpy`, between two graphs."""
    if is_dynamo_compiling():
        compat_dynamo.break_graph(f"to_numpy: x {transforms.TRACED}")
    return torch.compiler.disable(_run)("to_numpy", _writable_arrays, x, dtype, copy)


def to_torch(x: Any, dtype: Any, device: Any, copy: bool | None, fill_value: Any) -> Any:
    """`to_torch`, within the graph for tensors and plain arrays."""
    if is_dynamo_compiling():
        casts = _casts(dtype)
        is_valid = fill_value is None or isinstance(fill_value, (int, float, complex))
        if casts is not None and is_valid and (copy is None or isinstance(copy, bool)):
            result = _traced(x, casts, device, copy, 0)
            if not isinstance(result, NoGraph):
                return result
        compat_dynamo.break_graph(
            "to_torch: a graph can hold only tensors and plain arrays of numbers, in "
            "dicts, lists, tuples and dataclasses. Convert this input before the compiled code."
        )
    return torch.compiler.disable(_run)("to_torch", _tensors, x, dtype, device, copy, fill_value)


def arrays_as_tensors(x: Any, levels: int) -> Any:
    """`x` with tensors for its arrays, if a graph can hold it in `levels` levels, else NoGraph."""
    return _traced(x, {}, None, None, _MAX_DEPTH - levels)


def open_node(x: Any) -> Node | None:
    """One level of a result of `arrays_as_tensors`, or None for a leaf."""
    names, children = _opened(x)
    if children is None:
        return None
    children = list(children)
    keys: Sequence[Any] = names
    if not isinstance(x, dict):
        keys = [Attribute(name) for name in names] if len(names) else range(len(children))
    return Node(keys, children, lambda new: _rebuilt(type(x), names, new))


def _run(name: str, convert: Callable[..., Any], *args: Any) -> Any:
    # Dynamo would compile the way here anew for each kind of input, until it hits its limit.
    for module in ("torchferry._api", __name__):
        compat_dynamo.never_compile_alone(getattr(sys.modules[module], name))
    try:
        return convert(*args)
    except Refusal as refusal:
        raise refusal.error(name, "x") from None


def _writable_arrays(x: Any, dtype: Any, copy: bool | None) -> Any:
    """Dynamo sets the writable flag of each array that it meets, and fails if it cannot."""

    def writable(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray) or leaf.flags.writeable:
            return leaf
        return _copied(leaf, copy, "its array would be read-only")

    return _tree.map_leaves(writable, general.to_numpy(x, dtype, copy))


def _tensors(x: Any, dtype: Any, device: Any, copy: bool | None, fill_value: Any) -> Any:
    """An array that is writable now may have been read-only until Dynamo met it."""

    def private(leaf: Any) -> Any:
        if type(leaf) is np.ndarray and leaf.dtype.kind in "biufc" and sharing.is_writable(leaf):
            return _copied(leaf, copy, "it may be read-only")
        return leaf

    source = x if copy else _tree.map_leaves(private, x)
    return general.to_torch(source, dtype, device, copy, fill_value)


def _copied(array: np.ndarray, copy: bool | None, reason: str) -> np.ndarray:
    if copy is not None:
        raise Refusal(
            ValueError,
            f"cannot be shared, as copy=False asks: {reason}, which torch.compile does not "
            "respect. Pass copy=None to allow a copy, or convert outside the compiled code.",
        )
    return array.copy(order="K")


def _casts(dtype: Any) -> dict[torch.dtype | None, torch.dtype] | None:
    """The target of each source dtype, with None for any. It is None if `dtype` is unusual."""
    if dtype is None:
        return {}
    if not isinstance(dtype, dict):
        target = constant_dtype(dtype)
        return None if target is None else {None: target}
    casts: dict[torch.dtype | None, torch.dtype] = {}
    for key, value in dtype.items():
        source, target = constant_dtype(key), constant_dtype(value)
        if source is None or target is None:
            return None
        casts[source] = target
    return casts


@compat_dynamo.constant_under_dynamo
def constant_dtype(spec: Any) -> torch.dtype | None:
    """The torch dtype for `spec`, if any. Dynamo runs this and keeps the result."""
    if getattr(spec, "__module__", "").startswith("torch."):  # Dynamo's stand-in for NumPy's
        spec = spec.name
    dtype = None if isinstance(spec, str) and len(spec) == 1 else dtypes.numpy_dtype(spec)
    return None if dtype is None else dtypes.TO_TORCH.get(dtype)


def _traced(x: Any, casts: dict[Any, Any], device: Any, copy: bool | None, depth: int) -> Any:
    """`x` converted by operations that Dynamo can record, or a NoGraph."""
    if depth > _MAX_DEPTH:
        return NoGraph()
    tensor = compat_dynamo.screened_input(x, _stand_in)
    # By name, since older Dynamos do not know the type of an array made in the graph as ndarray.
    if tensor is None and isinstance(x, np.ndarray) and type(x).__name__ == "ndarray":
        tensor = torch.from_numpy(x)
    if tensor is not None:
        if tensor.is_complex():  # Complex kernels crash on memory that is not aligned for them.
            tensor = torch.complex(tensor.real, tensor.imag)
        # No guard would notice if a later call brought a read-only array. So never share.
        return NoGraph() if copy is False else _traced_tensor(tensor, casts, device, True)
    if isinstance(x, torch.Tensor):
        return _traced_tensor(x, casts, device, copy)
    if x is None or isinstance(x, (str, bytes, int, float, complex, range, torch.Size)):
        return x
    keys, children = _opened(x)
    if children is None:
        return NoGraph()
    converted = []
    for child in children:
        converted.append(_traced(child, casts, device, copy, depth + 1))
        if isinstance(converted[-1], NoGraph):
            return NoGraph()
    return _rebuilt(type(x), keys, converted)


def _opened(x: Any) -> tuple[list[Any], Any]:
    """The keys and children of a container that Dynamo can rebuild. Others have None.

    This is no Node, since Dynamo reads a constructor's arguments before we could screen them.
    """
    cls = type(x)
    if cls is dict or cls is OrderedDict:
        return list(x), x.values()
    if cls is list or cls is tuple:
        return [], x
    if isinstance(x, tuple) and hasattr(x, "_fields"):
        return list(x._fields), x
    if dataclasses.is_dataclass(cls) and not isinstance(x, dict):
        names = [field.name for field in dataclasses.fields(x)]
        if not hasattr(x, "__dict__") or len(x.__dict__) == len(names):
            return names, [getattr(x, name) for name in names]
    return [], None


def _rebuilt(cls: Any, keys: list[Any], children: list[Any]) -> Any:
    if cls is dict or cls is OrderedDict:
        # By name, since the Dynamo of torch 2.14 cannot call the type of one made in the graph.
        return (dict if cls is dict else OrderedDict)(zip(keys, children, strict=True))
    if cls is list or cls is tuple:
        return cls(children)
    if issubclass(cls, tuple):
        return cls(*children)
    made = object.__new__(cls)
    for key, child in zip(keys, children, strict=True):
        object.__setattr__(made, key, child)
    return made


def _traced_tensor(x: torch.Tensor, casts: dict[Any, Any], device: Any, copy: bool | None) -> Any:
    dtype = casts.get(None, casts.get(x.dtype, x.dtype))
    if x.is_complex() and not dtype.is_complex:
        return NoGraph()
    if device is None and dtype == x.dtype:
        return x.clone() if copy else x
    result = x.to(device=device, dtype=dtype, copy=bool(copy))
    is_copy = dtype != x.dtype or result.device != x.device
    return NoGraph() if is_copy and copy is False else result


def _stand_in(array: np.ndarray) -> torch.Tensor | None:
    """An example to trace with, if Dynamo would mishandle `array`.

    It makes a read-only array writable, or fails. Within a transform its guard never holds, and
    strict export keeps a fake tensor in place of the values.
    """
    is_special = transforms.is_transforming() or torch.compiler.is_exporting()
    if sharing.is_writable(array) and not is_special:
        return None
    is_numpy_dtype = array.dtype in dtypes.TO_TORCH and array.dtype.kind in "biufc"
    if not is_numpy_dtype or sharing.holdable(array) is not array:
        return None
    # Torch warns once of a tensor on read-only memory. The graph only copies this one.
    with transforms.suspended(), warnings.catch_warnings(action="ignore"):
        return torch.from_numpy(array)

"""Opens and rebuilds the arguments of a call by operations that Dynamo can record."""

import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchferry import _containers
from torchferry._compat import dynamo, modes, registries
from torchferry._compile import snapshots
from torchferry._containers import Node
from torchferry._convert import tensor_casts
from torchferry._errors import Attribute
from torchferry._rules import dtypes, sharing, transforms
from torchferry._rules.options import Options

tensor_casts.prepare_for_vmap()  # now, since Dynamo (torch 2.13) cannot trace it
# Dynamo runs these and does not trace them.
torch.compiler.assume_constant_result(modes.is_exporting)
torch.compiler.assume_constant_result(_containers.is_read_by_fields)
torch.compiler.assume_constant_result(_containers.is_struct_sequence)
torch.compiler.assume_constant_result(_containers.kind_of)
torch.compiler.assume_constant_result(_containers.offers_array)
torch.compiler.assume_constant_result(_containers.storage_of)


class NoGraph:
    """Stands for data that a graph cannot hold.

    It is a class, since the Dynamos of torch 2.9 and 2.14 cannot test a sentinel with `is`.
    """


def map_tensors(
    convert: Callable[[torch.Tensor, Options, bool], object], x: Any, options: Options, levels: int
) -> Any:
    """`x` with ``convert(tensor, options, was_array)`` for each tensor and array, or a NoGraph.

    The tensor of an array is a copy.
    """
    if levels < 0:
        return NoGraph()
    tensor = array_as_tensor(x)
    if tensor is not None:
        return convert(snapshots.take(tensor), options, True)
    if isinstance(x, torch.Tensor):
        return convert(x, options, False)
    if x is None or isinstance(x, (str, bytes, int, float, complex, range, torch.Size)):
        return x
    keys, children, context = _opened(x)
    if children is None:
        return NoGraph()
    converted = []
    for key, child in zip(keys, children):  # noqa: B905 (strict= makes Dynamo read the children)
        # Inside the call of append, a graph break would make torch 2.9 warn.
        tensors = map_tensors(convert, child, options.field(key), levels - 1)
        if isinstance(tensors, NoGraph):
            return NoGraph()
        converted.append(tensors)
    return _rebuilt(x, keys, converted, context)


def array_as_tensor(x: Any) -> torch.Tensor | None:
    """A tensor on the memory of `x`, if that is a plain array. It may be read-only.

    Call this before anything else looks at `x`, or Dynamo makes a read-only array writable.
    """
    tensor = dynamo.screened_input(x, _example)
    # By name, since the Dynamo of torch 2.9 does not know the type of an array made in the graph.
    if tensor is None and isinstance(x, np.ndarray) and type(x).__name__ == "ndarray":
        tensor = torch.from_numpy(x)
    if tensor is not None and tensor.is_complex():
        return torch.complex(tensor.real, tensor.imag)  # torch 2.13 crashes if it is not aligned
    return tensor


def _example(array: np.ndarray) -> torch.Tensor | None:
    """An example to trace with, if Dynamo would mishandle `array`.

    It makes a read-only array writable, or fails. Within a transform its guard never holds, and
    strict export keeps a fake tensor in place of the values.
    """
    is_special = modes.has_transforms() or torch.compiler.is_exporting()
    if sharing.is_writable(array) and not is_special:
        return None
    is_bridged = type(array.dtype) in dtypes.BRIDGED and array.dtype.isnative
    if not is_bridged or any(step < 0 or step % array.itemsize for step in array.strides):
        if sharing.is_writable(array):
            return None
        raise ValueError("A graph cannot hold this read-only array. Convert it beforehand.")
    # Torch warns once of a tensor on read-only memory. The graph only copies this one.
    with transforms.suspended(), warnings.catch_warnings(action="ignore"):
        return torch.from_numpy(array)


def open_node(x: Any) -> Node | None:
    """One level of a result of `map_tensors`, or None for a leaf."""
    keys, children, context = _opened(x)
    if children is None:
        return None
    return Node(keys, list(children), lambda new: _rebuilt(x, keys, new, context))


def _opened(x: Any) -> tuple[Sequence[object], Any, object]:
    """The keys, children and context of a container that Dynamo can rebuild. Others have None.

    This is no Node, since Dynamo (torch 2.13) reads a constructor's arguments before screening.
    """
    cls = type(x)
    # By name, since the Dynamo of torch 2.14 cannot pass on the type of one made in the graph.
    if cls is dict or cls is OrderedDict:
        return list(x), x.values(), None
    if cls is list or cls is tuple:
        return range(len(x)), x, None
    kind = _containers.kind_of(cls)
    if kind == "namedtuple":
        return [Attribute(name) for name in x._fields], x, None
    if kind == "registered":
        children, context = registries.PYTREES[cls].flatten_fn(x)
        return _containers.registered_keys(x, len(children)), children, context
    if kind == "sequence" and (issubclass(cls, tuple) or cls.extend is list.extend):
        return range(len(x)), x, None
    if kind == "mapping" and _is_plain_dict(cls):
        attributes = _containers.attributes_of(x)
        # Otherwise it may keep its items in a second place too.
        if not any(name in x or isinstance(attributes[name], dict) for name in attributes):
            return list(x), [x[key] for key in x], attributes
    # With an array form, its values decide whether it is a container.
    if kind == "dataclass" and not _containers.offers_array(cls):
        names = _containers.field_names(x)
        return [Attribute(name) for name in names], [getattr(x, name) for name in names], None
    return [], None, None


@torch.compiler.assume_constant_result
def _is_plain_dict(cls: type) -> bool:
    """Whether `cls` is a subclass of dict that gives its items as they are stored."""
    readers = ("__getitem__", "__iter__", "__len__", "__contains__")
    # Dynamo (torch 2.13) loses the default_factory of a defaultdict made without its constructor.
    return not issubclass(cls, defaultdict) and any(
        issubclass(cls, base) and all(getattr(cls, name) is getattr(base, name) for name in readers)
        for base in (dict, OrderedDict)
    )


def _rebuilt(x: Any, keys: Sequence[Any], children: list[Any], context: Any) -> object:
    cls = type(x)
    if cls is dict or cls is OrderedDict:
        return (dict if cls is dict else OrderedDict)(zip(keys, children, strict=True))
    if cls is list or cls is tuple:
        return cls(children)
    kind = _containers.kind_of(cls)
    if kind == "registered":
        return registries.PYTREES[cls].unflatten_fn(children, context)
    if kind == "mapping":
        return _containers.make(cls, dict(zip(keys, children, strict=True)), context)
    if kind == "namedtuple" and _needs_its_constructor(cls):
        return cls(*children)
    return _containers.with_children(x, kind, children)


@torch.compiler.assume_constant_result
def _needs_its_constructor(cls: Any) -> bool:
    """Whether Dynamo must call a named tuple's constructor, and that would change nothing.

    On torch 2.9 it fails on ``tuple.__new__`` of a class that it met within the graph.
    """
    is_generated = (cls.__new__.__module__ or "").startswith("namedtuple_")
    is_plain = is_generated and cls.__init__ is tuple.__init__ and not cls.__dictoffset__
    return is_plain and torch.__version__ < "2.13"


def with_torch_dtypes(arguments: Mapping[str, Any]) -> dict[str, Any] | None:
    """`arguments` with torch's form of each dtype, which alone Dynamo can trace.

    It is None if one has no such form.
    """
    known = dict(arguments)
    found: list[torch.dtype | None] = []

    def convert(spec: Any, has_dtype_keys: bool) -> object:
        if isinstance(spec, dict):
            keys = [convert(key, False) if has_dtype_keys else key for key in spec]
            return dict(zip(keys, [convert(value, False) for value in spec.values()], strict=True))
        found.append(spec if isinstance(spec, torch.dtype) else _constant_dtype(spec))
        return found[-1]

    for name in ("dtype", "dtypes"):
        if known.get(name) is not None:
            known[name] = convert(known[name], name == "dtype")
    return None if any(dtype is None for dtype in found) else known


@torch.compiler.assume_constant_result
def _constant_dtype(spec: Any) -> torch.dtype | None:
    if getattr(spec, "__module__", "").startswith("torch."):  # Dynamo's stand-in for NumPy's
        spec = spec.name
    dtype = None if isinstance(spec, str) and len(spec) == 1 else dtypes.numpy_dtype(spec)
    return None if dtype is None else dtypes.TO_TORCH.get(dtype)

"""Turns the arguments of an op or a callback into layouts and tensors. Dynamo traces this.

Containers are tested with len(). To test their truth, Dynamo would read the arrays in them, and
so make read-only ones writable.
"""

from collections.abc import Callable, Mapping, Sequence

import torch

from torchferry import _tree
from torchferry._api import to_torch
from torchferry._compat import modes
from torchferry._errors import a_type
from torchferry._op import labels
from torchferry._op.calls.call import NO_KEYWORDS, RECEIVER
from torchferry._op.calls.definition import Definition
from torchferry._op.calls.outputs import NUMBER_DTYPES
from torchferry._op.calls.structure import SCALAR, TENSOR, Layout, Splitter

_Clone = Callable[[torch.Tensor], torch.Tensor]


def split_positional(definition: Definition, splitter: Splitter, args: Sequence[object]) -> Layout:
    if definition.signature is None:
        layout = splitter.split(args, arrays_as_tensors=True)
        if splitter.has_foreign_array and splitter.is_traced:
            torch.compiler.disable(_leave_uncompiled)()
        if splitter.has_array_subclass or splitter.has_foreign_array:
            read = labels.aligned_leaves(definition.name, args, broadcasts=not definition.out)
            if read is not args:
                given = {id(tensor): tensor for tensor in splitter.tensors}
                splitter.tensors.clear()
                splitter.objects.clear()
                layout = splitter.split(read, arrays_as_tensors=True)
                found = enumerate(splitter.tensors)
                splitter.borrowed = {index for index, x in found if id(x) not in given}
        return layout
    count = len(definition.signature.inputs)
    if len(args) != count:
        raise TypeError(
            f"{definition.name}: the signature has {count} inputs, but {len(args)} positional "
            "arguments were given. Pass arrays by position, and static options by keyword."
        )
    if not splitter.is_traced:  # Dynamo leaves a call with a labelled array uncompiled.
        args = labels.aligned(definition.name, definition.signature, args)
    parts = []
    for position, arg in enumerate(args):
        is_known = not splitter.is_traced and type(arg) in (torch.Tensor, int, float)
        tensor = None if is_known else splitter.array_as_tensor(arg)
        is_tensor = tensor is None and isinstance(arg, torch.Tensor)
        if tensor is None:
            tensor = _as_operand(splitter, definition.name, position, arg)
        splitter.tensors.append(tensor)
        parts.append(TENSOR if is_tensor or tensor.ndim else SCALAR)
    return ("tuple", *parts)


def _leave_uncompiled() -> None:
    """Breaks the graph, which could not follow the values and labels of a foreign array."""


def _as_operand(splitter: Splitter, name: str, position: int, arg: object) -> torch.Tensor:
    if isinstance(arg, torch.Tensor):
        return arg
    for kinds, dtype in NUMBER_DTYPES:
        if isinstance(arg, kinds):
            return torch.scalar_tensor(arg, dtype=dtype, device="cpu")  # type: ignore[arg-type]
    if isinstance(arg, (list, tuple)) and len(arg) > 0:
        return splitter.rows_as_tensor(arg, {"function": name, "argument": f"argument {position}"})
    converted = None if isinstance(arg, (list, tuple)) else to_torch(arg)
    if not isinstance(converted, torch.Tensor):
        raise TypeError(
            f"{name}: argument {position} is {a_type(arg)}, but the signature calls for a "
            "tensor, an array or a number. Pass static options by keyword, or use out=."
        )
    splitter.borrow_next()
    return converted


def _copied(tensor: torch.Tensor, clone: _Clone) -> torch.Tensor:
    """A copy of `tensor`, broadcast along the same dimensions."""
    if tensor.layout is not torch.strided or tensor.is_nested or 0 not in tensor.stride():
        return clone(tensor)
    stored = tensor[tuple([slice(None if stride else 1) for stride in tensor.stride()])]
    return clone(stored).expand(tensor.shape)


def to_save(splitter: Splitter, clone: _Clone = torch.clone) -> list[torch.Tensor]:
    """The tensors, with copies of those from arrays if a backward pass may read them.

    Autograd refuses a tensor that was changed in place, but cannot see a write to an array.
    """
    tensors = splitter.tensors
    is_tracked = modes.has_transforms() or True in [tensor.requires_grad for tensor in tensors]
    if not (is_tracked and torch.is_grad_enabled()):
        return tensors
    return [_copied(x, clone) if i in splitter.borrowed else x for i, x in enumerate(tensors)]


def split_keywords(name: str, splitter: Splitter, kwargs: Mapping[str, object]) -> Layout:
    if len(kwargs) == 0:
        return NO_KEYWORDS
    count = len(splitter.tensors)
    items = []
    for key, value in kwargs.items():
        if key == RECEIVER:
            items.append((key, splitter.refer(value)))
        else:
            items.append((key, splitter.split(value, arrays_as_tensors=False)))
        if len(splitter.tensors) > count:
            raise TypeError(
                f"{name}: {key}= holds a tensor, but keyword arguments are static and get no "
                "gradient. Pass it by position."
            )
    return ("dict", *items)


def split_callback(
    splitter: Splitter,
    fn: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> Layout:
    """The layout of ``(fn, args, kwargs)``. Its tensors are on the CPU."""

    def split(x: object) -> Layout:
        # Dynamo turns NumPy code into torch code, so an array may exist only as a tensor.
        tensor = splitter.array_as_tensor(x) if splitter.is_traced else None
        if tensor is not None:
            return splitter.split(tensor, arrays_as_tensors=False)
        # The callback may write to a list or a dict, so it must get that one and not a copy.
        if isinstance(x, (list, dict)) and not _holds_tensor(type(splitter), x, set()):
            return splitter.refer(x)
        return splitter.split(x, arrays_as_tensors=splitter.is_traced)

    layout = (
        "tuple",
        splitter.refer(fn),
        ("tuple", *[split(arg) for arg in args]),
        ("dict", *[(key, split(value)) for key, value in kwargs.items()]),
    )
    # Inductor loses the cudagraph_unsafe tag of an op with effects, but it leaves work on the
    # CPU out of a CUDA graph.
    splitter.tensors = [x if x.is_meta else x.cpu() for x in splitter.tensors]
    return layout


def _holds_tensor(kind: type[Splitter], x: object, seen: set[int], depth: int = 0) -> bool:
    if depth > _tree.MAX_DEPTH:
        return True  # for the Splitter to refuse
    splitter = kind()
    if splitter.is_array(x):
        return False
    if not isinstance(x, (list, tuple, dict)):
        splitter.split(x, arrays_as_tensors=False)
        return len(splitter.tensors) > 0
    if not splitter.is_traced:
        if id(x) in seen:
            return False
        seen.add(id(x))
    items = x.values() if isinstance(x, dict) else x
    # Not any(), which the Dynamo of torch 2.9 cannot trace under vmap.
    return sum([_holds_tensor(kind, v, seen, depth + 1) for v in items]) > 0

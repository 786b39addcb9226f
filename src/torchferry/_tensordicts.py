"""Opens a TensorDict or a tensorclass, and makes it again around new children.

One can hold only tensors. Around anything else, such as arrays, it becomes a dict.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch


def is_tensordict(cls: type) -> bool:
    """Whether `cls` is a TensorDict of any kind, or a tensorclass."""
    is_collection = getattr(sys.modules.get("tensordict"), "is_tensor_collection", None)
    return is_collection is not None and bool(is_collection(cls))


def opened(x: Any) -> tuple[Sequence[object], Sequence[Any], Callable[[list[Any]], Any]]:
    """The keys and the children of `x`, and the function that rebuilds it."""
    try:
        entries = {key: x.get(key) for key in x.keys()}  # noqa: SIM118 (iterating gives rows)
    except RuntimeError:  # a lazy stack of TensorDicts that differ in shape
        return range(len(x.tensordicts)), x.tensordicts, functools.partial(_restack, x.stack_dim)
    children = [_python_value(entry) for entry in entries.values()]
    return list(entries), children, functools.partial(_rebuild, x, entries, children)


def _holds_tensors(entry: object) -> bool:
    if is_tensordict(type(entry)):
        return not sys.modules["tensordict"].is_non_tensor(entry)
    return isinstance(entry, torch.Tensor)


def _python_value(entry: Any) -> object:
    """What a non-tensor entry stands for: one value, or an object array with one for each row."""
    if _holds_tensors(entry) or not is_tensordict(type(entry)):
        return entry
    has_rows = isinstance(entry, Mapping)
    return np.array(entry.tolist(), object) if has_rows else entry.data


def _rebuild(x: Any, entries: dict[str, Any], old: list[Any], new: list[Any]) -> Any:
    library = sys.modules["tensordict"]
    items = dict(zip(entries, new, strict=True))
    tensors = [key for key, entry in entries.items() if _holds_tensors(entry)]
    if not all(_holds_tensors(items[key]) for key in tensors):
        return items
    if not tensors or all(after is before for after, before in zip(new, old, strict=True)):
        return x.copy()
    first = tensors[0]
    added = items[first].ndim - entries[first].ndim  # collate adds a dimension
    for key in entries.keys() - tensors:
        items[key] = _stacked(items[key], x.batch_size) if added else entries[key]
    made = library.TensorDict(
        items,
        items[first].shape[: x.ndim + added],
        device=x.device if all(items[key].device == x.device for key in tensors) else None,
        names=[*[None] * added, *x.names],
    )
    return type(x).from_tensordict(made) if library.is_tensorclass(x) else made


def _stacked(values: Any, batch_size: torch.Size) -> object:
    """The non-tensor entry for `values`, which are those of samples with `batch_size`."""
    library = sys.modules["tensordict"]
    if isinstance(values, np.ndarray):
        return library.NonTensorStack.from_list(values.tolist())
    if values is None:
        return None
    values = values.tolist() if isinstance(values, torch.Tensor) else values
    return library.NonTensorStack(
        *(library.NonTensorData(v, batch_size=batch_size) for v in values)
    )


def _restack(dim: int, parts: list[Any]) -> Any:
    is_whole = all(is_tensordict(type(part)) for part in parts)
    return sys.modules["tensordict"].lazy_stack(parts, dim) if is_whole else parts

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


def has_rows(x: Any) -> bool:
    """Whether `x` is a TensorDict with a batch dimension."""
    return is_tensordict(type(x)) and x.ndim > 0


def is_non_tensor(x: object) -> bool:
    """Whether `x` is an entry of a TensorDict that wraps other values than tensors."""
    return is_tensordict(type(x)) and not _holds_tensors(x)


def entries_of(x: Any) -> dict[str, Any] | None:
    """The entries of `x`, or None for a lazy stack whose members differ in keys or shapes."""
    if _differs_in_keys(x):  # it lists only the keys that all members have
        return None
    if sys.modules["tensordict"].is_tensorclass(x):
        return dict(x.items())  # its `get` unwraps what is no tensor
    try:
        return {key: x.get(key) for key in x.keys()}  # noqa: SIM118 (iterating gives rows)
    except RuntimeError:
        return None


def _differs_in_keys(x: Any) -> bool:
    members = getattr(x, "tensordicts", ())
    if any(map(_differs_in_keys, members)):
        return True
    return len({frozenset(member.keys(include_nested=True)) for member in members}) > 1


def opened(x: Any) -> tuple[Sequence[object], Sequence[Any], Callable[[list[Any]], Any]]:
    """The keys and the children of `x`, and the function that rebuilds it."""
    entries = entries_of(x)
    if entries is None:
        members = x.unbind(x.stack_dim)
        return range(len(members)), members, functools.partial(_restack, x)
    children = [_python_value(entry) for entry in entries.values()]
    return list(entries), children, functools.partial(_rebuild, x, entries, children)


def may_mix_dtypes(samples: Sequence[Any]) -> bool:
    """Whether TensorDicts may hold tensors of several dtypes under one key."""
    found: dict[object, torch.dtype] = {}
    try:
        for sample in samples:
            for key, entry in sample.items(include_nested=True, leaves_only=True):
                is_tensor = isinstance(entry, torch.Tensor)
                if is_tensor and found.setdefault(key, entry.dtype) != entry.dtype:
                    return True
    except (AttributeError, KeyError, RuntimeError):  # no TensorDict, or an uneven lazy stack
        return True
    return False


def with_entries(x: Any, entries: dict[str, Any], rows: int) -> Any:
    """A TensorDict like `x` that holds `entries`, which have `rows` rows."""
    first = next((entry for entry in entries.values() if _holds_tensors(entry)), x)
    return _like(x, entries, (rows, *first.shape[1 : x.ndim]), x.names)


def stack(members: Sequence[Any], dim: int = 0) -> Any:
    """A lazy stack of TensorDicts or of non-tensor entries, which may differ in any way."""
    return sys.modules["tensordict"].lazy_stack(list(members), dim)


def _holds_tensors(entry: object) -> bool:
    if is_tensordict(type(entry)):
        return not sys.modules["tensordict"].is_non_tensor(entry)
    return isinstance(entry, torch.Tensor)


def _python_value(entry: Any) -> object:
    """What a non-tensor entry stands for: one value, or an object array with one for each row."""
    if _holds_tensors(entry) or not is_tensordict(type(entry)):
        return entry
    is_stack = isinstance(entry, Mapping)
    return np.array(entry.tolist(), object) if is_stack else entry.data


def _rebuild(x: Any, entries: dict[str, Any], old: list[Any], new: list[Any]) -> Any:
    items = dict(zip(entries, new, strict=True))
    tensors = [key for key, entry in entries.items() if _holds_tensors(entry)]
    if not all(_holds_tensors(items[key]) for key in tensors):
        return items
    if not tensors or all(after is before for after, before in zip(new, old, strict=True)):
        return x.copy()
    first = tensors[0]
    # collate adds a dimension. uncollate removes one, which here is no batch dimension.
    added = max(items[first].ndim - entries[first].ndim, 0)
    batch_size = items[first].shape[: x.ndim + added]
    for key in entries.keys() - tensors:
        items[key] = _stacked(items[key], batch_size[added:]) if added else entries[key]
    return _like(x, items, batch_size, [*[None] * added, *x.names])


def _like(x: Any, items: dict[str, Any], batch_size: Sequence[int], names: list[Any]) -> Any:
    library = sys.modules["tensordict"]
    stays = all(item.device == x.device for item in items.values() if _holds_tensors(item))
    made = library.TensorDict(items, batch_size, device=x.device if stays else None, names=names)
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


def _restack(x: Any, members: list[Any]) -> Any:
    if not all(is_tensordict(type(member)) for member in members):
        return members
    added = max(members[0].ndim - (x.ndim - 1), 0)  # collate adds a dimension
    return stack(members, x.stack_dim + added)

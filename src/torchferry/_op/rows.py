"""Maps a rule over the rows of a batch."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# Tensors by the index of the input or output that they belong to.
Vectors = dict[int, torch.Tensor]


def map_rows(
    function: Callable[..., Vectors], tensors: list[torch.Tensor], dims: list[int | None]
) -> Vectors:
    """``vmap(function, dims)(*tensors)``, or a loop if vmap cannot run the function."""
    pairs = list(zip(tensors, dims, strict=True))
    size = next(tensor.shape[0] for tensor, dim in pairs if dim == 0)
    try:
        with _JoinByPadding() if isinstance(size, torch.SymInt) else contextlib.nullcontext():
            mapped: Vectors = torch.vmap(function, tuple(dims))(*tensors)
        return mapped
    except RuntimeError:
        pass  # A fault of the function itself comes up again below.
    rows = [function(*[t if dim is None else t[row] for t, dim in pairs]) for row in range(size)]
    shared = [index for index in rows[0] if all(index in row for row in rows)]
    return {index: torch.stack([row[index] for row in rows]) for index in shared}


class _JoinByPadding(TorchFunctionMode):
    """Under vmap, torch's cat and stack fix a symbolic batch size: one graph for each size."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.cat, torch.stack) and args and kwargs.keys() <= {"dim"}:
            tensors, dim = args[0], args[1] if len(args) > 1 else kwargs.get("dim", 0)
            if func is torch.stack:
                tensors = [tensor.unsqueeze(dim) for tensor in tensors]
            if _fit_together(tensors, dim):
                return _cat(tensors, dim % tensors[0].ndim)
        return func(*args, **kwargs)


def _fit_together(tensors: Sequence[torch.Tensor], dim: int) -> bool:
    if not tensors or not all(-t.ndim <= dim < t.ndim for t in tensors):
        return False
    kinds = [(t.dtype, t.shape[: dim % t.ndim], t.shape[dim % t.ndim + 1 :]) for t in tensors]
    return all(kind == kinds[0] for kind in kinds)


def _cat(tensors: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
    total = sum(tensor.shape[dim] for tensor in tensors)
    start, padded = 0, []
    for tensor in tensors:
        end = start + tensor.shape[dim]
        untouched = (0, 0) * (tensor.ndim - 1 - dim)
        padded.append(torch.nn.functional.pad(tensor, (*untouched, start, total - end)))
        start = end
    return sum(padded[1:], padded[0])

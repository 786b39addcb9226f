"""Maps a function over a batch: under vmap where that can run it, and otherwise in a loop."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

# Takes values and gives values. Any of them may be something other than a tensor.
RowFunction = Callable[[Sequence[Any]], Sequence[Any]]
Mapper = Callable[[RowFunction, Sequence[bool], Sequence[Any]], list[Any]]


def vectorised(function: RowFunction, mapped: Sequence[bool], values: Sequence[Any]) -> list[Any]:
    """`function` under vmap, over the first axis of each of the `values` that is `mapped`."""
    results: list[Any] = []

    def on_row(*slices: torch.Tensor) -> list[torch.Tensor]:
        rest = iter(slices)
        row = [next(rest) if m else value for value, m in zip(values, mapped, strict=True)]
        results.extend(function(row))
        return [result for result in results if isinstance(result, torch.Tensor)]

    batches = iter(torch.vmap(on_row)(*[v for v, m in zip(values, mapped, strict=True) if m]))
    return [next(batches) if isinstance(result, torch.Tensor) else result for result in results]


def looped(function: RowFunction, mapped: Sequence[bool], values: Sequence[Any]) -> list[Any]:
    """As `vectorised`, one row at a time. The batch must not be empty.

    A result that is None in only some rows, as the gradient of an unused input is, is zero there.
    """
    size = next(len(value) for value, m in zip(values, mapped, strict=True) if m)
    columns = [v.unbind() if m else [v] * size for v, m in zip(values, mapped, strict=True)]
    rows = [function(row) for row in zip(*columns, strict=True)]
    return [_stacked(results) for results in zip(*rows, strict=True)]


def _stacked(results: Sequence[Any]) -> Any:
    tensor = next((result for result in results if isinstance(result, torch.Tensor)), None)
    if tensor is None:
        return results[0]
    return torch.stack([torch.zeros_like(tensor) if r is None else r for r in results])


def vectorised_or_looped(
    function: RowFunction,
    mapped: Sequence[bool],
    values: Sequence[Any],
    *,
    vectorise: Mapper = vectorised,
    loop: Mapper = looped,
) -> list[Any]:
    """`function` on each row. A caller may wrap either way of running it in steps of its own."""
    # vmap cannot run code that branches on values, and some of its rules fail on an empty batch.
    # A fault of the function itself comes up again in the loop.
    with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError):
        return vectorise(function, mapped, values)
    return loop(function, mapped, values)

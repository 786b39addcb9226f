"""allow_numpy: other people's .numpy() calls, by the rules of to_numpy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from torchferry._api import to_numpy


@contextmanager
def allow_numpy() -> Iterator[None]:
    """Make ``t.numpy()``, ``np.asarray(t)`` and ``t.tolist()`` follow the rules of `to_numpy`.

    Use it, as a context manager or a decorator, around code that you cannot change. It nests, and
    affects only the current thread. No gradient flows through the values that are read.

    Examples
    --------
    >>> import numpy as np, torch, torchferry
    >>> @torchferry.allow_numpy()
    ... def scaled(x):
    ...     return x.sum() / float(np.median(x))
    >>> torch.func.grad(scaled)(torch.tensor([1.0, 2.0, 4.0]))
    tensor([0.5000, 0.5000, 0.5000])
    """
    with _Reader():
        yield


class _Reader(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is torch.Tensor.numpy:
            func = _numpy
        elif func is torch.Tensor.__array__:
            func = _array
        elif func is torch.Tensor.tolist:
            func = _tolist
        return func(*args, **(kwargs or {}))


def _numpy(tensor: torch.Tensor, *, force: bool = False) -> Any:
    return to_numpy(tensor)


def _array(tensor: torch.Tensor, dtype: Any = None) -> np.ndarray:
    values = to_numpy(tensor)
    array: np.ndarray = values.toarray() if hasattr(values, "toarray") else np.asarray(values)
    return array if dtype is None else array.astype(dtype, copy=False)


def _tolist(tensor: torch.Tensor) -> Any:
    if tensor.is_nested:
        return [row.tolist() for row in to_numpy(tensor)]
    return _array(tensor).tolist()

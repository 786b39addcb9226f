"""to_numpy and to_torch: the public functions, which pick the path that a call takes."""

from typing import Any

from torch.compiler import is_dynamo_compiling

from torchferry._convert import compiled, general
from torchferry._convert.compiled import is_watched
from torchferry._errors import Refusal
from torchferry._native import core as native


def to_numpy(x: Any, /, *, dtype: Any = None, copy: bool | None = None) -> Any:
    """Convert every tensor, and every other array, in a structure to NumPy.

    Tensors may be on any device, require grad, or be under ``grad``, ``jvp`` or
    ``functionalize``. A view of memory that autograd, a transform or a read-only owner depends
    on is read-only.

    Parameters
    ----------
    x
        A tensor or an array of any library, or a structure of them. Other leaves pass through.
    dtype
        A NumPy or torch dtype, its name, or a mapping from source to target dtype. By default
        dtypes are kept bit for bit; bfloat16 and float8 become `ml_dtypes` types.
    copy
        None shares memory where that is safe, True always copies, and False shares or raises
        ValueError.

    Returns
    -------
    Any
        The structure of `x`, with the same container types.

    Raises
    ------
    RuntimeError
        If a tensor is batched by ``vmap`` or is being traced. See `numpy_op`.

    Examples
    --------
    >>> import torch, torchferry
    >>> torchferry.to_numpy({"name": "a", "w": torch.ones(2, requires_grad=True)})
    {'name': 'a', 'w': array([1., 1.], dtype=float32)}
    """
    if is_dynamo_compiling() or is_watched():
        return compiled.to_numpy(x, dtype, copy)
    try:
        if dtype is None and copy is None:
            result = native.to_numpy(x, general.numpy_leaf)
            if result is not NotImplemented:
                return result
        return general.to_numpy(x, dtype, copy)
    except Refusal as refusal:
        raise refusal.error("to_numpy", "x") from None


def to_torch(
    x: Any,
    /,
    *,
    dtype: Any = None,
    device: Any = None,
    copy: bool | None = None,
    fill_value: Any = None,
) -> Any:
    """Convert every array in a structure to a tensor.

    A table becomes a dict of columns. Read-only memory is shared copy-on-write: the tensor
    may be written to, and the source never changes.

    Parameters
    ----------
    x
        An array or table of any library, a tensor, or a structure of them. Other leaves,
        and arrays with no tensor form, pass through a structure.
    dtype
        A NumPy or torch dtype, its name, or a mapping from source to target dtype. By default
        dtypes are kept bit for bit.
    device
        Where the tensors go. By default each stays where its data is.
    copy
        None shares memory where that is safe, True always copies, and False shares or raises
        ValueError.
    fill_value
        What nulls and masked elements become. Without it they raise ValueError.

    Returns
    -------
    Any
        The structure of `x`, with the same container types.

    Examples
    --------
    >>> import numpy as np, torchferry
    >>> batch = {"x": np.arange(3.0)[::-1], "label": np.array([0, 1, 1])}
    >>> torchferry.to_torch(batch, dtype={"float64": "float32"})
    {'x': tensor([2., 1., 0.]), 'label': tensor([0, 1, 1])}
    """
    if is_dynamo_compiling() or is_watched():
        return compiled.to_torch(x, dtype, device, copy, fill_value)
    try:
        if dtype is None and device is None and copy is None and fill_value is None:
            result = native.to_torch(x, general.torch_leaf)
            if result is not NotImplemented:
                return result
        return general.to_torch(x, dtype, device, copy, fill_value)
    except Refusal as refusal:
        raise refusal.error("to_torch", "x") from None

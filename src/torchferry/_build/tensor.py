"""tensor: one tensor from nested data."""

import functools
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from torchferry._build import dynamo, general
from torchferry._build.options import Options, checked_pad
from torchferry._convert import compiled
from torchferry._errors import Refusal
from torchferry._native import core as native
from torchferry._rules import dtypes


def tensor(
    data: Any,
    /,
    *,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    pad: Any = None,
    layout: torch.layout = torch.strided,
    fill_value: Any = None,
) -> torch.Tensor:
    """Build one new tensor from nested data.

    The result has the values, shape and dtype that `torch.tensor` gives wherever that is
    right. Unlike it, this stacks tensor leaves and keeps their gradients, keeps symbolic sizes
    symbolic, and never lets ragged rows or an integer that does not fit pass in silence.

    Parameters
    ----------
    data
        Numbers, tensors, arrays of any library, storages or tables, alone or in nested
        sequences.
    dtype
        A torch or NumPy dtype, or its name. By default, the promotion of the leaves' dtypes.
    device
        By default, torch's default device if one is set, else that of the tensor leaves.
    requires_grad
        If true, the result is a new leaf of the autograd graph.
    pin_memory
        If true, a CPU result is in page-locked memory.
    pad
        The number that fills out short rows, in every dimension.
    layout
        ``torch.jagged`` gives a nested tensor whose rows keep their own lengths.
    fill_value
        What None, nulls and masked elements become.

    Returns
    -------
    torch.Tensor
        A tensor that shares no memory with `data`.

    Raises
    ------
    ValueError
        If rows are ragged, values are missing, or a list contains itself.
    TypeError
        If a leaf is not numeric.
    OverflowError
        If a value is outside the range of an integer dtype.
    MemoryError
        If the result is too large to allocate.

    Examples
    --------
    >>> import torch, torchferry
    >>> torchferry.tensor([[1, 2, 3], [4]], pad=0)
    tensor([[1, 2, 3],
            [4, 0, 0]])
    >>> x = torch.tensor(2.0, requires_grad=True)
    >>> torchferry.tensor([x * x, 2 * x, 1]).sum().backward()
    >>> x.grad
    tensor(6.)
    """
    if layout is torch.strided and not (is_dynamo_compiling() or pin_memory):
        made = native.build(data, dtype, pad, False, None, None)
        if made is not None:
            made = made if device is None else made.to(device=device)
            return _new_leaf(made) if requires_grad else made
    options = dtype, device, requires_grad, pin_memory, pad, layout, fill_value
    return dynamo.call(_checked, "tensor", data, *options)


def _checked(
    data: Any,
    dtype: Any,
    device: Any,
    requires_grad: bool,
    pin_memory: bool,
    pad: Any,
    layout: torch.layout,
    fill_value: Any,
) -> torch.Tensor:
    if layout != torch.strided and layout != torch.jagged:
        raise ValueError(f"tensor: layout must be torch.strided or torch.jagged, not {layout}.")
    if layout == torch.jagged and pad is not None:
        raise ValueError("tensor: pad= and layout=torch.jagged exclude each other. Pass one.")
    options = Options(
        dtype=_checked_dtype(dtype),
        device=None if device is None else torch.device(device),
        pad=checked_pad(pad, "tensor"),
        jagged=layout == torch.jagged,
        fill_value=fill_value,
        empty=functools.partial(torch.empty, pin_memory=True) if pin_memory else None,
    )
    try:
        made = general.build(data, options)
    except Refusal as refusal:
        raise refusal.error("tensor", "data") from None
    if pin_memory and made.is_cpu:
        made = made.pin_memory()  # no copy, if it was built in pinned memory
    return _new_leaf(made) if requires_grad else made


def _checked_dtype(dtype: Any) -> torch.dtype | None:
    if dtype is None:
        return None
    if isinstance(dtype, torch.dtype):
        if not (dtype.is_floating_point or dtype.is_complex or dtype in native.DTYPES):
            raise TypeError(f"tensor: dtype={dtype} does not hold plain numbers. Pass another.")
        return dtype
    if is_dynamo_compiling() and (known := compiled.constant_dtype(dtype)) is not None:
        return known
    try:
        return dtypes.torch_dtype(dtype)
    except TypeError as error:
        raise TypeError(f"tensor: {error}") from None


def _new_leaf(made: torch.Tensor) -> torch.Tensor:
    if not (made.is_floating_point() or made.is_complex()):
        raise TypeError(
            f"tensor: data has dtype {made.dtype}, which cannot require gradients. "
            "Pass a floating-point dtype=."
        )
    return (made.detach() if made.requires_grad else made).requires_grad_()

"""Builds from lists of nothing but tensors, in one torch call and with no walk in Python."""

from itertools import chain
from typing import Any

import torch

from torchferry._build.assemble import is_plain
from torchferry._build.options import Options
from torchferry._build.values import check_pad
from torchferry._compat import modes

_TENSORS = {torch.Tensor, torch.nn.Parameter}
_ROWS = {list, tuple}
# Beyond these, the lists may be cyclic or describe a huge tensor, which the walk finds out.
_MAX_LEVELS = 8
_MAX_ITEMS = 1 << 20


def stack_tensors(data: Any, options: Options) -> torch.Tensor | None:
    """The tensor for regular lists of dense tensors, or None if `data` must be walked."""
    if options.jagged or options.empty is not None:
        return None
    shape, leaves = _unnest(data)
    if not shape or not set(map(type, leaves)) <= _TENSORS:
        return None
    first = leaves[0]
    if first.layout != torch.strided or first.is_nested or first.is_quantized:
        return None
    dtypes = {leaf.dtype for leaf in leaves}
    if len(dtypes) > 1 or options.dtype not in (None, first.dtype):
        return None
    try:
        if options.pad is not None:
            return _pad(leaves, options.pad) if len(shape) == 1 else None
        made = torch.stack(leaves)
    except RuntimeError:
        return None  # the walk says which leaf is at fault
    return made if len(shape) == 1 else made.view(*shape, *made.shape[1:])


def _unnest(data: Any) -> tuple[list[int], Any]:
    """The lengths of the regular levels of lists in `data`, and the items below them."""
    shape: list[int] = []
    items: Any = (data,)
    while type(items[0]) in _ROWS:
        length = len(items[0])
        if len(shape) == _MAX_LEVELS or not 0 < length * len(items) <= _MAX_ITEMS:
            return [], None
        if shape and (not set(map(type, items)) <= _ROWS or set(map(len, items)) != {length}):
            return [], None
        shape.append(length)
        items = tuple(chain.from_iterable(items))
    return shape, items


def _pad(rows: Any, pad: Any) -> torch.Tensor | None:
    # pad_sequence takes its value as a double, and its backward pass is quadratic in the rows.
    if type(pad) is not float and not (type(pad) is int and abs(pad) <= 2**24):
        return None
    if modes.is_intercepted() or not all(is_plain(row) and row.ndim for row in rows):
        return None
    if len({row.shape[1:] for row in rows}) > 1:
        return None
    check_pad(pad, rows[0].dtype)
    return torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=pad)

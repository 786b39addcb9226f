"""The commonest call of collate, with as little Python as it can have.

The samples are dicts, tuples or lists, and no option but ``dtype=`` is given. The C core writes
each field of numbers, arrays or tensors, and any other field goes the way of `batches`.
"""

from typing import Any

import numpy as np
import torch

from torchferry._build import batches, nested
from torchferry._build.eager import EAGER
from torchferry._compat import registries
from torchferry._errors import Refusal
from torchferry._memory.batches import hand_over
from torchferry._native import core as native
from torchferry._rules.options import Options

_LEAVES = frozenset(
    {torch.Tensor, np.ndarray, np.memmap, bool, int, float, np.int64, np.float32, np.float64}
)


def collate(samples: Any, options: Options) -> Any:
    """The batch of `samples`, or None if they are not containers of one type and one shape."""
    columns = native.columns(samples)
    if columns is None:
        return None
    functions = registries.collate_functions()
    custom = tuple(types for types, _ in functions) if functions else ()
    if custom and isinstance(samples[0], custom):
        return None
    empty, dtype = hand_over.allocator(), options.dtype or options.casts or None
    for key, column in columns.items() if type(columns) is dict else enumerate(columns):
        made: object = NotImplemented
        if type(column[0]) in _LEAVES and not (custom and isinstance(column[0], custom)):
            made = native.build(column, dtype=dtype, empty=empty, real=options.real)
        if made is None or made is NotImplemented:
            try:
                made = _by_python(column, options._replace(empty=empty), is_declined=made is None)
            except Refusal as refusal:
                refusal.inside(key)
                raise
        columns[key] = made
    return columns


def _by_python(column: Any, options: Options, is_declined: bool) -> object:
    first = column[0]
    if is_declined and not (isinstance(first, np.ndarray) and first.dtype.kind not in "biufc"):
        return nested.build(column, options, EAGER, is_declined)
    return batches.field(column, options, EAGER)

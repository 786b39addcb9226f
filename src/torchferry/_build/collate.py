"""collate: one batch from a list of samples."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling
from torch.utils.data import get_worker_info

from torchferry import _readers, _tree
from torchferry._build import dynamo, fields, general
from torchferry._build.options import Options
from torchferry._build.padding import Padding, is_data
from torchferry._compat import registries
from torchferry._compat import storage as compat_storage
from torchferry._errors import Refusal, type_name
from torchferry._native import core as native

# Real samples are shallower than this. Below it, parts that samples share are collated once.
_REMEMBER_BELOW = 8
_COMMON = frozenset({np.ndarray, np.memmap, int, float, bool, np.float64, np.float32, np.int64})


def collate(samples: Sequence[Any], /, *, pad: Any = None) -> Any:
    """Build a batch from a list of samples: a faster, stricter ``default_collate``.

    Pass it to a DataLoader as `collate_fn`, through `functools.partial` to set `pad`.
    In a worker, the batch is written straight into shared memory.

    Parameters
    ----------
    samples
        Numbers, strings, tensors or arrays of any library, alone or in structures that are
        alike.
    pad
        A number, or a mapping from field name to number. In those fields, lists of numbers
        and arrays become one tensor, with short rows filled out by that number.

    Returns
    -------
    Any
        The structure of one sample, with a new first dimension on each leaf.

    Examples
    --------
    >>> import torchferry
    >>> samples = [{"tokens": [7, 8, 9], "label": 1}, {"tokens": [5], "label": 0}]
    >>> torchferry.collate(samples, pad={"tokens": 0})
    {'tokens': tensor([[7, 8, 9],
            [5, 0, 0]]), 'label': tensor([1, 0])}
    """
    return dynamo.call(_collate, "collate", samples, pad)


def _collate(samples: Sequence[Any], pad: Any, use_core: bool = True) -> Any:
    if type(samples) is not list and type(samples) is not tuple:
        if isinstance(samples, (str, bytes, Mapping)) or not hasattr(samples, "__len__"):
            raise TypeError(f"collate: samples must be a list, not a {type_name(samples)}.")
        samples = list(samples)
    if not samples:
        raise ValueError("collate: samples is empty. A batch needs at least one sample.")
    padding = Padding(pad)
    try:
        batch = _Collator(padding, use_core).column(samples, padding.everywhere, ())
    except Refusal as refusal:
        raise refusal.error("collate", "batch") from None
    padding.check_all_found()
    return batch


def collate_py(samples: Sequence[Any], /, *, pad: Any = None) -> Any:
    """`collate` by the Python twin of the C core."""
    return _collate(samples, pad, use_core=False)


class _Collator:
    """One call of collate. A column is the values that all samples have in one place."""

    def __init__(self, padding: Padding, use_core: bool) -> None:
        self._padding = padding
        self._is_eager = not is_dynamo_compiling()
        self._use_core = use_core and self._is_eager
        self._custom = registries.collate_functions() if self._is_eager else []
        in_worker = self._is_eager and get_worker_info() is not None
        self._empty = _empty_shared if in_worker else None
        self._done: dict[tuple[Any, ...], tuple[Any, Any]] = {}

    def column(self, column: Sequence[Any], pad: Any, ancestors: tuple[Any, ...]) -> Any:
        first = column[0]
        for types, function in self._custom:
            if isinstance(first, types):
                return function(column)
        if self._use_core and type(first) in _COMMON:
            dtype = torch.float64 if type(first) is float else None
            made = native.build(column, dtype, pad, False, self._empty, None)
            if made is not None:
                return made
        if isinstance(first, (str, bytes)):
            return column
        if pad is not None and is_data(column, is_sample=len(ancestors) == 0):
            return self._tensor(column, Options(pad=pad, real=torch.float64))
        if self._is_eager and len(ancestors) > _REMEMBER_BELOW:
            key = (pad, *map(id, column))
            if key not in self._done:
                self._done[key] = column, self._split(column, pad, ancestors)
            return self._done[key][1]
        return self._split(column, pad, ancestors)

    def _split(self, column: Sequence[Any], pad: Any, ancestors: tuple[Any, ...]) -> Any:
        node = fields.split(column, self._use_core)
        if node is None:
            return self._leaves(column, pad)
        ancestors = _tree.descend(ancestors, column[0])
        batches = []
        for key, child in zip(node.keys, node.children, strict=True):
            try:
                batches.append(self.column(child, self._padding.of_field(key, pad), ancestors))
            except Refusal as refusal:
                refusal.inside(key)
                raise
        return node.rebuild(batches)

    def _leaves(self, column: Sequence[Any], pad: Any) -> Any:
        first = column[0]
        is_float = isinstance(first, float) and not isinstance(first, np.generic)
        try:
            return self._tensor(column, Options(torch.float64 if is_float else None, pad=pad))
        except Refusal as refusal:
            if refusal.kind is not TypeError or not _readers.is_array_like(first):
                raise
            stacked = fields.stack_formless(column)
            if stacked is None:
                raise
            return stacked

    def _tensor(self, column: Sequence[Any], options: Options) -> torch.Tensor:
        return general.build(column, options._replace(empty=self._empty), use_core=self._use_core)


def _empty_shared(*size: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """torch.empty, in memory that a worker hands to its DataLoader with no copy."""
    shape = size[0] if isinstance(size[0], tuple) else size
    out = torch.empty(0, dtype=dtype, device=device)
    if 0 in shape:
        return out.view(shape)
    return out.set_(compat_storage.new_shared_storage(math.prod(shape) * dtype.itemsize)).resize_(
        shape
    )

"""One batch from a list of samples, place by place."""

from collections.abc import Mapping, Sequence
from itertools import count, repeat
from typing import Any

import numpy as np
import torch

from torchferry import _readers
from torchferry._build import fields, nested, selection
from torchferry._build.eager import Eager
from torchferry._build.selection import Column, Columns, Selection
from torchferry._containers import kind_of, open_node
from torchferry._convert import records
from torchferry._errors import Refusal, a_type, each
from torchferry._readers.alignment import Alignment
from torchferry._readers.source import Dense
from torchferry._rules import dtypes
from torchferry._rules.options import Options
from torchferry._tensordicts import is_tensordict, may_mix_dtypes

# Real samples are shallower than this. Below it, parts that samples share are collated once.
_REMEMBER_BELOW = 8
# A column that starts with one of these is one tensor.
_NUMERIC = (torch.Tensor, int, float, bool, np.float64, np.float32, np.int64)
_ARRAYS = (np.ndarray, np.memmap)


def collate(samples: Any, options: Options, steps: Eager) -> Any:
    """The batch of `samples`."""
    is_unread = type(samples) is Selection and samples.is_unread()
    if not (is_unread or type(samples) is list or type(samples) is tuple):
        if isinstance(samples, (str, bytes, Mapping)) or not hasattr(samples, "__len__"):
            raise TypeError(f"collate: samples must be a list, not {a_type(samples)}.")
        samples = list(samples)
    if not samples:
        raise ValueError("collate: samples is empty. A batch needs at least one sample.")
    empty = steps.allocator()
    collator, allocating = _Collator(steps), options._replace(empty=empty) if empty else options
    if is_unread:
        batch = collator.gather(samples.columns, samples.indices, allocating)
    else:
        batch = collator.column(samples, allocating, ())
    batch = records.alone(batch)
    options.check_names()
    return batch


def field(values: Sequence[object], options: Options, steps: Eager) -> object:
    """The batch of one field, from its value in each sample."""
    return _Collator(steps).column(values, options, (values,))


class _Collator:
    """One call of collate. A column is the values that all samples have in one place."""

    def __init__(self, steps: Eager) -> None:
        self._steps = steps
        self._custom = steps.collate_functions()
        self._done: dict[tuple[int, ...], tuple[object, ...]] = {}

    def gather(self, column: Column | Columns, indices: np.ndarray, options: Options) -> object:
        """What `column` makes of the rows `indices` of a table, without making the rows."""
        if not (options.keep or (self._custom and self._is_custom(column, indices))):
            if isinstance(column, dict):
                node = open_node(column)
                assert node is not None
                by_field = options.fields(node.keys)
                made = each(self.gather, column, node.children, repeat(indices), by_field)
                return records.rebuild(node, made, options)
            try:
                if (batch := column.batch(indices, options)) is not None:
                    return batch
            except Refusal:
                pass  # the rows give the same outcome as any other samples, in the same words
        return self.column(selection.values(column, indices), options, (None,))

    def _is_custom(self, column: Column | Columns, indices: np.ndarray) -> bool:
        (first,) = selection.values(column, indices[:1])
        return any(isinstance(first, types) for types, _ in self._custom)

    def column(
        self, column: Sequence[Any], options: Options, ancestors: tuple[object, ...]
    ) -> object:
        if options.keep:
            return list(column)
        first = column[0]
        for types, function in self._custom:
            if isinstance(first, types) and not _needs_our_rules(column, options):
                return function(column)
        if options.fill_value is not None and options.dtype is None:
            options = _with_own_dtype(column, options, self._steps)
        cls = type(first)
        if cls in _NUMERIC or (cls in _ARRAYS and first.dtype.kind in "biufc"):
            return nested.build(column, options, self._steps)
        if first is None:
            present = [value for value in column if value is not None]
            if not present and "fill_value" not in options.named:
                return None
            first = present[0] if present else None
        if isinstance(first, (str, bytes)):
            refuse_named_dtype(options)
            return column
        if options.pad is not None and fields.holds_rows(column, is_sample=len(ancestors) == 0):
            return nested.build(column, options, self._steps)
        if not self._steps.has_identities:
            return self._split(column, options, ancestors)
        if kind_of(type(first)) is None:
            column = _read_each(column, options)
            stacked = _stack_formless(column, options)
            if stacked is not None:
                return stacked
        if len(ancestors) <= _REMEMBER_BELOW:
            return self._split(column, options, ancestors)
        key = (id(options), *map(id, column))
        if key not in self._done:
            self._done[key] = column, options, self._split(column, options, ancestors)
        return self._done[key][2]

    def _split(
        self, column: Sequence[Any], options: Options, ancestors: tuple[object, ...]
    ) -> object:
        node = self._steps.split(column, options)
        if node is None:
            return nested.build(column, options, self._steps)
        ancestors = self._steps.descend(ancestors, column[0])
        batches = []
        for key, child, own in zip(
            node.keys, node.children, options.fields(node.keys), strict=True
        ):
            try:
                batches.append(self.column(child, own, ancestors))
            except Refusal as refusal:
                refusal.inside(key)
                raise
        return records.rebuild(node, batches, options)


def _with_own_dtype(column: Sequence[Any], options: Options, steps: Eager) -> Options:
    """Where None is filled among arrays of one dtype, keep that dtype if it holds the value.

    Otherwise the dtype of a field would depend on whether its batch has a missing value.
    """
    present = [value for value in column if value is not None]
    if len(present) == len(column):
        return options
    if not all(isinstance(value, (torch.Tensor, np.ndarray, np.generic)) for value in present):
        return options
    voters = [v for v in present if getattr(v, "is_nested", False) or not steps.is_empty(v.shape)]
    found = [dtypes.TO_TORCH.get(value.dtype, value.dtype) for value in voters or present]
    if not found or not isinstance(found[0], torch.dtype) or any(d != found[0] for d in found):
        return options
    dtype = options.tensor_dtype(found[0])
    return options._replace(dtype=dtype) if steps.holds(dtype, options.fill_value) else options


def _needs_our_rules(column: Sequence[object], options: Options) -> bool:
    """Whether these are TensorDicts, whose own collate function would ignore an option or round."""
    asked = options.dtype, options.casts, options.pad, options.by_name
    is_asked = options.nan_is_missing or any(option is not None for option in asked)
    return is_tensordict(type(column[0])) and (is_asked or may_mix_dtypes(column))


def _read_each(column: Sequence[object], options: Options) -> list[object]:
    """`column` with a description for each array-like, of which some can be read only once."""
    distinct: dict[int, tuple[int, object]] = {}
    for index, value in enumerate(column):
        distinct.setdefault(id(value), (index, value))
    alignment = Alignment()

    def describe(value: object) -> object:
        source = _readers.read(value, options)
        return alignment.aligned(source) if isinstance(source, Dense) else source or value

    read = each(describe, *zip(*distinct.values(), strict=True))
    by_id = dict(zip(distinct, read, strict=True))
    return [by_id[id(value)] for value in column]


def _stack_formless(column: Sequence[object], options: Options) -> np.ndarray | None:
    """Arrays of strings, dates or objects as one NumPy array. None for any other column."""
    arrays = []
    for source in column:
        if not isinstance(source, Dense) or source.array is None:
            return None
        if dtypes.number_kind(source.dtype):
            return None
        arrays.append(source.array)
    if _may_hold_numbers(arrays, options):
        return None
    refuse_named_dtype(options)

    _readers.ndarrays.refuse_bytes(arrays[0].dtype)
    each(lambda array: _check_alike(array, arrays[0], options), count(), arrays)
    is_masked = any(_readers.ndarrays.is_masked(array) for array in arrays)
    stacked: np.ndarray = (np.ma.stack if is_masked else np.stack)(arrays)
    return stacked


def _may_hold_numbers(arrays: list[np.ndarray], options: Options) -> bool:
    if any(array.dtype.kind != "O" for array in arrays):
        return False
    for array in arrays:
        found = _readers.numbers(_readers.source.view(array), options)
        if found is None:
            if not all(isinstance(item, torch.Tensor) for item in array.flat):
                return False
        elif found.is_typed and options.array_dtype(found.dtype).kind == "O":
            return False
    return True


def _check_alike(array: np.ndarray, first: np.ndarray, options: Options) -> None:
    if array.shape != first.shape or array.dtype.kind != first.dtype.kind:
        raise Refusal(
            ValueError,
            f"has shape {array.shape} and dtype {array.dtype}, but in the first sample it has "
            f"{first.shape} and {first.dtype}. Make them alike first.{options.keep_advice()}",
        )


def refuse_named_dtype(options: Options) -> None:
    """Refuse a field that holds no numbers, if ``dtypes=`` names it."""
    if "dtypes" in options.named:
        raise Refusal(TypeError, "does not hold numbers, so it has no dtype. Drop it from dtypes=.")

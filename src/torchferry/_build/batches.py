"""One batch from a list of samples, place by place."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchferry import _readers
from torchferry._build import fields, flat_field, formless, nested
from torchferry._build.eager import Eager
from torchferry._build.selection import TextRow
from torchferry._containers import Node, kind_of
from torchferry._convert import encoding, records
from torchferry._errors import Refusal, a_type, each
from torchferry._readers.alignment import Alignment
from torchferry._readers.source import Dense, Ragged
from torchferry._rules import dtypes
from torchferry._rules.layout import padding
from torchferry._rules.options import Options
from torchferry._tensordicts import is_tensordict, may_mix_dtypes

# Real samples are shallower than this. Below it, parts that samples share are collated once.
_REMEMBER_BELOW = 8
# A column that starts with one of these is one tensor.
_NUMERIC = (torch.Tensor, int, float, bool, np.float64, np.float32, np.int64)
_ARRAYS = (np.ndarray, np.memmap)


def collate(samples: Any, options: Options, steps: Eager) -> Any:
    """The batch of `samples`."""
    if not (type(samples) is list or type(samples) is tuple):
        if is_tensordict(type(samples)) and samples.batch_dims:  # as from a DataLoader over one
            samples = samples.unbind(0)
        if isinstance(samples, (str, bytes, Mapping)) or not hasattr(samples, "__len__"):
            raise TypeError(f"collate: samples must be a list, not {a_type(samples)}.")
        samples = list(samples)
    if not samples:
        raise ValueError("collate: samples is empty. A batch needs at least one sample.")
    empty = steps.allocator()
    collator, allocating = _Collator(steps), options._replace(empty=empty) if empty else options
    batch = collator.column(samples, allocating, ())
    options.check_codes()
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
        self._done: dict[tuple[object, ...], tuple[object, ...]] = {}

    def column(
        self, column: Sequence[Any], options: Options, ancestors: tuple[object, ...]
    ) -> object:
        if options.keep:
            return list(column)
        if options.flat is not None and options.vocabulary is None:
            joined = self._steps.try_join(column, options)
            if joined is not None:
                return joined
        first = column[0]
        for types, function in self._custom:
            if isinstance(first, types) and not _needs_our_rules(column, options):
                return function(column)
        if first is None:
            first = fields.first_present(column)
            is_named = "fill_value" in options.named or "flat" in options.named
            if first is None and not is_named and options.vocabulary is None:
                return None
        is_sample = len(ancestors) == 0
        if options.takes_ragged() and not is_sample and isinstance(first, (list, np.ndarray)):
            node = fields.split_lists_of_dicts(column)
            if node is not None:
                return self._lists_of_dicts(column, node, options, ancestors)
        if options.vocabulary is not None and not _is_record(first):
            return self._codes(column, first, options)
        if options.fill_value is not None and options.dtype is None:
            options = _with_own_dtype(column, options, self._steps)
        cls = type(first)
        if cls in _NUMERIC or (cls in _ARRAYS and first.dtype.kind in "biufc"):
            return self._numbers(column, first, options)
        if isinstance(first, (str, bytes)) or (isinstance(first, list) and _has_text_rows(column)):
            formless.refuse_named_dtype(options)
            if "flat" in options.named:
                raise padding.no_rows("flat")
            return column
        if options.takes_ragged() and (
            fields.holds_rows(column, is_sample) or ("flat" in options.named and cls is list)
        ):
            return self._numbers(column, first, options)
        if not self._steps.has_identities:
            return self._split(column, options, ancestors)
        if kind_of(cls) is None:
            if encoding.is_time(first):
                return formless.stack_times(column, options)
            column = formless.with_ticks(_read_each(column, options), options)
            stacked = formless.stack(column, options)
            if stacked is not None:
                return stacked
        if len(ancestors) <= _REMEMBER_BELOW:
            return self._split(column, options, ancestors)
        key = (id(options), *map(id, column))
        if key not in self._done:
            self._done[key] = column, options, self._split(column, options, ancestors)
        return self._done[key][2]

    def _numbers(self, column: Sequence[Any], first: Any, options: Options) -> object:
        if options.flat is None:
            return nested.build(column, options, self._steps)
        if "flat" not in options.named and not _has_dimensions(first):
            return nested.build(column, options._replace(flat=None), self._steps)
        if options.flat.axis != 0 and self._steps.has_identities:
            column = _read_each(column, options)  # which aligns them before their axes move
        return flat_field.build(column, options, self._steps)

    def _codes(self, column: Sequence[Any], first: Any, options: Options) -> object:
        are_missing_rows = first is None and ("pad" in options.named or "flat" in options.named)
        codes = column if are_missing_rows else encoding.encoded(column, options)
        dtype = options.tensor_dtype(torch.int64)
        options = options._replace(vocabulary=None, dtype=dtype)
        return self._numbers(codes, fields.first_present(codes), options)

    def _lists_of_dicts(
        self, column: Sequence[Any], node: Node, options: Options, ancestors: tuple[object, ...]
    ) -> object:
        inner = self._steps.descend(ancestors, fields.first_present(column))
        if len(ancestors) <= _REMEMBER_BELOW or not self._steps.has_identities:
            return self._fields(node, options, inner, are_lists=True)
        # The lists are made anew at each level, but their dicts are the samples' own.
        key = (id(options), *(None if row is None else tuple(map(id, row)) for row in column))
        if key not in self._done:
            self._done[key] = column, options, self._fields(node, options, inner, are_lists=True)
        return self._done[key][2]

    def _split(
        self, column: Sequence[Any], options: Options, ancestors: tuple[object, ...]
    ) -> object:
        node = self._steps.split(column, options)
        first = column[0] if column[0] is not None else fields.first_present(column)
        if node is None:
            return self._numbers(column, first, options)
        return self._fields(node, options, self._steps.descend(ancestors, first))

    def _fields(
        self, node: Node, options: Options, ancestors: tuple[object, ...], are_lists: bool = False
    ) -> object:
        """The batch of a container, whose children are columns. Those of `are_lists` hold rows."""
        made = []
        by_field = options.fields(node.keys)
        for key, child, own in zip(node.keys, node.children, by_field, strict=True):
            try:
                stays = are_lists and not own.keep and _stays_in_rows(child, own)
                made.append(child if stays else self.column(child, own, ancestors))
                if "categories" in own.named:
                    own.check_codes()
            except Refusal as refusal:
                refusal.inside(key)
                raise
        return records.rebuild(node, made, options)


def _is_record(x: object) -> bool:
    return kind_of(type(x)) not in (None, "list", "tuple", "sequence")


def _has_dimensions(x: Any) -> bool:
    return isinstance(x, (list, tuple, range, Ragged)) or len(getattr(x, "shape", ())) > 0


def _stays_in_rows(lists: Sequence[Any], options: Options) -> bool:
    """Whether a field of lists of dicts holds text, or further lists of dicts."""
    items = [item for row in lists if row is not None for item in row]
    first = fields.first_present(items)
    if type(first) is list:
        first = fields.first_present([fields.first_present(x) for x in items if type(x) is list])
        if isinstance(first, dict):
            return True
    return isinstance(first, (str, bytes)) and options.vocabulary is None


def _has_text_rows(column: Sequence[object]) -> bool:
    """Whether these are rows of a table's column of lists of text, some of which may be empty."""
    return any(type(row) is TextRow for row in column)


def _with_own_dtype(column: Sequence[Any], options: Options, steps: Eager) -> Options:
    """Where None is filled among arrays of one dtype, keep that dtype if it holds the value.

    Otherwise the dtype of a field would depend on whether its batch has a missing value.
    """
    present = [value for value in column if value is not None]
    if present and any(map(_holds_objects, present)):
        # A row with missing elements holds None among NumPy's scalars.
        rows = (value.flat if _holds_objects(value) else [value] for value in present)
        present = [element for row in rows for element in row if element is not None]
    elif len(present) == len(column):
        return options
    if not all(isinstance(value, (torch.Tensor, np.ndarray, np.generic)) for value in present):
        return options
    voters = [v for v in present if getattr(v, "is_nested", False) or not steps.is_empty(v.shape)]
    found = [dtypes.TO_TORCH.get(value.dtype, value.dtype) for value in voters or present]
    if not found or not isinstance(found[0], torch.dtype) or any(d != found[0] for d in found):
        return options
    dtype = options.tensor_dtype(found[0])
    return options._replace(dtype=dtype) if steps.holds(dtype, options.fill_value) else options


def _holds_objects(x: object) -> bool:
    return type(x) is np.ndarray and x.dtype.kind == "O"


def _needs_our_rules(column: Sequence[object], options: Options) -> bool:
    """Whether these are TensorDicts, whose own collate function would ignore an option or round."""
    layouts = options.pad, options.flat, options.stacks
    asked = options.dtype, options.casts, options.by_name, options.vocabulary, *layouts
    is_asked = options.nan_is_missing or any(option is not None for option in asked)
    is_asked = is_asked or any(value is None for value in column)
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

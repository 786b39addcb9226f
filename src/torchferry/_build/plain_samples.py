"""The commonest calls of collate, with as little Python as they can have.

The samples are dicts, tuples, lists or single values. The C core writes each field of numbers,
arrays or tensors, and any other field goes the way of `batches`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry._build import batches, nested
from torchferry._build.eager import EAGER
from torchferry._compat import registries
from torchferry._containers import Node
from torchferry._convert import records
from torchferry._errors import Refusal
from torchferry._memory.batches import hand_over
from torchferry._native import core as native
from torchferry._rules.layout import flattening, padding
from torchferry._rules.layout.flattening import Flat, Flattened
from torchferry._rules.layout.padding import Pad, Padded
from torchferry._rules.options import Options

_LEAVES = frozenset(
    {torch.Tensor, np.ndarray, np.memmap, bool, int, float, np.int64, np.float32, np.float64}
)
_IMMUTABLE = frozenset({type(None), bool, int, float, str, torch.dtype, Flat})
_MAX_LAYOUTS = 64


def collate(samples: Any, options: Options) -> Any:
    """The batch of `samples`, or None if they are not all alike.

    `options` has no option but ``dtype=``.
    """
    columns = native.columns(samples)
    if columns is None and not (type(samples) is list and samples and type(samples[0]) in _LEAVES):
        return None
    custom = _custom_types()
    if custom and isinstance(samples[0], custom):
        return None
    empty, dtype = hand_over.allocator(), options.dtype or options.casts or None
    if columns is None:
        batch = native.build(samples, dtype=dtype, empty=empty, real=options.real)
        return None if batch is NotImplemented else batch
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


def _custom_types() -> tuple[type, ...]:
    functions = registries.collate_functions()
    return tuple(types for types, _ in functions) if functions else ()


def _by_python(column: Any, options: Options, is_declined: bool) -> object:
    first = column[0]
    if is_declined and not (isinstance(first, np.ndarray) and first.dtype.kind not in "biufc"):
        return nested.build(column, options, EAGER, is_declined)
    return batches.field(column, options, EAGER)


class _Layout(NamedTuple):
    """What some arguments of collate mean for dicts with certain keys."""

    options: Options
    node: Node
    fields: list[Options]


# A loader passes the same arguments for each batch, and parsing them takes longer than a small one.
_layouts: dict[tuple[object, ...], _Layout] = {}


def collate_laid_out(
    samples: Any, arguments: dict[str, Any], parse: Callable[[dict[str, Any]], Options]
) -> Any:
    """The batch of dicts with no options but ``pad=``, ``flat=``, ``dtype=`` and ``dtypes=``.

    None for other samples, and if a name is not that of one of their own fields.
    """
    columns = native.columns(samples)
    custom = _custom_types()
    if type(columns) is not dict or (custom and isinstance(samples[0], custom)):
        return None
    layout = _layout_of(list(columns), arguments, parse)
    if layout is None:
        return None
    empty, made = hand_over.allocator(), []
    for (key, column), own in zip(columns.items(), layout.fields, strict=True):
        field = None if custom and isinstance(column[0], custom) else _by_core(column, own, empty)
        if field is None:
            try:
                field = batches.field(column, own._replace(empty=empty), EAGER)
            except Refusal as refusal:
                refusal.inside(key)
                raise
        made.append(field)
    return records.rebuild(layout.node, made, layout.options)


def _by_core(column: list[Any], options: Options, empty: Any) -> object:
    dtype, pad, cls = options.dtype or options.casts or None, options.arrangement, type(column[0])
    # A list that starts with a number is a row, and no record.
    is_row = cls is list and options.takes_ragged() and _starts_with_number(column[0])
    if (flat := options.flat) is not None:
        if not (is_row and flat.axis in (0, -1)):
            joined = native.join_rows(column, axis=flat.axis, dtype=dtype, empty=empty)
            return joined and Flattened(joined[0], joined[1], flat, joined[2])
        values = native.build(column, dtype=dtype, jagged=True, empty=empty, real=options.real)
        if type(values) is not torch.Tensor:
            return None
        return Flattened(values, np.fromiter(map(len, column), np.int64, len(column)), flat, 0)
    if not (is_row or cls in _LEAVES) or (
        pad is not None and (pad.truncate or not padding.is_along_first(pad))
    ):
        return None
    made = native.build(
        column,
        dtype=dtype,
        pad=options.pad,
        arrangement=pad,
        even=pad is not None and padding.needs_even_samples(pad),
        empty=empty,
        real=options.real,
    )
    if type(made) is tuple:
        return Padded(*made)
    return None if made is NotImplemented or pad is not None else made


def _starts_with_number(row: list[Any]) -> bool:
    return len(row) > 0 and type(row[0]) in (int, float, bool)


def _layout_of(
    keys: list[str], arguments: dict[str, Any], parse: Callable[[dict[str, Any]], Options]
) -> _Layout | None:
    names: list[object] = [*keys]
    values: list[Any] = []
    for argument in ("pad", "flat", "dtype", "dtypes"):
        given = arguments[argument]
        if type(given) is dict:
            names.append(tuple(given))
            values.extend(given.values())
        else:
            names.append(None)
            values.append(given)
    for value in values:
        inner = value.value if type(value) is Pad else value
        if type(inner) not in _IMMUTABLE:
            return None
        # 0, False, 0.0 and -0.0 are equal, but do not pad alike.
        names += value, repr(inner) if type(inner) is float else type(inner)
    key = tuple(names)
    if (layout := _layouts.get(key)) is not None:
        return layout
    options = parse(arguments)
    fields = options.fields(keys)
    # Any other name may lie deeper, or nowhere.
    known = {*keys, *(name for own in fields for name in _new_names(own))}
    for argument, by_name in (options.by_name or {}).items():
        if not by_name.keys() <= (known if argument == "dtypes" else set(keys)):
            return None
    if len(_layouts) >= _MAX_LAYOUTS:
        _layouts.clear()
    node = Node(keys, (), lambda new: dict(zip(keys, new, strict=True)))
    layout = _layouts[key] = _Layout(options, node, fields)
    return layout


def _new_names(options: Options) -> list[object]:
    if options.flat is not None:
        return list(flattening.sibling_names(options.flat).values())
    pad = options.arrangement
    return [] if pad is None else [pad.mask, pad.lengths]

"""What the C core is to make of one column, or of one stack, under its options.

Each function gives None for what the core does not serve. That includes every mistake, which
collate's own code then reports.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchferry._convert import write
from torchferry._native import core as native
from torchferry._rules import dtypes, fill, promotion
from torchferry._rules.layout import flattening, stacking
from torchferry._rules.options import Options
from torchferry.data._table.chunks import Field, NumberColumn, Source, TextColumn
from torchferry.data._table.columns import Column, leaves_text


def stored(column: Column, options: Options) -> Column:
    """`column` as `options` read it. Listed categories are looked up here, once for all rows."""
    if options.vocabulary is None:
        return column.for_core(options)
    encoded = column.encoded()
    if encoded is None or not isinstance(encoded.codes, NumberColumn):
        return Column()
    if options.vocabulary.first_foreign(encoded.categories) is not None:
        return Column()
    codes = options.vocabulary.codes(encoded.categories)
    return encoded.codes.recoded(codes.astype(np.int32) if codes.max(initial=0) < 2**31 else codes)


def of_column(column: Column, options: Options) -> Field | None:
    """The field for a `stored` column."""
    if isinstance(column, TextColumn):
        text = Field("text", torch.uint8, (Source(column.chunks),))
        return text if leaves_text(options) else None
    if not isinstance(column, NumberColumn) or (dtype := _dtype_of(column, options)) is None:
        return None
    pad = _bytes_of(options.pad, dtype)
    if pad is None and options.pad is not None:
        return None
    field = Field("dense", dtype, (_source(column, dtype, options),))
    if not column.is_ragged:
        return field if _leaves_dense_rows(column, options) else None
    ndim = 1 + len(column.entry_shape)
    if (flat := options.flat) is not None:
        siblings = tuple(flattening.sibling_names(flat))
        return field._replace(layout="flat", siblings=siblings) if flat.axis in (0, -ndim) else None
    field = field._replace(layout="padded", pad=pad)
    if (arrangement := options.arrangement) is None:
        return field
    length, step = arrangement.length, arrangement.multiple_of or 1
    if arrangement.axis not in (None, 0, -ndim) or isinstance(length, tuple):
        return None
    if max(step, length or 0) >= 2**60:
        return None
    named = {"mask": arrangement.mask, "lengths": arrangement.lengths}
    return field._replace(
        siblings=tuple(kind for kind, name in named.items() if name is not None),
        pads_left=arrangement.side == "left",
        truncates=arrangement.truncate,
        multiple_of=int(step),
        length=-1 if length is None else int(length),
    )


def of_stack(
    columns: Sequence[Column], by_member: Sequence[Options], options: Options
) -> Field | None:
    """The field for a stack of `stored` columns, where `options` are those under its name."""
    members = list(map(of_column, columns, by_member))
    found = [member for member in members if member is not None and member.layout == "dense"]
    numbers = [column for column in columns if isinstance(column, NumberColumn)]
    if len(found) < len(members) or len({column.entry_shape for column in numbers}) > 1:
        return None
    common = stacking.dtype_of([member.dtype for member in found])
    dtype = options.tensor_dtype(common)
    if dtype not in native.DTYPES:
        return None
    sources = []
    for column, member, own in zip(numbers, found, by_member, strict=True):
        between = dtypes.TO_NUMPY[member.dtype]
        # The core casts once, so the member's own cast must be the last one, or change nothing.
        if member.dtype != dtype and not (column.is_exact and between == column.dtype):
            return None
        source = _source(column, member.dtype, own)
        if member.dtype != dtype:
            source = source._replace(fill=_cast_bytes(source.fill, between, dtype))
        if options.dtype is None and dtype == common and promotion.may_round(member.dtype, dtype):
            source = source._replace(exact_limit=promotion.exact_limit(dtype))
        sources.append(source)
    return Field("stacked", dtype, tuple(sources))


def _dtype_of(column: NumberColumn, options: Options) -> torch.dtype | None:
    own = dtypes.TO_TORCH[column.dtype]
    dtype = options.tensor_dtype(own)
    drops_imaginary = own.is_complex and not dtype.is_complex
    if dtype not in native.DTYPES or drops_imaginary or not (column.is_exact or dtype == own):
        return None
    return dtype


def _leaves_dense_rows(column: NumberColumn, options: Options) -> bool:
    """Whether no Pad or Flat acts on rows of one shape. One for all passes over single numbers."""
    if options.arrangement is None and options.flat is None:
        return True
    return not column.entry_shape and not {"pad", "flat"} & set(options.named)


def _source(column: NumberColumn, dtype: torch.dtype, options: Options) -> Source:
    has_nan = options.nan_is_missing and dtypes.number_kind(column.dtype) in ("f", "c")
    return Source(column.chunks, _bytes_of(options.fill_value, dtype), has_nan)


def _bytes_of(value: Any, dtype: torch.dtype) -> bytes | None:
    """A fill or pad value as one element of `dtype`, if that holds it."""
    if not fill.holds(dtype, value):
        return None
    return write.scalar("pad", value, dtypes.TO_NUMPY[dtype]).tobytes()


def _cast_bytes(value: bytes | None, source: np.dtype[Any], dtype: torch.dtype) -> bytes | None:
    if value is None:
        return None
    return _bytes_of(dtypes.canonical(np.frombuffer(value, source)).item(), dtype)

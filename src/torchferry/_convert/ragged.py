"""Ragged data as Pad and Flat need it: its lengths, cut to a length, or joined end to end.

The data is a list with an item for each sample, a description, or anything with a shape.
"""

import contextlib
import dataclasses
from itertools import count
from typing import Any

import numpy as np
import torch

from torchferry._convert import arrays, write
from torchferry._errors import Refusal, each
from torchferry._readers import join, rows, tensor_memory
from torchferry._readers.source import Block, Dense, Ragged, in_blocks
from torchferry._rules import dtypes
from torchferry._rules.layout import flattening, padding
from torchferry._rules.layout.flattening import Flattened
from torchferry._rules.layout.padding import Pad
from torchferry._rules.options import Options


def sample_lengths(data: Any, shape: tuple[int, ...], pad: Pad) -> list[int]:
    """The length of each sample along each axis of `pad` in turn, or -1 if it is missing.

    `shape` is the least that holds `data`. Refuses samples that are ambiguous for `pad`.
    """
    axes = padding.axes_of(pad, len(shape) - 1)
    data = _described(data)
    if not (type(data) in (list, tuple) or isinstance(data, (list, Ragged))):
        return [shape[axis + 1] for axis in axes] * shape[0]
    if isinstance(data, Ragged) and data.flat is not None:
        lengths = data.row_lengths()
        inner = [np.where(lengths < 0, -1, shape[axis + 1]) if axis else lengths for axis in axes]
        return list(np.stack(inner, 1).ravel().tolist())
    samples = data.rows if isinstance(data, Ragged) else data
    # Without elements, nothing bounds the number of places in lists that share their items.
    if padding.needs_even_samples(pad) and len(shape) > 2 and 0 not in shape:
        filled = [sample for sample in samples if _along(sample, 0) not in ([], [0])]
        for axis in range(1, len(shape) - 1):
            if any(n != shape[axis + 1] for sample in filled for n in _along(sample, axis)):
                raise padding.uneven()

    def lengths_of(sample: Any) -> list[int]:
        if sample is None:
            return [-1] * len(axes)
        return [0 if axis and shape[axis + 1] == 0 else _length(sample, axis, pad) for axis in axes]

    found = each(lengths_of, range(len(samples)), samples)
    return [length for own in found for length in own]


def _described(x: Any) -> Any:
    """The description of the rows that a Constant of the builder pads, or else `x`."""
    return x if isinstance(x, torch.Tensor) else getattr(x, "ragged", None) or x


def _length(sample: Any, axis: int, pad: Pad) -> int:
    found = _along(sample, axis)
    if len(found) < 2:
        return found[0] if found else 0
    needs_one = pad.side == "left" or pad.mask is not None or pad.lengths is not None
    if needs_one and min(found) != max(found):
        raise Refusal(
            ValueError,
            f"has rows of {min(found)} to {max(found)} elements along its axis {axis}, so it has "
            "no one length there for Pad. Leave that axis out of axis=.",
        )
    return max(found)


def _along(x: Any, axis: int) -> list[int]:
    """The lengths that the parts of one sample have along its `axis`."""
    x = _described(x)
    if isinstance(x, Ragged):
        x = x.rows
    if type(x) is tuple or isinstance(x, list):
        return [n for item in x for n in _along(item, axis - 1)] if axis else [len(x)]
    shape = () if x is None or isinstance(x, (int, float, complex)) else x.shape
    return [shape[axis]] if axis < len(shape) else []


def truncated(data: Any, pad: Pad) -> Any:
    """`data` without most of what `pad` cuts off, so that one long sample costs no memory."""
    if not pad.truncate or pad.length == 0:
        return data
    is_along_first = padding.is_along_first(pad)
    if type(data) in (list, tuple):
        return [_cut(sample, pad, is_along_first) for sample in data]
    if not (isinstance(data, Ragged) and data.flat is not None and is_along_first):
        return data
    lengths, width = data.row_lengths(), padding.width_for(pad, 0)
    if lengths.max(initial=0) <= width:
        return data
    real = lengths.clip(0)
    is_kept = np.arange(real.sum()) < np.repeat(real.cumsum() - real + width, real)
    values, missing = rows.whole(data.flat)
    block = Block(values[is_kept], None if missing is None else missing[is_kept])
    flat = in_blocks(block.values.shape, data.dtype, "is truncated", lambda: iter([block]))
    kept = np.minimum(lengths, width)
    return dataclasses.replace(
        data, read_rows=lambda: _rows_of(block, kept), flat=flat, lengths=kept
    )


def _cut(sample: Any, pad: Pad, is_along_first: bool) -> Any:
    if type(sample) in (list, tuple):
        return sample[: padding.width_for(pad, 0)] if is_along_first else sample
    if not _is_sliceable(sample) or sample.ndim < padding.least_ndim(pad):
        return sample
    index = [slice(None)] * sample.ndim
    for which, axis in enumerate(padding.axes_of(pad, sample.ndim)):
        index[axis] = slice(padding.width_for(pad, 0, which))
    return sample[tuple(index)]


def _is_sliceable(x: object) -> bool:
    if type(x) is not torch.Tensor or torch.compiler.is_dynamo_compiling():
        return type(x) is np.ndarray
    return x.layout is torch.strided and not x.is_nested and tensor_memory.all_have_memory([x])


def _rows_of(block: Block, lengths: np.ndarray) -> list[Any]:
    """The description of each of the rows that lie end to end in `block`."""

    def row(start: int, stop: int) -> object:
        values, missing = block
        part = Block(values[start:stop], None if missing is None else missing[start:stop])
        return in_blocks(part.values.shape, values.dtype, "is one row", lambda: iter([part]))

    stops = lengths.clip(0).cumsum().tolist()
    return [
        None if n < 0 else row(stop - n, stop)
        for n, stop in zip(lengths.tolist(), stops, strict=True)
    ]


def flattened(source: Ragged, dtype: np.dtype[Any], options: Options) -> Flattened:
    """The rows of `source` end to end, along the axis of ``options.flat``."""
    flat = options.flat
    assert flat is not None
    write.check_missing_rows(source, dtype, options)
    if source.flat is not None and flattening.axis_of(flat, len(source.flat.shape)) == 0:
        with contextlib.suppress(Refusal):  # whose index counts across the rows
            values = arrays.as_tensor(source.flat, dtype, options)
            return Flattened(values, source.row_lengths().clip(0), flat, 0)
    options.allow_copy("has rows that are stored one by one")
    parts = each(lambda row: _flat_part(row, dtype, options), count(), source.rows)
    present = [part for part in parts if part is not None]
    model = next((part for part in present if part.size), None)
    model = np.empty([0] * max(flat.axis + 1, -flat.axis), dtype) if model is None else model
    axis = flattening.axis_of(flat, model.ndim)
    lengths = np.zeros(len(parts), np.int64)
    kept = [model.take([], axis)]
    for index, part in enumerate(parts):
        if part is not None and part.size:
            if part.ndim != model.ndim or part.take([], axis).shape != kept[0].shape:
                problem = f"has shape {part.shape}, but a row before it has {model.shape}."
                advice = "Flat rows may differ along their axis only; pad= pads more."
                raise Refusal(ValueError, f"{problem} {advice}").inside(index)
            lengths[index] = part.shape[axis]
            kept.append(part)
    return Flattened(dtypes.view_as_tensor(np.concatenate(kept, axis)), lengths, flat, axis)


def _flat_part(row: Dense | Ragged | None, dtype: np.dtype[Any], options: Options) -> Any:
    return row and write.dense(join.rectangular(row, options), dtype, options)

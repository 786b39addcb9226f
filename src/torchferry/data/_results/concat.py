"""concat, which joins batches along their first dimension."""

import dataclasses
from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import count
from typing import Any

import numpy as np
import torch

from torchferry import _tensordicts, _tree
from torchferry._api import FlatOption, PadOption
from torchferry._build import batches as collating
from torchferry._build import fields, joined, nested
from torchferry._build.eager import EAGER
from torchferry._convert import records, tensor_casts
from torchferry._errors import Refusal, a_type, each
from torchferry._readers import tensor_memory
from torchferry._rules import dtypes, fill, promotion
from torchferry._rules.layout import flattening, padding
from torchferry._rules.layout.padding import Pad, Padded
from torchferry._rules.options import Options
from torchferry.data._results import columns, layouts, limits
from torchferry.data._results.columns import Run


def concat(
    batches: Iterable[Any],
    /,
    *,
    pad: PadOption = None,
    keep: Collection[Hashable] = (),
    flat: FlatOption = None,
) -> Any:
    """Join batches along their first dimension, such as the outputs of an evaluation loop.

    Parameters
    ----------
    batches
        Tensors or arrays, alone or in structures that are alike. Lists with an item for each
        sample are joined too, and a field that is None in every batch is None.
    pad
        As in `collate`. It brings fields whose further dimensions differ to one shape. A mask or
        lengths field that a `Pad` names is carried over if the batches have it.
    keep
        The names of lists that have an item for each sample. It is needed only for a list of n
        tensors of n rows each in a batch of n, which could as well be n fields.
    flat
        What `collate` had, by field name. Those fields are joined along their axis. Offsets,
        owners and shifted values count on, as if the samples had been collated at once.

    Returns
    -------
    Any
        The structure of one batch. Tensors keep their device and their gradients.

    Examples
    --------
    >>> import torch
    >>> from torchferry.data import concat
    >>> first = {"ids": torch.tensor([[7, 8]]), "name": ["a"]}
    >>> concat([first, {"ids": torch.tensor([[5]]), "name": ["b"]}], pad=0)
    {'ids': tensor([[7, 8],
            [5, 0]]), 'name': ['a', 'b']}
    """
    options = layouts.parse_layouts("concat", {"pad": pad, "keep": keep, "flat": flat})
    if isinstance(batches, (torch.Tensor, np.ndarray, str)) or hasattr(batches, "keys"):
        raise TypeError(f"concat: batches must be a list of batches, not {a_type(batches)}.")
    parts = list(batches)
    if not parts:
        raise ValueError("concat: batches is empty. Pass at least one batch.")
    try:
        each(limits.check_structure, count(), parts)
        if flat is not None:
            parts = each(lambda b: layouts.map_records(_with_runs, b, options), count(), parts)
        sizes = each(lambda batch: columns.size_of(batch, options), count(), parts)
    except Refusal as refusal:
        raise refusal.error("concat", "batches") from None
    try:
        whole = records.alone(_join(parts, sizes, options, True))
        options.check_names()
    except Refusal as refusal:
        raise refusal.error("concat", "batch") from None
    return whole


def _join(parts: Sequence[Any], sizes: list[int], options: Options, is_root: bool = False) -> Any:
    present = [part for part in parts if part is not None]
    if len(present) < len(parts):
        if not present:
            return None
        raise Refusal(ValueError, "is None in some batches only. Give all batches the same fields.")
    if all(map(columns.is_plain_list, parts)) and columns.are_rows(parts, sizes, options, is_root):
        return type(parts[0])(item for part in parts for item in part)
    if all(isinstance(part, Run) for part in parts):
        return _join_runs(parts, options)
    if all(map(_tensordicts.has_rows, parts)):
        return _join_tensordicts(parts, sizes, options)
    node = fields.split(parts, options, columns.open_fields)
    if node is None:
        if any(columns.open_fields(part) is not None for part in parts):
            raise Refusal(TypeError, "differs in structure between batches. Make them alike.")
        return _join_arrays(parts, options)
    by_key = dict(zip(node.keys, options.fields(node.keys), strict=True))
    carried = _carry_lengths(by_key)
    children = each(lambda c, o: _join(c, sizes, o), node.keys, node.children, by_key.values())
    children = [
        _truncated(child, carried[key]) if key in carried else child
        for key, child in zip(node.keys, children, strict=True)
    ]
    return records.rebuild(node, children, options)


def _carry_lengths(by_key: dict[Any, Options]) -> dict[Hashable, Pad]:
    """Change `by_key` so that lengths which the batches have are joined, and not made anew."""
    pads = {key: own.arrangement for key, own in by_key.items() if own.arrangement is not None}
    carried = {}
    for key, pad in pads.items():
        if pad.lengths is not None and pad.lengths in by_key:
            carried[pad.lengths] = pad
            by_key[key] = by_key[key]._replace(arrangement=dataclasses.replace(pad, lengths=None))
    for name in carried:
        by_key[name] = by_key[name]._replace(pad=None, arrangement=None)
    return carried


def _truncated(lengths: Any, pad: Pad) -> Any:
    if not pad.truncate:
        return lengths
    if isinstance(lengths, torch.Tensor):
        return torch.minimum(lengths, lengths.new_tensor(pad.length))
    return np.minimum(lengths, np.array(pad.length, lengths.dtype))


def _with_runs(record: layouts.Record) -> dict[Any, Any]:
    """The fields of `record`, with a Run for each that is flat or that a Flat names."""

    def axis_of(key: Hashable) -> int:
        return flattening.axis_of(record.flats[key], record.fields[key].ndim)

    def runs_of(key: Hashable) -> dict[Hashable, Run]:
        flat, values, step = record.flats[key], record.fields[key], None
        if flat.shift_by is not None:
            target = layouts.target_of(flat, record)
            step = record.fields[target].shape[axis_of(target)]
        runs = {key: Run(values, axis_of(key), step, size=record.size)}
        steps = {"offsets": values.shape[axis_of(key)], "owners": record.size}
        for kind, name in flattening.sibling_names(flat).items():
            if name not in record.fields:
                continue
            if kind == "owners" and record.size is None:
                raise Refusal(
                    ValueError,
                    "may have empty samples, which owners= does not show. "
                    "Give its Flat offsets= or lengths=, here and in collate.",
                )
            runs[name] = Run(record.fields[name], 0, steps.get(kind), kind == "offsets")
        return runs

    made = dict(record.fields)
    for runs in each(runs_of, record.flats, record.flats):
        made.update(runs)
    return made


def _join_runs(runs: Sequence[Run], options: Options) -> Any:
    # A batch of empty lists does not know the shape of the other samples.
    first = next((run for run in runs if 0 not in run.values.shape), runs[0])
    parts, lengths = [], np.zeros(len(runs), np.int64)
    for index, run in enumerate(runs):
        part = run.values.swapaxes(0, run.axis)
        part = part[1:] if run.overlaps and index else part
        lengths[index] = len(part)
        if len(part) or run is first:
            parts.append(part)
    if len({tuple(part.shape[1:]) for part in parts}) > 1:
        problem = f"differs between batches in an axis other than {first.axis}, its flat one."
        raise Refusal(ValueError, f"{problem} Make them alike.")
    plain = options._replace(flat=None, pad=None, arrangement=None, named=())
    whole: Any = _join_arrays(parts, plain)
    whole = whole.swapaxes(0, first.axis)
    whole = whole.contiguous() if isinstance(whole, torch.Tensor) else np.ascontiguousarray(whole)
    if first.step is None:
        return whole
    return layouts.shifted(whole, first.axis, lengths, np.array([r.step for r in runs], np.int64))


def _join_tensordicts(parts: Sequence[Any], sizes: list[int], options: Options) -> Any:
    is_wrapper = _tensordicts.is_non_tensor(parts[0])
    entries = [None if is_wrapper else _tensordicts.entries_of(part) for part in parts]
    if all(found is not None for found in entries):
        return _tensordicts.with_entries(parts[0], _join(entries, sizes, options), sum(sizes))
    every_row = [row for part in parts for row in part.unbind(0)]
    if is_wrapper or (options.pad is None and options.by_name is None):
        return _tensordicts.stack(every_row)
    return collating.field(every_row, options, EAGER)


def _join_arrays(parts: Sequence[Any], options: Options) -> object:
    if not any(isinstance(part, torch.Tensor) for part in parts):
        made = joined.column(list(parts), options._replace(copy=True))
        return _tree.map_leaves(_as_array, made)
    if any(getattr(part, "is_nested", False) for part in parts):
        every_row = [row for part in parts for row in part.unbind()]
        return nested.build(every_row, options._replace(jagged=options.pad is None), EAGER)
    return _join_tensors(each(_as_tensor, count(), parts), options)


def _as_array(leaf: object) -> object:
    return dtypes.view_as_array(leaf) if isinstance(leaf, torch.Tensor) else leaf


def _as_tensor(part: object) -> torch.Tensor:
    if not isinstance(part, torch.Tensor):
        raise Refusal(TypeError, f"is {a_type(part)}, but another batch has a tensor there.")
    tensor_memory.check_memory(part)
    return part


def _join_tensors(parts: list[torch.Tensor], options: Options) -> torch.Tensor | Padded:
    first = parts[0]
    for index, part in enumerate(parts):
        if part.device != first.device:
            problem = f"is on {part.device}, but in the first batch on {first.device}."
            raise Refusal(ValueError, f"{problem} Move them to one device.").inside(index)
        is_paddable = part.ndim == first.ndim
        if part.shape[1:] != first.shape[1:] and not (is_paddable and options.pad is not None):
            problem = f"has shape {tuple(part.shape)}, but in the first batch {tuple(first.shape)}."
            advice = "Pass pad=, for example pad=0." if is_paddable else "Reshape one of them."
            raise Refusal(ValueError, f"{problem} {advice}").inside(index)
    voters = [part for part in parts if part.numel()] or parts
    dtype = promotion.common_dtype([part.dtype for part in voters], first.dtype)
    parts = each(lambda part: _promoted(part, dtype, options), count(), parts)
    pad = options.arrangement
    if first.ndim < 2 and pad is not None and "pad" in options.named:
        raise padding.no_rows()
    if options.pad is None or first.ndim < 2:
        return torch.cat(parts)
    shape = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    if pad is not None or any(list(part.shape[1:]) != shape for part in parts):
        fill.check("pad", options.pad, dtype)
    whole = torch.cat([_padded(part, shape, options.pad) for part in parts])
    if pad is None:
        return whole
    if padding.needs_even_samples(pad) and len({part.shape[2:] for part in voters}) > 1:
        raise padding.uneven()
    axes = padding.axes_of(pad, whole.ndim - 1)
    widths = [[part.size(axis + 1) for axis in axes] for part in parts]
    repeated = np.repeat(widths, [part.size(0) for part in parts], axis=0)
    lengths = torch.as_tensor(repeated, dtype=torch.int64, device=whole.device)
    return padding.arrange(whole, lengths, pad, options.pad, None)


def _promoted(part: torch.Tensor, dtype: torch.dtype, options: Options) -> torch.Tensor:
    if promotion.may_round(part.dtype, dtype):
        return tensor_casts.promote(part, dtype, options)
    return (part if dtype.is_complex else torch.real(part)).to(dtype)  # an empty one may be complex


def _padded(part: torch.Tensor, shape: list[int], value: fill.Number) -> torch.Tensor:
    gaps = [(0, full - own) for full, own in zip(shape, part.shape[1:], strict=True)]
    widths = [width for gap in reversed(gaps) for width in gap]
    return torch.constant_pad_nd(part, widths, value) if any(widths) else part

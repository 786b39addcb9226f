"""Finds the padded and flat fields of a finished batch, and the samples in them."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry._containers import Leaf
from torchferry._convert import records, to_numpy
from torchferry._errors import Refusal, each
from torchferry._rules import dtypes
from torchferry._rules.layout import flattening, padding
from torchferry._rules.layout.flattening import Flat, Flattened
from torchferry._rules.layout.padding import Pad
from torchferry._rules.options import Options, parse
from torchferry.data._results import columns

_ARRAYS = (torch.Tensor, np.ndarray)


class Record(NamedTuple):
    """One container of a batch."""

    fields: dict[Any, Any]
    pads: dict[Any, Pad]
    flats: dict[Any, Flat]
    # The fields that those name, and the number of samples if any field shows it.
    siblings: set[Hashable]
    size: int | None


def parse_layouts(function: str, arguments: Mapping[str, Any]) -> Options:
    """The options of a function that takes finished batches."""
    if isinstance(arguments["flat"], Flat):
        raise TypeError(
            f"{function}: a batch does not show which of its fields are flat. "
            'Name them, as in flat={"ids": Flat(offsets="offsets")}.'
        )
    return parse(function, arguments)


def map_records(
    change: Callable[[Record], dict[Any, Any]], x: Any, options: Options, size: int | None = None
) -> Any:
    """`x` with ``change(record)`` for each container that has padded or flat fields."""
    node = None if options.keep else columns.open_fields(x)
    if node is None or (type(x) in (list, tuple) and columns.has_values(x)):
        return x
    by_key = {key: options.field(key) for key in node.keys}
    record = _record(dict(zip(node.keys, node.children, strict=True)), by_key, size)
    children = each(
        lambda child, own: map_records(change, child, own, record.size),
        node.keys,
        node.children,
        by_key.values(),
    )
    fields = dict(zip(node.keys, children, strict=True))
    if record.pads or record.flats:
        fields = change(record._replace(fields=fields))
    elif all(new is old for new, old in zip(children, node.children, strict=True)):
        return x
    # Another kind of mapping, such as a TensorDict, may not hold what `change` makes.
    return fields if hasattr(x, "keys") else node.rebuild(list(fields.values()))


def _record(fields: dict[Any, Any], by_key: dict[Any, Options], size: int | None) -> Record:
    pads, flats = {}, {}
    for key, own in by_key.items():
        value = fields[key]
        if "flat" in own.named and type(value) is list and columns.has_values(value):
            raise padding.no_rows("flat").inside(key)
        if not isinstance(value, _ARRAYS):
            continue
        if own.flat is not None:
            flats[key] = own.flat
        elif own.pad is not None and (value.ndim > 1 or "pad" in own.named):
            pads[key] = own.arrangement or Pad(own.pad)
    siblings = {name for pad in pads.values() for name in (pad.mask, pad.lengths)} - {None}
    per_element = set()
    for flat in flats.values():
        siblings |= set(flattening.sibling_names(flat).values())
        per_element |= {flat.offsets, flat.positions, flat.owners}
    pads = {key: pad for key, pad in pads.items() if key not in siblings}
    flats = {key: flat for key, flat in flats.items() if key not in siblings}
    offsets = {flat.offsets for flat in flats.values()}
    for key, value in fields.items():
        is_column = isinstance(value, _ARRAYS) and value.ndim > 0
        if is_column and key in offsets:
            size = len(value) - 1
        elif key in flats or key in per_element:
            continue
        elif is_column or (type(value) in (list, tuple) and columns.has_values(value)):
            size = len(value) if size is None else size
    return Record(fields, pads, flats, siblings, size)


@dataclasses.dataclass(slots=True)
class Cut(Leaf):
    """A field as the values of its samples. They may differ in their first `ragged` axes."""

    whole: Any
    # The index of each sample in `whole`.
    places: list[tuple[Any, ...]]
    ragged: int
    is_flat: bool

    def __len__(self) -> int:
        return len(self.places)


def cut(batch: Any, options: Options) -> Any:
    """`batch` with a Cut for each padded or flat field, and without the fields that those name."""
    if options.pad is None and not options.has_layout():
        return batch
    if isinstance(batch, _ARRAYS) and batch.ndim > 1 and options.pad is not None:
        raise _no_lengths("Pad", "lengths= or mask=")
    return map_records(_cut_fields, batch, options)


def _cut_fields(record: Record) -> dict[Any, Any]:
    def finish(key: Any, value: Any) -> Any:
        if key in record.pads:
            return _unpadded(value, record.pads[key], record.fields)
        return _unflattened(key, record) if key in record.flats else value

    kept = {key: value for key, value in record.fields.items() if key not in record.siblings}
    return dict(zip(kept, each(finish, kept, kept, kept.values()), strict=True))


def _unpadded(whole: Any, pad: Pad, fields: dict[Any, Any]) -> Cut:
    if whole.ndim < 2 or getattr(whole, "is_nested", False):
        raise padding.no_rows()
    axes = padding.axes_of(pad, whole.ndim - 1)
    widths = [whole.shape[axis + 1] for axis in axes]
    if pad.lengths is not None and pad.lengths in fields:
        lengths = _integers(fields, pad.lengths)
        shape = (len(whole), len(axes)) if isinstance(pad.axis, tuple) else (len(whole),)
        if lengths.shape != shape or ((lengths < 0) | (lengths > widths)).any():
            raise _misfit(pad.lengths)
    elif pad.mask is not None and pad.mask in fields:
        mask = _values(fields[pad.mask]) != 0
        if mask.shape != (len(whole), *[whole.shape[axis + 1] for axis in sorted(axes)]):
            raise _misfit(pad.mask)
        lengths = np.stack([_reach(mask, 1 + sorted(axes).index(a), pad) for a in axes], 1)
    else:
        raise _no_lengths("Pad", "lengths= or mask=")
    places = []
    for sample, own in enumerate(lengths.reshape(len(whole), len(axes)).tolist()):
        index = [slice(None)] * (whole.ndim - 1)
        for axis, length, width in zip(axes, own, widths, strict=True):
            index[axis] = slice(width - length, width) if pad.side == "left" else slice(length)
        places.append((sample, *index))
    return Cut(whole, places, max(axes) + 1, is_flat=False)


def _reach(mask: np.ndarray, dim: int, pad: Pad) -> np.ndarray:
    """How far the real elements of each sample reach along `dim`. A hole among them stays."""
    is_real = np.asarray(mask.any(tuple(d for d in range(1, mask.ndim) if d != dim)))
    ordered = is_real[:, ::-1] if pad.side == "left" else is_real
    reach: np.ndarray = (ordered * np.arange(1, mask.shape[dim] + 1)).max(1, initial=0)
    return reach


def _unflattened(key: Any, record: Record) -> Cut:
    whole, flat = record.fields[key], record.flats[key]
    axis = flattening.axis_of(flat, whole.ndim)
    lengths = _flat_lengths(key, record, ())
    if flat.shift_by is not None:
        steps = _flat_lengths(target_of(flat, record), record, (key,))
        whole = shifted(whole, axis, lengths, -steps)
    stops = lengths.cumsum().tolist()
    spans = map(slice, [0, *stops], stops)
    return Cut(whole, [(*[slice(None)] * axis, span) for span in spans], axis + 1, is_flat=True)


def target_of(flat: Flat, record: Record) -> Hashable:
    """The field of `record` that `flat` is shifted by."""
    if flat.shift_by not in record.flats:
        raise flattening.no_target(flat)
    return flat.shift_by


def shifted(values: Any, axis: int, lengths: np.ndarray, steps: np.ndarray) -> Any:
    """As `records.shifted`, for a tensor or an array."""
    tensor = values if isinstance(values, torch.Tensor) else dtypes.view_as_tensor(values.copy())
    made = records.shifted(Flattened(tensor, lengths, Flat(), axis), steps)
    return made if tensor is values else made.numpy()


def _flat_lengths(key: Any, record: Record, waiting: tuple[Any, ...]) -> np.ndarray:
    """The length of each sample in a flat field, from whichever field tells it."""
    whole, flat, size = record.fields[key], record.flats[key], record.size
    axis = flattening.axis_of(flat, whole.ndim)
    names = {k: n for k, n in flattening.sibling_names(flat).items() if n in record.fields}
    for kind in [kind for kind in ("offsets", "lengths", "owners", "positions") if kind in names]:
        found = _integers(record.fields, names[kind])
        lengths = _lengths_from(kind, found, size) if found.ndim == 1 else None
        if lengths is None or (lengths < 0).any() or lengths.sum() != whole.shape[axis]:
            raise _misfit(names[kind])
        if not np.array_equal(_values(flattening.index(kind, lengths, whole.shape[axis])), found):
            raise _misfit(names[kind])
        return lengths
    if flat.shift_by is None or flat.shift_by in (key, *waiting):
        raise _no_lengths("Flat", "offsets= or lengths=")
    # Each value points into the part of the target that belongs to its own sample.
    stops = _flat_lengths(target_of(flat, record), record, (key, *waiting)).cumsum()
    owners = stops.searchsorted(np.moveaxis(_integers(record.fields, key), axis, 0), "right")
    if owners.size == 0:
        return np.zeros(len(stops), np.int64)
    owners = owners.reshape(len(owners), -1)
    first = owners[:, 0]
    is_inside = first[-1] < len(stops) and _values(whole).min() >= 0
    if not is_inside or (owners != first[:, None]).any() or (np.diff(first) < 0).any():
        raise _no_lengths("Flat", "offsets= or lengths=")
    return np.bincount(first, minlength=len(stops)).astype(np.int64)


def _lengths_from(kind: str, found: np.ndarray, size: int | None) -> np.ndarray | None:
    if kind in ("offsets", "lengths"):
        return np.diff(found) if kind == "offsets" else found
    # An empty sample leaves no trace in these two, so the number of samples must be known.
    if kind == "owners" and size is not None:
        is_inside = found.size == 0 or (found.min() >= 0 and found.max() < size)
        return np.bincount(found, minlength=size).astype(np.int64) if is_inside else None
    starts = np.flatnonzero(found == 0)
    if kind == "owners" or len(starts) != size:
        raise Refusal(
            ValueError,
            f"may have empty samples, which {kind}= does not show. "
            "Give its Flat offsets= or lengths=, here and in collate.",
        )
    return np.diff(starts, append=len(found)).astype(np.int64)


def _values(field: Any) -> np.ndarray:
    return np.asarray(to_numpy.structure(field, Options("to_numpy")))


def _integers(fields: dict[Any, Any], name: Hashable) -> np.ndarray:
    values = _values(fields[name])
    if values.dtype.kind not in "iuf" or (values != values.round()).any():
        raise _misfit(name)
    return values.astype(np.int64)


def _misfit(name: Hashable) -> Refusal:
    return Refusal(
        ValueError,
        f"does not fit the field {name!r}, which is to tell its samples apart. "
        "Pass the Pad or the Flat that collate had, for the fields that have that layout.",
    )


def _no_lengths(layout: str, arguments: str) -> Refusal:
    return Refusal(
        ValueError,
        f"has no field beside it that tells where each sample ends. Give its {layout} {arguments}, "
        "here and in collate. Several fields may name the same one.",
    )

"""Pad, and what it does to samples that are already padded at their ends to the largest of them."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

import torch

from torchferry._errors import Refusal
from torchferry._rules import fill, sizes
from torchferry._rules.fill import Number
from torchferry._rules.layout.arguments import check_field_names, check_integer


@dataclasses.dataclass(frozen=True)
class Pad:
    """How to pad each sample. It goes wherever a pad value goes.

    Parameters
    ----------
    value
        The number that fills out short rows.
    axis
        The axis of a sample on which the other options act, or a tuple of axes. Any other axis
        is padded at its end. By default they act on the first, and samples that differ in
        another axis raise ValueError.
    side
        ``"right"`` puts the padding after each row, and ``"left"`` before.
    multiple_of
        Rounds the width up to a multiple of this.
    length
        Fixes the width. It may be a tuple, with a width for each of `axis`.
    truncate
        Whether to cut the end off a row that is longer than `length`. Otherwise such a row
        raises ValueError.
    mask
        The name of a bool field beside the padded one, which is true on real elements. It has
        the batch's axis and those of `axis`. If the samples have that field, it is padded with 0.
    lengths
        The name of a new field with the length of each row, as int64. If `axis` is a tuple, it
        has a column for each axis.

    Examples
    --------
    >>> from torchferry import Pad, collate
    >>> pad = Pad(0, side="left", multiple_of=2, lengths="n")
    >>> collate([{"ids": [7, 8, 9]}, {"ids": [5]}], pad={"ids": pad})
    {'ids': tensor([[0, 7, 8, 9],
            [0, 0, 0, 5]]), 'n': tensor([3, 1])}
    """

    value: Number = 0
    _: dataclasses.KW_ONLY
    # A pickle of format 2 lacks `axis` and `truncate`, and reads these defaults from the class.
    axis: int | tuple[int, ...] | None = None
    side: Literal["left", "right"] = "right"
    multiple_of: int | None = None
    length: int | tuple[int, ...] | None = None
    truncate: bool = False
    mask: Hashable | None = None
    lengths: Hashable | None = None

    def __post_init__(self) -> None:
        fill.as_number("Pad", "value", self.value)
        if self.side not in ("left", "right"):
            raise ValueError(f'Pad: side must be "left" or "right", not {self.side!r}.')
        for axis in _as_tuple(self.axis):
            check_integer("Pad", "axis", axis)
        if isinstance(self.axis, tuple) and not self.axis:
            raise ValueError("Pad: axis is empty. Name at least one axis.")
        if self.multiple_of is not None:
            _check_count("multiple_of", self.multiple_of, 1)
        if isinstance(self.length, tuple) and len(self.length) != len(_as_tuple(self.axis)):
            raise ValueError(f"Pad: length={self.length} needs an axis= with as many entries.")
        for length in _as_tuple(self.length):
            _check_count("length", length, 0)
            if length % (self.multiple_of or 1):
                raise ValueError(
                    f"Pad: length={length} is not a multiple of multiple_of={self.multiple_of}."
                )
        if not isinstance(self.truncate, bool):
            raise TypeError(f"Pad: truncate must be True or False, not {self.truncate!r}.")
        if self.truncate and self.length is None:
            raise ValueError("Pad: truncate=True needs a length= to cut rows to.")
        check_field_names("Pad", {"mask": self.mask, "lengths": self.lengths})


def _as_tuple(value: int | tuple[int, ...] | None) -> tuple[int, ...]:
    return () if value is None else value if isinstance(value, tuple) else (value,)


def _check_count(argument: str, value: int, least: int) -> None:
    check_integer("Pad", argument, value)
    if value < least:
        raise ValueError(f"Pad: {argument} must be at least {least}, not {value}.")


class Padded(NamedTuple):
    """A padded field, and the fields to put beside it."""

    rows: torch.Tensor
    siblings: dict[Hashable, torch.Tensor]


def acts(pad: Pad) -> bool:
    """Whether `pad` asks for more than its value does alone."""
    is_plain = pad.multiple_of is None and pad.length is None and pad.side == "right"
    return not (is_plain and pad.mask is None and pad.lengths is None)


def is_along_first(pad: Pad) -> bool:
    """Whether `pad` acts on the first axis alone, however many the samples have."""
    return pad.axis is None or pad.axis == 0


def least_ndim(pad: Pad) -> int:
    """The number of dimensions that a sample needs for the axes of `pad`."""
    return max(max(axis + 1, -axis) for axis in _as_tuple(pad.axis) or (0,))


def needs_even_samples(pad: Pad) -> bool:
    """Whether samples that differ in an axis other than the first are refused, with `uneven`."""
    return pad.axis is None and acts(pad)


def axes_of(pad: Pad, ndim: int) -> list[int]:
    """The axes on which `pad` acts in samples of `ndim` dimensions, in its order and from 0."""
    given = _as_tuple(pad.axis) or (0,)
    axes = [int(axis) % ndim for axis in given if -ndim <= axis < ndim]
    if len(set(axes)) < len(given):
        raise Refusal(
            ValueError,
            f"has samples of {ndim} dimension{'s' * (ndim != 1)}, which Pad's axis={pad.axis} "
            "does not fit. Name axes of one sample, each once, and give this field its own Pad.",
        )
    return axes


def width_for(pad: Pad, longest: int, which: int = 0) -> int:
    """The width along entry `which` of ``pad.axis``, where the longest row has `longest`.

    If that is less than `longest`, rows are cut under ``pad.truncate``, and else `too_long`.
    """
    if pad.length is not None:
        return int(pad.length[which] if isinstance(pad.length, tuple) else pad.length)
    step = pad.multiple_of or 1
    return (longest + step - 1) // step * step


def shape_for(pad: Pad, largest: Sequence[int]) -> list[int]:
    """The shape of a padded sample, where `largest` is the least shape that holds each."""
    shape = list(largest)
    for which, axis in enumerate(axes_of(pad, len(shape))):
        shape[axis] = width_for(pad, shape[axis], which)
    return shape


def arrange(
    rows: torch.Tensor, lengths: torch.Tensor, pad: Pad, value: Number, fill_value: object
) -> torch.Tensor | Padded:
    """`rows`, padded at their ends with `value`, at the widths and on the side that `pad` asks for.

    `lengths` has, for each sample in turn, its length along each of `axes_of`. A sample whose
    lengths are -1 is missing. It is `fill_value` throughout, and has no real element.
    """
    axes = axes_of(pad, rows.ndim - 1)
    lengths = lengths.reshape(rows.shape[0], len(axes))
    shape = shape_for(pad, rows.shape[1:])
    if rows.is_cpu and not torch.compiler.is_compiling():
        sizes.check_size((rows.shape[0], *shape), rows.dtype.itemsize)
    is_missing = lengths[:, 0] < 0
    real = []
    for which, axis in enumerate(axes):
        longest, width = rows.shape[axis + 1], shape[axis]
        if pad.length is not None and longest > width and not pad.truncate:
            place = [int(lengths[:, which].argmax())] if rows.shape[0] else []
            raise too_long(longest, width).inside(*place)
        rows = _at_width(rows, axis + 1, width, value, is_missing, fill_value)
        real.append(lengths[:, which].clamp(0, width))
        if pad.side == "left" and rows.numel() > 0:
            rows = _moved_to_the_end(rows, axis + 1, real[-1])
    siblings: dict[Hashable, torch.Tensor] = {}
    if pad.mask is not None:
        siblings[pad.mask] = _mask(axes, shape, real, pad.side == "left")
    if pad.lengths is not None:
        siblings[pad.lengths] = torch.stack(real, 1) if isinstance(pad.axis, tuple) else real[0]
    return Padded(rows, siblings) if siblings else rows


def _along(values: torch.Tensor, dim: int, ndim: int) -> torch.Tensor:
    """A vector, as a tensor of `ndim` dimensions with its elements along `dim`."""
    return values.view([values.shape[0] if d == dim else 1 for d in range(ndim)])


def _at_width(
    rows: torch.Tensor,
    dim: int,
    width: int,
    value: Number,
    is_missing: torch.Tensor,
    fill_value: object,
) -> torch.Tensor:
    if width == rows.shape[dim]:
        return rows
    if width < rows.shape[dim]:
        return rows.narrow(dim, 0, width).clone(memory_format=torch.contiguous_format)
    extra = rows.new_full(
        (*rows.shape[:dim], width - rows.shape[dim], *rows.shape[dim + 1 :]), value
    )
    if isinstance(fill_value, (int, float, complex)) and fill.holds(rows.dtype, fill_value):
        extra = torch.where(_along(is_missing, 0, rows.ndim), extra.new_full((), fill_value), extra)
    return torch.cat([rows, extra], dim)


def _moved_to_the_end(rows: torch.Tensor, dim: int, lengths: torch.Tensor) -> torch.Tensor:
    """`rows` with the first `lengths` entries of each sample at the end of `dim`."""
    width, lines = rows.shape[dim], rows.shape[:dim]
    # For each place, the place that it shows.
    steps = torch.arange(width, device=rows.device)
    origin = (steps + _along(lengths, 0, dim + 1)) % width
    starts = width * torch.arange(lines.numel(), device=rows.device).view(*lines, 1)
    # Only this form of indexing takes the wide unsigned dtypes on torch 2.9.
    elements = rows[..., None].flatten(dim + 1).flatten(0, dim)
    return elements.index_select(0, (origin + starts).flatten()).view(rows.shape)


def _mask(
    axes: list[int], shape: list[int], lengths: list[torch.Tensor], is_left: bool
) -> torch.Tensor:
    ndim = len(axes) + 1
    masks = []
    for axis, length in zip(axes, lengths, strict=True):
        width, length = shape[axis], _along(length, 0, ndim)
        dim = 1 + len([other for other in axes if other < axis])
        places = _along(torch.arange(width, device=length.device), dim, ndim)
        masks.append(places >= width - length if is_left else places < length)
    mask = masks[0]
    for other in masks[1:]:
        mask = mask & other
    return mask


def for_own_mask(pad: Pad) -> Pad:
    """How to pad a mask that the samples have, for a field that `pad` pads."""
    if not isinstance(pad.axis, tuple):
        axis = None if pad.axis is None else 0
        return dataclasses.replace(pad, value=0, axis=axis, mask=None, lengths=None)
    # The mask has only these axes, in the order of the sample, whose last are the negative ones.
    order = [(axis < 0, axis) for axis in pad.axis]
    ranks = tuple(len([other for other in order if other < key]) for key in order)
    return dataclasses.replace(pad, value=0, axis=ranks, mask=None, lengths=None)


def too_long(longest: int, width: int) -> Refusal:
    """The refusal of a row that does not fit."""
    return Refusal(
        ValueError,
        f"has length {longest}, which is more than Pad's length={width}. "
        "Pass truncate=True, or a greater length=.",
    )


def uneven() -> Refusal:
    """The refusal of samples that differ in a further axis, by a Pad that names none."""
    return Refusal(
        ValueError,
        "has samples that differ in an axis other than their first, so it is unclear where Pad's "
        "options act. Pass axis=, for example axis=-1 for sound or axis=(-2, -1) for images, or "
        "axis=0 for the first.",
    )


def no_rows(option: str = "pad") -> Refusal:
    """The refusal of a Pad, or of a Flat, for data with no rows."""
    return Refusal(
        ValueError,
        f"has no dense rows for a {option.title()} to act on. Leave it out of {option}=.",
    )

"""Pad, and what it does to rows that are already padded on the right to the longest of them."""

import dataclasses
from collections.abc import Hashable, MutableMapping, Sequence
from typing import Literal, NamedTuple

import torch

from torchferry._containers import Node
from torchferry._errors import Refusal, a_type
from torchferry._rules import fill
from torchferry._rules.fill import Number


@dataclasses.dataclass(frozen=True)
class Pad:
    """How to pad the first dimension of each sample. It goes wherever a pad value goes.

    Parameters
    ----------
    value
        The number that fills out short rows.
    side
        ``"right"`` puts it after each row, and ``"left"`` before.
    multiple_of
        Rounds the width up to a multiple of this.
    length
        Fixes the width. A longer row raises ValueError.
    mask
        The name of a new field beside the padded one: bool, and true on real elements.
    lengths
        The name of a new field with the length of each row, as int64.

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
    side: Literal["left", "right"] = "right"
    multiple_of: int | None = None
    length: int | None = None
    mask: Hashable | None = None
    lengths: Hashable | None = None

    def __post_init__(self) -> None:
        fill.as_number("Pad", "value", self.value)
        if self.side not in ("left", "right"):
            raise ValueError(f'Pad: side must be "left" or "right", not {self.side!r}.')
        _check_count("multiple_of", self.multiple_of, 1)
        _check_count("length", self.length, 0)
        if self.length is not None and self.length % (self.multiple_of or 1):
            raise ValueError(
                f"Pad: length={self.length} is not a multiple of multiple_of={self.multiple_of}."
            )
        if isinstance(self.mask, bool) or isinstance(self.lengths, bool):
            raise TypeError('Pad: mask= and lengths= take the name of a field, as in mask="mask".')
        if self.mask is not None and self.mask == self.lengths:
            raise ValueError(f"Pad: mask= and lengths= both name {self.mask!r}.")


def _check_count(argument: str, value: int | None, least: int) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"Pad: {argument} must be an int, not {a_type(value)}.")
    if value < least:
        raise ValueError(f"Pad: {argument} must be at least {least}, not {value}.")


class Padded(NamedTuple):
    """A padded field, and the fields to put beside it."""

    rows: torch.Tensor
    siblings: dict[Hashable, torch.Tensor]


def width_for(pad: Pad, longest: int) -> int:
    """The width of rows of which the longest has `longest` elements."""
    if pad.length is not None:
        return pad.length
    step = pad.multiple_of or 1
    return (longest + step - 1) // step * step


def arrange(
    rows: torch.Tensor, lengths: torch.Tensor, pad: Pad, value: Number, fill_value: object
) -> torch.Tensor | Padded:
    """`rows`, padded on the right with `value`, at the width and on the side that `pad` asks for.

    A row whose length is -1 is missing. It is `fill_value` throughout, and has no real element.
    """
    count, longest = rows.shape[:2]
    width = width_for(pad, longest)
    if longest > width:
        raise Refusal(
            ValueError,
            f"has length {longest}, which is more than Pad's length={width}. "
            "Truncate it first, or pass a greater length=.",
        ).inside(*([int(lengths.argmax())] if count else []))
    if width != longest:
        extra = rows.new_full((count, width - longest, *rows.shape[2:]), value)
        if isinstance(fill_value, (int, float, complex)) and fill.holds(rows.dtype, fill_value):
            is_missing = (lengths < 0).view(count, *[1] * (rows.ndim - 1))
            extra = torch.where(is_missing, extra.new_full((), fill_value), extra)
        rows = torch.cat([rows, extra], 1)
    lengths = lengths.clamp(min=0)
    # For each place, the place in the right-padded row that it shows.
    origin = torch.arange(width, device=rows.device).expand(count, width)
    if pad.side == "left" and width:
        origin = (origin + lengths[:, None]) % width
        places = origin + width * torch.arange(count, device=rows.device)[:, None]
        # Only this form of indexing takes the wide unsigned dtypes on torch 2.9.
        elements = rows[..., None].flatten(2).flatten(0, 1)
        rows = elements.index_select(0, places.flatten()).view(rows.shape)
    siblings: dict[Hashable, torch.Tensor] = {}
    if pad.mask is not None:
        siblings[pad.mask] = origin < lengths[:, None]
    if pad.lengths is not None:
        siblings[pad.lengths] = lengths
    return Padded(rows, siblings) if siblings else rows


def rebuild(node: Node, children: Sequence[object]) -> object:
    """The container of `node` around `children`, with the siblings of those that are Padded."""
    made = node.rebuild([c.rows if isinstance(c, Padded) else c for c in children])
    for key, child in zip(node.keys, children, strict=True):
        if not isinstance(child, Padded):
            continue
        if not isinstance(made, (dict, MutableMapping)):
            raise no_place_for_siblings().inside(key)
        for name, sibling in child.siblings.items():
            if name in made:
                raise Refusal(
                    ValueError,
                    f"has a field {name!r} already, so Pad cannot add one. "
                    "Give mask= and lengths= names of their own, and use each for one field.",
                )
            made[name] = sibling
    return made


def no_rows() -> Refusal:
    """The refusal of a Pad for data with no rows."""
    return Refusal(ValueError, "has no dense rows for a Pad to act on. Leave it out of pad=.")


def no_place_for_siblings() -> Refusal:
    """The refusal of ``mask=`` or ``lengths=`` for a value that is not a field of a dict."""
    return Refusal(
        ValueError,
        "is not a field of a dict, so Pad's mask= and lengths= have nowhere to go. "
        "Leave them out, or use collate or to_torch on dicts.",
    )

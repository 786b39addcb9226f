"""Flat, and the fields that say which sample each element of a flat field belongs to."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch

from torchferry._errors import Refusal
from torchferry._native import core as native
from torchferry._rules.layout.arguments import check_field_names, check_integer

# The new fields that a Flat can name, in the order in which they stand.
KINDS = ("offsets", "lengths", "positions", "owners")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flat:
    """How to join the values of a field end to end, with no padding.

    The new fields stand in the same dict. They are int64, unless ``dtypes=`` names them.

    Parameters
    ----------
    axis
        The axis of a sample along which to join. The samples must agree in all others.
    offsets
        The name of a new field with the start of each sample, from 0, and then the total length.
    lengths
        The name of a new field with the length of each sample.
    positions
        The name of a new field with the place of each element in its sample: 0, 1, and so on.
    owners
        The name of a new field with the sample that each element belongs to.
    shift_by
        The name of another flat field. Each value is an index into its sample's part of that
        field, as the edges of a graph are, and becomes an index into the whole.

    Examples
    --------
    >>> from torchferry import Flat, collate
    >>> flat = Flat(offsets="offsets", owners="owners")
    >>> collate([{"ids": [7, 8, 9]}, {"ids": [5]}], flat={"ids": flat})
    {'ids': tensor([7, 8, 9, 5]), 'offsets': tensor([0, 3, 4]), 'owners': tensor([0, 0, 0, 1])}
    """

    axis: int = 0
    offsets: Hashable | None = None
    lengths: Hashable | None = None
    positions: Hashable | None = None
    owners: Hashable | None = None
    shift_by: Hashable | None = None

    def __post_init__(self) -> None:
        check_integer("Flat", "axis", self.axis)
        check_field_names("Flat", {**sibling_names(self), "shift_by": self.shift_by})


# The length of each sample, as int64 and never negative. It is a tensor only while tracing.
Lengths = np.ndarray | torch.Tensor


class Flattened(NamedTuple):
    """The values of a field end to end, before any shift. `axis` is that of `flat`, from 0."""

    values: torch.Tensor
    lengths: Lengths
    flat: Flat
    axis: int


def sibling_names(flat: Flat) -> dict[str, Hashable]:
    """For each of KINDS that `flat` asks for, the name of the new field."""
    return {kind: name for kind in KINDS if (name := getattr(flat, kind)) is not None}


def axis_of(flat: Flat, ndim: int) -> int:
    """The axis, from 0, along which `flat` joins samples of `ndim` dimensions."""
    if not -ndim <= flat.axis < ndim:
        raise Refusal(
            ValueError,
            f"has samples of {ndim} dimension{'s' * (ndim != 1)}, which Flat's axis={flat.axis} "
            "does not fit. Name an axis of one sample.",
        )
    return int(flat.axis) % ndim


def siblings(field: Flattened) -> dict[Hashable, torch.Tensor]:
    """The new fields beside `field`, as int64 on its device."""
    values, lengths, flat, axis = field
    made = {}
    for kind, name in sibling_names(flat).items():
        sibling = index(kind, lengths, values.shape[axis])
        made[name] = sibling if values.is_cpu else sibling.to(values.device)
    return made


def index(kind: str, lengths: Lengths, total: int) -> torch.Tensor:
    """One of KINDS for `lengths`, whose sum is `total`, on the CPU."""
    if isinstance(lengths, np.ndarray):
        if (made := native.index_rows(lengths, KINDS.index(kind))) is not None:
            return made
        lengths = torch.tensor(lengths, dtype=torch.int64, device="cpu")
    if kind == "lengths":
        return lengths.clone()
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    if kind == "offsets":
        return offsets
    owners = torch.repeat_interleave(lengths, output_size=total)
    return owners if kind == "owners" else torch.arange(total, device="cpu") - offsets[owners]


def shifted(field: Flattened, steps: Lengths) -> torch.Tensor:
    """The int64 values of `field`, each plus the sum of the `steps` before its sample."""
    values, lengths, _, axis = field
    if (
        isinstance(lengths, np.ndarray)
        and isinstance(steps, np.ndarray)
        and (made := native.shift_rows(values, axis, lengths, steps)) is not None
    ):
        return made
    shifts = index("offsets", steps, 0)[index("owners", lengths, values.shape[axis])]
    shape = [values.shape[axis] if own == axis else 1 for own in range(values.ndim)]
    return values + shifts.to(values.device).view(shape)


def no_target(flat: Flat) -> Refusal:
    """The refusal of a ``shift_by=`` that names no flat field."""
    return Refusal(
        ValueError,
        f"has no flat field {flat.shift_by!r} beside it, which shift_by= names. "
        "Correct the name, or add that field to flat=.",
    )

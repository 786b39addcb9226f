"""Flat, and the fields that say which sample each element of a flat field belongs to."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch

from torchferry._errors import Refusal
from torchferry._rules import casts, dtypes
from torchferry._rules.layout.arguments import check_field_names, check_integer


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
    """For each kind of new field that `flat` asks for, its name. They stand in this order."""
    names = (
        ("offsets", flat.offsets),
        ("lengths", flat.lengths),
        ("positions", flat.positions),
        ("owners", flat.owners),
    )
    return {kind: name for kind, name in names if name is not None}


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
    total, device = field.values.shape[field.axis], field.values.device
    return {
        name: index(kind, field.lengths, total).to(device)
        for kind, name in sibling_names(field.flat).items()
    }


def index(kind: str, lengths: Lengths, total: int) -> torch.Tensor:
    """The "offsets", "lengths", "positions" or "owners" for `lengths`, whose sum is `total`."""
    lengths = torch.as_tensor(lengths, device=getattr(lengths, "device", "cpu"))
    if kind == "lengths":
        return lengths.clone()
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    if kind == "offsets":
        return offsets
    owners = torch.repeat_interleave(lengths, output_size=total)
    if kind == "owners":
        return owners
    return torch.arange(total, device=lengths.device) - offsets[owners]


def shifted(field: Flattened, target: Flattened) -> torch.Tensor:
    """The values of `field`, each plus the offset of its sample in `target`."""
    values, reach = field.values, target.values.shape[target.axis]
    if dtypes.number_kind(values.dtype) != "i":
        if values.numel() == 0:  # empty rows have no dtype of their own
            return values.to(torch.int64)
        raise Refusal(
            TypeError,
            f"has dtype {values.dtype}, and shift_by= needs integers. Name it in dtypes=, as in "
            '{"edges": "int64"}, which also exempts it from dtype=.',
        )
    owners = index("owners", field.lengths, values.shape[field.axis])
    shifts = index("offsets", target.lengths, reach)[owners].to(values.device)
    # An index of 0 or more stays within the target, so the dtype is judged by that, not by values.
    if reach - 1 > casts.limits(values.dtype)[1]:
        raise Refusal(
            OverflowError,
            f"has dtype {values.dtype}, which cannot index the {reach} elements of "
            f'{field.flat.shift_by!r}. Name it in dtypes=, as in {{"edges": "int64"}}.',
        )
    shape = [-1 if axis == field.axis else 1 for axis in range(values.ndim)]
    return (values.to(torch.int64) + shifts.view(shape)).to(values.dtype)

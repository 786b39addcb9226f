"""Which fields ``stack=`` replaces, and the dtype of the result."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchferry._errors import Refusal, a_type
from torchferry._rules import dtypes, promotion

# For each new field, the fields that it is made of.
Stacks = dict[Hashable, tuple[Hashable, ...]]


def parse(function: str, value: object) -> Stacks:
    """The argument ``stack=`` of `function`."""
    example = 'as in stack={"x": ["a", "b"]}'
    if not isinstance(value, (dict, Mapping)):
        raise TypeError(f"{function}: stack must be a mapping, {example}, not {a_type(value)}.")
    stacks: Stacks = {}
    for name, members in value.items():
        if not isinstance(members, (list, tuple, range)) and not hasattr(members, "tolist"):
            raise TypeError(
                f"{function}: stack[{name!r}] must be a list of names, {example}, "
                f"not {a_type(members)}."
            )
        stacks[name] = tuple(members)
        if not stacks[name]:
            raise ValueError(f"{function}: stack[{name!r}] is empty. Name at least one field.")
    return stacks


def among(stacks: Stacks, keys: Sequence[object]) -> Stacks:
    """The stacks that apply to a dict with `keys`: those of which it has every field."""
    present = set(keys)
    return {name: fields for name, fields in stacks.items() if all(f in present for f in fields)}


def dtype_of(members: Sequence[torch.dtype]) -> torch.dtype:
    """The promotion of the fields of a stack, which is that of the columns of a table.

    It may round 64-bit integers, which are then refused: see `promotion.may_round`.
    """
    if all(member == members[0] for member in members):
        return members[0]
    common: np.dtype[Any] = promotion.common_column_dtype(map(dtypes.holder, members))
    return dtypes.TO_TORCH[common]


def unlike(name: Hashable, first: Hashable, shape: Sequence[int], wanted: Sequence[int]) -> Refusal:
    """The refusal of a field of the stack `name`, whose shape is not that of its `first` one."""
    return Refusal(
        ValueError,
        f"has shape {tuple(shape)}, but {first!r} has {tuple(wanted)}, so stack= cannot make "
        f"{name!r} of them. Stack fields of one shape.",
    )

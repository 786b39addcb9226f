"""Finishes a container of converted fields: shifts them, stacks them and adds their siblings.

A dict then has the fields that remain, in their order; the stacks, in the order of ``stack=``;
and the siblings, in the order of the fields that they describe.
"""

from collections.abc import Hashable, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

from torchferry._containers import Node
from torchferry._convert import tensor_casts
from torchferry._errors import Refusal, a_type, each
from torchferry._rules import dtypes, promotion
from torchferry._rules.layout import flattening, padding, stacking
from torchferry._rules.layout.flattening import Flattened
from torchferry._rules.layout.padding import Padded
from torchferry._rules.options import Options

_UNFINISHED = (Padded, Flattened)


def rebuild(node: Node, children: Sequence[Any], options: Options) -> Any:
    """The container of `node` around `children`, of which any may be Padded or Flattened.

    `options` are those of the container, and each child was made with its ``options.fields``.
    """
    stacks = stacking.among(options.stacks, node.keys) if options.stacks else {}
    if not stacks and not [child for child in children if type(child) in _UNFINISHED]:
        return _with_masks_checked(node.rebuild(list(children)), node, options)
    fields: dict[Any, Any] = dict(zip(node.keys, children, strict=True))
    values, siblings = dict(fields), {}
    for key, child in fields.items():
        try:
            if type(child) in _UNFINISHED:
                values[key], siblings[key] = _finished(child, fields, stacks)
        except Refusal as refusal:
            refusal.inside(key)
            raise
    made = node.rebuild(list(values.values()))
    if not isinstance(made, (dict, MutableMapping)):
        if stacks:
            raise Refusal(ValueError, "is not a dict, so stack= cannot replace its fields.")
        for key, beside in siblings.items():
            if beside:
                raise _no_place_for_siblings().inside(key)
        return made
    _with_masks_checked(made, node, options)
    if stacks:
        _replace_by_stacks(made, stacks, fields, values, options)
    _add_siblings(made, siblings, options)
    return made


def _replace_by_stacks(
    made: Any,
    stacks: stacking.Stacks,
    fields: dict[Any, Any],
    values: dict[Any, Any],
    options: Options,
) -> None:
    new = {name: _stack(name, own, fields, values, options) for name, own in stacks.items()}
    for key in {key: None for own in stacks.values() for key in own}:
        del made[key]
    for name, value in new.items():
        if name in made:
            problem = f"has a field {name!r} already, so stack= cannot add one."
            raise Refusal(ValueError, f"{problem} Give the stack another name.")
        made[name] = value


def alone(made: object) -> Any:
    """The result for data that is no field of a container."""
    if type(made) not in _UNFINISHED:
        return made
    value, siblings = _finished(made, {}, {})
    if siblings:
        raise _no_place_for_siblings()
    return value


def _finished(
    child: Any, fields: dict[Any, Any], stacks: stacking.Stacks
) -> tuple[Any, dict[Hashable, torch.Tensor]]:
    if type(child) is Padded:
        return child.rows, child.siblings
    name = child.flat.shift_by
    if name is None:
        return child.values, flattening.siblings(child)
    target = fields.get(stacks[name][0] if name in stacks else name)
    if type(target) is not Flattened:
        raise flattening.no_target(child.flat)
    return shifted(child, target.lengths), flattening.siblings(child)


def shifted(field: Flattened, steps: flattening.Lengths) -> torch.Tensor:
    """As `flattening.shifted`, for integers of any dtype. Refuses a sum that it does not hold."""
    values = field.values
    if values.dtype == torch.int64:
        return flattening.shifted(field, steps)
    is_integer = dtypes.number_kind(values.dtype) == "i"
    if not is_integer and values.numel() > 0:  # empty rows have no dtype of their own
        raise Refusal(
            TypeError,
            f"has dtype {values.dtype}, and shift_by= needs integers. Name it in dtypes=, as in "
            '{"edges": "int64"}, which also exempts it from dtype=.',
        )
    wide = _cast(values, Options("Flat", dtype=torch.int64))
    made = flattening.shifted(field._replace(values=wide), steps)
    try:
        return _cast(made, Options("Flat", dtype=values.dtype)) if is_integer else made
    except Refusal as refusal:
        raise Refusal(
            refusal.kind,
            f"has dtype {values.dtype}, which cannot hold its values once they are shifted. "
            'Name it in dtypes=, as in {"edges": "int64"}.',
        ) from None


def _add_siblings(made: Any, siblings: dict[Any, dict[Hashable, Any]], options: Options) -> None:
    new: dict[Hashable, torch.Tensor] = {}
    for key, beside in siblings.items():
        for name, sibling in beside.items():
            if name in made:
                raise Refusal(
                    ValueError,
                    f"has a field {name!r} already, so Pad or Flat cannot add one. "
                    "Give the new field another name.",
                )
            if name not in new:
                new[name] = sibling
            elif not _are_equal(new[name], sibling):
                raise Refusal(
                    ValueError,
                    f"has other lengths than a field before it, and both are to give {name!r}. "
                    "Give each field a Pad or a Flat with names of its own.",
                ).inside(key)
    has_dtypes = "dtypes" in (options.by_name or ())
    for name, sibling in new.items():
        made[name] = sibling
        if has_dtypes and "dtypes" in (own := options.field(name, only="dtypes")).named:
            (made[name],) = each(_cast, [name], [sibling], [own])


def _are_equal(a: Any, b: Any) -> bool:
    """Whether two lengths or siblings agree. A graph cannot tell, and leaves it to eager code."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.array_equal(a, b)
    return not torch.compiler.is_dynamo_compiling() and torch.equal(a, b.to(a.device))


def _with_masks_checked(made: Any, node: Node, options: Options) -> Any:
    """`made`, unless a mask that the samples brought does not fit its field."""
    for key, pad in options.own_masks(node.keys):
        field, mask = made[key], made[pad.mask]
        if not isinstance(field, torch.Tensor) or field.ndim < 2:
            continue
        axes = sorted(padding.axes_of(pad, field.ndim - 1))
        shape = (field.shape[0], *[field.shape[axis + 1] for axis in axes])
        if not isinstance(mask, torch.Tensor) or tuple(mask.shape) != shape:
            raise Refusal(
                ValueError,
                f"has a field {pad.mask!r} already, which is no mask of shape {shape} for {key!r}. "
                "Give mask= another name.",
            )
    return made


def _stack(
    name: Hashable,
    members: tuple[Hashable, ...],
    fields: dict[Any, Any],
    values: dict[Any, Any],
    options: Options,
) -> torch.Tensor:
    first = members[0]
    for key in members:
        value = values[key]
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
            raise Refusal(
                TypeError,
                f"becomes {a_type(value)}, and stack= needs dense numbers for {name!r}. "
                "Leave it out, or give it categories=, pad= or fill_value=.",
            ).inside(key)
        if value.shape != values[first].shape:
            raise stacking.unlike(name, first, value.shape, values[first].shape).inside(key)
        if key != first and not _are_aligned(fields[first], fields[key]):
            problem = f"has other lengths than {first!r}, so stack= cannot make {name!r} of them."
            raise Refusal(ValueError, f"{problem} Stack fields of one shape.").inside(key)
    own = options.field(name)
    common = stacking.dtype_of([values[key].dtype for key in members])
    dtype = own.tensor_dtype(common)
    options.allow_copy(f"has fields to stack into {name!r}")
    is_promoted = own.dtype is None and dtype == common
    cast = own._replace(dtype=dtype)
    return torch.stack(
        each(lambda key: _cast(values[key], cast, is_promoted), members, members), -1
    )


def _are_aligned(a: object, b: object) -> bool:
    if type(a) is not Flattened or type(b) is not Flattened:
        return (type(a) is Flattened) == (type(b) is Flattened)
    return _are_equal(a.lengths, b.lengths)


def _cast(tensor: torch.Tensor, options: Options, must_be_exact: bool = False) -> torch.Tensor:
    dtype = options.tensor_dtype(tensor.dtype)
    if dtype == tensor.dtype:
        return tensor
    is_traced = torch.compiler.is_dynamo_compiling()
    options = options._replace(device=None, nan_is_missing=False)
    if must_be_exact and promotion.may_round(tensor.dtype, dtype):
        promote = tensor_casts.promote_in_graph if is_traced else tensor_casts.promote
        return promote(tensor, dtype, options)
    cast = tensor_casts.move_in_graph if is_traced else tensor_casts.cast
    return cast(tensor, dtype, options)


def _no_place_for_siblings() -> Refusal:
    return Refusal(
        ValueError,
        "is not a field of a dict, so the new fields that Pad or Flat names have nowhere to go. "
        "Leave them out, or use collate or to_torch on dicts.",
    )

"""concat and uncollate, which join and split batches along their first dimension."""

import dataclasses
from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import count
from typing import Any

import numpy as np
import torch

from torchferry import _readers, _tensordicts, _tree
from torchferry._api import PadOption
from torchferry._build import batches as collating
from torchferry._build import fields, joined, nested
from torchferry._build.eager import EAGER
from torchferry._containers import Node, open_node
from torchferry._convert import records, tensor_casts
from torchferry._errors import Refusal, a_type, each
from torchferry._readers import rows, tensor_memory
from torchferry._readers.source import Table
from torchferry._rules import dtypes, fill, promotion
from torchferry._rules.layout import padding
from torchferry._rules.layout.padding import Padded
from torchferry._rules.options import Options, parse


def concat(
    batches: Iterable[Any], /, *, pad: PadOption = None, keep: Collection[Hashable] = ()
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
    options = parse("concat", {"pad": pad, "keep": keep})
    if isinstance(batches, (torch.Tensor, np.ndarray, str)) or hasattr(batches, "keys"):
        raise TypeError(f"concat: batches must be a list of batches, not {a_type(batches)}.")
    parts = list(batches)
    if not parts:
        raise ValueError("concat: batches is empty. Pass at least one batch.")
    try:
        sizes = each(lambda batch: _size(batch, options), count(), parts)
    except Refusal as refusal:
        raise refusal.error("concat", "batches") from None
    try:
        whole = records.alone(_join(parts, sizes, options, True))
        options.check_names()
    except Refusal as refusal:
        raise refusal.error("concat", "batch") from None
    return whole


def uncollate(batch: object, /, *, keep: Collection[Hashable] = ()) -> list[Any]:
    """Split a batch into its samples.

    Parameters
    ----------
    batch
        A tensor or an array, or a structure of them and of lists with an item for each sample.
        A field that is None is None in every sample.
    keep
        As in `concat`.

    Returns
    -------
    list
        The structure of `batch` for each sample, with views of its tensors and arrays. Padding
        is not removed.

    Examples
    --------
    >>> import torch
    >>> from torchferry.data import uncollate
    >>> uncollate({"score": torch.tensor([0.5, 2.0]), "name": ["a", "b"]})
    [{'score': tensor(0.5000), 'name': 'a'}, {'score': tensor(2.), 'name': 'b'}]
    """
    options = parse("uncollate", {"keep": keep})
    try:
        samples = _split(batch, _size(batch, options), options, True)
        options.check_names()
    except Refusal as refusal:
        raise refusal.error("uncollate", "batch") from None
    return samples


# A list in a batch is either a column, with an item for each sample, or a record of fields, as
# collate makes of a tuple. Which one follows from the size of the batch.


def _open(x: object) -> Node | None:
    node = open_node(x)
    if node is None and (hasattr(x, "columns") or hasattr(type(x), "variables")):
        source = _readers.read(x, Options(""))
        return open_node(source.columns) if isinstance(source, Table) else None
    return node


def _is_plain_list(x: object) -> bool:
    return type(x) is list or type(x) is tuple


def _size(batch: object, options: Options) -> int:
    sizes = _possible_sizes(batch, options, ())
    if sizes is None:
        raise Refusal(ValueError, "has no column to take the number of samples from.")
    if len(sizes) > 1:
        raise _ambiguous(f"could hold {min(sizes)} samples or {max(sizes)}")
    return sizes.pop()


def _possible_sizes(x: Any, options: Options, ancestors: tuple[object, ...]) -> set[int] | None:
    """The numbers of samples that `x` can hold, or None for any."""
    if x is None:
        return None
    if _tensordicts.has_rows(x):
        for key in x.keys(include_nested=True) if options.by_name else ():
            options.field(key if isinstance(key, str) else key[-1])  # so that its name has matched
        return {len(x)}
    if _is_plain_list(x):
        as_record = None if options.keep else _sizes_as_record(x, options, ancestors)
        return (
            as_record
            if as_record and _is_record(x, not ancestors)
            else {len(x), *(as_record or ())}
        )
    node = _open(x)
    if node is not None:
        return _common_sizes(node, options, _tree.descend(ancestors, x))
    if isinstance(x, (str, bytes)) or getattr(x, "ndim", 1) == 0 or not hasattr(x, "__len__"):
        raise Refusal(
            TypeError,
            f"is {a_type(x)} with no first dimension, so it has no entry for each sample. "
            "Give it one, or leave it out.",
        )
    return {x.size(0) if isinstance(x, torch.Tensor) else len(x)}


def _is_record(x: Sequence[object], is_root: bool) -> bool:
    """Whether a sequence that could be either is taken for a record."""
    return is_root or type(x) is tuple


def _common_sizes(node: Node, options: Options, ancestors: tuple[object, ...]) -> set[int] | None:
    common = None
    for key, child in zip(node.keys, node.children, strict=True):
        try:
            sizes = _possible_sizes(child, options.field(key), ancestors)
            if sizes is not None and common is not None and not sizes & common:
                raise Refusal(
                    ValueError,
                    f"has {min(sizes)} rows, but the fields before it have {min(common)}. "
                    "Put the samples on the first axis of each field.",
                )
        except Refusal as refusal:
            raise refusal.inside(key) from None
        common = sizes if common is None else common if sizes is None else common & sizes
    return common


def _sizes_as_record(
    x: Sequence[object], options: Options, ancestors: tuple[object, ...]
) -> set[int] | None:
    """The numbers of samples for which `x` is a record of columns. None if there are none."""
    inner = _tree.descend(ancestors, x)
    is_root = not ancestors
    # Within a field, collate gives the strings of a record as tuples, so lists of values are rows.
    if not is_root and all(type(item) is list and _has_values(item) for item in x):
        return None
    try:
        return _common_sizes(Node(range(len(x)), x, list), options, inner)
    except Refusal:
        if _is_record(x, is_root) and not _has_values(x):
            raise
        return None


def _has_values(items: Sequence[object]) -> bool:
    """Whether all `items` are single values, which no record of columns has."""
    return all(type(item) in _tree.ATOMS or getattr(item, "ndim", 1) == 0 for item in items)


def _are_rows(lists: Sequence[Any], sizes: list[int], options: Options, is_root: bool) -> bool:
    """Whether the lists that the batches have in one place are columns, and not records."""
    if any(len(x) != size for x, size in zip(lists, sizes, strict=True)):
        return False
    if options.keep:
        return True
    ancestors = () if is_root else (None,)
    for x, size in zip(lists, sizes, strict=True):
        if len(x) != len(lists[0]) or size not in (_sizes_as_record(x, options, ancestors) or ()):
            return True
    if _is_record(lists[0], is_root):
        return False
    raise _ambiguous(f"could be {sizes[0]} samples or {sizes[0]} fields")


def _ambiguous(problem: str) -> Refusal:
    return Refusal(
        ValueError,
        f"{problem}. Name a list in keep= if it has an item for each sample, or else make it "
        "a tuple.",
    )


def _split(x: Any, size: int, options: Options, is_root: bool = False) -> list[Any]:
    if x is None:
        return [None] * size
    if _tensordicts.has_rows(x):
        return list(x.unbind(0))
    if _is_plain_list(x) and _are_rows([x], [size], options, is_root):
        return list(x)
    node = _open(x)
    if node is None:
        if isinstance(x, torch.Tensor):
            tensor_memory.check_memory(x)
            return list(x.unbind())
        return list(x) if isinstance(x, np.ndarray) else rows.values(x)
    pairs = node.keys, node.children
    columns = each(lambda key, child: _split(child, size, options.field(key)), node.keys, *pairs)
    return [node.rebuild([column[index] for column in columns]) for index in range(size)]


def _join(parts: Sequence[Any], sizes: list[int], options: Options, is_root: bool = False) -> Any:
    present = [part for part in parts if part is not None]
    if len(present) < len(parts):
        if not present:
            return None
        raise Refusal(ValueError, "is None in some batches only. Give all batches the same fields.")
    if all(map(_is_plain_list, parts)) and _are_rows(parts, sizes, options, is_root):
        return type(parts[0])(item for part in parts for item in part)
    if all(map(_tensordicts.has_rows, parts)):
        return _join_tensordicts(parts, sizes, options)
    node = fields.split(parts, options, _open)
    if node is None:
        if any(_open(part) is not None for part in parts):
            raise Refusal(TypeError, "differs in structure between batches. Make them alike.")
        return _join_arrays(parts, options)
    by_key = _options_by_key(node, options)
    children = each(lambda c, o: _join(c, sizes, o), node.keys, node.children, by_key.values())
    return records.rebuild(node, children, options)


def _join_tensordicts(parts: Sequence[Any], sizes: list[int], options: Options) -> Any:
    is_wrapper = _tensordicts.is_non_tensor(parts[0])
    entries = [None if is_wrapper else _tensordicts.entries_of(part) for part in parts]
    if all(found is not None for found in entries):
        return _tensordicts.with_entries(parts[0], _join(entries, sizes, options), sum(sizes))
    every_row = [row for part in parts for row in part.unbind(0)]
    if is_wrapper or (options.pad is None and options.by_name is None):
        return _tensordicts.stack(every_row)
    return collating.field(every_row, options, EAGER)


def _options_by_key(node: Node, options: Options) -> dict[object, Options]:
    """The options of each field. A mask that the batches have is padded like its field."""
    by_key = {key: options.field(key) for key in node.keys}
    for key, pad in [(key, own.arrangement) for key, own in by_key.items()]:
        if pad is None or key in (pad.mask, pad.lengths):
            continue
        carried = [name for name in ("mask", "lengths") if getattr(pad, name) in by_key]
        rest = dataclasses.replace(pad, **dict.fromkeys(carried))  # type: ignore[arg-type]
        by_key[key] = by_key[key]._replace(arrangement=rest)
        if "mask" in carried:
            alike = dataclasses.replace(pad, value=0, mask=None, lengths=None)
            by_key[pad.mask] = by_key[pad.mask]._replace(pad=0, arrangement=alike)
    return by_key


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
    widths = np.repeat([part.size(1) for part in parts], [part.size(0) for part in parts])
    lengths = torch.as_tensor(widths, device=whole.device)
    return padding.arrange(whole, lengths[:, None], pad, options.pad, None)


def _promoted(part: torch.Tensor, dtype: torch.dtype, options: Options) -> torch.Tensor:
    if promotion.may_round(part.dtype, dtype):
        return tensor_casts.promote(part, dtype, options)
    return (part if dtype.is_complex else torch.real(part)).to(dtype)  # an empty one may be complex


def _padded(part: torch.Tensor, shape: list[int], value: fill.Number) -> torch.Tensor:
    gaps = [(0, full - own) for full, own in zip(shape, part.shape[1:], strict=True)]
    widths = [width for gap in reversed(gaps) for width in gap]
    return torch.constant_pad_nd(part, widths, value) if any(widths) else part

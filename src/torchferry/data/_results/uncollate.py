"""uncollate, which splits a batch into its samples."""

from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
import torch

from torchferry import _tensordicts
from torchferry._api import FlatOption, PadOption
from torchferry._errors import Refusal, each
from torchferry._readers import rows, tensor_memory
from torchferry._rules.options import Options
from torchferry.data._results import columns, layouts, limits


def uncollate(
    batch: object,
    /,
    *,
    keep: Collection[Hashable] = (),
    pad: PadOption = None,
    flat: FlatOption = None,
) -> list[Any]:
    """Split a batch into its samples.

    Parameters
    ----------
    batch
        A tensor or an array, or a structure of them and of lists with an item for each sample.
        A field that is None is None in every sample.
    keep
        As in `concat`.
    pad, flat
        What `collate` had. Each sample of those fields then has its own length again, and no
        shift. Each `Pad` or `Flat` must name a field that tells the lengths, and the fields
        that they name are left out.

    Returns
    -------
    list
        The structure of `batch` for each sample, with views of its tensors and arrays.

    Examples
    --------
    >>> import torch
    >>> from torchferry.data import uncollate
    >>> uncollate({"score": torch.tensor([0.5, 2.0]), "name": ["a", "b"]})
    [{'score': tensor(0.5000), 'name': 'a'}, {'score': tensor(2.), 'name': 'b'}]
    """
    options = layouts.parse_layouts("uncollate", {"keep": keep, "pad": pad, "flat": flat})
    try:
        limits.check_structure(batch)
        batch = layouts.cut(batch, options)
        samples = _split(batch, columns.size_of(batch, options), options, True)
        options.check_names()
    except Refusal as refusal:
        raise refusal.error("uncollate", "batch") from None
    return samples


def _split(x: Any, size: int, options: Options, is_root: bool = False) -> list[Any]:
    if x is None:
        return [None] * size
    if isinstance(x, layouts.Cut):
        if isinstance(x.whole, torch.Tensor):
            tensor_memory.check_memory(x.whole)
        return [x.whole[place] for place in x.places]
    if _tensordicts.has_rows(x):
        return list(x.unbind(0))
    if columns.is_plain_list(x) and columns.are_rows([x], [size], options, is_root):
        return list(x)
    node = columns.open_fields(x)
    if node is None:
        if isinstance(x, torch.Tensor):
            tensor_memory.check_memory(x)
            return list(x.unbind())
        return list(x) if isinstance(x, np.ndarray) else rows.values(x)
    pairs = node.keys, node.children
    fields = each(lambda key, child: _split(child, size, options.field(key)), node.keys, *pairs)
    return [node.rebuild([field[index] for field in fields]) for index in range(size)]

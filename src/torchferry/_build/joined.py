"""One column of a batch, from its pieces."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from torchferry import _tree
from torchferry._build import batches, formless
from torchferry._build.eager import EAGER
from torchferry._containers import open_node
from torchferry._convert import encoding, records, to_torch
from torchferry._errors import each
from torchferry._readers import join, rows
from torchferry._rules.options import CPU, Options

_ARRAYS = (torch.Tensor, np.ndarray)


def _table(fields: dict[Hashable, list[Any]], options: Options) -> Any:
    node = open_node(fields)
    assert node is not None
    made = each(column, fields, fields.values(), options.fields(node.keys))
    return records.rebuild(node, made, options)


def column(pieces: list[Any], options: Options) -> object:
    """A CPU tensor of numbers, a dict of the fields of structs, or an array of anything else."""
    if options.keep or any(map(_holds_samples, pieces)):
        samples = [row for piece in pieces for row in rows.values(piece)]
        if not options.keep:
            options.allow_copy("holds Python objects")
        return batches.field(samples, options._replace(device=CPU, real=torch.float64), EAGER)
    joined = join.join(pieces, options)
    if isinstance(joined, dict):
        return _table(joined, options)
    if not isinstance(joined, np.ndarray) or _is_encoded(joined, options):
        return to_torch.leaf(options, joined)
    formless.refuse_named_dtype(options)
    return joined


def _is_encoded(array: np.ndarray, options: Options) -> bool:
    """Whether values that are no numbers are to become codes or ticks."""
    if options.vocabulary is not None or "dtypes" not in options.named:
        return options.vocabulary is not None
    return encoding.is_time(next((value for value in array.flat if value is not None), None))


def _holds_samples(piece: object) -> bool:
    """Whether the rows are records with tensors or arrays in them, such as (image, label)."""
    if not isinstance(piece, np.ndarray) or piece.dtype.kind != "O":
        return False
    first = next((row for row in piece if row is not None), None)
    if isinstance(first, (list, *_ARRAYS)):
        return False
    return any(isinstance(leaf, _ARRAYS) for leaf in _tree.flatten(first).leaves)

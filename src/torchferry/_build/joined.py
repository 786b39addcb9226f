"""The columns of one batch, from their pieces."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from torchferry import _tree
from torchferry._build import batches, formless
from torchferry._build.eager import EAGER
from torchferry._containers import open_node
from torchferry._convert import records, to_torch
from torchferry._errors import each
from torchferry._readers import join, rows
from torchferry._rules.options import CPU, Options

_ARRAYS = (torch.Tensor, np.ndarray)


def table(fields: dict[Hashable, Any], options: Options) -> Any:
    """A dict with a `column` for each list of pieces, and with the fields that a Pad adds.

    A tensor in place of a list is a column that is ready.
    """
    node = open_node(fields)
    assert node is not None

    def convert(pieces: list[Any] | torch.Tensor, own: Options) -> object:
        return column(pieces, own) if isinstance(pieces, list) else pieces

    made = each(convert, fields, fields.values(), options.fields(node.keys))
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
        return table(joined, options)
    if not isinstance(joined, np.ndarray):
        return to_torch.leaf(options, joined)
    formless.refuse_named_dtype(options)
    return joined


def _holds_samples(piece: object) -> bool:
    """Whether the rows are records with tensors or arrays in them, such as (image, label)."""
    if not isinstance(piece, np.ndarray) or piece.dtype.kind != "O":
        return False
    first = next((row for row in piece if row is not None), None)
    if isinstance(first, (list, *_ARRAYS)):
        return False
    return any(isinstance(leaf, _ARRAYS) for leaf in _tree.flatten(first).leaves)

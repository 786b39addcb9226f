"""One flat field from its value in each sample."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import torch

from torchferry._build import nested
from torchferry._build.eager import Eager
from torchferry._errors import Refusal, each
from torchferry._rules.layout import flattening
from torchferry._rules.layout.flattening import Flattened
from torchferry._rules.options import CPU, Options


def build(column: Sequence[Any], options: Options, steps: Eager) -> Flattened:
    """The rows of `column` end to end, along the axis of ``options.flat``."""
    flat, axis = options.flat, 0
    assert flat is not None
    if flat.axis != 0:
        alone = options._replace(flat=None, casts=None, empty=None)
        tensors = each(lambda row: _as_tensor(row, alone, steps), count(), column)
        ranks = [row.ndim for row in tensors if isinstance(row, torch.Tensor)]
        # Samples that are all empty lists fit any axis.
        ndim = max(ranks) if ranks else max(flat.axis + 1, -flat.axis)
        axis = flattening.axis_of(flat, ndim)
        column = each(lambda row: _axis_first(row, axis, ndim), count(), tensors)
    try:
        values, lengths = nested.end_to_end(column, options._replace(jagged=True), steps)
    except Refusal as refusal:
        if axis and refusal.kind is ValueError:
            refusal.problem += f" (Shapes are given with axis {axis} first.)"
        raise
    if axis:
        values = values.reshape([0] * ndim) if values.ndim < ndim else values
        values = values.movedim(0, axis).contiguous()
    if steps.symbol_positions(lengths) or not steps.has_identities:
        return Flattened(values, nested.integers(lengths, CPU, steps), flat, axis)
    return Flattened(values, np.array(lengths, np.int64), flat, axis)


def _as_tensor(row: Any, options: Options, steps: Eager) -> Any:
    if row is None or (isinstance(row, (list, tuple)) and len(row) == 0):
        return row
    if isinstance(row, torch.Tensor) and row.layout is torch.strided:
        return steps.read(row, options)
    return nested.build(row, options, steps)


def _axis_first(row: Any, axis: int, ndim: int) -> Any:
    if not isinstance(row, torch.Tensor):
        return row
    if row.ndim != ndim and row.numel() == 0:  # empty lists do not show their further axes
        return []
    if row.ndim != ndim:
        problem = f"has {row.ndim} dimensions, but another sample has {ndim}."
        raise Refusal(ValueError, f"{problem} Reshape it.")
    return row.movedim(axis, 0)

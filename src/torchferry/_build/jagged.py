"""Wraps rows that lie end to end as a jagged tensor."""

from itertools import accumulate
from typing import Any

import torch

from torchferry._build.assemble import Assembly, row_length, torch_constant
from torchferry._build.numbers import is_symbol
from torchferry._build.options import Options
from torchferry._compat import tensors as compat_tensors


def from_values(values: torch.Tensor, rows: Any) -> torch.Tensor:
    """The jagged tensor whose rows are as long as `rows`, and are joined in `values`."""
    lengths = [row_length(row) for row in rows]
    ends = [0, *accumulate(lengths)]
    if any(is_symbol(length) for length in lengths):
        options = Options(torch.int64, values.device)
        offsets = Assembly(options, torch_constant).build(ends, (len(ends),))
        return torch.nested.nested_tensor_from_jagged(values, offsets)
    offsets = torch.tensor(ends, device=values.device)
    # Torch's public function logs a warning about its own use of torch.fx.
    compiling = torch.compiler.is_dynamo_compiling()
    wrap = (
        torch.nested.nested_tensor_from_jagged if compiling else compat_tensors.jagged_constructor()
    )
    # Given the extremes, attention kernels need not read them back from the device.
    return wrap(values, offsets, min_seqlen=min(lengths), max_seqlen=max(lengths))

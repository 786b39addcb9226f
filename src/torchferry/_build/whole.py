"""Builds from one array or table, which needs no walk and just one copy."""

from typing import Any

import torch

from torchferry import _readers
from torchferry._build import tables
from torchferry._build.options import Options
from torchferry._convert import general
from torchferry._errors import Refusal
from torchferry._rules import dtypes


def copy_whole(data: Any, options: Options) -> torch.Tensor | None:
    """A new CPU tensor with the values of `data`, or None if `data` must be walked."""
    if options.pad is not None or options.jagged or not _readers.is_array_like(data):
        return None
    columns = _readers.table_columns(data)
    if columns is not None:
        return dtypes.view_as_tensor(tables.matrix(columns, options))
    if _readers.family_of(data) is _readers.sparse:
        return None
    try:
        made: torch.Tensor = general.to_torch(data, options.dtype, None, True, options.fill_value)
    except Refusal:
        return None  # the walk accepts more, and its errors name the arguments of `tensor`
    return made

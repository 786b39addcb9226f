"""to_numpy and to_torch as Dynamo sees them."""

from typing import Any

import torch


def to_numpy(x: Any, dtype: Any, copy: bool | None) -> Any:
    """`to_numpy` for a caller that is being compiled."""
    from torchferry._convert import api

    return torch.compiler.disable(api.to_numpy)(x, dtype=dtype, copy=copy)


def to_torch(x: Any, dtype: Any, device: Any, copy: bool | None, fill_value: Any) -> Any:
    """`to_torch` for a caller that is being compiled."""
    from torchferry._convert import api

    convert = torch.compiler.disable(api.to_torch)
    return convert(x, dtype=dtype, device=device, copy=copy, fill_value=fill_value)

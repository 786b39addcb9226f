"""What the caller of tensor or collate asked for."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry._errors import type_name


class Options(NamedTuple):
    """The settings of one build. With `jagged`, the result is the rows joined end to end."""

    dtype: torch.dtype | None = None
    device: torch.device | None = None
    pad: Any = None
    jagged: bool = False
    fill_value: Any = None
    # Stands in for torch.empty, to give the output pinned or shared memory.
    empty: Callable[..., torch.Tensor] | None = None
    # What a Python float stands for, if not the default dtype.
    real: torch.dtype | None = None

    def real_dtype(self) -> torch.dtype:
        return torch.get_default_dtype() if self.real is None else self.real


def checked_pad(pad: Any, function: str) -> Any:
    """`pad` as a Python number, or None."""
    if isinstance(pad, (np.number, np.bool_)):
        pad = pad.item()
    if pad is not None and not isinstance(pad, (int, float, complex)):
        raise TypeError(f"{function}: pad must be a number, such as pad=0, not a {type_name(pad)}.")
    return pad

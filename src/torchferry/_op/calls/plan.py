"""The loop, shapes and dtypes of one run of an op."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry._op.calls.signature import Shape
from torchferry._rules import promotion


class Plan(NamedTuple):
    """The loop over core slices, and what the function takes and gives for one slice."""

    loop: Shape
    inputs: Sequence[Shape]
    outputs: Sequence[Shape]
    dtypes: Sequence[torch.dtype]
    # For the kernel, which keeps plans: the inputs that lack some of the loop, and the full
    # shape and NumPy dtype of the result if that is one array of floats, not empty.
    broadcast: Sequence[int] = ()
    sole_output: tuple[Shape, np.dtype[Any]] | None = None
    # Whether one call of the function, on its arrays as they are, gives that sole output.
    is_plain: bool = False

    def differenced(self, wrt: Sequence[tuple[int, bool]]) -> "Plan":
        """The plan with finite differences by the inputs `wrt` in place of the values."""
        extra = tuple(size for index, _ in wrt for size in self.inputs[index])
        return self._replace(
            outputs=[(*shape, *extra) for shape in self.outputs],
            dtypes=[at_least_single(dtype) for dtype in self.dtypes],
        )


def at_least_single(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a derivative of `dtype` is computed."""
    return promotion.common_dtype([dtype, torch.float32], dtype)

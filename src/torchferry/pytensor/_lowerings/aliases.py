"""Type aliases for the lowerings."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from numpy.typing import NDArray

# An input that a kernel takes on the host, such as a size or an axis.
Host: TypeAlias = NDArray[Any]
Tensors: TypeAlias = torch.Tensor | Sequence[torch.Tensor]
# The torch code for a node with any number of outputs, and for a node with one.
KernelFunction: TypeAlias = Callable[..., Tensors]
TensorFunction: TypeAlias = Callable[..., torch.Tensor]

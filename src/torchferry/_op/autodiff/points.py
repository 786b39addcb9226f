"""The point at which a derivative is taken, and the gradients and tangents there."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from torchferry._op.calls.call import Call

Tensors = Sequence[torch.Tensor]
# Tensors by the index of the input or output that they belong to.
Vectors = dict[int, torch.Tensor]


class Point(NamedTuple):
    """Where a derivative is taken."""

    call: Call
    inputs: Tensors
    outputs: Tensors
    # Runs a further call, such as that of a NumPy rule, with its own derivatives attached.
    evaluate: Callable[[Call, Tensors], Tensors]


def is_differentiable(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def conform(vector: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`vector` summed to the shape of `like`, with its dtype and on its device."""
    if vector.shape != like.shape:
        vector = vector.sum_to_size(like.shape)
    if vector.device != like.device:  # before the cast, since a device may lack float64
        vector = vector.to(like.device)
    if vector.dtype != like.dtype:
        vector = (vector if like.is_complex() else vector.real).to(like.dtype)
    return vector


def with_zeros(vectors: Vectors, likes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [vectors[i] if i in vectors else torch.zeros_like(x) for i, x in enumerate(likes)]


def fit(vector: torch.Tensor | int, point: Point, like: torch.Tensor) -> torch.Tensor:
    """`conform`, for a vector that an elementwise op may have left unbroadcast."""
    assert isinstance(vector, torch.Tensor)
    if point.call.definition.is_elementwise:
        vector = vector.expand(point.outputs[0].shape)
    return conform(vector, like)

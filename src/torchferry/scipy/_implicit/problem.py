"""Equations as a function of the unknowns and of every tensor that derivatives may be asked by."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torchferry._api import to_torch
from torchferry.scipy._implicit.unknowns import Unknowns
from torchferry.scipy._parametrised import Parametrised

LinAlgError: type[RuntimeError] = torch.linalg.LinAlgError  # type: ignore[attr-defined]


class Problem(Parametrised, ABC):
    """``fn(x, *args)``, whose solution makes `residual` zero."""

    refusal: str | None = None  # why the solution has no derivatives

    def __init__(self, fn: Callable[..., Any], unknowns: Unknowns, args: tuple[Any, ...]) -> None:
        super().__init__(fn, args)
        self.unknowns = unknowns
        with self.reading(unknowns.start):
            self.inspect(fn(unknowns.unflatten(unknowns.start), *args))

    @abstractmethod
    def inspect(self, result: object) -> None:
        """Check what `fn` returns at the start."""

    @abstractmethod
    def solve(self, start: np.ndarray, parameters: Sequence[np.ndarray]) -> np.ndarray:
        """The solution. The leading dimensions that vmap adds are on every array."""

    @abstractmethod
    def residual(self, x: torch.Tensor, parameters: Sequence[torch.Tensor]) -> torch.Tensor:
        """The equations at `x`, in its shape."""

    def evidence(
        self,
        x: torch.Tensor,
        values: torch.Tensor,
        jacobian: torch.Tensor,
        parameters: Sequence[torch.Tensor],
    ) -> list[torch.Tensor]:
        """More arguments for `check`."""
        return []

    @abstractmethod
    def check(self, *arrays: np.ndarray) -> None:
        """Refuse a point without derivatives, from x, the residual, its Jacobian and `evidence`."""

    def call(
        self, fn: Callable[..., Any], x: torch.Tensor, parameters: Sequence[torch.Tensor]
    ) -> Any:
        """``fn(x, *args)``, for a flat `x`."""
        unknowns = self.unknowns.unflatten(x)
        with self.at(parameters) as args:
            return fn(unknowns, *args)

    def tensors_at(
        self, index: tuple[int, ...], parameters: Sequence[np.ndarray]
    ) -> list[torch.Tensor]:
        """The parameters of one of the problems that vmap holds."""
        pairs = zip(parameters, self.parameters, strict=True)
        return [
            to_torch(np.asarray(array[index]), copy=True).to(like.dtype) for array, like in pairs
        ]

"""Equations as a function of the unknowns and of every tensor that derivatives may be asked by."""

import contextlib
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from torchferry import _tree
from torchferry._api import to_torch
from torchferry._compat import modes, wrappers
from torchferry._errors import Refusal
from torchferry._rules import captured
from torchferry.scipy._implicit.unknowns import Unknowns

LinAlgError: type[RuntimeError] = torch.linalg.LinAlgError  # type: ignore[attr-defined]


class Problem(ABC):
    """``fn(x, *args)``, whose solution makes `residual` zero.

    The parameters are the tracked tensors in `args`, and those that `fn` reads from elsewhere.
    """

    name: str
    refusal: str | None = None  # why the solution has no derivatives

    def __init__(self, fn: Callable[..., Any], unknowns: Unknowns, args: tuple[Any, ...]) -> None:
        self.fn, self.unknowns = fn, unknowns
        try:
            self._args = _tree.flatten(args)
        except Refusal as refusal:
            raise refusal.error(self.name, "args") from None
        given = {id(x): x for x in self._args.leaves if is_tracked(x)}
        with captured.Reading([unknowns.start, *given.values()], is_tracked) as reading:
            self.inspect(fn(unknowns.unflatten(unknowns.start), *args))
        self.parameters: list[torch.Tensor] = [*given.values(), *reading.captured]
        self._captures = slice(len(given), len(self.parameters))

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

    @contextlib.contextmanager
    def at(self, parameters: Sequence[torch.Tensor]) -> Iterator[tuple[Any, ...]]:
        """Gives `args` with these parameters, which stand in for the captured tensors as well."""
        values = [new.to(old.device) for old, new in zip(self.parameters, parameters, strict=True)]
        new = dict(zip(map(id, self.parameters), values, strict=True))
        with captured.swapped(self.parameters[self._captures], values[self._captures]):
            yield self._args.unflatten([new.get(id(leaf), leaf) for leaf in self._args.leaves])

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

    def freeze(self) -> None:
        """Let the free variables and globals of `fn` keep the values that they have now.

        A loop usually rebinds them before the backward pass calls the function again.
        """
        fn = self.fn
        if not isinstance(fn, types.FunctionType):
            return
        cells = tuple(types.CellType() for _ in fn.__closure__ or ())
        for cell, original in zip(cells, fn.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                cell.cell_contents = original.cell_contents
        self.fn = types.FunctionType(
            fn.__code__, dict(fn.__globals__), None, fn.__defaults__, cells
        )
        self.fn.__kwdefaults__ = fn.__kwdefaults__


def is_tracked(x: object) -> bool:
    """Whether `x` is a tensor that autograd or a transform follows."""
    if not isinstance(x, torch.Tensor):
        return False
    if x.requires_grad or wrappers.unwrap_once(x) is not x:
        return True
    return x.layout == torch.strided and forward_ad.unpack_dual(x).tangent is not None


def refuse_tracing(name: str) -> None:
    if modes.is_recording_graph():
        raise RuntimeError(
            f"{name} cannot be exported or traced, since a graph cannot hold fn. Call it outside "
            "the graph, or use torch.compile, which leaves it out."
        )

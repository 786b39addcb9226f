"""A user's function, and every tensor that a derivative of a solver's result may be asked by."""

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from torchferry import _tree
from torchferry._compat import modes, wrappers
from torchferry._errors import Refusal
from torchferry._op.calls import readings
from torchferry._rules import captured


class Parametrised:
    """The parameters are the tracked tensors in `args`, and those that `fn` reads elsewhere."""

    name: str

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.fn, self.args = fn, args
        try:
            self._args = _tree.flatten(args)
        except Refusal as refusal:
            raise refusal.error(self.name, "args") from None
        self.parameters = list({id(x): x for x in self._args.leaves if is_tracked(x)}.values())
        self._captures = slice(len(self.parameters), None)
        self._reading: readings.Reading | None = None

    @contextlib.contextmanager
    def reading(self, *given: torch.Tensor) -> Iterator[None]:
        """Add the tensors that `fn` reads from elsewhere, as it runs on `given` in this context."""
        with captured.Reading([*given, *self.parameters], is_tracked) as reading:
            yield
        self.parameters += reading.captured

    @contextlib.contextmanager
    def at(self, parameters: Sequence[torch.Tensor]) -> Iterator[tuple[Any, ...]]:
        """Gives `args` with these parameters, which stand in for the captured tensors as well."""
        values = [new.to(old.device) for old, new in zip(self.parameters, parameters, strict=True)]
        new = dict(zip(map(id, self.parameters), values, strict=True))
        with captured.swapped(self.parameters[self._captures], values[self._captures]):
            yield self._args.unflatten([new.get(id(leaf), leaf) for leaf in self._args.leaves])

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

    def note_data(self) -> None:
        """After the solve: note what else `fn` reads, which `freeze` cannot keep."""
        self._reading = readings.read_function(self.name, self.fn, self.args, self.parameters)

    def check_data(self, evaluate: Callable[[], object]) -> None:
        """Raise if that has changed, unless it is what a call of `fn`, by `evaluate`, changes."""
        if self._reading:
            self._reading.check(rerun=evaluate)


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

"""The linker and its mode."""

import copy
from collections.abc import Sequence
from typing import Literal, Self

import torch
from pytensor.compile.mode import Mode
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.link.basic import Container

from torchferry import _errors
from torchferry.pytensor._core.context import BaseLinker, Context
from torchferry.pytensor._core.types import Cell, Node
from torchferry.pytensor._function.vm import VM
from torchferry.pytensor._graph import graphs, masked_branches, own_gradients, scan_buffers


class TorchLinker(BaseLinker):
    """A PyTensor linker that runs graphs on PyTorch.

    Parameters
    ----------
    coerce_to_numpy : bool
        True returns NumPy arrays. False returns tensors on `device`, through which gradients
        flow back to the inputs. Inputs may be arrays or tensors either way.
    device : torch.device or str, optional
        Where to compute, and to keep shared variables. By default, torch's default device at
        the time that a function is made.
    compile : bool or "auto"
        False runs eager torch. True compiles with Inductor on the first call with each layout
        of the inputs. "auto" compiles once eager calls have taken about as long as that will.
    fallback : "allow" or "raise"
        Whether an Op with no lowering may run through NumPy. Random variables always do.

    Examples
    --------
    >>> import pytensor, pytensor.tensor as pt
    >>> x = pt.dvector("x")
    >>> linked = pytensor.Mode(TorchLinker(coerce_to_numpy=False), "fast_run")
    >>> pytensor.function([x], x.sum(), mode=linked)([1.0, 2.0])
    tensor(3., dtype=torch.float64)
    """

    incompatible_rewrites = graphs.EXCLUDED_REWRITES

    def __init__(
        self,
        coerce_to_numpy: bool = True,
        device: torch.device | str | int | None = None,
        compile: bool | Literal["auto"] = "auto",
        fallback: Literal["allow", "raise"] = "allow",
    ) -> None:
        _check_choice("coerce_to_numpy", coerce_to_numpy, (True, False))
        _check_choice("compile", compile, (True, False, "auto"))
        _check_choice("fallback", fallback, ("allow", "raise"))
        super().__init__()
        self.coerce_to_numpy = coerce_to_numpy
        self.device = None if device is None else _parse_device(device)
        self.compile = compile
        self.fallback = fallback

    @property
    def required_rewrites(self) -> tuple[str, ...]:  # type: ignore[override]
        """The rewrites that every mode with this linker includes."""
        protection = [] if self.coerce_to_numpy else [own_gradients.REWRITE]
        return ("minimum_compile", masked_branches.REWRITE, scan_buffers.REWRITE, *protection)

    def __repr__(self) -> str:
        device = None if self.device is None else str(self.device)
        return (
            f"TorchLinker(coerce_to_numpy={self.coerce_to_numpy}, device={device!r}, "
            f"compile={self.compile!r}, fallback={self.fallback!r})"
        )

    def accept(
        self, fgraph: FunctionGraph, no_recycling: object = None, profile: object = None
    ) -> Self:
        """A linker with the same options, tied to `fgraph`."""
        linker = copy.copy(self)
        linker.fgraph = fgraph
        return linker

    def make_all(  # type: ignore[override]
        self,
        input_storage: Sequence[Cell] | None = None,
        output_storage: Sequence[Cell] | None = None,
        storage_map: object = None,
    ) -> tuple[VM, list[Container], list[Container], list[object], list[Node]]:
        """The callable, its input and output containers, and no thunks or nodes of its own."""
        assert self.fgraph is not None
        # "cuda" becomes "cuda:0", which is what tensors report.
        device = torch.empty(0, device=self.device).device
        context = Context(device, self.compile, self.fallback, not self.coerce_to_numpy)
        vm = VM(self.fgraph, input_storage, output_storage, context)
        return vm, vm.input_containers, vm.output_containers, [], []


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"TorchLinker: {name} is {value!r}, and must be one of {choices}.")


def _parse_device(device: torch.device | str | int) -> torch.device:
    try:
        return torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"TorchLinker: device={device!r} is not a device. {error}") from None


def mode(
    coerce_to_numpy: bool = True,
    device: torch.device | str | int | None = None,
    compile: bool | Literal["auto"] = "auto",
    fallback: Literal["allow", "raise"] = "allow",
) -> Mode:
    """A PyTensor mode with a `TorchLinker` and the usual rewrites.

    The options are those of `TorchLinker`. The mode "TORCHFERRY" is ``mode()``.

    Examples
    --------
    >>> import pytensor, pytensor.tensor as pt, torch
    >>> x = pt.dscalar("x")
    >>> square = pytensor.function([x], x**2, mode=mode(coerce_to_numpy=False))
    >>> torch.func.grad(square)(torch.tensor(3.0, dtype=torch.float64))
    tensor(6., dtype=torch.float64)
    """
    linker = TorchLinker(coerce_to_numpy, device, compile, fallback)
    return Mode(linker, RewriteDatabaseQuery(include=["fast_run"]))


def fallbacks(function: object) -> list[Op]:
    """The Ops of a function that have no lowering, and the loops that Python runs step by step.

    Ops of inner graphs are included. Random variables, which always run on NumPy, are not. A loop
    that needs Python only for some calls, as under autograd, is listed from the first of them.
    With ``compile=False`` all loops run in Python, and none is listed.

    Parameters
    ----------
    function : pytensor Function
        Made with a `TorchLinker`. The result of PyMC's ``compile_logp`` is accepted too.

    Examples
    --------
    >>> import pytensor, pytensor.tensor as pt
    >>> x = pt.dmatrix("x")
    >>> f = pytensor.function([x], pt.linalg.schur(x), mode="TORCHFERRY")
    >>> [type(op).__name__ for op in fallbacks(f)]
    ['Schur']
    """
    vm = getattr(getattr(function, "f", function), "vm", None)
    if not isinstance(vm, VM):
        raise TypeError(
            f"fallbacks: this {_errors.type_name(function)} was not made by a TorchLinker. "
            'Pass the result of pytensor.function(..., mode="TORCHFERRY").'
        )
    return vm.fallbacks()

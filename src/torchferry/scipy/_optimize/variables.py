"""The unknowns of a problem: the tensors of a structure, or the parameters of a module."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry import _tree
from torchferry._api import to_torch
from torchferry._errors import Refusal, a_type, format_path
from torchferry.scipy._optimize.packing import Packing, Vector


class Binding(NamedTuple):
    """The variables at one point."""

    argument: object  # what the user's function receives
    leaves: Sequence[torch.Tensor]  # what autograd differentiates by
    stand_ins: Sequence[torch.Tensor] = ()  # the data of a module's parameters and buffers


class Variables(ABC):
    """Converts between the form of `x0` and flat vectors."""

    def __init__(self, template: object, named: Mapping[str, tuple[object, torch.Tensor]]) -> None:
        """`named` maps a place in `x0` to the leaf of `template` there, and its tensor."""
        if not any(tensor.numel() for _, tensor in named.values()):
            raise ValueError(
                "x0 has nothing to optimise. Pass a floating-point tensor, a structure of them, "
                "or a module with a parameter that requires grad."
            )
        self.template = template
        self.positions = {id(leaf): i for i, (leaf, _) in enumerate(named.values())}
        self.packing = Packing(
            [checked_variable(place, tensor) for place, (_, tensor) in named.items()]
        )
        self.start: Vector = self.packing.join(self.packing.tensors).numpy()
        self._places = list(named)

    def place(self, index: int) -> str:
        """Which tensor of `x0` holds the entry `index` of the flat vector."""
        spans = zip(self._places, self.packing.spans, strict=True)
        return next(place for place, span in spans if index < span.stop)

    @abstractmethod
    def bind(self, x: Vector) -> Binding:
        """The variables at `x`, ready for autograd. Earlier bindings become invalid."""

    @abstractmethod
    def using(self, binding: Binding) -> AbstractContextManager[None]:
        """The context that forward and backward passes at `binding` must run in."""

    @abstractmethod
    def showing(self, x: Vector) -> AbstractContextManager[object]:
        """A context that gives `x` in the form of `x0`, and afterwards restores a module."""

    @abstractmethod
    def unravel(self, x: Vector) -> Any:
        """`x` in the form of `x0`. A module keeps these values."""


def variables_of(x0: object) -> Variables:
    """The variables that `x0` holds."""
    with recording():
        return _Parameters(x0) if isinstance(x0, torch.nn.Module) else _Structure(x0)


def recording() -> AbstractContextManager[object]:
    """A context in which autograd records, even if the caller has turned it off."""
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        return nullcontext()
    return torch.inference_mode(False)  # which enables grad too


def checked_variable(place: str, tensor: torch.Tensor) -> torch.Tensor:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise TypeError(
            f"{place} has dtype {tensor.dtype}, and a solver needs floating point. "
            "Convert it with .double(), or pass it through args= if it is a constant."
        )
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise TypeError(f"{place} is a sparse, nested or meta tensor. Pass a dense one with data.")
    return tensor


class _Structure(Variables):
    def __init__(self, x0: object) -> None:
        try:
            self._flat = _tree.flatten(x0)
        except Refusal as refusal:
            raise refusal.error("torchferry.scipy", "x0") from None
        named, seen = {}, set()
        for leaf, path in zip(self._flat.leaves, self._flat.paths, strict=True):
            if type(leaf) in _tree.ATOMS or id(leaf) in seen:
                continue
            place = f"x0{format_path(path)}"
            if not isinstance(leaf, (torch.Tensor, np.ndarray, np.generic)):
                raise TypeError(
                    f"{place} is {a_type(leaf)}, not a tensor. Pass constants through args=, "
                    "and put several modules in one nn.ModuleList or nn.ModuleDict."
                )
            seen.add(id(leaf))
            named[place] = leaf, to_torch(leaf)
        super().__init__(x0, named)
        self._slots = [self.positions.get(id(leaf)) for leaf in self._flat.leaves]

    def _build(self, tensors: Sequence[torch.Tensor]) -> object:
        pairs = zip(self._slots, self._flat.leaves, strict=True)
        return self._flat.unflatten([leaf if i is None else tensors[i] for i, leaf in pairs])

    def bind(self, x: Vector) -> Binding:
        leaves = [tensor.requires_grad_() for tensor in self.packing.split(x)]
        return Binding(self._build(leaves), leaves)

    def using(self, binding: Binding) -> AbstractContextManager[None]:
        return nullcontext()

    def showing(self, x: Vector) -> AbstractContextManager[object]:
        return nullcontext(self.unravel(x))

    def unravel(self, x: Vector) -> Any:
        return self._build([tensor.clone() for tensor in self.packing.split(x)])


class _Parameters(Variables):
    """The parameters and buffers keep their identity, and borrow other memory for each call.

    So a function that closes over one of them sees the solver's values, and the module's own
    memory is written by `unravel` alone.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        template = dict(module.named_parameters())
        trainable = {name: p for name, p in template.items() if p.requires_grad}
        _check_parameters(trainable)
        super().__init__(template, {f"x0.{name}": (p, p) for name, p in trainable.items()})
        self._module = module
        self._parameters: list[torch.Tensor] = list(trainable.values())
        self._buffer_slots = [
            (owner, name)
            for owner in module.modules()
            for name, _ in owner.named_buffers(recurse=False, remove_duplicate=False)
        ]
        self._scratch, self._scratch_buffers = self.packing.allocate()

    def _binding(self, values: list[torch.Tensor]) -> Binding:
        # A forward pass may update buffers, as BatchNorm's does. Each pass starts afresh.
        copies = [getattr(owner, name).detach().clone() for owner, name in self._buffer_slots]
        return Binding(self._module, self._parameters, values + copies)

    def bind(self, x: Vector) -> Binding:
        self.packing.fill(self._scratch_buffers, x)
        return self._binding(self._scratch)

    def using(self, binding: Binding) -> AbstractContextManager[None]:
        return _Loan(self._parameters, self._buffer_slots, binding.stand_ins)

    @contextmanager
    def showing(self, x: Vector) -> Iterator[object]:
        with recording():
            binding = self._binding(self.packing.split(x))
        with self.using(binding):
            yield self._module

    def unravel(self, x: Vector) -> Any:
        with torch.no_grad():
            for parameter, value in zip(self._parameters, self.packing.split(x), strict=True):
                parameter.copy_(value)
        torch.clear_autocast_cache()
        return self._module


class _Loan:
    """While it is open, a module's parameters and buffers have `stand_ins` as their data."""

    def __init__(
        self,
        parameters: list[torch.Tensor],
        buffer_slots: list[tuple[torch.nn.Module, str]],
        stand_ins: Sequence[torch.Tensor],
    ) -> None:
        self._slots, self._stand_ins = buffer_slots, stand_ins
        self._buffers = [getattr(owner, name) for owner, name in buffer_slots]
        self._tensors = parameters + self._buffers
        self._own = [tensor.data for tensor in self._tensors]

    def __enter__(self) -> None:
        try:
            self._set_data(self._stand_ins)
        except BaseException:
            self._set_data(self._own)
            raise

    def __exit__(self, *exception: object) -> None:
        self._set_data(self._own)
        for (owner, name), buffer in zip(self._slots, self._buffers, strict=True):
            if getattr(owner, name) is not buffer:
                setattr(owner, name, buffer)

    def _set_data(self, values: Sequence[torch.Tensor]) -> None:
        for tensor, value in zip(self._tensors, values, strict=True):
            tensor.data = value
        torch.clear_autocast_cache()  # or autocast would reuse its casts of the former values


def _check_parameters(parameters: dict[str, torch.nn.Parameter]) -> None:
    owners: dict[object, str] = {}
    for name, parameter in parameters.items():
        if torch.nn.parameter.is_lazy(parameter):
            raise ValueError(f"x0.{name} is not initialised yet. Call the module once first.")
        if parameter.is_inference():
            raise ValueError(
                f"x0.{name} was made under inference_mode, so autograd cannot use it. "
                "Build the module outside inference_mode."
            )
        address = checked_variable(f"x0.{name}", parameter).data_ptr()
        if address and owners.setdefault((parameter.device, address), name) != name:
            raise ValueError(
                f"x0.{name} and x0.{owners[parameter.device, address]} are two parameters on the "
                "same memory. To tie them, assign one Parameter object to both."
            )

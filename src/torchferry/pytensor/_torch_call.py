"""One call of a torch function or module, as a function from tensors to tensors."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torchferry import _tree
from torchferry._compat import inductor, wrappers
from torchferry.pytensor._captured import MapArguments


class Placeholder:
    """Marks the place of a tensor among the arguments of a call."""

    def __init__(self, position: int) -> None:
        self.position = position


class Trace(NamedTuple):
    """What a run without data shows about a call."""

    result: object
    captured: list[torch.Tensor]


@dataclasses.dataclass(eq=False)
class TorchCall:
    """A function with all its arguments but the tensors, which `Placeholder`s stand for."""

    fn: Callable[..., Any]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    params: dict[str, Placeholder]
    # For a module, the dtype that its real inputs and weights are cast to.
    dtype: torch.dtype | None
    # The shape and dtype of each input in a call that works.
    examples: list[tuple[tuple[int, ...], torch.dtype]]

    def __str__(self) -> str:
        return getattr(self.fn, "__name__", type(self.fn).__name__)

    @property
    def device(self) -> torch.device:
        """Where the function runs in backends that have no device of their own."""
        weight = next(iter(weights_of(self.fn).values()), None)
        return torch.get_default_device() if weight is None else weight.device

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        result = self.structured(inputs)
        if isinstance(result, torch.Tensor):
            return [result]
        return [leaf for leaf in _tree.flatten(result).leaves if isinstance(leaf, torch.Tensor)]

    def structured(self, inputs: Sequence[torch.Tensor]) -> object:
        """What the function returns."""
        # Copies, since the function may write to its arguments.
        copies = [x.to(self._dtype_for(x), copy=True) for x in inputs]
        args, kwargs, params = _tree.map_leaves(
            lambda leaf: copies[leaf.position] if isinstance(leaf, Placeholder) else leaf,
            (self.args, self.kwargs, self.params),
        )
        if not isinstance(self.fn, torch.nn.Module):
            return self.fn(*args, **kwargs)
        weights = weights_of(self.fn)
        replaced = {id(weights[name]): value for name, value in params.items()}
        for weight in weights.values():
            if id(weight) not in replaced and self._dtype_for(weight) is not weight.dtype:
                replaced[id(weight)] = weight.to(self.dtype)
        if not replaced:
            return self.fn(*args, **kwargs)
        named = {name: replaced[id(w)] for name, w in weights.items() if id(w) in replaced}
        return torch.func.functional_call(self.fn, named, args, kwargs)

    def _dtype_for(self, tensor: torch.Tensor) -> torch.dtype:
        return self.dtype if self.dtype and tensor.is_floating_point() else tensor.dtype

    def example_inputs(self) -> list[torch.Tensor]:
        """Made-up inputs: one half for a real number, and zero for an index."""
        return [
            torch.full(
                shape, 0.5 if dtype.is_floating_point else 0, dtype=dtype, device=self.device
            )
            for shape, dtype in self.examples
        ]

    def trace(self) -> Trace | None:
        """Run the function without data. None if compiled code could not stand for it."""
        captured: dict[int, torch.Tensor] = {}
        results = []

        def note(tensor: torch.Tensor) -> torch.Tensor:
            if not wrappers.is_tracer_stand_in(torch.func.debug_unwrap(tensor)):
                if tensor.requires_grad and not torch.is_grad_enabled():
                    # An autograd.Function was given the weight itself, where no mode can swap it.
                    raise NotImplementedError
                captured[id(tensor)] = tensor
            return tensor

        def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
            with MapArguments(note), torch.enable_grad():
                results.append(self.structured(inputs[:-1]))
            return [x for x in _tree.flatten(results[0]).leaves if isinstance(x, torch.Tensor)]

        try:
            module = inductor.trace_without_data(run, [*self.example_inputs(), torch.zeros(())], {})
        except Exception:
            return None
        for node in module.graph.find_nodes(op="get_attr"):
            is_literal = all(u.target is torch.ops.aten.lift_fresh_copy.default for u in node.users)
            if not is_literal and id(getattr(module, node.target)) not in captured:
                return None
        return Trace(results[0], list(captured.values()))


def weights_of(fn: object) -> dict[str, torch.Tensor]:
    """The parameters and buffers of a module, under every name. Other callables have none."""
    if not isinstance(fn, torch.nn.Module):
        return {}
    parameters = fn.named_parameters(remove_duplicate=False)
    return dict(itertools.chain(parameters, fn.named_buffers(remove_duplicate=False)))

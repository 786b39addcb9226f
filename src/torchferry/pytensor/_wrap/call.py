"""One call of a torch function or module, as a function from tensors to tensors."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchferry import _tree
from torchferry._compat import linked
from torchferry._rules import captured


class Placeholder:
    """Marks the place of a tensor among the arguments of a call."""

    def __init__(self, position: int) -> None:
        self.position = position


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
        return tensors_in(self.structured(inputs))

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
        refuse_training(self.fn)
        weights = weights_of(self.fn)
        replaced = {id(weights[name]): value for name, value in params.items()}
        for weight in weights.values():
            if id(weight) not in replaced and self._dtype_for(weight) is not weight.dtype:
                replaced[id(weight)] = weight.to(self.dtype)
        if not replaced:
            return self.fn(*args, **kwargs)
        # functional_call would write to the module, which other threads may be using. The copy
        # serves an autograd.Function, and the swap serves hooks that refer to the original.
        copy = linked.module_with_tensors(self.fn, replaced)
        originals = [weight for weight in weights.values() if id(weight) in replaced]
        with captured.swapped(originals, [replaced[id(weight)] for weight in originals]):
            return copy(*args, **kwargs)

    def _dtype_for(self, tensor: torch.Tensor) -> torch.dtype:
        return self.dtype if self.dtype and tensor.is_floating_point() else tensor.dtype

    def example_inputs(self) -> list[torch.Tensor]:
        """Made-up inputs: one half for a real number, and zero for an index."""
        device = self.device
        return [
            torch.full(shape, 0.5 if dtype.is_floating_point else 0, dtype=dtype, device=device)
            for shape, dtype in self.examples
        ]


def tensors_in(result: object) -> list[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        return [result]
    return [leaf for leaf in _tree.flatten(result).leaves if isinstance(leaf, torch.Tensor)]


def weights_of(fn: object) -> dict[str, torch.Tensor]:
    """The parameters and buffers of a module, under every name. Other callables have none."""
    if not isinstance(fn, torch.nn.Module):
        return {}
    parameters = fn.named_parameters(remove_duplicate=False)
    return dict(itertools.chain(parameters, fn.named_buffers(remove_duplicate=False)))


def refuse_training(fn: object) -> None:
    """Raise for a module that would write to its buffers."""
    for name, module in fn.named_modules() if isinstance(fn, torch.nn.Module) else ():
        if module.training and vars(module).get("track_running_stats"):
            raise ValueError(
                f"wrap_torch: {name or 'the module'} ({type(module).__name__}) is in training "
                "mode, so each call would change its statistics. Call .eval() on the module first."
            )

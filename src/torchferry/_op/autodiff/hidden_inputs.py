"""A torch rule that takes a tensor out of autograd is right at first order, and only there.

Its results are given a factor of one, which raises if it is differentiated by such a tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchferry._compat import autograd, levels, modes, wrappers
from torchferry._op.autodiff.points import Point, Tensors, Vectors, is_differentiable
from torchferry._op.calls import definition as definitions
from torchferry._op.calls import signature, structure, torch_calls
from torchferry._op.calls.call import Call


class RuleWatch(TorchFunctionMode):
    """Sees which tensors a rule reads, and which of them it hides from autograd."""

    def __init__(self) -> None:
        super().__init__()
        self.read: set[int] = set()
        self.hidden: dict[int, torch.Tensor] = {}
        self._depth = _depth()
        self._grad_enabled = torch.is_grad_enabled()
        self._forward_grad_enabled = autograd.is_forward_grad_enabled()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        name = torch_calls.name_of(func)
        given = torch_calls.tensors_in((args, kwargs))
        self.read.update(map(id, given))
        used = torch_calls.values_used(name, args, given)
        tracked = [tensor for tensor in used if self._may_be_tracked(tensor)]
        result = func(*args, **kwargs)
        if tracked and self._hides(func, name, kwargs, result):
            self.hidden.update((id(tensor), tensor) for tensor in tracked)
        return result

    def _may_be_tracked(self, tensor: torch.Tensor) -> bool:
        # What belongs to a transform that the rule has started is the rule's own business.
        if not is_differentiable(tensor) or (_depth() and wrappers.level(tensor) > self._depth):
            return False
        # A wrapper of vmap does not tell whether its batch requires grad.
        return bool(self._depth or wrappers.forward_ad_level() >= 0 or tensor.requires_grad)

    def _hides(
        self, func: Callable[..., object], name: str, kwargs: dict[str, Any], result: object
    ) -> bool:
        is_inference = torch.is_inference_mode_enabled()
        if self._forward_grad_enabled and not (autograd.is_forward_grad_enabled() or is_inference):
            return False  # This is inside an autograd.Function, which has its own derivative.
        if name in torch_calls.DETACHING or name in torch_calls.COPYING_OUT:
            return True
        if func is torch.autograd.grad or name == "backward":
            return self._grad_enabled and not kwargs.get("create_graph")
        is_turned_off = is_inference or (self._grad_enabled and not torch.is_grad_enabled())
        return is_turned_off and any(map(is_differentiable, torch_calls.tensors_in(result)))


def _depth() -> int:
    return levels.innermost_transform().level() if modes.has_transforms() else 0


def guarded(point: Point, results: Vectors, watch: RuleWatch | None) -> Vectors:
    """The `results` of a rule, which refuse a derivative by the tensors that it hid.

    A factor, unlike an added zero, survives when the rule is transposed.
    """
    if not (watch and watch.hidden):
        return results
    zeros = [tensor.unsqueeze(0)[:0].sum().real.float().cpu() for tensor in watch.hidden.values()]
    guard = Call(_GUARD, ("tuple", structure.TENSOR), ("dict", ("op", point.call.definition.name)))
    (zero,) = point.evaluate(guard, [sum(zeros[1:], zeros[0])])
    return {index: x * (1 + zero.to(x.device, x.dtype)) for index, x in results.items()}


def _refuse(inputs: Tensors, output: object, tangents: Tensors, op: str) -> torch.Tensor:
    raise NotImplementedError(
        f"{op} has no derivative beyond the first, since its rule takes a tensor out of autograd, "
        "as .detach(), .data, .item(), to_numpy and torch.no_grad() do. Write the rule with torch "
        "functions and other ops, or register a NumPy rule with numpy=True and pass "
        "finite_differences=True to numpy_op."
    )


# Saved programs call this op by its name and version.
_GUARD = definitions.Definition(
    "torchferry.detached",
    lambda zero, op: zero,
    signature.parse("()->()"),
    vectorized=True,
    jvp=_refuse,
    version="1",
)
definitions.register(_GUARD)

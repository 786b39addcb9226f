"""A torch rule that takes a tensor out of autograd is right at first order, and only there.

Its results are given a factor of one, which raises if it is differentiated by such a tensor.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from torchferry._compat import autograd, levels, modes, wrappers
from torchferry._op.autodiff.points import Point, Tensors, Vectors, is_differentiable
from torchferry._op.calls import definition as definitions
from torchferry._op.calls import signature, structure, torch_calls
from torchferry._op.calls.call import Call


class RuleWatch(TorchFunctionMode):
    """Sees which tensors a rule reads, and which of them it hides from autograd.

    A call hides its arguments if autograd follows them, and none of its floating-point results.
    A tensor that no call made hides the one whose memory it has, as ``nn.Parameter(x)`` does.
    """

    def __init__(self, arguments: Tensors) -> None:
        super().__init__()
        self.read: set[int] = set()
        self.hidden: dict[int, torch.Tensor] = {}
        self._depth = _depth()
        self._grad_enabled = torch.is_grad_enabled()
        self._forward_grad_enabled = autograd.is_forward_grad_enabled()
        # These keep their tensors and storages alive, so that no id is used again.
        self._known: dict[int, torch.Tensor] = {}
        self._by_storage: dict[torch.UntypedStorage | None, list[torch.Tensor]] = {}
        self._remember(arguments)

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
        self.note_aliases(used)
        result = func(*args, **kwargs)
        if tracked and self._hides(func, name, kwargs, tracked, result):
            self.hidden.update((id(tensor), tensor) for tensor in tracked)
        self._remember(torch_calls.tensors_in(result))
        return result

    def _remember(self, tensors: Tensors) -> None:
        for tensor in tensors:
            self._known[id(tensor)] = tensor
            if self._may_be_tracked(tensor):
                self._by_storage.setdefault(_storage(tensor), []).append(tensor)

    def note_aliases(self, tensors: Iterable[torch.Tensor]) -> None:
        """Note the tensors that any of these were cut off from, without a call."""
        for tensor in tensors:
            if id(tensor) in self._known or wrappers.level(tensor) > self._depth:
                continue
            self._known[id(tensor)], storage = tensor, _storage(tensor)
            if storage is None or storage not in self._by_storage or self._is_in_function():
                continue
            if (tensor.requires_grad and tensor.is_leaf) or not self._is_followed(tensor):
                alike = [x for x in self._by_storage[storage] if x.shape == tensor.shape]
                self.hidden.update((id(x), x) for x in alike if self._is_followed(x))

    def _is_followed(self, tensor: torch.Tensor) -> bool:
        """Whether reverse or forward mode, at any level, follows `tensor`."""
        layers = _layers(tensor)
        if self._grad_enabled and any(layer.requires_grad for layer in layers):
            return True
        return wrappers.forward_ad_level() >= 0 and _has_tangent(layers)

    def _is_in_function(self) -> bool:
        """Whether this is inside an autograd.Function, which has its own derivative."""
        is_enabled = autograd.is_forward_grad_enabled() or torch.is_inference_mode_enabled()
        return self._forward_grad_enabled and not is_enabled

    def _may_be_tracked(self, tensor: torch.Tensor) -> bool:
        # What belongs to a transform that the rule has started is the rule's own business.
        if not is_differentiable(tensor) or (_depth() and wrappers.level(tensor) > self._depth):
            return False
        # A wrapper of vmap does not tell whether its batch requires grad.
        return bool(self._depth or wrappers.forward_ad_level() >= 0 or tensor.requires_grad)

    def _hides(
        self,
        func: Callable[..., object],
        name: str,
        kwargs: dict[str, Any],
        tracked: Tensors,
        result: object,
    ) -> bool:
        if self._is_in_function():
            return False
        if name in torch_calls.DETACHING or name in torch_calls.COPYING_OUT:
            return True
        if func is torch.autograd.grad or name == "backward":
            return self._grad_enabled and not kwargs.get("create_graph")
        floats = list(filter(is_differentiable, torch_calls.tensors_in(result)))
        if not (floats or isinstance(result, (float, complex))):
            return False
        is_turned_off = self._grad_enabled and not torch.is_grad_enabled()
        if is_turned_off or torch.is_inference_mode_enabled():
            return True
        return not any(map(self._is_followed, floats)) and any(map(self._is_followed, tracked))


def _layers(tensor: torch.Tensor) -> list[torch.Tensor]:
    """`tensor`, and what it wraps at each level of torch.func."""
    inner = wrappers.unwrap_once(tensor)
    return [tensor] if inner is tensor else [tensor, *_layers(inner)]


def _has_tangent(layers: Tensors) -> bool:
    tensor, depth = layers[0], _depth()
    if wrappers.level(tensor) < depth and depth:  # A tangent shows only at its own level.
        with levels.innermost_transform().lower():
            return _has_tangent(layers)
    is_plain = tensor.layout == torch.strided and not tensor.is_inference()
    is_plain = is_plain and not (wrappers.is_batch(tensor) or wrappers.is_legacy_batch(tensor))
    if is_plain and forward_ad.unpack_dual(tensor, level=0).tangent is not None:
        return True
    return len(layers) > 1 and _has_tangent(layers[1:])


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    try:
        return _layers(tensor)[-1].untyped_storage()
    except RuntimeError:  # It is sparse, or a wrapper of another kind.
        return None


def _depth() -> int:
    return levels.innermost_transform().level() if modes.has_transforms() else 0


def guarded(point: Point, results: Vectors, watch: RuleWatch | None) -> Vectors:
    """The `results` of a rule, which refuse a derivative by the tensors that it hid.

    A factor, unlike an added zero, survives when the rule is transposed.
    """
    if watch:
        watch.note_aliases(results.values())
    if not (watch and watch.hidden):
        return results
    zeros = [tensor.unsqueeze(0)[:0].sum().real.float().cpu() for tensor in watch.hidden.values()]
    guard = Call(_GUARD, ("tuple", structure.TENSOR), ("dict", ("op", point.call.definition.name)))
    (zero,) = point.evaluate(guard, [sum(zeros[1:], zeros[0])])
    return {index: x * (1 + zero.to(x.device, x.dtype)) for index, x in results.items()}


def _refuse(inputs: Tensors, output: object, tangents: Tensors, op: str) -> torch.Tensor:
    raise NotImplementedError(
        f"{op} has no derivative beyond the first, since its rule takes a tensor out of autograd, "
        "as .detach(), .item(), to_numpy, torch.as_tensor([x]) and torch.no_grad() do. Write the "
        "rule with torch functions and other ops, or register a NumPy rule with numpy=True and "
        "pass finite_differences=True to numpy_op."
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

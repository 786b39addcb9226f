"""Inductor's code as a fixed list of calls on preallocated tensors, which C can repeat.

Inductor wraps its kernels in a Python function that allocates their buffers. For one layout of
the inputs that function always does the same, so one recorded run can replace it.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode

from torchferry._compat import inductor as compat_inductor
from torchferry.pytensor._inductor.compiled import verify

RecordedCall: TypeAlias = tuple[Callable[..., object], tuple[object, ...]]

# Given an op's arguments, its binder allocates the results and gives the call that fills them.
_Binder: TypeAlias = Callable[..., tuple[list[torch.Tensor], Callable[[], None]]]
_BINDERS: dict[object, _Binder] = {}
_LIBRARY = torch.library.Library("torchferry", "FRAGMENT")

# Work on more data than this takes far longer than Python does, and its buffers should be freed.
_MOST_BYTES = 2**22
_TORCH_NAMESPACES = ("aten", "prims", "inductor", "inductor_prims")


def define_operator(
    schema: str, bind: _Binder, new_outputs: Callable[..., list[torch.Tensor]]
) -> Callable[..., list[torch.Tensor]]:
    """An operator that compiled code calls, and that a replay binds to its buffers."""

    def run(*arguments: object) -> list[torch.Tensor]:
        outputs, fill = bind(*arguments)
        fill()
        return outputs

    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    operator: Callable[..., list[torch.Tensor]] = getattr(torch.ops.torchferry, name).default
    torch.library.register_fake(f"torchferry::{name}", new_outputs, lib=_LIBRARY)
    _BINDERS[operator] = bind
    return operator


class Unsuitable(Exception):
    """The code is sound, but a replay would hold too much memory or cannot hold its inputs."""


class _CallsUserCode(Exception):
    """A recording on made-up values has reached an op that should not see them."""


class Replay:
    """Making `calls` computes ``code(inputs + constants)`` into `outputs`, without its wrapper.

    Raises unless they reproduce `expected`, the first outputs of a trusted run on `examples`.
    """

    def __init__(
        self,
        code: compat_inductor.Code,
        examples: Sequence[torch.Tensor],
        constants: Sequence[torch.Tensor],
        expected: Sequence[torch.Tensor],
    ) -> None:
        if sum(x.nbytes for x in (*examples, *expected)) > _MOST_BYTES:
            raise Unsuitable
        # Tensors made in inference mode could not be written to outside it.
        with torch.inference_mode(False), torch.no_grad():
            inputs = list(map(_empty_like, examples))
            try:
                # With other values, so that any work that the recording missed fails the check.
                _fill(inputs, map(_altered, examples))
                calls, outputs = _Recorder(constants, made_up=True).record(code, inputs)
            except _CallsUserCode:
                _fill(inputs, examples)
                calls, outputs = _Recorder(constants, made_up=False).record(code, inputs)
            _fill(inputs, examples)
            for function, arguments in calls:
                function(*arguments)
        verify(outputs[: len(expected)], expected)
        self.calls = tuple(calls)
        self.inputs: list[NDArray[Any]] = [tensor.numpy() for tensor in inputs]
        self.outputs: list[NDArray[Any]] = [tensor.numpy() for tensor in outputs]


def _empty_like(x: torch.Tensor) -> torch.Tensor:
    """A tensor with the layout that the code assumes for `x`."""
    like = torch.empty_like(x, requires_grad=False)
    if x.is_neg() or (like.stride() != x.stride() and not x.is_contiguous()):
        raise Unsuitable
    return like


def _fill(targets: Iterable[torch.Tensor], sources: Iterable[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _altered(x: torch.Tensor) -> torch.Tensor:
    # Floats stay close, so that a positive definite matrix remains one.
    return x * 1.25 + 0.125 if x.is_floating_point() else x == 0


class _Recorder(TorchFunctionMode):
    """Notes each call of a kernel, and each op that Inductor leaves to torch."""

    def __init__(self, constants: Sequence[torch.Tensor], *, made_up: bool) -> None:
        super().__init__()
        self._constants = constants
        self._made_up = made_up
        self._calls: list[RecordedCall] = []
        # The bytes that the calls keep alive, by storage. Constants are alive anyway.
        self._held = {x.untyped_storage(): 0 for x in constants}

    def record(
        self, code: compat_inductor.Code, inputs: Sequence[torch.Tensor]
    ) -> tuple[list[RecordedCall], Sequence[torch.Tensor]]:
        recording = compat_inductor.with_wrapped_kernels(
            code, lambda kernel: lambda *arguments: self._run_kernel(kernel, arguments)
        )
        with self:
            return self._calls, recording([*inputs, *self._constants])

    def _run_kernel(self, kernel: Callable[..., None], arguments: tuple[object, ...]) -> None:
        self._add((kernel, arguments), arguments)
        kernel(*arguments)

    def _add(self, call: RecordedCall, buffers: object) -> None:
        self._calls.append(call)
        for storage in (x.untyped_storage() for x in _tensors_in(buffers)):
            self._held.setdefault(storage, storage.nbytes())
        if sum(self._held.values()) > _MOST_BYTES:
            raise Unsuitable

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in _BINDERS:
            outputs, fill = _BINDERS[func](*args, **kwargs)
            self._add((fill, ()), outputs)
            return outputs
        if self._made_up and getattr(func, "namespace", "aten") not in _TORCH_NAMESPACES:
            raise _CallsUserCode
        call = functools.partial(func, *args, **kwargs)
        result = call()
        if result is None or any(result is given for given in (*args, *kwargs.values())):
            self._add((call, ()), result)
        elif kept := _tensors_in(result):
            self._add((_call_into, (call, kept)), kept)
        return result


def _call_into(call: Callable[[], object], kept: Sequence[torch.Tensor]) -> None:
    _fill(kept, _tensors_in(call()))


def _tensors_in(result: object) -> list[torch.Tensor]:
    items = result if isinstance(result, (tuple, list)) else [result]
    return [item for item in items if isinstance(item, torch.Tensor)]

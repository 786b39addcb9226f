"""Inductor's code as a fixed list of calls on preallocated tensors, which C can repeat.

Inductor wraps its kernels in a Python function that allocates their buffers. For one layout of
the inputs that function always does the same, so one recorded run can replace it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode

from torchferry._compat import inductor as compat_inductor
from torchferry.pytensor._inductor import verify

Call: TypeAlias = tuple[Callable[..., object], tuple[object, ...]]


class Replay:
    """Making `calls` computes ``code(inputs + constants)`` into `outputs`, without its wrapper.

    Raises unless they reproduce `expected`, the first outputs of an eager run on `examples`.
    """

    def __init__(
        self,
        code: compat_inductor.Code,
        examples: Sequence[torch.Tensor],
        constants: Sequence[torch.Tensor],
        expected: Sequence[torch.Tensor],
    ) -> None:
        recorder = _Recorder()
        # Tensors made in inference mode could not be written to outside it.
        with torch.inference_mode(False), torch.no_grad():
            # With other values, so that any work that the recording missed fails the check.
            inputs = list(map(_altered, examples))
            with recorder:
                recording = compat_inductor.with_wrapped_kernels(code, recorder.wrap_kernel)
                outputs = recording([*inputs, *constants])
            for tensor, example in zip(inputs, examples, strict=True):
                tensor.copy_(example)
            for function, arguments in recorder.calls:
                function(*arguments)
        verify(outputs[: len(expected)], expected)
        self.calls = tuple(recorder.calls)
        self.inputs: list[NDArray[Any]] = [tensor.numpy() for tensor in inputs]
        self.outputs: list[NDArray[Any]] = [tensor.numpy() for tensor in outputs]


def _altered(x: torch.Tensor) -> torch.Tensor:
    # Floats stay close, so that a positive definite matrix remains one.
    other = x * 1.25 + 0.125 if x.is_floating_point() else x == 0
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(other)


class _Recorder(TorchFunctionMode):
    """Notes each call of a kernel, and each op that Inductor leaves to torch."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def wrap_kernel(self, kernel: Callable[..., None]) -> Callable[..., None]:
        def record(*arguments: object) -> None:
            self.calls.append((kernel, arguments))
            kernel(*arguments)

        return record

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        call = functools.partial(func, *args, **kwargs)
        result = call()
        if result is None or any(result is given for given in (*args, *kwargs.values())):
            self.calls.append((call, ()))
        elif kept := _tensors_in(result):
            self.calls.append((_call_into, (call, kept)))
        return result


def _call_into(call: Callable[[], object], kept: Sequence[torch.Tensor]) -> None:
    for old, new in zip(kept, _tensors_in(call()), strict=True):
        old.copy_(new)


def _tensors_in(result: object) -> list[torch.Tensor]:
    items = result if isinstance(result, (tuple, list)) else [result]
    return [item for item in items if isinstance(item, torch.Tensor)]

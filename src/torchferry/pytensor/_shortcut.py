"""From NumPy to compiled code and back, in as few calls as can be.

A small model's arithmetic takes about as long as making one tensor does.
So small inputs are copied into preallocated tensors, and the code's buffers are reused.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchferry._compat import inductor as compat_inductor
from torchferry._compat.inductor import Allocator, Code
from torchferry.pytensor import _tensors
from torchferry.pytensor._inductor import Compiled
from torchferry.pytensor._types import Cell

# Up to this size, a copy is quicker than a new tensor, and the memory is not worth freeing.
_SMALL_BYTES = 32768


class Shortcut:
    """Runs code that covers a whole CPU function, straight from the function's input cells.

    `examples` are tensors, one per cell, with the layouts that `compiled` was made for.
    """

    def __init__(
        self, compiled: Compiled, cells: Sequence[Cell], examples: Sequence[torch.Tensor]
    ) -> None:
        self._count = compiled.tensor_count
        self._staged = []
        self._shared = []
        arguments: list[Any] = [example.detach() for example in examples]
        for i, (cell, example) in enumerate(zip(cells, examples, strict=True)):
            if example.is_contiguous() and example.nbytes <= _SMALL_BYTES:
                arguments[i] = arguments[i].clone()
                array = arguments[i].numpy()
                self._staged.append((cell, array, array.shape, array.dtype))
            else:
                self._shared.append((cell, i, example.dtype, example.shape, example.stride()))
        self._arguments = arguments + compiled.bound
        self._code = _with_reused_buffers(compiled.code, self._arguments)
        for _, i, *_ in self._shared:
            self._arguments[i] = None

    def __call__(self) -> list[NDArray[Any]] | None:
        """The outputs, or None if an input has another layout or a check on values failed."""
        for cell, array, shape, dtype in self._staged:
            value = cell[0]
            if type(value) is not np.ndarray or value.shape != shape or value.dtype != dtype:
                return None
            array[...] = value
        arguments = self._arguments.copy()
        for cell, i, torch_dtype, shape, stride in self._shared:
            if type(cell[0]) is not np.ndarray:
                return None
            tensor = arguments[i] = _tensors.as_tensor(cell[0], torch_dtype, _tensors.CPU)
            if tensor.shape != shape or tensor.stride() != stride:
                return None
        outputs = self._code(arguments)
        if len(outputs) > self._count and not outputs.pop():
            return None
        return outputs


def _is_small(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() <= _SMALL_BYTES


def _with_reused_buffers(
    code: Code, examples: list[torch.Tensor]
) -> Callable[[list[torch.Tensor]], list[NDArray[Any]]]:
    """`code`, returning fresh arrays but using the same small buffers on every call.

    The code has no branches, so its n-th request for a buffer or a view is always the same.
    """
    # For each request, the tensor that is viewed and the result. None for a large one.
    made: list[tuple[object, torch.Tensor | None]] = []
    replay: Iterator[tuple[object, torch.Tensor | None]]

    def recording(make: Allocator) -> Allocator:
        def record(source: object, *layout: object) -> torch.Tensor:
            tensor = make(source, *layout)
            made.append((source, tensor) if _is_small(tensor) else (None, None))
            return tensor

        return record

    def reusing_buffers(make: Allocator) -> Allocator:
        def allocate(*layout: object) -> torch.Tensor:
            tensor = next(replay)[1]
            return make(*layout) if tensor is None else tensor

        return allocate

    def reusing_views(make: Allocator) -> Allocator:
        def view(base: torch.Tensor, *layout: object) -> torch.Tensor:
            source, tensor = next(replay)
            return tensor if tensor is not None and source is base else make(base, *layout)

        return view

    outputs = compat_inductor.with_own_allocators(code, recording, recording)(examples.copy())
    reused = {id(tensor) for _, tensor in made}
    arrays = {id(tensor): tensor.numpy() for tensor in outputs if id(tensor) in reused}
    small = list(map(_is_small, outputs))
    reusing = compat_inductor.with_own_allocators(code, reusing_buffers, reusing_views)

    def run(arguments: list[torch.Tensor]) -> list[NDArray[Any]]:
        nonlocal replay
        replay = iter(made)
        results = []
        for tensor, may_be_reused in zip(reusing(arguments), small):  # noqa: B905
            array = arrays.get(id(tensor))
            if array is None:
                array = tensor.numpy()
            results.append(array.copy() if may_be_reused else array)
        return results

    return run

"""From NumPy to compiled code and back, in as few calls as can be.

A small model's arithmetic takes a microsecond or two, and so does making one or two tensors.
So small inputs are copied into standing tensors, and the code's buffers stand too.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from torchferry._compat import inductor as compat_inductor
from torchferry.pytensor import _tensors
from torchferry.pytensor._inductor import Compiled

# Up to this size, a copy is quicker than a new tensor, and the memory is not worth freeing.
_STANDING_BYTES = 32768


class Shortcut:
    """Runs code that covers a whole CPU function, straight from the function's input cells.

    `examples` are tensors, one per cell, with the layouts that `compiled` was made for.
    """

    def __init__(
        self, compiled: Compiled, cells: Sequence[list[Any]], examples: Sequence[torch.Tensor]
    ) -> None:
        self._count = compiled.tensor_count
        self._staged = []
        self._shared = []
        arguments: list[Any] = [example.detach() for example in examples]
        for i, (cell, example) in enumerate(zip(cells, examples, strict=True)):
            if example.is_contiguous() and example.nbytes <= _STANDING_BYTES:
                arguments[i] = arguments[i].clone()
                array = arguments[i].numpy()
                self._staged.append((cell, array, array.shape, array.dtype))
            else:
                self._shared.append((cell, i, example.dtype, example.shape, example.stride()))
        self._arguments = arguments + compiled.bound
        self._code = _with_standing_buffers(compiled.code, self._arguments)
        for _, i, *_ in self._shared:
            self._arguments[i] = None

    def __call__(self) -> list[Any] | None:
        """The outputs, or None if the inputs or a failed check call for the long way."""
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
    return tensor.untyped_storage().nbytes() <= _STANDING_BYTES


def _with_standing_buffers(
    code: Callable[..., Any], examples: list[torch.Tensor]
) -> Callable[[list[torch.Tensor]], list[Any]]:
    """`code`, returning fresh arrays but using the same small buffers on every call.

    The code has no branches, so its n-th request for a buffer or a view is always the same.
    """
    # For each request, the tensor that is viewed and the result. None for a large one.
    made: list[tuple[Any, Any]] = []
    replay: Iterator[tuple[Any, Any]]

    def recording(make: Any) -> Any:
        def record(source: Any, *layout: Any) -> Any:
            tensor = make(source, *layout)
            made.append((source, tensor) if _is_small(tensor) else (None, None))
            return tensor

        return record

    def reusing_buffers(make: Any) -> Any:
        def allocate(*layout: Any) -> Any:
            tensor = next(replay)[1]
            return make(*layout) if tensor is None else tensor

        return allocate

    def reusing_views(make: Any) -> Any:
        def view(base: Any, *layout: Any) -> Any:
            source, tensor = next(replay)
            return tensor if source is base else make(base, *layout)

        return view

    outputs = compat_inductor.with_own_allocators(code, recording, recording)(examples.copy())
    standing = {id(tensor) for _, tensor in made}
    arrays = {id(tensor): tensor.numpy() for tensor in outputs if id(tensor) in standing}
    small = list(map(_is_small, outputs))
    reusing = compat_inductor.with_own_allocators(code, reusing_buffers, reusing_views)

    def run(arguments: list[torch.Tensor]) -> list[Any]:
        nonlocal replay
        replay = iter(made)
        results = []
        for tensor, may_stand in zip(reusing(arguments), small):  # noqa: B905
            array = arrays.get(id(tensor))
            if array is None:
                array = tensor.numpy()
            results.append(array.copy() if may_stand else array)
        return results

    return run

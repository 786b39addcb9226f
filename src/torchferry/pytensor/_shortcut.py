"""From NumPy to compiled code and back, in as few calls as can be.

A small model's arithmetic takes about as long as making one tensor does. So small inputs are
copied into preallocated tensors, and the code's kernels are called on buffers that are reused.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchferry.pytensor import _tensors
from torchferry.pytensor._inductor import Compiled
from torchferry.pytensor._replay import Replay
from torchferry.pytensor._types import Cell

# Up to this size in all, copying the inputs and outputs is quicker than making tensors and buffers.
_SMALL_BYTES = 2**18


class Shortcut:
    """Runs code that covers a whole CPU function, straight from the function's input cells.

    `examples` are tensors, one per cell, with the layouts that `compiled` was made for.
    """

    def __init__(
        self, compiled: Compiled, cells: Sequence[Cell], examples: Sequence[torch.Tensor]
    ) -> None:
        self._compiled = compiled
        self._layouts = [
            (cell, x.dtype, x.shape, x.stride()) for cell, x in zip(cells, examples, strict=True)
        ]
        self._replay = replay = _replay_if_small(compiled, examples)
        if replay is not None:
            pairs = zip(cells, replay.inputs, strict=True)
            self._staged = [(cell, array, array.shape, array.dtype) for cell, array in pairs]
            self._outputs = replay.outputs[: compiled.tensor_count]
            self._valid = replay.outputs[-1] if compiled.has_checks else True

    def __call__(self) -> list[NDArray[Any]] | None:
        """The outputs, or None if an input has another layout or a check on values failed."""
        if self._replay is None:
            return self._call_in_place()
        for cell, array, shape, dtype in self._staged:
            value = cell[0]
            if type(value) is not np.ndarray or value.shape != shape or value.dtype != dtype:
                return None
            array[...] = value
        for function, arguments in self._replay.calls:
            function(*arguments)
        return list(map(np.ndarray.copy, self._outputs)) if self._valid else None

    def _call_in_place(self) -> list[NDArray[Any]] | None:
        tensors = []
        for cell, dtype, shape, stride in self._layouts:
            if type(value := cell[0]) is not np.ndarray:
                return None
            tensor = _tensors.as_tensor(value, dtype, _tensors.CPU)
            if tensor.shape != shape or tensor.stride() != stride:
                return None
            tensors.append(tensor)
        outputs = self._compiled(tensors)
        return None if outputs is None else [tensor.numpy() for tensor in outputs]


def _replay_if_small(compiled: Compiled, examples: Sequence[torch.Tensor]) -> Replay | None:
    if sum(x.nbytes for x in examples) + compiled.output_bytes > _SMALL_BYTES:
        return None
    # Whatever is wrong with the replay, the code itself has been checked and is nearly as fast.
    with contextlib.suppress(Exception), torch.no_grad():
        expected = compiled.code([*examples, *compiled.bound])
        return Replay(compiled.code, examples, compiled.bound, expected)
    return None

"""From NumPy to compiled code and back, in as few calls as can be.

A small model's arithmetic takes about as long as making one tensor does. So small inputs are
copied into preallocated tensors, and the code's kernels are called on buffers that are reused.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from torchferry._compat import modes
from torchferry._rules import dtypes
from torchferry.pytensor._core import forms
from torchferry.pytensor._core.types import Cell, Value
from torchferry.pytensor._function import device_state
from torchferry.pytensor._function.links import Link
from torchferry.pytensor._inductor.compiled import Compiled
from torchferry.pytensor._inductor.replay import Replay

# Up to this size in all, copying the inputs and outputs is quicker than making tensors and buffers.
_SMALL_BYTES = 2**18
# `Tensor.numpy` refuses the dtypes that NumPy has only through ml_dtypes.
_NUMPYS_OWN = {dtype for dtype, held in dtypes.TO_NUMPY.items() if held.isbuiltin == 1}


class ArrayPaths:
    """The array paths of `link`, one for each version of its code. `cells` hold its inputs."""

    def __init__(self, link: Link, cells: Sequence[Cell]) -> None:
        program, context = link.program, link.context
        self._paths: dict[Compiled, ArrayPath] = {}
        self._stretch = None
        if (
            program.only_stretch is not None
            and not context.differentiable
            and device_state.shares_host_memory(context.device)
            and all(map(forms.is_array, [*link.graph.inputs, *link.graph.outputs]))
            and all(tensor.dtype in _NUMPYS_OWN for tensor in program.captured)
        ):
            self._stretch = program.only_stretch
            self._used = [program.inputs.index(slot) for slot in self._stretch.inputs]
            sources = [*cells, *(cast("Cell", _TensorCell(x)) for x in program.captured)]
            self._cells = [sources[i] for i in self._used]

    def find(self, values: Sequence[Value]) -> "ArrayPath | None":
        """The path for the layout of the program's inputs `values`, if that is compiled."""
        if self._stretch is None or modes.is_traced_or_transformed():
            return None
        examples = [values[i] for i in self._used]
        compiled = self._stretch.runner.code_for(examples)
        if compiled is not None and compiled not in self._paths:
            # Buffers made in inference mode could not be written to outside it.
            with torch.inference_mode(False):
                self._paths[compiled] = ArrayPath(compiled, self._cells, examples)
        return None if compiled is None else self._paths[compiled]


class _TensorCell:
    """A captured tensor, read as if it were the cell of an input."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __getitem__(self, index: int) -> Value:
        return self._tensor.numpy(force=True)


class ArrayPath:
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
            tensor = forms.as_tensor(value, dtype, forms.CPU)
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

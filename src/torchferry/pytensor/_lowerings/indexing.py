"""The Subtensor family, and other Ops that take indices."""

import functools
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from pytensor.graph.basic import Constant

from torchferry.pytensor._core import checks, forms
from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.registry import Kernel, lowers
from torchferry.pytensor._core.types import Node, Value, Var
from torchferry.pytensor._lowerings import casts, numpy_index, validation
from torchferry.pytensor._lowerings.aliases import Host, KernelFunction


class _Index:
    """How the inputs of a node from position `first` on make up its index."""

    def __init__(self, node: Node, first: int) -> None:
        positions = iter(range(first, len(node.inputs)))
        # Entries are positions of inputs, or slices of them.
        self.entries: list[int | slice] = []
        self.bounds: list[int] = []
        for entry in getattr(node.op, "idx_list", range(first, len(node.inputs))):
            if isinstance(entry, slice):
                parts = [None if p is None else next(positions) for p in _parts(entry)]
                self.bounds += [position for position in parts if position is not None]
                self.entries.append(slice(*parts))
            else:
                self.entries.append(next(positions))
        arrays = {
            i: node.inputs[i]
            for i in self.entries
            if isinstance(i, int) and forms.is_dense(node.inputs[i])
        }
        self.masks = {i: v for i, v in arrays.items() if v.type.dtype == "bool"}
        self.scalars = [i for i, v in arrays.items() if v.type.ndim == 0 and i not in self.masks]
        self._checks = {i: validation.bounds_check(v) for i, v in arrays.items()}

    def kernel(self, run: KernelFunction) -> Kernel:
        # How much a mask selects is known before the call only if it is a constant.
        fixed = [i for i, mask in self.masks.items() if isinstance(mask, Constant)]
        return Kernel(
            run,
            host_inputs=self.bounds + fixed,
            static_inputs=self.scalars,
            traceable=len(fixed) == len(self.masks),
        )

    def resolve(self, x: torch.Tensor, inputs: Sequence[Value]) -> list[numpy_index.Entry]:
        """The index into `x`, in the form that `numpy_index` takes."""
        index: list[numpy_index.Entry] = []
        for entry in self.entries:
            axis = sum(item is not None for item in index)
            if isinstance(entry, slice):
                index.append(slice(*[None if i is None else inputs[i] for i in _parts(entry)]))
            elif entry not in self._checks:
                index.append(inputs[entry])
            elif entry in self.masks:
                index += _mask_indices(inputs[entry], x, axis)
            elif isinstance(inputs[entry], torch.Tensor):
                index.append(self._checks[entry](inputs[entry], x.shape[axis]))
            else:
                index.append(_checked_int(int(inputs[entry]), x.shape[axis]))
        return [_plain_slice(item) if isinstance(item, slice) else item for item in index]


def _parts(entry: slice) -> tuple[int | None, int | None, int | None]:
    return entry.start, entry.stop, entry.step


def _plain_slice(entry: slice) -> slice:
    return slice(*[None if part is None else int(part) for part in _parts(entry)])


def _checked_int(index: int, size: int) -> int:
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of bounds for an axis of size {size}")
    return index % size


def _mask_indices(mask: torch.Tensor | Host, x: torch.Tensor, axis: int) -> Sequence[torch.Tensor]:
    if tuple(mask.shape) != x.shape[axis : axis + mask.ndim]:
        raise IndexError(
            f"boolean index of shape {tuple(mask.shape)} did not match indexed array "
            f"of shape {tuple(x.shape)} from axis {axis}"
        )
    if isinstance(mask, torch.Tensor):
        return mask.nonzero(as_tuple=True)
    return [forms.literal(part, torch.int64, x.device) for part in mask.nonzero()]


@lowers("tensor.MakeSlice")
def _make_slice(node: Node, context: Context) -> Kernel:
    return Kernel(slice, host_inputs=range(3))


@lowers("tensor.Subtensor", "tensor.AdvancedSubtensor", "tensor.AdvancedSubtensor1")
def _subtensor(node: Node, context: Context) -> Kernel:
    index = _Index(node, 1)

    def take(*inputs: Value) -> torch.Tensor:
        return numpy_index.take(casts.movable(inputs[0]), index.resolve(inputs[0], inputs))

    return index.kernel(take)


@lowers("tensor.IncSubtensor", "tensor.AdvancedIncSubtensor", "tensor.AdvancedIncSubtensor1")
def _inc_subtensor(node: Node, context: Context) -> Kernel:
    index = _Index(node, 2)
    how: numpy_index.Write = "add_once" if getattr(node.op, "ignore_duplicates", False) else "add"
    if node.op.set_instead_of_inc:
        how = "set_distinct" if _are_distinct(node.inputs[2:]) else "set"
    # With one vector as the index, PyTensor forbids broadcasting that the types do not declare.
    strict = (
        index.entries == [2] and not index.masks and getattr(node.inputs[2].type, "ndim", 0) == 1
    )

    def put(*inputs: Value) -> torch.Tensor:
        x, y = map(casts.movable, inputs[:2])
        if strict:
            validation.forbid_runtime_broadcast(node.inputs[1], y, [len(inputs[2]), *x.shape[1:]])
        return numpy_index.put(x, index.resolve(x, inputs), y, how)

    return index.kernel(put)


def _are_distinct(indices: Sequence[Var]) -> bool:
    """Whether `indices` are constant arrays that name no element twice, as those of a diagonal."""
    if not indices or not all(
        isinstance(v, Constant) and forms.is_dense(v) and v.type.dtype != "bool" for v in indices
    ):
        return False
    arrays = [np.asarray(cast("Constant[Any]", v).data) for v in indices]
    if len({array.shape for array in arrays}) > 1 or arrays[0].ndim == 0:
        return False
    points = np.stack([array.ravel() for array in arrays], 1)
    return bool((points >= 0).all()) and len(np.unique(points, axis=0)) == len(points)


@lowers("tensor.Nonzero")
def _nonzero(node: Node, context: Context) -> Kernel:
    return Kernel(lambda x: x.bool().nonzero(as_tuple=True), traceable=False)


def _confined(index: torch.Tensor, size: int, mode: str) -> torch.Tensor:
    """`index` brought into range(size) by one of NumPy's modes: raise, wrap or clip."""
    index = index.long()
    if mode == "wrap":
        return index % size
    inside = index.clamp(0, size - 1)
    if mode == "raise":
        error = functools.partial(ValueError, f"invalid entry: an index is not in range({size})")
        checks.require(inside == index, error)
    return inside


@lowers("tensor.Choose")
def _choose(node: Node, context: Context) -> KernelFunction | None:
    if not forms.is_dense(node.inputs[1]):
        return None

    def choose(index: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
        index = _confined(index, len(choices), node.op.mode)
        index, *options = torch.broadcast_tensors(index, *casts.movable(choices))
        return torch.stack(options).gather(0, index[None])[0]

    return choose


@lowers("tensor.PermuteRowElements")
def _permute_row_elements(node: Node, context: Context) -> KernelFunction:
    check = validation.bounds_check(node.inputs[1])

    def permute(x: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
        shape = np.broadcast_shapes(x.shape, order.shape)
        for variable, value in zip(node.inputs, (x, order), strict=False):
            # Within a row, PyTensor indexes as NumPy does, so one index may fill the row.
            length = shape[-1] if node.op.inverse else value.shape[-1]
            validation.forbid_runtime_broadcast(variable, value, (*shape[:-1], length))
        x, order = torch.broadcast_tensors(casts.movable(x), check(order, x.shape[-1]))
        result: torch.Tensor = x.gather(-1, order.argsort(-1) if node.op.inverse else order)
        return result

    return permute


def _strides(sizes: Sequence[int], order: str) -> list[int]:
    return [math.prod(sizes[i + 1 :] if order == "C" else sizes[:i]) for i in range(len(sizes))]


@lowers("tensor.UnravelIndex")
def _unravel_index(node: Node, context: Context) -> Kernel:
    def unravel(flat: torch.Tensor, shape: Host) -> list[torch.Tensor]:
        sizes = validation.as_sizes(shape)
        flat = _confined(flat, math.prod(sizes), "raise")
        strides = _strides(sizes, node.op.order)
        return [flat // stride % size for stride, size in zip(strides, sizes, strict=True)]

    return Kernel(unravel, host_inputs=[1])


@lowers("tensor.RavelMultiIndex")
def _ravel_multi_index(node: Node, context: Context) -> Kernel:
    def ravel(*inputs: Value) -> torch.Tensor:
        sizes = validation.as_sizes(inputs[-1])
        modes = np.broadcast_to(node.op.mode, len(sizes))
        parts = zip(inputs[:-1], sizes, modes, _strides(sizes, node.op.order), strict=True)
        terms = [_confined(index, size, mode) * stride for index, size, mode, stride in parts]
        return functools.reduce(torch.add, terms)

    return Kernel(ravel, host_inputs=[len(node.inputs) - 1])

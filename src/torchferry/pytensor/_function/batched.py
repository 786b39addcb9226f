"""A linked graph, called on any batch of points and of data."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pytensor.graph.op import Op

from torchferry._api import to_numpy, to_torch
from torchferry.pytensor._core import forms
from torchferry.pytensor._core.types import Cell, Value, Var
from torchferry.pytensor._function.array_path import ArrayPaths
from torchferry.pytensor._function.vm import VM
from torchferry.pytensor._program import transforms


class Batched:
    """Calls `function` on points `x`, its first input, and on tensors that replace some of `data`.

    `outside` holds the value of each output at a point where linear algebra fails. Errors begin
    with `name`.
    """

    def __init__(
        self, name: str, function: Any, data: Mapping[str, Var], outside: Sequence[float] = ()
    ) -> None:
        inputs = [spec.variable for spec in function.maker.inputs]
        self._name = name
        self._vm: VM = function.vm
        self.device = self._vm.device
        self.is_random = not self._vm.fits_in_graph or bool(self._vm.updates)
        self._positions = {name: inputs.index(v) for name, v in data.items() if v in inputs}
        self._shapes = {name: variable.type.shape for name, variable in data.items()}
        self._outside = [
            (output.type.shape, value, forms.dtype_of(output))
            for output, value in zip(function.maker.fgraph.outputs, outside, strict=False)
        ]
        self._count = len(inputs)

    def follows_only_points(self, data: Mapping[str, torch.Tensor]) -> bool:
        """Whether no transform is running, and no gradient could flow to data or to weights."""
        findings = self._vm.graph.current().context.findings
        return not findings.unknown_closures and not forms.is_recorded(
            [*data.values(), *findings.captured.values()]
        )

    def state(self) -> dict[int, Value]:
        """The arrays that the shared variables hold now, for a later call. They are no copies."""
        return {i: self._vm.inputs[i].peek() for i in self._vm.shared}

    def __call__(
        self,
        x: torch.Tensor,
        data: Mapping[str, torch.Tensor],
        state: Mapping[int, Value] | None = None,
    ) -> list[torch.Tensor]:
        if not data and not state and x.ndim <= 2:
            return self._run({0: x}, (x.ndim == 2,))
        batch = self.batch_shape(x, data)
        given, mapped = {0: _flattened(x, 1, batch) if batch else x}, [0] if batch else []
        for i, value in (state or {}).items():
            given[i] = forms.as_tensor(value, forms.dtype_of(self._vm.graph.inputs[i]), self.device)
        for name, value in data.items():
            if name in self._positions:
                position, ndim = self._positions[name], len(self._shapes[name])
                given[position] = _flattened(value, ndim, batch) if value.ndim > ndim else value
                mapped += [position] if value.ndim > ndim else []
        results = self._run(given, tuple([i in mapped for i in range(self._count)]))
        if len(batch) <= 1:
            return results
        return [result.reshape(*batch, *result.shape[1:]) for result in results]

    def _run(self, given: dict[int, torch.Tensor], mapped: tuple[bool, ...]) -> list[torch.Tensor]:
        try:
            return self._vm.call_on(given, mapped)
        except (np.linalg.LinAlgError, torch.linalg.LinAlgError):  # type: ignore[attr-defined]
            if not self._outside:
                raise
        if not any(mapped):
            return [
                torch.full(shape, value, dtype=dtype, device=self.device)
                for shape, value, dtype in self._outside
            ]
        # One point at a time, so that a failure does not stop the others.
        return transforms.looped(
            lambda row: self._run(dict(zip(given, row, strict=True)), ()),
            [mapped[position] for position in given],
            list(given.values()),
        )

    def fallbacks(self) -> list[Op]:
        return self._vm.fallbacks()

    def on_arrays(self, data: Mapping[str, torch.Tensor]) -> Callable[[Value], list[Value]]:
        """This function from one point to arrays, with `data` fixed. One thread may call it.

        It has buffers of its own, so it takes the array path while other threads take theirs.
        """
        vm, point = self._vm, [None]
        cells: list[Cell] = [point, *(container.storage for container in vm.input_containers[1:])]
        fixed = {self._positions[name]: x for name, x in data.items() if name in self._positions}
        for i, value in fixed.items():
            cells[i] = [to_numpy(value)]
        link = vm.graph.current()
        paths, path = ArrayPaths(link, cells), None
        is_watched = bool(link.context.findings.watches)

        def call(x: Value) -> list[Value]:
            nonlocal link, paths, path
            if is_watched and (current := vm.graph.current()) is not link:
                link, paths, path = current, ArrayPaths(current, cells), None
            point[0] = x
            results = None if path is None else path()
            if results is None:
                given = {0: to_torch(x, device=self.device), **fixed}
                with torch.no_grad():
                    results = to_numpy(self._run(given, ()))
                path = path or paths.find(vm.read_inputs(link, given))
            return results

        return call

    def batch_shape(self, x: torch.Tensor, data: Mapping[str, torch.Tensor]) -> tuple[int, ...]:
        """The shape to which the batch axes of `x` and `data` broadcast."""
        batch = tuple(x.shape[:-1])
        for name, value in data.items():
            declared = self._shapes[name]
            own = tuple(value.shape[: max(value.ndim - len(declared), 0)])
            if not forms.fits(value.shape[len(own) :], declared):
                raise ValueError(
                    f"{self._name}: {name} has shape {tuple(value.shape)}, and the model's has "
                    f"{declared}. Pass that shape, with any batch axes in front."
                )
            if own and own != batch:
                if any(a != b and a != 1 and b != 1 for a, b in zip(own[::-1], batch[::-1])):  # noqa: B905
                    raise ValueError(
                        f"{self._name}: {name} is a batch of shape {own}, which does not "
                        f"broadcast with {batch}, the batch of x and the other data."
                    )
                batch = tuple(torch.broadcast_shapes(batch, own))
        return batch


def _flattened(value: torch.Tensor, ndim: int, batch: tuple[int, ...]) -> torch.Tensor:
    """`value`, whose last `ndim` axes are one item, with one item for each place in `batch`."""
    item = value.shape[value.ndim - ndim :]
    if len(batch) == 1 and value.shape == (*batch, *item):
        return value
    return value.expand(*batch, *item).reshape(math.prod(batch), *item)

"""A linked graph, called on any batch of points and of data."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pymc as pm
import torch
from pytensor.compile.mode import Mode

from torchferry.pytensor import _tensors, _transforms
from torchferry.pytensor._types import Var
from torchferry.pytensor._vm import VM


class Batched:
    """Computes `outputs` from the vector `x`, and from tensors that replace some of `data`.

    `outside` holds the value of each output at a point where linear algebra fails.
    """

    def __init__(
        self,
        x: Var,
        data: Mapping[str, Var],
        outputs: Sequence[Var],
        mode: Mode,
        outside: Sequence[float] = (),
    ) -> None:
        # PyMC's version turns each failed check of a parameter into minus infinity.
        function = pm.pytensorf.compile([x], list(outputs), mode=mode, on_unused_input="ignore")
        inputs = [spec.variable for spec in function.maker.inputs]
        self.vm: VM = function.vm
        self.is_random = self.vm.graph_key is None or bool(self.vm.updates)
        self._positions = {name: inputs.index(v) for name, v in data.items() if v in inputs}
        self._ndims = {name: variable.type.ndim for name, variable in data.items()}
        self._outside = [
            (output.type.shape, value, _tensors.dtype_of(output))
            for output, value in zip(outputs, outside, strict=False)
        ]
        self._count = len(self.vm.program.inputs)
        self._none_mapped = (False,) * self._count
        self._x_mapped = (True, *self._none_mapped[1:])

    def __call__(self, x: torch.Tensor, data: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        if not data and x.ndim <= 2:
            return self._run({0: x}, self._x_mapped if x.ndim == 2 else self._none_mapped)
        batch = self._batch_shape(x, data)
        given, mapped = {0: _flattened(x, 1, batch) if batch else x}, [0] if batch else []
        for name, value in data.items():
            if name in self._positions:
                position, ndim = self._positions[name], self._ndims[name]
                given[position] = _flattened(value, ndim, batch) if value.ndim > ndim else value
                mapped += [position] if value.ndim > ndim else []
        results = self._run(given, tuple([i in mapped for i in range(self._count)]))
        if len(batch) <= 1:
            return results
        return [result.reshape(*batch, *result.shape[1:]) for result in results]

    def _run(self, given: dict[int, torch.Tensor], mapped: tuple[bool, ...]) -> list[torch.Tensor]:
        try:
            return self.vm.call_on(given, mapped)
        except (np.linalg.LinAlgError, torch.linalg.LinAlgError):  # type: ignore[attr-defined]
            if not self._outside:
                raise
        if not any(mapped):
            device = self.vm.context.device
            return [
                torch.full(shape, value, dtype=dtype, device=device)
                for shape, value, dtype in self._outside
            ]
        # One point at a time, so that a failure does not stop the others.
        return _transforms.looped(
            lambda row: self._run(dict(zip(given, row, strict=True)), self._none_mapped),
            [mapped[position] for position in given],
            list(given.values()),
        )

    def _batch_shape(self, x: torch.Tensor, data: Mapping[str, torch.Tensor]) -> tuple[int, ...]:
        batch = tuple(x.shape[:-1])
        for name, value in data.items():
            own = tuple(value.shape[: value.ndim - self._ndims[name]])
            if own and own != batch:
                if any(a != b and a != 1 and b != 1 for a, b in zip(own[::-1], batch[::-1])):  # noqa: B905
                    raise ValueError(
                        f"LogDensity: {name} is a batch of shape {own}, which does not broadcast "
                        f"with {batch}, the batch of x and the other data."
                    )
                batch = tuple(torch.broadcast_shapes(batch, own))
        return batch


def _flattened(value: torch.Tensor, ndim: int, batch: tuple[int, ...]) -> torch.Tensor:
    """`value`, whose last `ndim` axes are one item, with one item for each place in `batch`."""
    item = value.shape[value.ndim - ndim :]
    if len(batch) == 1 and value.shape == (*batch, *item):
        return value
    return value.expand(*batch, *item).reshape(math.prod(batch), *item)

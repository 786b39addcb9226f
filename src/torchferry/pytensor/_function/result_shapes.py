"""The shapes of a graph's outputs, found from the shapes of its inputs."""

from collections.abc import Sequence

import pytensor.tensor as pt
import torch
from pytensor.tensor.shape import shape as shape_of

from torchferry._compat import modes
from torchferry.pytensor._core import checks, forms
from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.types import Var
from torchferry.pytensor._graph import graphs
from torchferry.pytensor._planner.plan import plan

_Shape = tuple[int | None, ...]


def result_shapes(
    inputs: Sequence[Var],
    outputs: Sequence[Var],
    given: Sequence[Sequence[int]],
    device: torch.device,
) -> list[_Shape]:
    """The shape of each output. A length that may depend on values is None."""
    declared: list[_Shape] = [getattr(output.type, "shape", ()) for output in outputs]
    return [
        _inferred(inputs, output, given, device) or shape if None in shape else shape
        for output, shape in zip(outputs, declared, strict=True)
    ]


def _inferred(
    inputs: Sequence[Var], output: Var, given: Sequence[Sequence[int]], device: torch.device
) -> _Shape | None:
    # Under torch.compile, `int` ties the caller's graph to these sizes.
    sizes = [tuple(map(int, shape)) for shape in given]
    with modes.lifted(), modes.full_dispatch(), torch.no_grad(), checks.deferred():
        inputs, lengths = graphs.rewritten(inputs, list(shape_of(output)))
        # Making this tensor can be traced only if its shape follows from the shapes of the inputs.
        stand_in = pt.zeros(lengths, "int8")
        program = plan(inputs, [stand_in], Context(device, False, "allow", False), outermost=True)
        if not program.traceable:
            return None
        values = [
            torch.zeros(shape, dtype=forms.dtype_of(variable), device=device)
            for variable, shape in zip(inputs, sizes, strict=False)
        ]
        return tuple(program(values + [x.to(device) for x in program.captured])[0].shape)

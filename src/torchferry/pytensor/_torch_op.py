"""The PyTensor Op that runs a torch function, or a derivative or a batch of it."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
import torch
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.replace import _vectorize_node
from pytensor.tensor.type import TensorType

from torchferry._api import to_numpy
from torchferry.pytensor import _captured, _forks, _tensors, _transforms
from torchferry.pytensor._registry import CapturingKernel, Context, Kernel, register_lowering
from torchferry.pytensor._torch_call import TorchCall
from torchferry.pytensor._transforms import Batch, Path, Pullback
from torchferry.pytensor._types import Cell, Node, Value, Var


class TorchOp(Op):
    """Runs `call` under the transforms of `path`. `call` itself gives results of `result_types`."""

    __props__ = ("call", "result_types", "path", "output_types")

    def __init__(
        self,
        call: TorchCall,
        result_types: Sequence[TensorType],
        path: Path = (),
        output_types: Sequence[TensorType] | None = None,
    ) -> None:
        self.call = call
        self.result_types = tuple(result_types)
        self.path = path
        self.output_types = self.result_types if output_types is None else tuple(output_types)
        self._device = call.device

    def __str__(self) -> str:
        names = [str(self.call), *(type(transform).__name__.lower() for transform in self.path)]
        return f"TorchOp{{{', '.join(names)}}}"

    def make_node(self, *inputs: Var) -> Node:
        variables = [pt.as_tensor_variable(x) for x in inputs]
        return Apply(self, variables, [make() for make in self.output_types])

    def do_constant_folding(self, fgraph: FunctionGraph, node: Node) -> bool:
        # The function's weights may change.
        return False

    def perform(self, node: Node, inputs: Sequence[Value], output_storage: list[Cell]) -> None:
        _forks.use_one_thread_if_forked()
        tensors = [
            _tensors.as_tensor(value, _tensors.dtype_of(variable), self._device)
            for value, variable in zip(inputs, node.inputs, strict=True)
        ]
        with torch.no_grad():
            results = self.compute((), *tensors)
        for cell, array, output in zip(
            output_storage, to_numpy(results), node.outputs, strict=True
        ):
            # A copy, since a result may be a weight and later Ops may write to it.
            cell[0] = np.array(array, dtype=output.type.dtype)

    def compute(self, captured: Sequence[torch.Tensor], *tensors: torch.Tensor) -> list[Value]:
        """The outputs. `tensors` holds a value for each of `captured`, and then the inputs."""
        count = len(captured)

        def checked(values: Sequence[Value]) -> list[Value]:
            with _captured.swapped(captured, values[:count]):
                results = self.call(values[count:])
            return self._conform(results)

        return _transforms.transformed(checked, _shifted(self.path, count), zeros=True)(tensors)

    def _conform(self, results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        found = [tuple(result.shape) for result in results]
        declared = [result_type.shape for result_type in self.result_types]
        if len(found) != len(declared) or not all(map(_tensors.fits, found, declared)):
            raise ValueError(
                f"wrap_torch: {self.call} returned tensors of shapes {found}, but its outputs were "
                f"declared as {declared}. It must keep their number and their dimensions."
            )
        return [
            _tensors.cast(result, getattr(torch, result_type.dtype))
            for result, result_type in zip(results, self.result_types, strict=True)
        ]

    def connection_pattern(self, node: Node) -> list[list[bool]]:
        return [[_is_inexact(x) and _is_inexact(y) for y in node.outputs] for x in node.inputs]

    def pullback(
        self, inputs: Sequence[Var], outputs: Sequence[Var], cotangents: Sequence[Var]
    ) -> list[Var]:
        """The gradients, as the outputs of another TorchOp."""
        if any(v.type.dtype.startswith("complex") for v in (*inputs, *outputs)):
            return [
                grad_not_implemented(self, i, x, "It is complex.") for i, x in enumerate(inputs)
            ]
        wanted = tuple(i for i, x in enumerate(inputs) if _is_inexact(x))
        seeds = {
            i: pt.cast(cotangent, output.type.dtype)
            for i, (output, cotangent) in enumerate(zip(outputs, cotangents, strict=True))
            if _is_inexact(output) and not isinstance(cotangent.type, DisconnectedType)
        }
        gradients = {}
        if wanted and seeds:
            path = (*self.path, Pullback(wanted, tuple(seeds)))
            op = TorchOp(self.call, self.result_types, path, [inputs[i].type for i in wanted])
            gradients = dict(
                zip(wanted, op.make_node(*inputs, *seeds.values()).outputs, strict=True)
            )
        return [gradients.get(i, DisconnectedType()()) for i in range(len(inputs))]

    # Its name before PyTensor 3.
    if not hasattr(Op, "pullback"):
        L_op = pullback  # type: ignore[assignment]


def _is_inexact(variable: Var) -> bool:
    return bool(variable.type.dtype.startswith(("float", "complex")))


def _shifted(path: Path, count: int) -> Path:
    """`path` for the same function with `count` more inputs in front."""
    return tuple(
        Batch((False,) * count + step.mapped)
        if isinstance(step, Batch)
        else Pullback(tuple(i + count for i in step.wanted), step.seeded)
        for step in path
    )


@_vectorize_node.register(TorchOp)
def _vectorize(op: TorchOp, node: Node, *batched: Var) -> Node:
    # The batch axes of each input, aligned on the right as in broadcasting.
    extra = [new.type.ndim - old.type.ndim for new, old in zip(batched, node.inputs, strict=True)]
    ndim = max(extra, default=0)
    inputs = [
        pt.expand_dims(x, tuple(range(ndim - count)))
        for x, count in zip(batched, extra, strict=True)
    ]
    path, output_types = op.path, op.output_types
    for axis in reversed(range(ndim)):
        sizes = [x.type.shape[axis] for x in inputs]
        mapped = tuple(size != 1 or set(sizes) == {1} for size in sizes)
        size = next((s for s, m in zip(sizes, mapped, strict=True) if m and s is not None), None)
        inputs = [x if m else pt.squeeze(x, axis) for x, m in zip(inputs, mapped, strict=True)]
        path = (*path, Batch(mapped))
        output_types = tuple(t.clone(shape=(size, *t.shape)) for t in output_types)
    return TorchOp(op.call, op.result_types, path, output_types).make_node(*inputs)


@register_lowering(TorchOp)
def _inline(node: Node, context: Context) -> Kernel:
    trace = node.op.call.trace()
    if trace is None:
        return Kernel(lambda *inputs: node.op.compute((), *inputs), traceable=False)
    captured = trace.captured
    return CapturingKernel(lambda *tensors: node.op.compute(captured, *tensors), captured=captured)

"""The PyTensor Op that runs a torch function, or a derivative or a batch of it."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
import torch
from pytensor.configdefaults import config
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.replace import _vectorize_node
from pytensor.tensor.type import TensorType

from torchferry._api import to_numpy
from torchferry._rules import dtypes
from torchferry._rules.captured import swapped
from torchferry.pytensor._core import forks, forms
from torchferry.pytensor._core.context import Context, UnknownClosure
from torchferry.pytensor._core.registry import CapturingKernel, Kernel, lowers
from torchferry.pytensor._core.types import Cell, Node, Value, Var
from torchferry.pytensor._program import transforms
from torchferry.pytensor._program.transforms import Batch, Path, Pullback
from torchferry.pytensor._wrap import probing
from torchferry.pytensor._wrap.call import TorchCall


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
        forks.use_one_thread_if_forked()
        tensors = [
            forms.as_tensor(value, forms.dtype_of(variable), self._device)
            for value, variable in zip(inputs, node.inputs, strict=True)
        ]
        with torch.no_grad():
            results = self.compute((), *tensors)
        for cell, array, output in zip(
            output_storage, to_numpy(results), node.outputs, strict=True
        ):
            # A copy, since a result may be a weight and later Ops may write to it.
            cell[0] = np.array(array, dtype=output.type.dtype)

    def compute(self, originals: Sequence[torch.Tensor], *tensors: torch.Tensor) -> list[Value]:
        """The outputs. `tensors` holds a value for each of `originals`, and then the inputs."""
        count = len(originals)

        def checked(values: Sequence[Value]) -> list[Value]:
            with swapped(originals, values[:count]):
                results = self.call(values[count:])
            return self._conform(results)

        return transforms.transformed(checked, _shifted(self.path, count), zeros=True)(tensors)

    def _conform(self, results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        found = [tuple(result.shape) for result in results]
        declared = [result_type.shape for result_type in self.result_types]
        if len(found) != len(declared) or not all(map(forms.fits, found, declared)):
            raise ValueError(
                f"wrap_torch: {self.call} returned tensors of shapes {found}, but its outputs were "
                f"declared as {declared}. It must keep their number and their dimensions."
            )
        return [
            forms.cast(result, getattr(torch, result_type.dtype))
            for result, result_type in zip(results, self.result_types, strict=True)
        ]

    def connection_pattern(self, node: Node) -> list[list[bool]]:
        return [[True] * len(node.outputs) for _ in node.inputs]

    def pullback(
        self, inputs: Sequence[Var], outputs: Sequence[Var], cotangents: Sequence[Var]
    ) -> list[Var]:
        """The gradients, as the outputs of another TorchOp."""
        if any(v.type.dtype.startswith("complex") for v in (*inputs, *outputs)):
            return [
                grad_not_implemented(self, i, x, "It is complex.") for i, x in enumerate(inputs)
            ]
        seeds: dict[int, Var] = {
            i: pt.cast(cotangent, output.type.dtype)
            for i, (output, cotangent) in enumerate(zip(outputs, cotangents, strict=True))
            if _is_float(output) and not isinstance(cotangent.type, DisconnectedType)
        }
        gradients = {}
        if seeds:
            floats = tuple(i for i, x in enumerate(inputs) if _is_float(x))
            gradients = self._gradients(self.call, inputs, floats, seeds)
            for i, x in enumerate(inputs):
                if (call := self._with_real_input(i, x)) is not None:
                    real = [*inputs[:i], pt.cast(x, config.floatX), *inputs[i + 1 :]]
                    gradients |= self._gradients(call, real, (i,), seeds)
        # As in PyTensor's own Ops, an integer result is a step function, whose slope is zero.
        return [
            gradients[i]
            if i in gradients
            else pt.zeros_like(x, x.type.dtype if _is_float(x) else config.floatX)
            for i, x in enumerate(inputs)
        ]

    def _gradients(
        self, call: TorchCall, inputs: Sequence[Var], wanted: tuple[int, ...], seeds: dict[int, Var]
    ) -> dict[int, Var]:
        if not wanted:
            return {}
        path = (*self.path, Pullback(wanted, tuple(seeds)))
        op = TorchOp(call, self.result_types, path, [inputs[i].type for i in wanted])
        return dict(zip(wanted, op.make_node(*inputs, *seeds.values()).outputs, strict=True))

    def _with_real_input(self, i: int, variable: Var) -> TorchCall | None:
        """The call with a real number for an integer input, unless that must be one, as an index.

        PyTensor differentiates by an integer as if it were real.
        """
        if isinstance(variable, Constant) or not variable.type.dtype.startswith(("int", "uint")):
            return None
        examples = list(self.call.examples)
        examples[i] = examples[i][0], dtypes.torch_dtype(config.floatX)
        call = dataclasses.replace(self.call, examples=examples)
        return None if probing.try_call(call) is None else call

    # Its name before PyTensor 3.
    if not hasattr(Op, "pullback"):
        L_op = pullback  # type: ignore[assignment]


def _is_float(variable: Var) -> bool:
    return bool(variable.type.dtype.startswith("float"))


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


@lowers("torchferry.TorchOp")
def _inline(node: Node, context: Context) -> Kernel:
    call, findings = node.op.call, context.findings
    watch, trace = probing.watch_and_trace(call) if context.watches_user_code else (None, None)
    if watch is not None:
        findings.watches[call] = watch
    if watch is None or trace is None:
        findings.unknown_closures.append(UnknownClosure(node.op, watch))
        return Kernel(lambda *inputs: node.op.compute((), *inputs), traceable=False)
    captured = {id(tensor): tensor for tensor in trace.captured}
    if any(None in x.type.shape for x in node.inputs[: len(call.examples)]):
        # On other shapes than those of the trace, the function may read other tensors.
        captured |= {id(x): x for x in watch.tensors if _could_be_read(x, context.device)}
    originals = list(captured.values())
    return CapturingKernel(
        lambda *tensors: node.op.compute(originals, *tensors), captured=originals
    )


def _could_be_read(tensor: torch.Tensor, device: torch.device) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and (tensor.layout, tensor.device) == (torch.strided, device)
        and tensor.is_leaf
        and not tensor.is_nested
    )

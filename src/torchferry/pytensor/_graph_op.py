"""A linked function as one operator in a graph of torch.compile.

The operator runs the function's own code. So Scan and fallbacks fit in the graph, and values and
errors are those of a plain call. Pullbacks and batched forms are calls of the same operator.
"""

import dataclasses
import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from torchferry._compat import modes
from torchferry.pytensor import _opaque, _tensors, _transforms
from torchferry.pytensor._program import Program
from torchferry.pytensor._registry import Context
from torchferry.pytensor._result_shapes import result_shapes
from torchferry.pytensor._transforms import Batch, Path
from torchferry.pytensor._types import Value, Var

# A shape, whose lengths may be symbolic, and a dtype.
_Layout = tuple[tuple[Any, ...], torch.dtype]

TARGETS: "weakref.WeakValueDictionary[str, GraphTarget]" = weakref.WeakValueDictionary()


@dataclasses.dataclass(eq=False)
class GraphTarget:
    """What the operator runs for one `key`: a program whose inputs and outputs are tensors."""

    inputs: Sequence[Var]
    outputs: Sequence[Var]
    program: Program
    context: Context

    def __post_init__(self) -> None:
        # Random, so that torch's caches on disk never take one function for another.
        self.key = uuid.uuid4().hex
        self.paths: list[Path] = []
        TARGETS[self.key] = self

    def call(self, path: Path, values: Sequence[Value]) -> list[Value]:
        """The results, in any context."""
        if not _opaque.is_possible():
            raise NotImplementedError(
                "torchferry.pytensor: inside torch.compile, a PyTensor function has reverse mode "
                "and vmap only. Use jacrev, or take the derivative outside the compiled code."
            )
        return _opaque.call(self, path, values)

    def run(self, path: Path, values: Sequence[Value]) -> list[Value]:
        """The results, where nothing records the call."""
        if path not in self.paths:
            self.paths.append(path)
        results: list[Value] = _operator(self.key, self.paths.index(path), list(values))
        return results

    def result_layouts(self, path: Path, given: Sequence[_Layout]) -> list[_Layout]:
        """The shape and dtype of each result, given those of the inputs."""
        if not path:
            new_size = torch.library.get_ctx().new_dynamic_size
            shapes = result_shapes(
                self.inputs, self.outputs, [shape for shape, _ in given], self.context.device
            )
            return [
                (tuple(new_size() if n is None else n for n in shape), _tensors.dtype_of(output))
                for shape, output in zip(shapes, self.outputs, strict=True)
            ]
        if not isinstance(last := path[-1], Batch):
            return [given[i] for i in last.wanted]
        size = given[last.mapped.index(True)][0][0]
        slices = [
            (shape[1:] if is_mapped else shape, dtype)
            for (shape, dtype), is_mapped in zip(given, last.mapped, strict=True)
        ]
        return [((size, *shape), dtype) for shape, dtype in self.result_layouts(path[:-1], slices)]


def _target(key: str) -> GraphTarget:
    if (target := TARGETS.get(key)) is None:
        raise RuntimeError(
            "torchferry.pytensor: this graph calls a PyTensor function that was deleted, or that "
            "belongs to another process. Keep the function for as long as the graph is used."
        )
    return target


@torch.library.custom_op("torchferry::pytensor_function", mutates_args=())
def _operator(key: str, variant: int, values: list[torch.Tensor]) -> list[torch.Tensor]:
    target = _target(key)
    path, variants = target.paths[variant], target.program.variants
    with modes.lifted(), modes.full_dispatch(), torch.no_grad():
        if variants.hides_gradient(path, values):
            raise RuntimeError(
                f"torchferry.pytensor: {target.context.unknown_closures[0]} uses a tensor that "
                "requires grad and that torch.compile cannot see. Pass it as an input of the "
                "function, call requires_grad_(False) on it, or use torch.compiler.disable."
            )
        results = _transforms.with_zeros(variants.run(path, values), path, values)
        # An operator's results share no memory, and a pullback may return a cotangent as it is.
        return list(map(_tensors.copy_of, results))


@_operator.register_fake
def _(key: str, variant: int, values: list[torch.Tensor]) -> list[torch.Tensor]:
    target = _target(key)
    layouts = target.result_layouts(target.paths[variant], [(x.shape, x.dtype) for x in values])
    return [torch.empty(s, dtype=dtype, device=target.context.device) for s, dtype in layouts]

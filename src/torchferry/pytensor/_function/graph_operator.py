"""A linked function as one operator in a graph of torch.compile.

The operator runs the function's own code. So Scan and fallbacks fit in the graph, and values and
errors are those of a plain call. Pullbacks and batched forms are calls of the same operator.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from torchferry._compat import modes
from torchferry.pytensor._core import forms
from torchferry.pytensor._core.types import Value
from torchferry.pytensor._function.links import LINKS, Link
from torchferry.pytensor._function.result_shapes import result_shapes
from torchferry.pytensor._program import autograd_node, transforms
from torchferry.pytensor._program.transforms import Batch, Path

# A shape, whose lengths may be symbolic, and a dtype.
_Layout = tuple[tuple[Any, ...], torch.dtype]


def call(key: str, mapped: tuple[bool, ...], values: Sequence[Value]) -> list[Value]:
    """The results of the link with `key`, for a batch if any input is `mapped`."""
    return _Operator(_link(key)).call(transforms.batch_path(mapped, len(values)), values)


@dataclasses.dataclass(eq=False)
class _Operator:
    """Calls of the operator for a link whose inputs and outputs are tensors."""

    link: Link

    def call(self, path: Path, values: Sequence[Value]) -> list[Value]:
        """The results, in any context."""
        if not autograd_node.is_possible():
            raise NotImplementedError(
                "torchferry.pytensor: inside torch.compile, a PyTensor function has reverse mode "
                "and vmap only. Use jacrev, or take the derivative outside the compiled code."
            )
        return autograd_node.call(self, path, values)

    def run(self, path: Path, values: Sequence[Value]) -> list[Value]:
        """The results, where nothing records the call."""
        paths = self.link.paths
        if path not in paths:
            paths.append(path)
        results: list[Value] = _operator(self.link.key, paths.index(path), list(values))
        return results

    def result_layouts(self, path: Path, given: Sequence[_Layout]) -> list[_Layout]:
        """The shape and dtype of each result, given those of the inputs."""
        if not path:
            new_size = torch.library.get_ctx().new_dynamic_size
            graph, device = self.link.graph, self.link.context.device
            shapes = result_shapes(graph.inputs, graph.outputs, [s for s, _ in given], device)
            return [
                (tuple(new_size() if n is None else n for n in shape), forms.dtype_of(output))
                for shape, output in zip(shapes, graph.outputs, strict=True)
            ]
        if not isinstance(last := path[-1], Batch):
            return [given[i] for i in last.wanted]
        size = given[last.mapped.index(True)][0][0]
        slices = [
            (shape[1:] if is_mapped else shape, dtype)
            for (shape, dtype), is_mapped in zip(given, last.mapped, strict=True)
        ]
        return [((size, *shape), dtype) for shape, dtype in self.result_layouts(path[:-1], slices)]


def _link(key: str) -> Link:
    if (link := LINKS.get(key)) is None:
        raise RuntimeError(
            "torchferry.pytensor: this graph calls a PyTensor function that was deleted, or that "
            "belongs to another process. Keep the function for as long as the graph is used."
        )
    return link


@torch.library.custom_op("torchferry::pytensor_function", mutates_args=())
def _operator(key: str, variant: int, values: list[torch.Tensor]) -> list[torch.Tensor]:
    link = _link(key)
    path, runner, findings = link.paths[variant], link.program.runner, link.context.findings
    with modes.lifted(), modes.full_dispatch(), torch.no_grad():
        if findings.watches and findings.are_outdated():
            # The graph holds the old weights and shapes. The new link makes Dynamo trace again.
            link.graph.current()
            raise RuntimeError(
                "torchferry.pytensor: a wrapped function or a lowering reads an attribute, a "
                "global or a weight that was replaced after torch.compile had traced it. Call "
                "again to trace it anew, or change weights in place."
            )
        if runner.hides_gradient(path, values):
            raise RuntimeError(
                f"torchferry.pytensor: {findings.unknown_closures[0].op} uses a tensor that "
                "requires grad and that torch.compile cannot see. Pass it as an input of the "
                "function, call requires_grad_(False) on it, or use torch.compiler.disable."
            )
        results = transforms.with_zeros(runner.run(path, values), path, values)
        # An operator's results share no memory, and a pullback may return a cotangent as it is.
        return list(map(forms.copy_of, results))


@_operator.register_fake
def _(key: str, variant: int, values: list[torch.Tensor]) -> list[torch.Tensor]:
    link = _link(key)
    layouts = _Operator(link).result_layouts(
        link.paths[variant], [(x.shape, x.dtype) for x in values]
    )
    return [torch.empty(s, dtype=dtype, device=link.context.device) for s, dtype in layouts]

"""Simplifying the parts of a traced graph that depend on constants alone."""

from collections.abc import Sequence
from typing import Any

import torch

aten = torch.ops.aten

# Inductor calls out to ATen for these, which ends one kernel and starts another.
_SLOW = ("scatter", "index_put", "cumsum", "sort")


def inline_numbers(module: torch.fx.GraphModule) -> None:
    """Make each constant tensor of one element with `full`, which Inductor can fuse and reshape."""
    graph = module.graph
    for node in graph.find_nodes(op="get_attr"):
        value = getattr(module, node.target)
        if value.numel() == 1:
            with graph.inserting_before(node):
                full = graph.call_function(
                    aten.full.default,
                    (list(value.shape), value.item()),
                    {"dtype": value.dtype, "device": value.device},
                )
            full.meta["val"] = node.meta.get("val", value)
            node.replace_all_uses_with(full)
            graph.erase_node(node)


class Constants:
    """The nodes of a graph that follow from its last inputs alone, which hold `constants`."""

    def __init__(self, module: torch.fx.GraphModule, constants: Sequence[torch.Tensor]) -> None:
        self._graph = module.graph
        inputs = self._graph.find_nodes(op="placeholder")
        self._last: torch.fx.Node = inputs[-1]
        # The value of each constant input, in order.
        self.inputs = dict(zip(inputs[len(inputs) - len(constants) :], constants, strict=True))
        self._values: dict[torch.fx.Node, Any] = dict(self.inputs)
        self.nodes = set(self.inputs)
        for node in self._graph.nodes:
            if node.op == "call_function" and self.nodes.issuperset(node.all_input_nodes):
                self.nodes.add(node)

    def value(self, node: Any) -> Any:
        if node not in self._values:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self.value)
            self._values[node] = node.target(*args, **kwargs)
        return self._values[node]

    def new_input(self, value: torch.Tensor) -> torch.fx.Node:
        with self._graph.inserting_after(self._last):
            self._last = self._graph.placeholder(f"folded_{len(self.inputs)}")
        self.inputs[self._last] = self._values[self._last] = value
        self.nodes.add(self._last)
        return self._last


def fold_constants(module: torch.fx.GraphModule, constants: Constants) -> None:
    """Replace slow work on constants by further inputs."""
    slow: set[torch.fx.Node] = set()
    for node in list(module.graph.nodes):
        if node in constants.nodes and (
            any(name in str(node.target) for name in _SLOW) or slow & {*node.all_input_nodes}
        ):
            slow.add(node)
    for node in [node for node in module.graph.nodes if node in slow]:
        if not constants.nodes.issuperset(node.users):
            node.replace_all_uses_with(constants.new_input(constants.value(node)))


def drop_known_bounds_checks(module: torch.fx.GraphModule, constants: Constants) -> None:
    """Gather with no check where the indices are constants, which the eager run has checked."""
    for node in module.graph.find_nodes(op="call_function", target=aten.index.Tensor):
        if all(x is None or x in constants.nodes for x in node.args[1]):
            node.target = aten._unsafe_index.Tensor

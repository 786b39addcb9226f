"""Simplifying the parts of a traced graph that depend on constants alone."""

from collections.abc import Sequence
from typing import Any

import torch

from torchferry.pytensor._inductor.buffers import stored

aten = torch.ops.aten

# Inductor calls out to ATen for these, which ends one kernel and starts another.
_SLOW = ("scatter", "index_put", "cumsum", "sort")
# Inductor scatters by atomic additions, each of which takes as long as about so many gathers.
_GATHERS_PER_ADD = 6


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
        self._last = inputs[-1]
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


def use_known_indices(module: torch.fx.GraphModule, constants: Constants) -> None:
    """Speed up the gathers and scatters whose indices are constants, as those of groups are."""
    for node in module.graph.find_nodes(op="call_function", target=aten.index.Tensor):
        # The eager run has checked these bounds.
        if all(x is None or x in constants.nodes for x in node.args[1]):
            node.target = aten._unsafe_index.Tensor
    for node in module.graph.find_nodes(op="call_function", target=aten.scatter_add.default):
        x, dim, index, terms = node.args
        if index not in constants.nodes or node in constants.nodes:
            continue
        targets, shape = constants.value(index), node.meta["val"].shape
        if dim % len(shape) != len(shape) - 1 or targets.shape[:-1] != shape[:-1]:
            continue
        table = _sources(targets, shape[-1])
        if table is not None:
            node.target, node.args = _add_gathered, (x, terms, constants.new_input(table))


def _sources(targets: torch.Tensor, size: int) -> torch.Tensor | None:
    """A column for each target, with the positions of its terms and then -1, if that is compact."""
    if targets.numel() == 0:
        return None
    rows = targets.reshape(-1, targets.shape[-1])
    counts = torch.bincount(rows[0], minlength=size)
    depth = int(counts.max())
    if depth * size > _GATHERS_PER_ADD * rows.shape[1] or not (rows == rows[0]).all():
        return None
    ordered, order = rows[0].sort(stable=True)
    rank = torch.arange(len(order), device=order.device) - (counts.cumsum(0) - counts)[ordered]
    table = order.new_full((depth, size), -1)
    table[rank, ordered] = order
    return table


def _add_gathered(x: torch.Tensor, terms: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    gathered = aten._unsafe_index(stored(terms), [*[None] * (x.ndim - 1), table])
    return x + torch.where(table >= 0, gathered, gathered.new_zeros(())).sum(-2, dtype=x.dtype)

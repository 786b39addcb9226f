"""Simplifying the parts of a traced graph that depend on constants alone."""

from collections.abc import Sequence
from typing import Any

import torch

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
                    torch.ops.aten.full.default,
                    (list(value.shape), value.item()),
                    {"dtype": value.dtype, "device": value.device},
                )
            node.replace_all_uses_with(full)
            graph.erase_node(node)


def fold_constants(
    module: torch.fx.GraphModule, constants: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Replace slow work on the last inputs, which are `constants`, by further inputs.

    Returns the values of the constant inputs that `module` has afterwards.
    """
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    given = dict(zip(inputs[len(inputs) - len(constants) :], constants, strict=True))
    fixed = set(given)
    slow: set[torch.fx.Node] = set()
    for node in graph.nodes:
        if node.op == "call_function" and fixed.issuperset(node.all_input_nodes):
            fixed.add(node)
            if any(name in str(node.target) for name in _SLOW) or slow & {*node.all_input_nodes}:
                slow.add(node)

    values: dict[torch.fx.Node, Any] = dict(given)

    def evaluate(node: Any) -> Any:
        if node not in values:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), evaluate)
            values[node] = node.target(*args, **kwargs)
        return values[node]

    last = inputs[-1]
    for node in list(graph.nodes):
        if node in slow and not fixed.issuperset(node.users):
            with graph.inserting_after(last):
                last = graph.placeholder(f"folded_{node.name}")
            given[last] = values[last] = evaluate(node)
            node.replace_all_uses_with(last)
    graph.eliminate_dead_code()
    module.recompile()
    return list(given.values())

"""Doing once the index arithmetic that a traced graph would repeat on every call."""

from collections.abc import Sequence
from typing import Any

import torch

# Inductor calls out to ATen for these, which ends one kernel and starts another.
_SLOW = ("scatter", "index_put", "cumsum", "sort")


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

    values: dict[Any, Any] = dict(given)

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
            given[last] = evaluate(node)
            node.replace_all_uses_with(last)
    graph.eliminate_dead_code()
    module.recompile()
    return list(given.values())

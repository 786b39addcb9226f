"""Computing each value of a traced graph once.

PyTensor merges equal nodes, but misses those that differ in axes of length one, such as
``exp(x[1])`` and ``exp(x[1:2])``. All that follows them, up to a factorisation, is then repeated.
"""

import operator
from collections.abc import Hashable

import torch
from torch.fx import Node


def merge_duplicates(module: torch.fx.GraphModule) -> None:
    """Replace each node by the first that has its values and its layout."""
    # Nodes with one number hold the same elements in the same order, whatever their shapes.
    numbers: dict[Node, int] = {}
    known: dict[Hashable, int] = {}
    for node in module.graph.nodes:
        base = _base(node)
        if base is node:
            numbers[node] = known.setdefault(_key(node, numbers), len(known))
        elif _placement(node) == _placement(base):
            numbers[node] = numbers[base]
        else:
            key = numbers[base], _placement(base), _placement(node)
            numbers[node] = known.setdefault(key, len(known))
    first: dict[Hashable, Node] = {}
    for node, number in numbers.items():
        # Each output must keep memory of its own.
        if not any(user.op == "output" for user in node.users):
            original = first.setdefault((number, _layout(node)), node)
            if original is not node:
                node.replace_all_uses_with(original)
    module.graph.eliminate_dead_code()


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _base(node: Node) -> Node:
    """The node whose memory `node` is a view of."""
    while getattr(node.target, "is_view", False) and _is_tensor(node):
        node = node.all_input_nodes[0]
    return node


def _layout(node: Node) -> Hashable:
    if not _is_tensor(node):
        return None
    value = node.meta["val"]
    return value.shape, value.stride(), value.storage_offset()


def _placement(node: Node) -> Hashable:
    value = node.meta["val"]
    axes = [axis for axis in zip(value.shape, value.stride(), strict=True) if axis[0] != 1]
    return value.dtype, value.is_neg(), value.storage_offset(), *axes


def _key(node: Node, numbers: dict[Node, int]) -> Hashable:
    """Equal for two nodes only if they compute the same elements."""
    tags = getattr(node.target, "tags", ())
    is_torchs = getattr(node.target, "namespace", None) in ("aten", "prims")
    if torch.Tag.nondeterministic_seeded in tags or not (
        is_torchs or node.target is operator.getitem
    ):
        return node
    if node.target is torch.ops.aten.full.default:
        value = node.meta["val"]
        return node.target, value.numel(), repr(node.args[1]), value.dtype, value.device
    ignores_shapes = False
    if torch.Tag.pointwise in tags and _is_tensor(node):
        operands = [x.meta["val"] for x in node.all_input_nodes]
        # Broadcasting depends on shapes, and so does the promotion of mixed dtypes.
        ignores_shapes = len({x.dtype for x in operands} - {torch.bool}) <= 1 and all(
            x.numel() in (1, node.meta["val"].numel()) for x in operands
        )
    arguments = torch.fx.map_arg(
        (node.args, node.kwargs), lambda x: (numbers[x], "" if ignores_shapes else str(_layout(x)))
    )
    # As text, since 1 == 1.0 and 0.0 == -0.0.
    return node.target, repr(arguments)

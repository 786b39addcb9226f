"""Computing a costly branch of a switch only for the elements that take it.

The density of censored or zero-inflated data switches on the observations, which are constants.
"""

from collections.abc import Mapping

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.mode import optdb
from pytensor.graph.basic import Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.scalar.basic import Switch
from pytensor.tensor.elemwise import Elemwise

from torchferry.pytensor._core.types import Node, Var

REWRITE = "torchferry_masked_branches"

# Scalar Ops that cost many times as much as it does to select their elements.
_COSTLY = {
    *("ScalarLoop", "Grad2F1Loop", "BetaInc", "GammaInc", "GammaIncC", "Hyp2F1", "Owens_t"),
    *("Iv", "Ive", "Kve", "Erfc", "Erfcx", "GammaLn", "Psi", "Log1mexp"),
}
_LARGEST_SHARE = 0.75
_FEWEST_ELEMENTS = 32

# The bytes of a vector of bools, which say where a value is needed.
_Mask = bytes


def _is_on_vectors(node: Node, length: int) -> bool:
    """Whether `node` is elementwise, with types that show that its inputs have the right length."""
    return (
        isinstance(node.op, Elemwise)
        and node.outputs[0].type.shape == (length,)
        and all(v.type.shape in ((1,), (length,)) for v in node.inputs)
    )


def _branch_mask(node: Node, position: int) -> _Mask | None:
    """Where a switch on a constant vector reads its input at `position`, if that is seldom."""
    if not (position and isinstance(getattr(node.op, "scalar_op", None), Switch)):
        return None
    condition = node.inputs[0]
    if not isinstance(condition, Constant) or not _is_on_vectors(node, np.size(condition.data)):
        return None
    mask = np.asarray(condition.data, bool) == (position == 1)
    is_sparse = len(mask) >= _FEWEST_ELEMENTS and 0 < mask.mean() <= _LARGEST_SHARE
    return mask.tobytes() if is_sparse else None


def _masked_nodes(fgraph: FunctionGraph) -> dict[Node, _Mask]:
    """The nodes whose results are needed only under one mask, last first."""
    masks: dict[Node, _Mask] = {}
    for node in reversed(fgraph.toposort()):
        uses = {
            masks.get(client) or _branch_mask(client, position)
            for output in node.outputs
            for client, position in fgraph.clients[output]
        }
        if len(uses) == 1 and (mask := uses.pop()) and _is_on_vectors(node, len(mask)):
            masks[node] = mask
    return masks


def _on_selected(masks: Mapping[Node, _Mask], mask: _Mask) -> dict[Var, Var]:
    """The selected elements of each result of the nodes with `mask`, computed by themselves."""
    chosen = np.flatnonzero(np.frombuffer(mask, bool))
    selected: dict[Var, Var] = {}

    def select(variable: Var) -> Var:
        if variable.type.shape == (1,):
            return variable
        if isinstance(variable, Constant):
            return pt.constant(variable.data[chosen], dtype=variable.type.dtype)
        return pt.as_tensor(variable)[chosen]  # type: ignore[no-any-return]

    for node in reversed([node for node in masks if masks[node] == mask]):
        selected.update({v: select(v) for v in node.inputs if v not in selected})
        outputs = node.op.make_node(*[selected[v] for v in node.inputs]).outputs
        selected.update(zip(node.outputs, outputs, strict=True))
    return selected


class _MaskBranches(GraphRewriter):
    def apply(self, fgraph: FunctionGraph) -> None:
        masks = _masked_nodes(fgraph)
        costly = [mask for n, mask in masks.items() if type(n.op.scalar_op).__name__ in _COSTLY]
        for mask in dict.fromkeys(costly):
            selected = _on_selected(masks, mask)
            # Elements outside the mask repeat a neighbour, which the switch ignores.
            spread = np.maximum(np.frombuffer(mask, bool).cumsum() - 1, 0)
            results = [v for node in masks if masks[node] == mask for v in node.outputs]
            branches = [v for v in results if any(c not in masks for c, _ in fgraph.clients[v])]
            for branch in branches:
                whole = pt.as_tensor(selected[branch])[spread]
                fgraph.replace(branch, whole, reason=REWRITE)


# With no tag but its name, it runs only in modes that ask for it.
optdb.register(REWRITE, _MaskBranches(), position=48.9)

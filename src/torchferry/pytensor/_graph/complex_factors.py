"""Correcting the types of complex matrix factors, which PyTensor declares to be real.

Other backends ignore the declared type and return complex arrays. Here every result is cast to
its declared type, which would drop the imaginary part.
"""

from collections.abc import Sequence

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.graph.traversal import toposort

from torchferry.pytensor._core import registry
from torchferry.pytensor._core.types import Node, Var

# For each Op, the first output from which on the floats are complex if the matrix is.
_FIRST_FACTOR = {"tensor.QR": 0, "tensor.Eigh": 1}


def retyped(inputs: Sequence[Var], outputs: Sequence[Var]) -> list[Var]:
    """`outputs`, rebuilt so that complex factors and what follows from them have complex types."""
    new: dict[Var, Var] = {}
    for old in toposort(outputs, blockers=inputs):
        node = old
        if any(variable in new for variable in old.inputs):
            node = old.op.make_node(*[new.get(variable, variable) for variable in old.inputs])
        if wrong := _misdeclared(node):
            dtype = node.inputs[0].type.dtype
            types = [v.type.clone(dtype=dtype) if v in wrong else v.type for v in node.outputs]
            node = Apply(node.op, node.inputs, [declared() for declared in types])
        if node is not old:
            new.update(zip(old.outputs, node.outputs, strict=True))
    return [new.get(variable, variable) for variable in outputs]


def refuse_misdeclared(node: Node) -> None:
    """Raise for a node that `retyped` cannot reach, since the Op around it has fixed types."""
    if _misdeclared(node):
        raise NotImplementedError(
            f"torchferry.pytensor: PyTensor declares real results for {node.op} of a complex "
            "matrix, so the Scan or OpFromGraph around it cannot hold them. Move it outside."
        )


def _misdeclared(node: Node) -> list[Var]:
    first = registry.find(type(getattr(node.op, "core_op", node.op)), _FIRST_FACTOR)
    if first is None or np.dtype(node.inputs[0].type.dtype).kind != "c":
        return []
    return [v for v in node.outputs[first:] if np.dtype(v.type.dtype).kind == "f"]

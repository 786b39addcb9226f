"""Protecting nodes whose gradient is not the derivative of what they compute.

Rewrites preserve values only. They would remove `zero_grad`, merge two `grad_clip`s, inline an
`OpFromGraph` that overrides its gradient, and move work out of a truncated Scan. So where torch
may differentiate a function, the first rewrite hides such nodes from all the others.
"""

from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import optdb
from pytensor.compile.ops import ViewOp
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.graph.utils import MethodNotDefined
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise

from torchferry.pytensor._core.types import Node, Var

REWRITE = "torchferry_protect_gradients"

# What PyTensor raises for an Op that has no gradient.
NO_GRADIENT = (NotImplementedError, MethodNotDefined, NullTypeGradError)

_GRADIENT_METHODS = ("grad", "L_op", "pullback")
_OVERRIDES = ("grad_overrides", "lop_overrides", "pullback_overrides")


class OwnGradient(Op):
    """Stands for another Op. No rewrite knows it, and no two of them are equal."""

    def __init__(self, node: Node) -> None:
        self.hidden = node.op
        self.output_types = [output.type for output in node.outputs]

    def __str__(self) -> str:
        return f"OwnGradient{{{self.hidden}}}"

    def make_node(self, *inputs: Var) -> Node:
        return Apply(self, inputs, [make() for make in self.output_types])

    def hidden_node(self, *inputs: Var) -> Node:
        """The original Op, applied to `inputs`."""
        return Apply(self.hidden, inputs, [make() for make in self.output_types])

    def do_constant_folding(self, fgraph: FunctionGraph, node: Node) -> bool:
        return False

    def perform(self, node: Node, inputs: object, output_storage: object) -> None:
        raise NotImplementedError(f"{self} runs only in a TorchLinker. Link the original graph.")


def has_own_gradient(op: Op) -> bool:
    if isinstance(op, Blockwise):
        return has_own_gradient(op.core_op)
    if isinstance(op, ViewOp):
        return _gradient_owner(op) is not ViewOp
    if isinstance(op, Scan):
        is_overridden = op.truncate_gradient != -1
    elif isinstance(op, OpFromGraph):
        is_overridden = any(getattr(op, name, None) is not None for name in _OVERRIDES)
        # The subclasses in PyTensor itself define true derivatives.
        is_overridden |= not _gradient_owner(op).__module__.startswith("pytensor.")
    else:
        return False
    return is_overridden or any(has_own_gradient(node.op) for node in op.fgraph.toposort())


def has_wrong_symbolic_gradient(op: Op) -> bool:
    """Whether `op` holds a Scan with ``until``, whose gradient PyTensor 2.38 gets wrong."""
    if isinstance(op, Blockwise):
        return has_wrong_symbolic_gradient(op.core_op)
    if isinstance(op, Scan) and op.info.as_while:
        return True
    inner = op.fgraph.toposort() if isinstance(op, (Scan, OpFromGraph)) else []
    return any(has_wrong_symbolic_gradient(node.op) for node in inner)


def _gradient_owner(op: Op) -> type:
    """The class that defines the gradient of `op`."""
    return next(cls for cls in type(op).__mro__ if vars(cls).keys() & _GRADIENT_METHODS)


class _ProtectGradients(GraphRewriter):
    def apply(self, fgraph: FunctionGraph) -> None:
        for node in fgraph.toposort():
            if has_own_gradient(node.op):
                outputs = OwnGradient(node).make_node(*node.inputs).outputs
                fgraph.replace_all(list(zip(node.outputs, outputs, strict=True)), reason=REWRITE)


# With no tag but its name, it runs only in modes that ask for it.
optdb.register(REWRITE, _ProtectGradients(), position=-2)

"""Questions about PyTensor graphs, and the rewrites that suit torch."""

from collections.abc import Collection, Sequence

import numpy as np
from pytensor.compile.mode import Mode, optdb
from pytensor.configdefaults import config
from pytensor.graph.basic import Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.graph.traversal import toposort

from torchferry.pytensor._core import forms, registry, tracing
from torchferry.pytensor._core.types import Node, Var

FAST_RUN = RewriteDatabaseQuery(include=["fast_run"])
EXCLUDED_REWRITES = (
    "cxx_only",
    "BlasOpt",
    # Inductor fuses and reuses buffers itself, and eager torch gains nothing from either.
    "fusion",
    "inplace",
    "local_careduce_fusion",
    # These bring in LAPACK routines that torch lacks.
    "reuse_lu_decomposition_multiple_solves",
    "reuse_decomposition_multiple_solves",
    "scan_split_non_sequence_lu_decomposition_solve",
    "scan_split_non_sequence_decomposition_and_solve",
)

_SHAPE_ARITHMETIC = dict.fromkeys(
    (
        "raise_op.CheckAndRaise",
        "tensor.CAReduce",
        "tensor.DimShuffle",
        "tensor.Elemwise",
        "tensor.Join",
        "tensor.MakeSlice",
        "tensor.MakeVector",
        "tensor.ScalarFromTensor",
        "tensor.SpecifyShape",
        "tensor.Subtensor",
        "tensor.TensorFromScalar",
    ),
    True,
)
_CONDITIONAL = {"ifelse.IfElse": True, "conditional.IfElse": True}
_MAX_SHAPE_LENGTH = 64


def may_be_shape(variable: Var) -> bool:
    """Whether `variable` is small enough to take part in arithmetic on shapes."""
    if not forms.is_dense(variable):
        return True
    if isinstance(variable, Constant) and np.size(variable.data) > _MAX_SHAPE_LENGTH:
        return False
    return bool(variable.type.ndim <= 1)


def is_shape_arithmetic(node: Node) -> bool:
    """Whether `node`, if its inputs are known on the host, is best computed there."""
    known = hasattr(node.op, "impl") or registry.find(type(node.op), _SHAPE_ARITHMETIC)
    return bool(known) and all(map(may_be_shape, node.inputs + node.outputs))


def is_conditional(node: Node) -> bool:
    return registry.find(type(node.op), _CONDITIONAL) is not None


def inner_graph(
    op: HasInnerGraph, optimizer: RewriteDatabaseQuery | None = None
) -> tuple[list[Var], list[Var]]:
    """The inputs and outputs of the graph inside `op`, stabilised and simplified."""
    graph = op.fgraph.unfreeze() if hasattr(op.fgraph, "unfreeze") else op.fgraph
    # PyTensor 3.4 rewrites inner graphs with the outer one. 2.38 leaves that to the linker.
    if "ofg_inner_graph" in optdb:
        return graph.inputs, graph.outputs
    return rewritten(graph.inputs, graph.outputs, optimizer)


def rewritten(
    inputs: Sequence[Var], outputs: Sequence[Var], optimizer: RewriteDatabaseQuery | None = None
) -> tuple[list[Var], list[Var]]:
    """A copy of a graph, rewritten by `optimizer` or else by the usual rewrites."""
    fresh = [variable.type() for variable in inputs]
    cloned = clone_replace(list(outputs), dict(zip(inputs, fresh, strict=True)))
    graph = FunctionGraph(fresh, cloned, clone=False)
    # Recognition would find an Op such as Softmax in its own inner graph, without end.
    excluded = (*EXCLUDED_REWRITES, "symbolic_op_recognition")
    mode = Mode("py", (optimizer or FAST_RUN).excluding(*excluded))
    with tracing.LOCK, config.change_flags(mode=mode):
        mode.optimizer.rewrite(graph)
    return graph.inputs, graph.outputs


def unconditional_nodes(inputs: Collection[Var], outputs: Sequence[Var]) -> list[Node]:
    """The nodes that run whichever branch each IfElse takes, in topological order."""
    given = set(inputs)
    needed = set()
    pending = list(outputs)
    while pending:
        variable = pending.pop()
        node = variable.owner
        if node is not None and node not in needed and variable not in given:
            needed.add(node)
            pending += node.inputs[:1] if is_conditional(node) else node.inputs
    return [node for node in toposort(outputs, blockers=given) if node in needed]

"""Questions about PyTensor graphs, and the rewrites that suit torch."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from pytensor.compile.mode import Mode
from pytensor.configdefaults import config
from pytensor.graph.basic import Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.graph.traversal import toposort
from pytensor.ifelse import IfElse

from torchferry.pytensor import _registry, _values

EXCLUDED_REWRITES = (
    "cxx_only",
    "BlasOpt",
    # Inductor fuses and reuses buffers itself, and eager torch gains nothing from either.
    "fusion",
    "inplace",
    "local_careduce_fusion",
    # These bring in LAPACK routines that torch lacks.
    "reuse_lu_decomposition_multiple_solves",
    "scan_split_non_sequence_lu_decomposition_solve",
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
_LONGEST_SHAPE = 64


def may_be_shape(variable: Any) -> bool:
    """Whether `variable` is small enough to take part in arithmetic on shapes."""
    if not _values.is_dense(variable):
        return True
    if isinstance(variable, Constant) and np.size(variable.data) > _LONGEST_SHAPE:
        return False
    return bool(variable.type.ndim <= 1)


def is_shape_arithmetic(node: Any) -> bool:
    """Whether `node`, if its inputs are known on the host, is best computed there."""
    known = hasattr(node.op, "impl") or _registry.find(type(node.op), _SHAPE_ARITHMETIC)
    return bool(known) and all(map(may_be_shape, node.inputs + node.outputs))


def rewritten(inputs: Sequence[Any], outputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """A rewritten copy of an inner graph. Its Op leaves that, stabilisation too, to the linker."""
    fresh = [variable.type() for variable in inputs]
    cloned = clone_replace(list(outputs), dict(zip(inputs, fresh, strict=True)))
    graph = FunctionGraph(fresh, cloned, clone=False)
    mode = Mode("py", RewriteDatabaseQuery(include=["fast_run"], exclude=EXCLUDED_REWRITES))
    with config.change_flags(mode=mode):
        mode.optimizer.rewrite(graph)
    return graph.inputs, graph.outputs


def unconditional_nodes(inputs: Collection[Any], outputs: Sequence[Any]) -> list[Any]:
    """The nodes that run whichever branch each IfElse takes, in an order that works."""
    given = set(inputs)
    needed = set()
    pending = list(outputs)
    while pending:
        variable = pending.pop()
        node = variable.owner
        if node is not None and node not in needed and variable not in given:
            needed.add(node)
            pending += node.inputs[:1] if isinstance(node.op, IfElse) else node.inputs
    return [node for node in toposort(outputs, blockers=given) if node in needed]

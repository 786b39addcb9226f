"""A rewrite that leaves the history of a Scan unwritten until its steps fill it.

PyTensor gives a Scan a buffer with a row for every step that it may take, and writes the initial
values into it in place. No lowering writes in place, so ours would copy the whole buffer, although
a loop with ``until`` may use only a few of a million rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.compile.mode import optdb
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.scan.op import Scan
from pytensor.tensor.basic import AllocEmpty, constant
from pytensor.tensor.subtensor import IncSubtensor, get_idx_list

from torchferry.pytensor._core.types import Cell, Node, Var

REWRITE = "torchferry_unwritten_scan_buffers"


class ScanBuffer(Op):
    """An array of the given sizes. Its rows up to `stop` are `initial`, and the rest are unset."""

    __props__ = ()

    def make_node(self, *inputs: Var) -> Node:
        initial, _stop, *sizes = inputs
        (empty,) = AllocEmpty(initial.type.dtype).make_node(*sizes).outputs
        return Apply(self, list(inputs), [empty.type()])

    def do_constant_folding(self, fgraph: FunctionGraph, node: Node) -> bool:
        return False

    def perform(self, node: Node, inputs: Sequence[Any], output_storage: list[Cell]) -> None:
        initial, stop, *sizes = inputs
        output_storage[0][0] = buffer = np.empty(sizes, initial.dtype)
        buffer[:stop] = initial


def _unwritten(buffer: Var) -> Var | None:
    """`buffer` as a ScanBuffer, if it is ``empty(sizes)[:stop].set(initial)``."""
    node = buffer.owner
    if node is None or type(node.op) is not IncSubtensor or not node.op.set_instead_of_inc:
        return None
    empty, initial = node.inputs[:2]
    index = get_idx_list([empty, *node.inputs[2:]], node.op.idx_list)
    if empty.owner is None or type(empty.owner.op) is not AllocEmpty or len(index) != 1:
        return None
    (rows,) = index
    if isinstance(rows, slice) and rows.start is rows.step is None and rows.stop is not None:
        stop = rows.stop
    elif getattr(rows, "data", None) == 0:
        stop = constant(1)
    else:
        return None
    inputs = [initial.astype(buffer.type.dtype), stop, *empty.owner.inputs]
    return Apply(ScanBuffer(), inputs, [buffer.type()]).outputs[0]


class _LeaveUnwritten(GraphRewriter):
    def apply(self, fgraph: FunctionGraph) -> None:
        for node in fgraph.toposort():
            if isinstance(node.op, Scan) and node.op.info.as_while:
                for buffer in node.op.outer_mitsot(node.inputs) + node.op.outer_sitsot(node.inputs):
                    if buffer in fgraph.clients and (new := _unwritten(buffer)) is not None:
                        fgraph.replace(buffer, new, reason=REWRITE)


# Last, since Scan's own rewrites look for the usual form. It runs only in modes that ask for it.
optdb.register(REWRITE, _LeaveUnwritten(), position=1000)

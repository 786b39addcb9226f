"""Running a node through its Op's own Python or C code."""

import copy
import threading
from collections.abc import Callable, Sequence

from pytensor.graph.utils import MethodNotDefined
from pytensor.link.c.op import COp, _NoPythonCOp

from torchferry.pytensor._core import forms
from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.types import Cell, Node, StepFunction, Value, Var


def on_host(node: Node) -> StepFunction:
    """A function from the node's inputs to its outputs, all in host form."""
    storage: dict[Var, Cell] = {variable: [None] for variable in node.inputs + node.outputs}
    computed = {variable: [True] for variable in storage}
    # An Op that works in place must not overwrite state, constants or the caller's arrays.
    destroyed = {node.inputs[i] for positions in node.op.destroy_map.values() for i in positions}

    def make_thunk(impl: str | None) -> Callable[[], object]:
        thunk: Callable[[], object] = node.op.make_thunk(node, storage, computed, [], impl=impl)
        return thunk

    thunk = make_thunk(None if isinstance(node.op, _NoPythonCOp) else "py")

    # The thunk has one set of cells for all threads.
    lock = threading.Lock()

    def run(*values: Value) -> list[Value]:
        with lock:
            return run_alone(values)

    def run_alone(values: Sequence[Value]) -> list[Value]:
        nonlocal thunk
        for variable, value in zip(node.inputs, values, strict=True):
            storage[variable][0] = copy.deepcopy(value) if variable in destroyed else value
        try:
            try:
                thunk()
            except (MethodNotDefined, NotImplementedError):
                if not isinstance(node.op, COp):
                    raise
                thunk = make_thunk("c")
                thunk()
            return [storage[variable][0] for variable in node.outputs]
        finally:
            # An Op reuses an output that it finds in its cell, which the last caller now owns.
            for cell in storage.values():
                cell[0] = None

    return run


def on_device(node: Node, context: Context) -> StepFunction:
    """Like `on_host`, but it takes either form and gives tensors wherever it can."""
    perform = on_host(node)
    dtypes = [forms.dtype_of(out) if forms.is_dense(out) else None for out in node.outputs]

    def run(*values: Value) -> list[Value]:
        results = perform(*map(forms.as_host, values, node.inputs))
        return [
            result if dtype is None else forms.as_tensor(result, dtype, context.device)
            for result, dtype in zip(results, dtypes, strict=True)
        ]

    return run

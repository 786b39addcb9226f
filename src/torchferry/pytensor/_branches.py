"""IfElse, which runs only the branch that it takes, since the other one may raise."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors

from torchferry.pytensor import _graphs
from torchferry.pytensor._types import Function, Node, Value, Var


class _Region(NamedTuple):
    """The nodes up to the nearest known values and results of other IfElse nodes."""

    inputs: list[Var]
    run: Function


class Branches:
    """Runs an IfElse node, and on demand those that its branches depend on.

    Each is planned once and runs at most once, however many branches use its results. `known`
    holds the variables that are computed in any case, and `inputs` those of them that are used.
    """

    def __init__(
        self,
        node: Node,
        known: Collection[Var],
        plan: Callable[[Sequence[Var], Sequence[Var]], Function],
    ) -> None:
        self._node = node
        given = {variable for variable in known if not isinstance(variable, Constant)}
        reached = list(ancestors(node.inputs[1:], blockers=given))
        self.inputs = [variable for variable in reached if variable in given]
        nested = [
            variable
            for variable in reached
            if variable not in given and variable.owner and _graphs.is_conditional(variable.owner)
        ]
        boundary = {*self.inputs, *nested}

        def region(outputs: Sequence[Var]) -> _Region:
            inputs = [v for v in ancestors(outputs, blockers=boundary) if v in boundary]
            return _Region(inputs, plan(inputs, outputs))

        owners = dict.fromkeys(variable.owner for variable in nested)
        self._conditions = {owner: region(owner.inputs[:1]) for owner in owners}
        # For each node, the branch for a false condition and that for a true one.
        self._branches = {
            each: (
                region(each.inputs[-len(each.outputs) :]),
                region(each.inputs[1 : -len(each.outputs)]),
            )
            for each in (node, *owners)
        }

    def __call__(self, condition: Value, *inputs: Value) -> list[Value]:
        values = dict(zip(self.inputs, inputs, strict=True))
        taken = {self._node: bool(condition)}
        # A stack in place of recursion, since a chain may be long.
        pending = [self._node]
        while pending:
            node = pending[-1]
            region = self._branches[node][taken[node]] if node in taken else self._conditions[node]
            missing = next((v for v in region.inputs if v not in values), None)
            if missing is not None:
                pending.append(missing.owner)
                continue
            results = region.run([values[variable] for variable in region.inputs])
            if node in taken:
                values.update(zip(pending.pop().outputs, results, strict=True))
            else:
                taken[node] = bool(results[0])
        return [values[variable] for variable in self._node.outputs]

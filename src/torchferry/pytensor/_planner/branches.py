"""IfElse, which runs only the branch that it takes, since the other one may raise."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors

from torchferry.pytensor._core.types import ListFunction, Node, Value, Var
from torchferry.pytensor._graph import graphs


class _Subgraph(NamedTuple):
    """The nodes up to the nearest known values and results of other IfElse nodes."""

    inputs: list[Var]
    run: ListFunction


class Branches:
    """Runs an IfElse node, and on demand those that its branches depend on.

    Each is planned once and runs at most once, however many branches use its results. `known`
    holds the variables that are computed in any case, and `inputs` those of them that are used.
    """

    def __init__(
        self,
        node: Node,
        known: Collection[Var],
        plan: Callable[[Sequence[Var], Sequence[Var]], ListFunction],
    ) -> None:
        self._node = node
        given = {variable for variable in known if not isinstance(variable, Constant)}
        reached = list(ancestors(node.inputs[1:], blockers=given))
        self.inputs = [variable for variable in reached if variable in given]
        nested = [
            variable
            for variable in reached
            if variable not in given and variable.owner and graphs.is_conditional(variable.owner)
        ]
        boundary = {*self.inputs, *nested}

        def subgraph(outputs: Sequence[Var]) -> _Subgraph:
            inputs = [v for v in ancestors(outputs, blockers=boundary) if v in boundary]
            return _Subgraph(inputs, plan(inputs, outputs))

        owners = dict.fromkeys(variable.owner for variable in nested)
        self._conditions = {owner: subgraph(owner.inputs[:1]) for owner in owners}
        # For each node, the branch for a false condition and that for a true one.
        self._branches = {
            each: (
                subgraph(each.inputs[-len(each.outputs) :]),
                subgraph(each.inputs[1 : -len(each.outputs)]),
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
            subgraph = (
                self._branches[node][taken[node]] if node in taken else self._conditions[node]
            )
            missing = next((v for v in subgraph.inputs if v not in values), None)
            if missing is not None:
                pending.append(missing.owner)
                continue
            results = subgraph.run([values[variable] for variable in subgraph.inputs])
            if node in taken:
                values.update(zip(pending.pop().outputs, results, strict=True))
            else:
                taken[node] = bool(results[0])
        return [values[variable] for variable in self._node.outputs]

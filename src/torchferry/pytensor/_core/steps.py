"""Steps, which read and write numbered slots, and running them one by one."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from torchferry.pytensor._core.types import Node, StepFunction, Value


class Step(NamedTuple):
    """One call. `run` returns a sequence with a value for each output slot."""

    run: StepFunction
    inputs: Sequence[int]
    outputs: Sequence[int]
    traceable: bool
    node: Node | None = None
    last_uses: Sequence[int] = ()


class Routine(NamedTuple):
    """Steps, with the slots of their inputs, their outputs and their constants."""

    steps: Sequence[Step]
    inputs: Sequence[int]
    outputs: Sequence[int]
    constants: Mapping[int, Value]

    def run(self, values: Sequence[Value]) -> list[Value]:
        """The outputs, from one torch call after another."""
        slots = dict(self.constants)
        slots.update(zip(self.inputs, values, strict=True))
        run_steps(self.steps, slots)
        return [slots[slot] for slot in self.outputs]


def prune(steps: Sequence[Step], results: Collection[int]) -> list[Step]:
    """The steps that `results` need, each knowing which slots it can release."""
    needed = set(results)
    kept = []
    for step in reversed(steps):
        if needed.intersection(step.outputs):
            kept.append(step._replace(last_uses=tuple({*step.inputs, *step.outputs} - needed)))
            needed.update(step.inputs)
    return kept[::-1]


def run_steps(steps: Sequence[Step], slots: dict[int, Value]) -> None:
    for run, inputs, outputs, _, node, last_uses in steps:
        try:
            results = run(*[slots[slot] for slot in inputs])
        except Exception as error:
            if node is not None:
                error.add_note(f"Apply node that caused the error: {node}")
            raise
        slots.update(zip(outputs, results, strict=True))
        for slot in last_uses:
            del slots[slot]

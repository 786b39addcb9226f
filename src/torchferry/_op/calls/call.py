"""Everything about one call of an op but its tensors."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from torchferry._compat import python
from torchferry._op.calls import structure
from torchferry._op.calls.definition import Definition
from torchferry._op.calls.signature import Shape, Signature
from torchferry._op.calls.structure import Layout

NO_KEYWORDS = ("dict",)
# The keyword under which a method carries its instance. No call can spell it.
RECEIVER = "<self>"

Mode = Literal["vjp", "jvp"]


class NumpyRule(NamedTuple):
    """Marks a call of a NumPy rule. Its tensors are the op's inputs and outputs, then vectors.

    A vjp takes a vector for each output, and gives one for each input in `of`. A jvp is the
    other way round. The outputs only save a run of the function, so a derivative of the rule
    ignores them and computes them again.
    """

    mode: Mode
    inputs: int
    outputs: int
    of: tuple[int, ...]

    @property
    def saved(self) -> range:
        """Where the outputs are among the tensors."""
        return range(self.inputs, self.inputs + self.outputs)

    @property
    def vectors_like(self) -> Sequence[int]:
        """For each vector, the tensor whose shape it has."""
        return self.saved if self.mode == "vjp" else self.of

    @property
    def results_like(self) -> Sequence[int]:
        """For each result, the tensor whose shape it has."""
        return self.of if self.mode == "vjp" else self.saved


class DeferredStep(NamedTuple):
    """One transform in a derivative that a compiled graph leaves for run time.

    The first step differentiates the op, and its tensors are the op's inputs and outputs, then
    vectors. Each later one transforms the steps before it, and has no outputs among its tensors.
    """

    kind: Literal["vjp", "jvp", "vmap"]
    inputs: int
    outputs: int
    given: tuple[int, ...]  # what has a vector, or for vmap the batch dimension
    wanted: tuple[int, ...]  # what gets a vector


@dataclasses.dataclass(eq=False)
class Call:
    definition: Definition
    args: Layout
    kwargs: Layout = NO_KEYWORDS
    objects: Sequence[object] = ()
    # Without a signature: how many leading dimensions vmap has added to every tensor.
    batch: int = 0
    # Makes this a call of a NumPy rule, in place of the function.
    rule: NumpyRule | None = None
    # These make it a finite-difference derivative of the function or the rule: by each
    # (input, imaginary part?) of `wrt`, and along each direction of `along`. A direction is
    # listed as the inputs that it moves, and its tangents follow the other tensors.
    wrt: tuple[tuple[int, bool], ...] = ()
    along: tuple[tuple[int, ...], ...] = ()
    # Makes this a derivative of the call that is described above.
    deferred: tuple[DeferredStep, ...] = ()
    # What a compiled graph does not show when it runs: whether it was called in grad mode, and
    # whether it has a backward pass for this call.
    grad_enabled: bool = False
    has_backward: bool = False
    # Set by `keys`, once the call has been given to the dispatcher.
    key: str = ""
    version: str = ""  # only if a graph may hold the call
    exported: bool = False
    # The layout of the result and its objects, by the number of output tensors.
    results: dict[int, tuple[Layout, Sequence[object]]] = dataclasses.field(default_factory=dict)
    # The variants of one call in a graph. Each keeps the others alive.
    family: set["Call"] = dataclasses.field(default_factory=set)

    def __post_init__(self) -> None:
        self.is_differenced = bool(self.wrt or self.along)
        self.is_derivative = self.is_differenced or self.rule is not None or bool(self.deferred)
        # Whether the function could reach a tensor that is no argument of the op.
        has_objects = bool(self.objects) and not self.definition.is_built_in
        self.may_read_tensors = self.definition.may_read_tensors or has_objects
        # Only with a signature do the shapes and dtypes of the inputs settle a plan.
        form = (self.args, self.rule, self.along) if self.definition.signature else ()
        self.plans = self.definition.plans.setdefault(form, {})
        self._variants: dict[tuple[object, ...], Call] = {}

    def derive(self, **changes: Any) -> "Call":
        """A variant of this call, for a transform or a derivative."""
        key = tuple(changes.items())
        if key not in self._variants:
            self._variants[key] = dataclasses.replace(self, key="", **changes)
        return self._variants[key]

    def of_function(self) -> "Call":
        """The plain call that this one is a derivative of."""
        return self.derive(rule=None, wrt=(), along=())

    def count_operands(self, tensors: int) -> int:
        """How many of the tensors come before the directions."""
        return tensors - sum(map(len, self.along))

    def loop_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        """What each tensor has ahead of its core dimensions."""
        signature = self.definition.signature
        if not signature:
            return [shape[: self.batch] for shape in shapes]
        if self.is_derivative:
            cores = list(signature.inputs)
            if self.rule:
                cores += signature.outputs
                cores += [cores[index] for index in self.rule.vectors_like]
            cores += [cores[index] for direction in self.along for index in direction]
            signature = Signature(tuple(cores), signature.outputs)
        return signature.loop_shapes(self.definition.name, shapes)

    def arguments(self, leaves: Iterable[object]) -> Any:
        if self.definition.signature:
            return tuple(leaves)
        return structure.join(self.args, iter(leaves), self.objects)

    def result_layout(self, count: int) -> tuple[Layout, Sequence[object]]:
        if self.definition.out:
            return self.results[count]
        return (structure.TENSOR if count == 1 else ("tuple", *[structure.TENSOR] * count)), ()

    def result(self, leaves: Sequence[object]) -> Any:
        if not self.definition.out:
            return leaves[0] if len(leaves) == 1 else tuple(leaves)
        layout, objects = self.results[len(leaves)]
        return structure.join(layout, iter(leaves), objects)

    def bind(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, which is the op's own or one of its rules, with the static arguments."""
        if len(self.kwargs) == 1:
            return function
        keywords = structure.join(self.kwargs, iter(()), self.objects)
        if RECEIVER in keywords:
            receiver = keywords.pop(RECEIVER)
            if takes_self(function):
                return functools.partial(function, receiver, **keywords)
        return functools.partial(function, **keywords)


def parameters(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    try:
        return dict(python.signature(function).parameters)
    except (TypeError, ValueError):  # compiled functions often have no signature
        return {}


def takes_self(function: Callable[..., object]) -> bool:
    return inspect.isfunction(function) and next(iter(parameters(function)), None) == "self"

"""Refuses a derivative if something that it reads has changed since the forward pass.

The value would come from one function and the gradient from another.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torchferry._op.calls import contents, variables
from torchferry._op.calls.call import RECEIVER, Call
from torchferry._op.calls.contents import Contents, Path
from torchferry._op.calls.definition import Definition
from torchferry._op.calls.variables import Variable


class _Watched(NamedTuple):
    variable: Variable
    scope: contents.Scope
    by_function: bool
    by_derivative: bool


class Reading:
    """What the function of an op and its derivative read, as it was after the forward pass."""

    def __init__(
        self,
        name: str,
        watched: Sequence[_Watched],
        receiver: object,
        ignored: Sequence[object] = (),
    ) -> None:
        self._name, self._watched = name, watched
        self._ignored: dict[int, tuple[object, object]] = {id(x): (x, id(x)) for x in ignored}
        self._then = self._now(receiver)

    def _now(self, receiver: object) -> list[Contents]:
        known = self._ignored.copy()
        return [w.scope.contents(w.variable.read(receiver), known) for w in self._watched]

    def check(self, call: Call | None = None, rerun: Callable[[], object] | None = None) -> None:
        """Raise if the function and the derivative both read something that has changed.

        That may be one variable, or two such as a matrix and its transpose. `rerun` runs the
        function on the same inputs. What changes then is its own, as a work buffer is.
        """
        receiver = call and _receiver(call)
        now = self._now(receiver)
        if now == self._then:
            return
        changes = list(map(contents.differences, self._then, now))
        if rerun and self._conflict(changes):
            with contextlib.suppress(Exception):  # It may fail on the changed values.
                rerun()
            own = map(set, map(contents.differences, now, self._now(receiver)))
            pairs = zip(changes, own, strict=True)
            changes = [[path for path in paths if path not in mine] for paths, mine in pairs]
        if conflict := self._conflict(changes):
            raise changed(self._name, conflict)

    def _conflict(self, changes: Sequence[list[Path]]) -> str | None:
        found = [(w, paths[0]) for w, paths in zip(self._watched, changes, strict=True) if paths]
        if not any(w.by_function for w, _ in found):
            return None
        names = (w.variable.name + contents.spelled(path) for w, path in found if w.by_derivative)
        return next(names, None)


def changed(name: str, what: str) -> RuntimeError:
    return RuntimeError(
        f"{name}: {what} has been given another value since the forward pass, so the derivative "
        "would not match the output. Pass it as a tensor among the positional arguments, or "
        "change it after the backward pass."
    )


def read(call: Call, runs_again: bool = False) -> Reading | None:
    """A reading for the derivative of `call`, unless there is nothing to watch.

    If the function `runs_again`, as for finite differences, the derivative reads all that it does.
    """
    return read_for(call.definition, _receiver(call), runs_again, call.objects)


def read_for(
    definition: Definition,
    receiver: object = None,
    runs_again: bool = False,
    objects: Sequence[object] = (),
) -> Reading | None:
    """As `read`, for a call of `definition` with these static `objects`."""
    if definition.variables is None:
        definition.variables = _find(definition, receiver)
    for_rules, for_reruns, scope = definition.variables
    watched = for_reruns if runs_again or definition.finite_differences else for_rules
    if scope and objects:
        given = [x for x in objects if x is not receiver and x is not None]
        names = [f"the static argument <{type(x).__name__}>" for x in given]
        static = map(Variable, names, given, [()] * len(given))
        watched = [*watched, *[_Watched(variable, scope, True, True) for variable in static]]
    return Reading(definition.name, watched, receiver) if watched else None


def read_function(
    name: str, function: Callable[..., object], args: object, ignored: Sequence[object]
) -> Reading:
    """A reading for a solver whose derivative calls `function` again, with `args`.

    The values of the `ignored` tensors may change, since the solver has its own.
    """
    scan = variables.Scan(None)
    scan.visit(function)
    scope, found = scan.scope(scan.assigned), scan.variables(scan.assigned)
    watched = [_Watched(v, scope, True, True) for v in (*found, Variable("args", args, ()))]
    return Reading(name, watched, None, ignored)


def _receiver(call: Call) -> object:
    for key, layout in call.kwargs[1:]:
        if key == RECEIVER:
            return call.objects[layout[1]]
    return None


def _find(
    definition: Definition, receiver: object
) -> tuple[list[_Watched], list[_Watched], contents.Scope | None]:
    """What to watch for the rules and for a rerun, and what counts of a static argument."""
    # A function of ours names the user's, if its rules run that again.
    rerun = getattr(definition.function, "rerun_function", None) if definition.is_built_in else None
    if definition.is_built_in and rerun is None:
        return [], [], None
    function, rules = variables.Scan(receiver), variables.Scan(receiver)
    function.visit(definition.function if rerun is None else rerun)
    if rerun is None:
        rules.visit(definition.vjp)
        rules.visit(definition.jvp)
    assigned = function.assigned | rules.assigned
    own, theirs = function.variables(assigned), rules.variables(assigned)
    scope, rule_scope = function.scope(assigned), rules.scope(assigned)
    for_reruns = [_Watched(variable, scope, True, True) for variable in own]
    either = contents.Scope(function.package, function.names | rules.names, assigned)
    if rerun is not None:
        return for_reruns, for_reruns, either
    # A rule gets the function's default for each keyword that it names.
    theirs += [v for v in own if v.default_of and v.default_of in rules.names]
    shared = [v for v in own if any(map(v.overlaps, theirs))]
    apart = [v for v in theirs if not any(map(v.overlaps, own))]
    if all(variables.is_code(v.read(receiver)) for v in apart):
        own, theirs = shared, [v for v in theirs if not any(v is other for other in apart)]
    for_rules = [_Watched(variable, scope, True, False) for variable in own]
    for_rules += [_Watched(variable, rule_scope, False, True) for variable in theirs if own]
    return for_rules, for_reruns, either

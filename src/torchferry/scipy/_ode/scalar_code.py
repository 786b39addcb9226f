"""Turns a list of operations on single numbers into Python code, with its exact derivatives."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchferry.scipy._ode.dynamics import Array, Rates

# The name of an operation, "input" or "constant", and the places of its operands among the nodes.
Node = tuple[str, tuple[int, ...]]
# From this many directions, one pass on arrays is faster than a pass on floats for each.
_MANY_DIRECTIONS = 16


class ScalarProgram(NamedTuple):
    """The nodes begin with the time, the `size` components and the parameters."""

    size: int
    parameters: int
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]


class Operation(NamedTuple):
    """Code for a value, and for its derivative by each operand. ``{v}`` is the value."""

    value: str
    slopes: tuple[str, ...] = ()

    @property
    def operands(self) -> int:
        return sum(f"{{{index}}}" in self.value for index in range(3))


_TIE = "({0} > {1}) + 0.5 * ({0} == {1})", "({0} < {1}) + 0.5 * ({0} == {1})"  # as in torch
# The slope of a root at zero is kept finite, so that it gives 0 where its operand does not move.
OPERATIONS = {
    "add": Operation("{0} + {1}", ("1.0", "1.0")),
    "sub": Operation("{0} - {1}", ("1.0", "-1.0")),
    "mul": Operation("{0} * {1}", ("{1}", "{0}")),
    "div": Operation("{0} / {1}", ("1.0 / {1}", "-{v} / {1}")),
    "pow": Operation(
        "power({0}, {1})",
        ("{1} * power({0} or 1e-200, {1} - 1.0)", "{v} * log({0}) if {0} else 0.0"),
    ),
    "remainder": Operation("{0} % {1}", ("1.0", "-({0} // {1})")),
    "floor": Operation("{0} // 1.0"),
    "neg": Operation("-{0}", ("-1.0",)),
    "abs": Operation("abs({0})", ("1.0 * ({0} > 0) - ({0} < 0)",)),
    "sqrt": Operation("sqrt({0})", ("0.5 / ({v} or 1e-100)",)),
    "exp": Operation("exp({0})", ("{v}",)),
    "expm1": Operation("expm1({0})", ("{v} + 1.0",)),
    "log": Operation("log({0})", ("1.0 / {0}",)),
    "log1p": Operation("log1p({0})", ("1.0 / (1.0 + {0})",)),
    "sin": Operation("sin({0})", ("cos({0})",)),
    "cos": Operation("cos({0})", ("-sin({0})",)),
    "tanh": Operation("tanh({0})", ("1.0 - {v} * {v}",)),
    "sigmoid": Operation("1.0 / (1.0 + exp(-{0}))", ("{v} * (1.0 - {v})",)),
    "maximum": Operation("{0} if {0} >= {1} or {0} != {0} else {1}", _TIE),
    "minimum": Operation("{0} if {0} <= {1} or {0} != {0} else {1}", _TIE[::-1]),
    "where": Operation("{1} if {0} else {2}"),  # whose derivative is chosen in the same way
    "detach": Operation("{0}"),
    "lt": Operation("1.0 * ({0} < {1})"),
    "le": Operation("1.0 * ({0} <= {1})"),
    "gt": Operation("1.0 * ({0} > {1})"),
    "ge": Operation("1.0 * ({0} >= {1})"),
    "eq": Operation("1.0 * ({0} == {1})"),
    "ne": Operation("1.0 * ({0} != {1})"),
    "bitwise_and": Operation("{0} * {1}"),
    "bitwise_or": Operation("max({0}, {1})"),
    "bitwise_not": Operation("1.0 - {0}"),
}
_FUNCTIONS = ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh")


class ScalarDynamics:
    """The `Dynamics` of a traced function. It computes in float64, whatever the dtypes were."""

    noise = derivative_noise = 0.0

    def __init__(self, program: ScalarProgram, constants: list[float]) -> None:
        self._rates, self._with_slopes = _compiled(program)
        self._size, self._constants = program.size, constants

    def rates(self, p: Array) -> Rates:
        function, fixed = self._rates, p.tolist() + self._constants
        return lambda t, y: function(t, y.tolist(), fixed)

    def sensitivity_rates(self, p: Array, directions: Array, floor: Array) -> Rates:
        function, fixed, size = self._with_slopes, p.tolist() + self._constants, self._size
        along_p = directions.tolist()

        def on_floats(t: float, z: Array) -> Any:
            y, *along_y = z.reshape(-1, size).tolist()
            return function(t, y, fixed, along_y, along_p)

        def on_arrays(t: float, z: Array) -> Array:
            states = z.reshape(-1, size)
            found = function(t, states[0].tolist(), fixed, [states[1:].T], [directions.T])
            out = np.empty_like(states)
            out[0] = found[:size]
            for index, slopes in enumerate(found[size:]):
                out[1:, index] = slopes
            return out.ravel()

        return on_floats if len(directions) < _MANY_DIRECTIONS else on_arrays


@functools.lru_cache(maxsize=32)
def _compiled(program: ScalarProgram) -> tuple[Callable[..., Any], Callable[..., Any]]:
    code = compile(_source(program), "<solve_ivp>", "exec")
    fast: dict[str, Any] = {name: getattr(math, name) for name in _FUNCTIONS} | {"power": math.pow}
    safe: dict[str, Any] = {name: getattr(np, name) for name in _FUNCTIONS} | {"power": np.power}
    exec(code, fast)
    exec(code, safe)

    def either(on_floats: Callable[..., Any], on_scalars: Callable[..., Any]) -> Callable[..., Any]:
        def function(t: float, y: list[float], fixed: list[float], *directions: object) -> Any:
            try:
                return on_floats(t, y, fixed, *directions)
            except (ArithmeticError, ValueError):  # torch and NumPy give an infinity or NaN there.
                with np.errstate(all="ignore"):
                    return on_scalars(np.float64(t), np.array(y), np.array(fixed), *directions)

        return function

    rates, with_slopes = (either(fast[name], safe[name]) for name in ("rates", "with_slopes"))
    return rates, with_slopes


def _source(program: ScalarProgram) -> str:
    size, parameters, nodes, outputs = program
    y, p = range(1, 1 + size), range(1 + size, 1 + size + parameters)
    constants = [index for index, (name, _) in enumerate(nodes) if name == "constant"]
    needed = set(outputs)
    for index in reversed(range(len(nodes))):
        if index in needed:
            needed.update(nodes[index][1])
    values = [f"{_listed('v', y)} = y", f"{_listed('v', [*p, *constants])} = fixed"]
    slopes, changes, moved = [], [], {*y, *p}
    for index in sorted(needed):
        name, operands = nodes[index]
        if not operands:
            continue
        operation, names = OPERATIONS[name], [f"v{operand}" for operand in operands]
        values.append(f"v{index} = {operation.value.format(*names)}")
        terms = []
        if name == "where" and moved.intersection(operands[1:]):
            sides = (f"d{operand}" if operand in moved else "0.0" for operand in operands[1:])
            terms.append(operation.value.format(names[0], *sides))
        for place, (operand, slope) in enumerate(zip(operands, operation.slopes, strict=False)):
            if operand in moved:
                factor = slope.format(*names, v=f"v{index}")
                if " " in factor or "(" in factor:  # worth computing once for all directions
                    slopes.append(f"s{index}_{place} = {factor}")
                    factor = f"s{index}_{place}"
                terms.append(f"d{operand}" if factor == "1.0" else f"{factor} * d{operand}")
        if terms:
            changes.append(f"    d{index} = {' + '.join(terms)}")
            moved.add(index)
    results = ", ".join(f"d{index}" if index in moved else "0.0" for index in outputs)
    loop = [
        f"out = {_listed('v', outputs)}",
        f"for {_listed('d', y)}, {_listed('d', p)} in zip(along_y, along_p):",
        *changes,
        f"    out += [{results}]",
        "return out",
    ]
    return "\n".join(
        [
            "\n    ".join(["def rates(v0, y, fixed):", *values, f"return {_listed('v', outputs)}"]),
            "\n    ".join(
                ["def with_slopes(v0, y, fixed, along_y, along_p):", *values, *slopes, *loop]
            ),
        ]
    )


def _listed(prefix: str, indices: Sequence[int]) -> str:
    return f"[{', '.join(f'{prefix}{index}' for index in indices)}]"

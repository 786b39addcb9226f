"""Traces a small torch function into a list of operations on single numbers.

A torch call takes microseconds whatever its size, and an integrator makes thousands. The function
is run once on tensors that have no values, only the number of a node for each element. Anything
that needs a value, such as a branch, ends the trace.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torchferry._compat import tensors as compat_tensors
from torchferry.scipy._ode.scalar_code import OPERATIONS, Node, ScalarProgram
from torchferry.scipy._ode.torch_dynamics import Flat

# Beyond this, tracing each call would take as long as it saves.
_MAX_NODES = 5000

# The ATen ops that only move elements, and so can be applied to the numbers of the nodes.
_MOVES = {
    *("_unsafe_view", "alias", "cat", "clone", "diag_embed", "diagonal", "expand", "flip", "index"),
    *("index_select", "permute", "repeat", "roll", "select", "slice", "split", "split_with_sizes"),
    *("squeeze", "stack", "t", "transpose", "unbind", "unfold", "unsqueeze", "view"),
}
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne", "bitwise_and", "bitwise_or", "bitwise_not")
_FILLS = {"zeros_like": 0, "empty_like": 0, "ones_like": 1, "new_zeros": 0, "new_empty": 0}


class _Untraceable(Exception):
    pass


def trace(function: Flat, size: int, parameters: int) -> tuple[ScalarProgram, list[float]] | None:
    """The program of `function` and its constants, or None if it has none."""
    graph = _Graph()
    try:
        inputs = graph.inputs(1 + size + parameters)
        with torch.no_grad():
            t, y, p = (
                _Symbols(graph, part) for part in (inputs[0], *inputs[1:].split([size, parameters]))
            )
            outputs = graph.nodes_of(function(t, y, p))
    except Exception:  # A fault of the function itself shows when it runs on real tensors.
        return None
    return ScalarProgram(
        size, parameters, tuple(graph.nodes), tuple(outputs.tolist())
    ), graph.constants


class _Symbols(torch.Tensor):
    """A tensor whose elements are nodes of a graph."""

    graph: "_Graph"
    nodes: torch.Tensor

    def __new__(cls, graph: "_Graph", nodes: torch.Tensor, is_bool: bool = False) -> "_Symbols":
        dtype = torch.bool if is_bool else torch.float64
        self: _Symbols = compat_tensors.without_values(cls, nodes, dtype)
        self.graph, self.nodes = graph, nodes
        return self

    def __init__(self, *arguments: object) -> None:
        pass

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        listed = [x for a in args for x in (a if isinstance(a, list) else [a])]
        graph = next(x.graph for x in listed if isinstance(x, _Symbols))
        return graph.apply(func, func.overloadpacket.__name__, args, kwargs or {})


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: list[float] = []

    def _add(self, nodes: Sequence[Node], shape: Sequence[int]) -> torch.Tensor:
        first = len(self.nodes)
        self.nodes += nodes
        return torch.from_numpy(np.arange(first, len(self.nodes)).reshape(shape))

    def _check_room(self, count: int) -> None:
        if len(self.nodes) + count > _MAX_NODES:
            raise _Untraceable

    def inputs(self, count: int) -> torch.Tensor:
        self._check_room(count)
        return self._add([("input", ())] * count, [count])

    def nodes_of(self, x: Any) -> torch.Tensor:
        """The nodes of symbols. Those of a real tensor or a number are new constants."""
        if isinstance(x, _Symbols):
            return x.nodes
        # Such a tensor would get no derivative, which the ordinary run reports.
        if isinstance(x, torch.Tensor) and x.requires_grad:
            raise _Untraceable
        shape = getattr(x, "shape", ())
        self._check_room(math.prod(shape))
        self.constants += map(float, x.reshape(-1).tolist() if shape else [x])
        return self._add([("constant", ())] * math.prod(shape), shape)

    def each(self, name: str, *operands: Any) -> _Symbols:
        """An operation of `scalar_code` on each element."""
        together = np.broadcast(*(self.nodes_of(x).numpy() for x in operands))
        self._check_room(together.size)
        nodes = [(name, tuple(map(int, sources))) for sources in together]
        return _Symbols(self, self._add(nodes, together.shape), name in _COMPARISONS)

    def apply(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of an ATen op."""
        first = args[0]
        if name in _MOVES:
            is_list = isinstance(first, list)
            source = [self.nodes_of(x) for x in first] if is_list else first.nodes
            is_bool = all(x.dtype == torch.bool for x in (first if is_list else [first]))
            if any(isinstance(x, _Symbols) for a in args[1:] if isinstance(a, list) for x in a):
                raise _Untraceable
            moved = func(source, *args[1:], **kwargs)
            if isinstance(moved, torch.Tensor):
                return _Symbols(self, moved, is_bool)
            return [_Symbols(self, part, is_bool) for part in moved]
        if name.endswith("_") and first.dtype != torch.bool:
            value = (
                args[1] if name in ("copy_", "fill_") else self.apply(func, name[:-1], args, kwargs)
            )
            first.nodes.copy_(self.nodes_of(value))
            return first
        if name in _FILLS or name == "_to_copy":
            if not (kwargs.get("dtype") or first.dtype).is_floating_point:
                raise _Untraceable
            if name == "_to_copy":
                return _Symbols(self, first.nodes.clone())
            shape = args[1] if len(args) > 1 else first.shape
            return _Symbols(self, self.nodes_of(_FILLS[name]).expand(shape).clone())
        # Arithmetic on bools and integers alone has other rules: torch adds bools as a logical or.
        if name not in _COMPARISONS and not any(map(_is_real, args)):
            raise _Untraceable
        if name in _COMPOSITES:
            return _COMPOSITES[name](self, *args, **kwargs)
        if name in OPERATIONS and not kwargs and len(args) == OPERATIONS[name].operands:
            return self.each(name, *args)
        raise _Untraceable


def _is_real(x: object) -> bool:
    return isinstance(x, float) or (isinstance(x, torch.Tensor) and x.is_floating_point())


def _sum(
    graph: _Graph, x: _Symbols, dim: Sequence[int] | None = None, keepdim: bool = False
) -> Any:
    nodes = x.nodes
    for axis in dim or range(x.ndim):
        parts = [_Symbols(graph, part) for part in nodes.split(1, axis)]
        nodes = functools.reduce(functools.partial(graph.each, "add"), parts).nodes
    return _Symbols(
        graph, nodes.clone() if keepdim else nodes.squeeze(tuple(dim or range(x.ndim))).clone()
    )


def _mean(graph: _Graph, x: _Symbols, *axes: Any) -> Any:
    total = _sum(graph, x, *axes)
    return graph.each("div", total, x.numel() // total.numel())


def _product(graph: _Graph, left: Any, right: Any) -> Any:
    """The product of a matrix or a vector with a matrix or a vector."""
    rows = _Symbols(graph, graph.nodes_of(left)[..., None]) if right.ndim == 2 else left
    return _sum(graph, graph.each("mul", rows, right), [-right.ndim])


def _clamp(graph: _Graph, x: Any, low: Any = None, high: Any = None) -> Any:
    for bound, beyond in ((low, "lt"), (high, "gt")):
        if bound is not None:
            x = graph.each("where", graph.each(beyond, x, bound), bound, x)
    return x


def _scaled(graph: _Graph, x: Any, alpha: float) -> Any:
    return x if alpha == 1 else graph.each("mul", x, alpha)


# Each takes the graph, and then the arguments of the ATen op. Other arguments end the trace.
_COMPOSITES: dict[str, Callable[..., Any]] = {
    "add": lambda g, a, b, alpha=1: g.each("add", a, _scaled(g, b, alpha)),
    "sub": lambda g, a, b, alpha=1: g.each("sub", a, _scaled(g, b, alpha)),
    "rsub": lambda g, a, b: g.each("sub", b, a),
    "reciprocal": lambda g, x: g.each("div", 1, x),
    "pow": lambda g, x, n: (
        g.each("mul", x, x) if type(n) is int and n == 2 else g.each("pow", x, n)
    ),
    "relu": lambda g, x: g.each("where", g.each("le", x, 0), 0, x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "sum": _sum,
    "mean": _mean,
    "dot": _product,
    "mv": _product,
    "mm": _product,
    "addmm": lambda g, bias, a, b: g.each("add", bias, _product(g, a, b)),
}

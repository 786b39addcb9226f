"""Bounds, in SciPy's forms or in the structure of x0, as flat arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.optimize import Bounds

from torchferry._containers import Node, open_node
from torchferry._errors import Attribute, a_type, format_path
from torchferry.scipy._optimize.packing import Vector, widened
from torchferry.scipy._optimize.variables import Variables

_ARRAYS = (torch.Tensor, np.ndarray)
_FORMS = (
    "Give a scipy.optimize.Bounds, one (lower, upper) pair per entry of the flat vector, "
    "the structure of x0 with a pair for each tensor, or one pair for all."
)


def flat_bounds(bounds: Any, variables: Variables) -> Bounds:
    """`bounds` for the flat vector of `variables`."""
    size = variables.packing.size
    box = _Box(variables)
    if not isinstance(bounds, Bounds) and open_node(bounds) is None and np.iterable(bounds):
        bounds = bounds if isinstance(bounds, _ARRAYS) else list(bounds)  # such as a zip
    if isinstance(bounds, Bounds) and bounds.lb.shape in ((1,), (size,)):
        box.narrow(slice(None), (bounds.lb, bounds.ub))
    elif _is_pair_list(bounds, size) or _is_pair_list(bounds, 1):
        box.narrow(slice(None), _columns(bounds))
    else:
        box.read_pairs(bounds, variables.template, "bounds")
    lower, upper = box.sides
    if not np.all(lower <= upper):
        i = int(np.argmin(lower <= upper))
        raise ValueError(
            f"bounds leave no room for {variables.place(i)}: "
            f"the lower is {lower[i]} and the upper {upper[i]}."
        )
    feasible = bounds.keep_feasible.ravel() if isinstance(bounds, Bounds) else False
    return Bounds(lower, upper, feasible)


class _Box:
    """Lower and upper bounds that narrow as a specification is read."""

    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        size = variables.packing.size
        self.sides = np.full(size, -np.inf), np.full(size, np.inf)

    def narrow(self, span: slice, limits: tuple[ArrayLike, ArrayLike]) -> None:
        for side, limit in enumerate(limits):
            self._narrow_side(side, span, limit)

    def _narrow_side(self, side: int, span: slice, limit: ArrayLike) -> None:
        # A tensor that appears twice obeys both of its bounds.
        tighter = np.minimum if side else np.maximum
        self.sides[side][span] = tighter(self.sides[side][span], limit)

    def read_pairs(self, spec: Any, part: object, place: str) -> None:
        """Apply `spec` to `part` of x0."""
        if spec is None:
            return
        node = open_node(part)
        index = self._variables.positions.get(id(part))
        if isinstance(spec, Bounds):
            self._read_sides(spec.lb, spec.ub, part, place)
        elif node is not None and _names_children(spec, node):
            for key, child_spec, child in _match(spec, node, place):
                self.read_pairs(child_spec, child, place + format_path([key]))
        elif index is not None and _is_pair_list(spec, _length(span := self._span(index))):
            self.narrow(span, _columns(spec))
        elif isinstance(spec, (tuple, list, *_ARRAYS)) and not _is_number(spec) and len(spec) == 2:
            if _is_numpy_pair(spec[0]) and _is_numpy_pair(spec[1]) and self._is_two(index):
                raise ValueError(
                    f"{place} is two arrays of length 2, which could be two pairs or the two "
                    "sides. Write it as scipy.optimize.Bounds(lower, upper)."
                )
            self._read_sides(spec[0], spec[1], part, place)
        else:
            raise ValueError(f"{place} is {_describe(spec)}, which does not fit x0. {_FORMS}")

    def _is_two(self, index: int | None) -> bool:
        """Whether SciPy's form for that tensor, or else for all of x0, would be two pairs."""
        return (self._variables.packing.size if index is None else _length(self._span(index))) == 2

    def _read_sides(self, lower: Any, upper: Any, part: object, place: str) -> None:
        for side, limit in enumerate((lower, upper)):
            self._read_side(side, limit, part, f"{place}[{side}]")

    def _read_side(self, side: int, spec: Any, part: object, place: str) -> None:
        if spec is None:
            return
        node = open_node(part)
        index = self._variables.positions.get(id(part))
        if node is not None and open_node(spec) is not None:
            for key, child_spec, child in _match(spec, node, place):
                self._read_side(side, child_spec, child, place + format_path([key]))
        elif node is not None:
            for child in node.children:
                self._read_side(side, spec, child, place)
        elif index is not None:
            limit = _spread(spec, self._variables.packing.tensors[index], place)
            self._narrow_side(side, self._span(index), limit)

    def _span(self, index: int) -> slice:
        return self._variables.packing.spans[index]


def _length(span: slice) -> int:
    return int(span.stop - span.start)


def _is_number(x: object) -> bool:
    return isinstance(x, (int, float, np.number)) or (isinstance(x, _ARRAYS) and x.ndim == 0)


def _is_numpy_pair(x: object) -> bool:
    return isinstance(x, np.ndarray) and x.shape == (2,)


def _is_pair_list(spec: Any, count: int) -> bool:
    """Whether `spec` is SciPy's form: `count` pairs of numbers or None."""
    if isinstance(spec, _ARRAYS):
        return spec.shape == (count, 2)
    if not isinstance(spec, (tuple, list)) or len(spec) != count:
        return False
    return all(
        (isinstance(pair, (tuple, list)) or (count != 2 and _is_numpy_pair(pair)))
        and len(pair) == 2
        and all(limit is None or _is_number(limit) for limit in pair)
        for pair in spec
    )


def _columns(pairs: object) -> tuple[Vector, Vector]:
    rows = widened(pairs)
    lower = np.array([-np.inf if low is None else low for low, _ in rows], np.float64)
    upper = np.array([np.inf if high is None else high for _, high in rows], np.float64)
    return lower, upper


def _names_children(spec: Any, node: Node) -> bool:
    """Whether `spec` has an entry for each child of `node`, as opposed to being one pair."""
    opened = open_node(spec)
    if opened is None:
        return False
    if not isinstance(spec, (tuple, list)) or len(spec) != 2:
        return True
    return len(node.children) == 2 and all(
        entry is None
        or isinstance(entry, (tuple, list, Bounds))
        or (open_node(entry) is not None and open_node(child) is not None)
        for entry, child in zip(spec, node.children, strict=True)
    )


def _match(spec: Any, node: Node, place: str) -> list[tuple[object, object, object]]:
    """Each key of `spec`, its entry, and the child of `node` that it is for."""
    opened = open_node(spec)
    assert opened is not None
    if not isinstance(spec, Mapping) and not any(isinstance(k, Attribute) for k in opened.keys):
        if len(opened.children) != len(node.children):
            raise ValueError(
                f"{place} has {len(opened.children)} entries, but x0 has {len(node.children)} "
                f"there. {_FORMS}"
            )
        return list(zip(opened.keys, opened.children, node.children, strict=True))
    children = {_plain(key): child for key, child in zip(node.keys, node.children, strict=True)}
    for key in opened.keys:
        if _plain(key) not in children:
            raise ValueError(
                f"{place}{format_path([key])} names nothing in x0, which has {list(children)}."
            )
    pairs = zip(opened.keys, opened.children, strict=True)
    return [(key, entry, children[_plain(key)]) for key, entry in pairs]


def _plain(key: object) -> object:
    return key.name if isinstance(key, Attribute) else key


def _spread(limit: object, tensor: torch.Tensor, place: str) -> Vector:
    """One side's `limit` for each entry that `tensor` has in the flat vector."""
    try:
        array = np.asarray(widened(limit))
        if array.dtype.kind in "OSU":
            raise TypeError
        array = np.broadcast_to(array.reshape(()) if array.size == 1 else array, tensor.shape)
        if not tensor.is_complex():
            return array.astype(np.float64, casting="same_kind").ravel()
    except (TypeError, ValueError):
        raise ValueError(
            f"{place} is {_describe(limit)}, but must be None, a number, or an array of numbers "
            f"that broadcasts to {tuple(tensor.shape)}. {_FORMS}"
        ) from None
    imaginary = array.imag if np.iscomplexobj(array) else array
    return np.stack([array.real, imaginary], axis=-1, dtype=np.float64).ravel()


def _describe(x: object) -> str:
    if isinstance(x, _ARRAYS):
        return f"an array of shape {tuple(x.shape)}"
    return a_type(x) + (f" of length {len(x)}" if isinstance(x, (tuple, list)) else "")

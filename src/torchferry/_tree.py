"""Walks over nested structures."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from torch.compiler import is_dynamo_compiling

from torchferry._containers import Node, open_node
from torchferry._errors import Refusal, type_name
from torchferry._native import core as native

MAX_DEPTH = 200
MAX_REPEATS = 50_000

# Never handed to a leaf function. Exact types, since np.float64 is a float and a leaf.
ATOMS = frozenset({str, bytes, type(None), bool, int, float, complex})


def map_leaves_py(fn: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with `fn` applied to each leaf that is not an atom.

    An object that appears twice is visited once and comes back as one object.
    A Refusal from `fn` gains the path of its leaf.
    """
    # Each entry keeps its source alive, so that no later object can take its id.
    done: dict[int, tuple[Any, Any]] = {}

    def visit(x: Any, ancestors: tuple[Any, ...]) -> Any:
        if type(x) in ATOMS:
            return x
        if id(x) not in done:
            node = open_node(x)
            if node is None:
                done[id(x)] = x, fn(x)
            else:
                done[id(x)] = x, node.rebuild(visit_children(visit, node, descend(ancestors, x)))
        return done[id(x)][1]

    return visit(tree, ())


map_leaves = native.map_leaves


def visit_children(visit: Callable[..., Any], node: Node, *args: Any) -> list[Any]:
    """``visit(child, *args)`` for each child. A Refusal gains the key of its child."""
    results = []
    for key, child in zip(node.keys, node.children, strict=True):
        try:
            results.append(visit(child, *args))
        except Refusal as refusal:
            refusal.inside(key)
            raise
    return results


def descend(ancestors: tuple[Any, ...], container: Any) -> tuple[Any, ...]:
    """The ancestors of the children of `container`. Refuses cycles and deep nesting."""
    # Dynamo gets only data that has been copied to a fixed depth, and older ones lack `is`.
    for ancestor in () if is_dynamo_compiling() else ancestors:
        if ancestor is container:
            refuse_nesting(container, True)
    if len(ancestors) >= MAX_DEPTH:
        refuse_nesting(container, False)
    return (*ancestors, container)


def refuse_nesting(container: Any, is_cycle: bool) -> NoReturn:
    """Refuse a container that is its own ancestor, or has too many."""
    if is_cycle:
        name = type_name(container)
        raise Refusal(ValueError, f"is a {name} that contains itself. Break the cycle first.")
    raise Refusal(ValueError, f"is nested deeper than {MAX_DEPTH} levels. Flatten it first.")


class Repeats:
    """Stops a walk of every place in a small structure that has a huge number of them."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}  # keeps each alive, so that no other takes its id
        self._count = 0

    def note(self, container: Any, length: int) -> None:
        """Count the children of `container` if it has been opened before."""
        if id(container) in self._seen:
            self._count += length
            if self._count > MAX_REPEATS:
                raise ValueError(
                    f"A structure repeats its parts in more than {MAX_REPEATS:,} places. "
                    "Pass the data as one tensor or array."
                )
        self._seen[id(container)] = container


class Flat(NamedTuple):
    """The leaves of a structure, their paths, and the way back."""

    leaves: list[Any]
    paths: list[tuple[object, ...]]
    unflatten: Callable[[Iterable[Any]], Any]


def flatten(tree: Any) -> Flat:
    """Every leaf of `tree` in order, atoms and repeats included."""
    leaves: list[Any] = []
    paths: list[tuple[object, ...]] = []
    repeats = Repeats()

    def visit(x: Any, path: tuple[object, ...], ancestors: tuple[Any, ...]) -> _Builder:
        node = None if type(x) in ATOMS else open_node(x)
        if node is None:
            leaves.append(x)
            paths.append(path)
            return next
        try:
            ancestors = descend(ancestors, x)
        except Refusal as refusal:
            refusal.inside(*path)
            raise
        repeats.note(x, len(node.keys))
        pairs = zip(node.keys, node.children, strict=True)
        return _builder(node.rebuild, [visit(v, (*path, k), ancestors) for k, v in pairs])

    build = visit(tree, (), ())
    return Flat(leaves, paths, lambda new: build(iter(new)))


_Builder = Callable[[Iterator[Any]], Any]


def _builder(rebuild: Callable[[list[Any]], Any], parts: Sequence[_Builder]) -> _Builder:
    return lambda leaves: rebuild([part(leaves) for part in parts])

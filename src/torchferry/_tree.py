"""Walks over nested structures."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

from torchferry._containers import Node, open_node
from torchferry._errors import Refusal, a_type, each
from torchferry._native import core as native

_State = TypeVar("_State")

MAX_DEPTH = 200
MAX_REPEATS = 50_000

# Never handed to a leaf function. Exact types, since np.float64 is a float and a leaf.
ATOMS = frozenset({str, bytes, type(None), bool, int, float, complex})


# ``map_leaves(fn, tree)`` is `tree` with `fn` applied to each leaf that is not an atom. An object
# that appears twice is visited once and comes back as one object. A Refusal gains its path.
map_leaves = native.map_leaves


def map_fields(
    fn: Callable[[Any, _State], object],
    tree: object,
    state: _State,
    enter: Callable[[_State, Sequence[object]], list[_State]],
    rebuild: Callable[[Node, list[object], _State], object],
) -> Any:
    """As `map_leaves`, where `fn` also gets a state that `enter` derives for each key."""
    # Each entry keeps its source and its state alive, so that no later object can take their ids.
    done: dict[tuple[int, int], tuple[object, _State, object]] = {}

    def visit(x: object, state: _State, ancestors: tuple[object, ...]) -> object:
        if type(x) in ATOMS:
            return x
        place = id(x), id(state)
        if place not in done:
            node = open_node(x)
            if node is None:
                result = fn(x, state)
            else:
                inner = descend(ancestors, x)
                children = each(
                    lambda child, own: visit(child, own, inner),
                    node.keys,
                    node.children,
                    enter(state, node.keys),
                )
                result = rebuild(node, children, state)
            done[place] = x, state, result
        return done[place][2]

    return visit(tree, state, ())


def descend(ancestors: tuple[object, ...], container: object) -> tuple[object, ...]:
    """The ancestors of the children of `container`. Refuses cycles and deep nesting."""
    for ancestor in ancestors:
        if ancestor is container:
            refuse_nesting(container, True)
    if len(ancestors) >= MAX_DEPTH:
        refuse_nesting(container, False)
    return (*ancestors, container)


def refuse_nesting(container: object, is_cycle: bool) -> NoReturn:
    """Refuse a container that is its own ancestor, or has too many."""
    if is_cycle:
        raise Refusal(
            ValueError, f"is {a_type(container)} that contains itself. Break the cycle first."
        )
    raise Refusal(ValueError, f"is nested deeper than {MAX_DEPTH} levels. Flatten it first.")


class Repeats:
    """Stops a walk of every place in a small structure that has a huge number of them."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}  # keeps each alive, so that no other takes its id
        self._count = 0

    def note(self, container: object, length: int) -> None:
        """Count the children of `container` if it has been opened before."""
        if id(container) in self._seen:
            self._count += length
            if self._count > MAX_REPEATS:
                raise ValueError(
                    f"A structure repeats its parts in more than {MAX_REPEATS:,} places. "
                    "Pass the data as one tensor or array."
                )
        self._seen[id(container)] = container


class Leaves(NamedTuple):
    """The leaves of a structure, their paths, and the way back."""

    leaves: list[Any]
    paths: list[tuple[object, ...]]
    unflatten: Callable[[Iterable[Any]], Any]


def flatten(tree: Any) -> Leaves:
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
    return Leaves(leaves, paths, lambda new: build(iter(new)))


_Builder = Callable[[Iterator[Any]], Any]


def _builder(rebuild: Callable[[list[Any]], Any], parts: Sequence[_Builder]) -> _Builder:
    return lambda leaves: rebuild([part(leaves) for part in parts])

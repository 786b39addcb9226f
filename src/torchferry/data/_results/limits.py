"""Refuses a batch whose walk would not end."""

from torchferry import _tensordicts, _tree
from torchferry._containers import kind_of, open_node
from torchferry._errors import Refusal, each

# A column may repeat one record in every row, and that may hold this many containers.
_CONTAINERS_PER_ITEM = 100


def check_structure(batch: object) -> None:
    """Refuse a batch that holds itself, is nested too deep, or repeats its parts without bound.

    This takes time in proportion to the distinct objects.
    """
    # Each entry keeps its container alive, so that no later object can take its id.
    done: dict[int, tuple[object, int]] = {}
    items = 0

    def places(x: object, ancestors: tuple[object, ...]) -> int:
        """The number of containers in `x`, each counted once for every place that it is in."""
        nonlocal items
        if id(x) not in done:
            node = None if _tensordicts.has_rows(x) else open_node(x)
            if node is None:
                return 0
            inner, found = _tree.descend(ancestors, x), 1
            items += len(node.keys)
            if any(kind_of(cls) for cls in set(map(type, node.children))):
                found += sum(each(places, node.keys, node.children, [inner] * len(node.keys)))
            done[id(x)] = x, found
        return done[id(x)][1]

    if places(batch, ()) > _tree.MAX_REPEATS + _CONTAINERS_PER_ITEM * items:
        raise Refusal(
            ValueError,
            f"repeats its parts in more than {_tree.MAX_REPEATS:,} places. "
            "Pass the data as tensors or arrays.",
        )

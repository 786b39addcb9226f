"""Aligns the arguments of a call by their labels, and refuses those that cannot be aligned.

The function gets bare numbers, so it cannot do that itself.
"""

import operator
from collections.abc import Hashable, Sequence

import numpy as np
import torch

from torchferry import _readers, _tree
from torchferry._api import to_torch
from torchferry._errors import Refusal
from torchferry._op.calls import structure
from torchferry._op.calls.signature import Signature
from torchferry._readers import labels
from torchferry._readers.alignment import Alignment
from torchferry._readers.source import Dense
from torchferry._rules.options import Options

_UNLABELLED = frozenset({torch.Tensor, torch.nn.Parameter, np.ndarray, bool, int, float, complex})


def aligned(name: str, signature: Signature, args: Sequence[object]) -> Sequence[object]:
    """The operands of a signature, with a description in place of each labelled one."""
    if _UNLABELLED.issuperset(map(type, args)):
        return args
    alignment, options, results = Alignment(), Options(name), []
    dims: dict[Hashable, Hashable] = {}
    for position, (arg, core) in enumerate(zip(args, signature.inputs, strict=True)):
        try:
            is_plain = type(arg) in _UNLABELLED or isinstance(arg, (list, tuple, np.generic))
            source = None if is_plain else _readers.read(arg, options)
            if isinstance(source, Dense):
                # Leading axes broadcast from the right, and core axes correspond by name.
                axes = (*range(len(core) - len(source.shape), 0), *core)
                source = alignment.aligned(source, axes)
                _check_dims(source.labels.dims if source.labels else None, axes, dims)
            else:
                alignment.check_unit(labels.unit_of(_first_element(arg)))
        except Refusal as refusal:
            raise refusal.error(name, f"argument {position}") from None
        results.append(source or arg)
    return results


def _first_element(x: object) -> object:
    for _ in range(_tree.MAX_DEPTH):
        if not (isinstance(x, (list, tuple)) and x):
            break
        x = x[0]
    return x


def _check_dims(
    names: Sequence[Hashable] | None, axes: Sequence[Hashable], known: dict[Hashable, Hashable]
) -> None:
    """Refuse to broadcast a named dimension against one with another name."""
    for dim, axis in zip(names or (), axes, strict=False):
        if isinstance(axis, int) and known.setdefault(axis, dim) != dim:
            raise Refusal(
                ValueError,
                f"has the dimension {dim!r} where an argument before it has {known[axis]!r}. "
                "Transpose or broadcast them first, or pass plain arrays.",
            )


def aligned_leaves(name: str, args: Sequence[object], broadcasts: bool) -> Sequence[object]:
    """The arguments of an op with no signature, with a tensor in place of each foreign array.

    If they do not broadcast, axes correspond where they have one name or, with none, one length.
    """
    flat, alignment, options = _tree.flatten(args), Alignment(), Options(name)
    leaves = list(flat.leaves)
    dims: dict[Hashable, Hashable] = {}
    orders: dict[frozenset[Hashable], tuple[Hashable, ...]] = {}
    for index, ((position, *path), leaf) in enumerate(zip(flat.paths, flat.leaves, strict=True)):
        try:
            if isinstance(leaf, (np.ndarray, torch.Tensor)):
                alignment.check_unit(labels.unit_of(leaf))
            elif (source := _read_numbers(leaf, options)) is not None:
                names = source.labels.dims if source.labels else None
                axes: tuple[Hashable, ...] = tuple(range(-len(source.shape), 0))
                if not broadcasts:
                    axes = orders.setdefault(frozenset(names), names) if names else source.shape
                moved = alignment.aligned(source, axes)
                if broadcasts:
                    _check_dims(moved.labels.dims if moved.labels else None, axes, dims)
                leaves[index] = to_torch(moved)
        except Refusal as refusal:
            raise refusal.inside(*path).error(name, f"argument {position}") from None
    return args if all(map(operator.is_, leaves, flat.leaves)) else flat.unflatten(leaves)


def _read_numbers(x: object, options: Options) -> Dense | None:
    if isinstance(x, np.generic) or not structure.is_foreign_array(type(x)):
        return None
    source = _readers.read(x, options)
    return source if isinstance(source, Dense) and _readers.numbers(source, options) else None

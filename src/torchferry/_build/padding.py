"""Which fields of a batch are padded, and with what."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchferry._build.numbers import NUMBERS, SYMBOLS, number_types
from torchferry._build.options import checked_pad
from torchferry._errors import Attribute
from torchferry._tree import MAX_DEPTH

_SCALARS = (*NUMBERS, *SYMBOLS, np.number, np.bool_)
_ARRAYS = (np.ndarray, torch.Tensor)


class Padding:
    """The `pad` argument of collate."""

    def __init__(self, pad: Any) -> None:
        self.everywhere = None
        self._by_name: dict[Any, Any] = {}
        self._found: list[Any] = []
        if pad is not None and isinstance(pad, Mapping):
            self._by_name = {name: checked_pad(pad[name], "collate") for name in pad}
        elif pad is not None:
            self.everywhere = checked_pad(pad, "collate")

    def of_field(self, key: Any, inherited: Any) -> Any:
        """The pad value under `key`: its own, or that of the field around it."""
        if len(self._by_name) == 0:
            return inherited
        name = key.name if isinstance(key, Attribute) else key
        if name not in self._by_name:
            return inherited
        self._found.append(name)
        return self._by_name[name]

    def check_all_found(self) -> None:
        """Refuse a name that no field has, since its field would go unpadded in silence."""
        for name in self._by_name:
            if name not in self._found:
                raise ValueError(
                    f"collate: pad names the field {name!r}, which the samples do not have. "
                    "Correct the name, or leave it out."
                )


def is_data(column: Sequence[Any], is_sample: bool) -> bool:
    """Whether a padded column holds sequences that become one tensor, and not records."""
    if not _is_sequence(column[0]):
        return False
    for value in column:
        if not _is_sequence(value):
            continue
        # A tuple, or a whole sample, that holds arrays is a record, such as (image, mask).
        rank = _rank(value, not (is_sample or isinstance(value, tuple)), 0)
        if rank is not None:
            # A tuple of lists is one too, such as (source tokens, target tokens).
            return rank == 1 or (rank > 1 and not isinstance(value, tuple))
    return True


def _is_sequence(x: Any) -> bool:
    return isinstance(x, (list, tuple, range)) and not hasattr(x, "_fields")


def _is_scalar(x: Any, arrays_allowed: bool) -> bool:
    if isinstance(x, _ARRAYS):
        return arrays_allowed and x.ndim == 0
    return isinstance(x, _SCALARS)


def _rank(x: Any, arrays_allowed: bool, depth: int) -> int | None:
    """The number of dimensions of numeric data; -1 for anything else; None if it is empty."""
    if not _is_sequence(x):
        return x.ndim if arrays_allowed and isinstance(x, _ARRAYS) else -1
    if len(x) == 0:
        return None
    # Data that is too deep is refused, with its place, when it is built.
    if isinstance(x, range) or number_types(x) or depth > MAX_DEPTH:
        return 1
    if _is_scalar(x[0], arrays_allowed):
        return 1 if all(_is_scalar(item, arrays_allowed) for item in x) else -1
    # Only the first item is followed down.
    if not all(_is_sequence(item) or isinstance(item, _ARRAYS) for item in x):
        return -1
    rank = _rank(x[0], arrays_allowed, depth + 1)
    return 2 if rank is None else -1 if rank == -1 else rank + 1

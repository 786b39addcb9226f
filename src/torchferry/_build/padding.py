"""Which fields of a batch are padded, and with what."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchferry._build.leaves import NUMBERS
from torchferry._build.options import checked_pad
from torchferry._errors import Attribute
from torchferry._tree import MAX_DEPTH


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
        if not self._by_name:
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
    if not isinstance(column[0], (list, tuple, range)) or hasattr(column[0], "_fields"):
        return False
    for value in column:
        if not isinstance(value, (list, tuple, range)):
            continue
        # A tuple, or a whole sample, that holds arrays or lists is a record: (image, tokens).
        is_record_type = is_sample or isinstance(value, tuple)
        rank = _rank(value, not is_record_type, 0)
        if rank is not None:
            return rank == 1 or (rank > 1 and not isinstance(value, tuple))
    return True


def _rank(x: Any, arrays_allowed: bool, depth: int) -> int | None:
    """The number of dimensions of numeric data; -1 for anything else; None if it is empty."""
    if isinstance(x, (*NUMBERS, torch.SymInt, torch.SymFloat, np.number, np.bool_)):
        return 0
    if isinstance(x, (np.ndarray, torch.Tensor)):
        return x.ndim if arrays_allowed else -1
    if not isinstance(x, (list, tuple, range)) or hasattr(x, "_fields") or depth > MAX_DEPTH:
        return -1
    if not x:
        return None
    # The first item is followed down. Of the others, only the sort is compared.
    rank = _rank(x[0], arrays_allowed, depth + 1)
    if rank == 0:
        alike = isinstance(x, range) or all(_rank_is_zero(item, arrays_allowed) for item in x)
    else:
        alike = all(isinstance(item, (list, tuple, range, np.ndarray, torch.Tensor)) for item in x)
    if rank == -1 or not alike:
        return -1
    return 2 if rank is None else rank + 1


def _rank_is_zero(x: Any, arrays_allowed: bool) -> bool:
    return type(x) in NUMBERS or _rank(x, arrays_allowed, MAX_DEPTH + 1) == 0

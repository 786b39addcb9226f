"""Listed categories: the code of a value is its place in a list."""

import copy
import functools
import itertools
import numbers
from collections.abc import Collection, Hashable
from typing import Any

import numpy as np

from torchferry._errors import Refusal, a_type
from torchferry._rules import dtypes

UNLISTED = -1
# From this size on, an array of numbers is faster to look up by its distinct values.
_MANY = 512


class Vocabulary:
    """The listed values of a field. They match as in a dict, so 1 matches 1.0 and not "1"."""

    def __init__(self, places: dict[Hashable, int]) -> None:
        self.places = places
        self._kinds = set(map(_kind, set(map(type, places))))

    def first_foreign(self, values: Collection[Any]) -> int | None:
        """The index of the first value of a type that no listed one can equal, if there is any.

        Missing values have no type, and an empty list suits all.
        """
        types = {cls for cls in set(map(type, values)) if _kind(cls) not in self._kinds}
        if not (types and self._kinds):
            return None
        found = (i for i, v in enumerate(values) if type(v) in types and not _is_missing(v))
        return next(found, None)

    def foreign(self, value: object) -> Refusal:
        """The refusal of such a value. A fill value would hide that the whole list is wrong."""
        value = value.item() if isinstance(value, (np.number, np.character)) else value
        kinds = " and ".join(sorted(self._kinds))
        return Refusal(
            ValueError,
            f"is {value!r:.80}, but categories= lists only {kinds}, such as "
            f"{next(iter(self.places))!r:.80}. List values of the field's own type.",
        )

    def codes(self, values: Collection[Any] | np.ndarray) -> np.ndarray:
        """The int64 code of each value. It is UNLISTED for any other, None and NaN included.

        An array may have any shape. Anything else holds single values.
        """
        if not isinstance(values, np.ndarray):
            found = map(self.places.get, values, itertools.repeat(UNLISTED))
            return np.fromiter(found, np.int64, len(values))
        if values.dtype.kind in "mM":  # of which tolist may make integers
            return np.full(values.shape, UNLISTED, np.int64)
        flat = values.reshape(-1)
        if flat.size >= _MANY and flat.dtype.kind in "biuf":
            distinct, inverse = np.unique(flat, return_inverse=True)
            return self.codes(distinct.tolist())[inverse].reshape(values.shape)
        return self.codes(flat.tolist()).reshape(values.shape)


def _kind(cls: type) -> str:
    if issubclass(cls, (str, bytes)):
        return "text" if issubclass(cls, str) else "bytes"
    is_number = issubclass(cls, (numbers.Number, np.bool_)) or (
        issubclass(cls, np.generic) and bool(dtypes.number_kind(np.dtype(cls)))
    )
    return "numbers" if is_number and cls is not np.timedelta64 else "objects"


def _is_missing(value: Any) -> bool:
    # The NA of pandas gives itself for any comparison.
    return (
        value is None
        or not isinstance(differs := value != value, (bool, np.bool_))
        or bool(differs)
    )


def parse(function: str, listed: Any) -> Vocabulary:
    """The list that ``categories=`` of `function` gives for a field."""
    is_array = type(listed) is np.ndarray and listed.ndim == 1 and listed.dtype.kind in "biufSU"
    for method in () if is_array else ("to_pylist", "tolist", "to_list"):
        if hasattr(listed, method):
            listed = getattr(listed, method)()
    if not (is_array or isinstance(listed, (list, tuple, range))):
        raise ValueError(
            f'{function}: categories must be "values", "codes" or a list of values, '
            f"not {listed!r:.60}."
        )
    try:
        return _vocabulary(_Listed(listed))
    except (TypeError, ValueError) as error:
        raise type(error)(f"{function}: categories has a bad entry: {error}.") from None


class _Listed:
    """A list as a key. Its values are compared, which is many times faster than hashing them."""

    def __init__(self, values: Any) -> None:
        self.values = values

    def __hash__(self) -> int:
        return hash((len(self.values), *self.values[:2], *self.values[-2:]))

    def __eq__(self, other: Any) -> bool:
        a, b = self.values, other.values
        if a is b or type(a) is not type(b):
            return a is b
        return bool(
            a.dtype == b.dtype and np.array_equal(a, b) if type(a) is np.ndarray else a == b
        )


# collate parses its options for each batch, and a list may have a million values.
@functools.lru_cache(maxsize=128)
def _vocabulary(listed: _Listed) -> Vocabulary:
    # The cache keeps this key, and the caller may change the list.
    values = listed.values = copy.copy(listed.values)
    places: dict[Hashable, int] = {}
    for place, given in enumerate(values):
        is_numpy = isinstance(given, (np.number, np.bool_))
        value = dtypes.canonical(given).item() if is_numpy else given
        if value is None or (isinstance(value, float) and value != value):
            raise ValueError(f"{value} is a missing value, whose code fill_value= gives")
        if not isinstance(value, (str, bytes, int, float)):
            raise TypeError(f"{a_type(value)} is neither text nor a number")
        if places.setdefault(value, place) != place:
            raise ValueError(f"{value!r} is listed twice")
    return Vocabulary(places)


def unlisted(value: object) -> Refusal:
    """The refusal of a value that has no code, where there is no fill value."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or (isinstance(value, float) and value != value):
        problem = f"is {value}, and a tensor cannot hold a missing value. Pass"
    else:
        problem = f"is {value!r:.80}, which categories= does not list. List it, or pass"
    return Refusal(ValueError, f"{problem} fill_value= with a code for such values.")

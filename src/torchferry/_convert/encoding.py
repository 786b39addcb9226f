"""Numbers for values that are none: the codes of listed categories, and the ticks of times."""

import dataclasses
import datetime
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import torch

from torchferry import _readers, _tree
from torchferry._convert import to_numpy, write
from torchferry._errors import Refusal, a_type, each
from torchferry._readers import rows
from torchferry._readers.source import MISSING, Block, Dense, Ragged, Table, fresh, in_blocks
from torchferry._rules import categories
from torchferry._rules.options import Options

_INT64 = np.dtype(np.int64)
_ROWS = (list, tuple, range, np.ndarray, torch.Tensor)
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def has_vocabulary(options: Options) -> bool:
    """Whether ``categories=`` lists values for this place, or may for one under it."""
    return options.vocabulary is not None or "categories" in (options.by_name or ())


def encoded(x: Any, options: Options) -> Any:
    """`x` with the codes of its listed categories, filled and in the dtype of `options`.

    Lists stay lists, unless they hold single values. An array-like becomes a description.
    """
    return _Encoder().visit(x, options, ())


class _Encoder:
    def __init__(self) -> None:
        # Each entry keeps its source and its options alive, so that none can take their ids.
        self._done: dict[tuple[int, int], tuple[object, Options, object]] = {}

    def visit(self, x: Any, options: Options, ancestors: tuple[object, ...]) -> Any:
        key = id(x), id(options)
        if key not in self._done:
            self._done[key] = x, options, self._encode(x, options, ancestors)
        return self._done[key][2]

    def _encode(self, x: Any, options: Options, ancestors: tuple[object, ...]) -> Any:
        if isinstance(x, (list, tuple, range)):
            return self._items(x, options, _tree.descend(ancestors, x))
        if isinstance(x, torch.Tensor) and options.vocabulary is not None:
            values = self.visit(to_numpy.leaf(Options(options.function), x), options, ancestors)
            is_moved = isinstance(values, Dense) and not x.is_cpu
            return torch.from_numpy(values.array).to(x.device) if is_moved else values
        source = None if x is None else _readers.read(x, options)
        if isinstance(source, Table):
            by_name = map(options.field, source.columns)
            names, columns = source.columns, source.columns.values()
            made = each(lambda c, own: self.visit(c, own, ancestors), names, columns, by_name)
            return Table(dict(zip(names, made, strict=True)))
        if options.vocabulary is None or x is None:
            return source or x
        if isinstance(source, Ragged):
            return self._ragged(source, options, ancestors)
        if isinstance(source, Dense):
            return self._dense(source, options, ancestors)
        if source is not None or isinstance(x, Mapping):
            raise Refusal(TypeError, f"is {a_type(x)}, whose values categories= cannot look up.")
        return _codes(np.fromiter([x], object, 1).reshape(()), None, options)

    def _items(self, items: Sequence[Any], options: Options, ancestors: tuple[object, ...]) -> Any:
        if options.vocabulary is not None and not _has_rows(items):
            return _codes(np.fromiter(items, object, len(items)), None, options)
        return each(lambda item: self.visit(item, options, ancestors), count(), items)

    def _dense(self, source: Dense, options: Options, ancestors: tuple[object, ...]) -> Dense:
        values, missing = rows.whole(source)
        if _readers.ndarrays.is_masked(values):
            values, missing = np.asarray(values), np.ma.getmaskarray(values)
        if values.dtype.kind == "O" and _has_rows(values.reshape(-1)):
            inner = _tree.descend(ancestors, values)
            items = [
                _as_objects(item) for item in self._items(values.ravel().tolist(), options, inner)
            ]
            made = np.fromiter(items, object, values.size).reshape(values.shape)
        else:
            made = _codes(values, missing, options)
        # Its labels stay, since they align it with other samples.
        labels = source.labels and source.labels._replace(unit=None)
        return dataclasses.replace(fresh(made, "has listed categories"), labels=labels)

    def _ragged(self, source: Ragged, options: Options, ancestors: tuple[object, ...]) -> Ragged:
        def read_rows() -> list[Any]:
            return each(lambda row: self.visit(row, options, ancestors), count(), source.rows)

        try:
            flat = source.flat and self._dense(source.flat, options, ancestors)
        except Refusal:
            read_rows()  # which finds the place within its row
            raise
        return Ragged(options.array_dtype(_INT64), read_rows, flat, source.lengths)


def _has_rows(items: Any) -> bool:
    return any(
        issubclass(cls, _ROWS) or (hasattr(cls, "__len__") and not issubclass(cls, (str, bytes)))
        for cls in set(map(type, items))
    )


def _as_objects(made: Any) -> Any:
    """An encoded item of an object array, in a form that such an array may hold."""
    if isinstance(made, list):
        return [_as_objects(item) for item in made]
    return made.array if isinstance(made, Dense) else made


def _codes(values: np.ndarray, missing: np.ndarray | None, options: Options) -> np.ndarray:
    assert options.vocabulary is not None
    codes = options.vocabulary.codes(values)
    is_unlisted = codes == categories.UNLISTED
    if missing is not None:
        is_unlisted = is_unlisted | missing
    dtype = options.array_dtype(_INT64)
    if not is_unlisted.any():
        return codes if dtype == _INT64 else write.copy_array(codes, dtype)
    present = np.flatnonzero(is_unlisted if missing is None else is_unlisted & ~missing)
    if values.dtype.kind != "O":  # one value that is not NaN shows the type of all
        present = present[values.flat[present] == values.flat[present]][:1]
    if (foreign := options.vocabulary.first_foreign(values.flat[present])) is not None:
        place = tuple(map(int, np.unravel_index(present[foreign], codes.shape)))
        raise options.vocabulary.foreign(values[place]).inside(*place)
    if options.fill_value is None:
        place = tuple(map(int, np.unravel_index(is_unlisted.argmax(), codes.shape)))
        is_missing = missing is not None and missing[place]
        raise categories.unlisted(None if is_missing else values[place]).inside(*place)
    made = write.copy_array(np.where(is_unlisted, 0, codes), dtype)
    made[is_unlisted] = write.scalar("fill_value", options.fill_value, dtype)
    return made


def is_time(x: object) -> bool:
    """Whether `x` is one date, moment or duration."""
    return isinstance(x, (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64))


def times(values: Sequence[Any], options: Options) -> np.ndarray:
    """An array of dates, moments or durations, and of None, in the finest unit of any of them.

    NumPy has no time zones, so moments that have one stay objects, unless they are to be ticks.
    """
    present = [value for value in values if value is not None and value == value]
    is_zoned = [getattr(value, "tzinfo", None) is not None for value in present]
    if any(is_zoned) and "dtypes" not in options.named:
        return np.fromiter(values, object, len(values))
    scalars = each(lambda value: _as_scalar(value, options), count(), values)
    dtypes = {scalar.dtype for scalar in scalars if scalar is not None}
    # The meaning of a tick would depend on the batch.
    has_units = "dtypes" in options.named and len(dtypes) > 1
    if len({dtype.kind for dtype in dtypes}) > 1 or len(set(is_zoned)) > 1 or has_units:
        found = ", ".join(sorted(map(str, dtypes)))
        zones = " with and without a zone" * (len(set(is_zoned)) > 1)
        raise Refusal(TypeError, f"mixes times of {found}{zones}. Give them one type first.")
    typed = (value.dtype for value in values if isinstance(value, np.generic))
    made = np.array(scalars, np.result_type(*(dtypes or set(typed) or ["M8"])))
    for index, scalar in enumerate(scalars) if len(dtypes) > 1 else ():
        if scalar is not None and made[index].astype(scalar.dtype) != scalar:
            problem = f"is {scalar}, which {made.dtype} cannot hold. Give the times one unit first."
            raise Refusal(OverflowError, problem).inside(index)
    return made


def _as_scalar(value: Any, options: Options) -> Any:
    if value is None or (is_time(value) and value != value):
        return None
    if not is_time(value):
        raise Refusal(TypeError, f"is {a_type(value)}, among times.{options.keep_advice()}")
    if hasattr(value, "to_numpy"):  # pandas' own have nanoseconds, and give a zoned one in UTC
        return value.to_numpy()
    if getattr(value, "tzinfo", None) is not None:
        return np.datetime64(0, "us") + np.timedelta64(value - _EPOCH)
    if isinstance(value, datetime.timedelta) and abs(value // value.resolution) >= 2**63:
        problem = f"is {value}, which timedelta64[us] cannot hold.{options.keep_advice()}"
        raise Refusal(OverflowError, problem)
    is_duration = isinstance(value, (datetime.timedelta, np.timedelta64))
    return np.timedelta64(value) if is_duration else np.datetime64(value)


def ticks(source: Dense, options: Options) -> Dense:
    """Times that ``dtypes=`` names, as counts of their unit since 1970 in UTC. Else `source`."""
    values = source.array
    if values is None or "dtypes" not in options.named:
        return source
    missing = np.ma.getmaskarray(values) if _readers.ndarrays.is_masked(values) else False
    if values.dtype.kind == "O" and is_time(next((v for v in values.flat if v is not None), None)):
        values = times(values.reshape(-1).tolist(), options).reshape(values.shape)
    if values.dtype.kind not in "mM":
        return source
    values = np.asarray(values)
    block = Block(values.astype(np.int64), np.asarray(np.isnat(values) | missing))
    reason = MISSING if np.any(block.missing) else "holds times"
    return in_blocks(values.shape, _INT64, reason, lambda: iter([block]))

"""What every column offers, and the kinds whose rows are taken in Python.

`rows` is always an int64 vector of row numbers that are in range.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from torchferry._build import batches, nested
from torchferry._build.eager import EAGER
from torchferry._build.selection import TextRow
from torchferry._compat import modes
from torchferry._convert import encoding, to_torch
from torchferry._errors import Refusal, a_type, each
from torchferry._memory.sources import check_source, keep_mapped
from torchferry._readers import rows as row_reader
from torchferry._readers import tensor_memory
from torchferry._readers.source import BLOCK, fresh, spans
from torchferry._rules import dtypes
from torchferry._rules.options import Options

Path: TypeAlias = tuple[Hashable, ...]


class Encoded(NamedTuple):
    """A NumberColumn of int64 codes, and the value of each code."""

    codes: Any
    categories: list[Any]


class Column:
    """The values of one field, for each of `length` rows."""

    length: int
    # Columns of one form can run one plan.
    form: Hashable = None
    # Whether the values are a table's, which only a write to an array under that table can change.
    is_lent = False

    def values(self, rows: np.ndarray) -> list[Any]:
        """The value of each of these rows. Arrays and tensors are copies."""
        raise NotImplementedError

    def batch(self, rows: np.ndarray, options: Options) -> object:
        """What collate makes of `values`. The plan calls this where the C core does not serve."""
        values = self.values(rows)
        are_missing = all(v is None for v in values)
        if are_missing and leaves_text(options) and (example := self.example()) is not None:
            made: Any = batches.field([example, *values], options, EAGER)
            return made[1:]
        return batches.field(values, options, EAGER)

    def example(self) -> object:
        """One value, if it is text or a time. It gives its type to a batch of missing ones."""
        return None

    def stored(self, options: Options) -> "Column":
        """The column that `options` ask for, such as the codes of a categorical one."""
        return self

    def for_core(self, options: Options) -> "Column":
        """As `stored`, for the C core, which gathers from it if it has chunks."""
        return self.stored(options)

    def encoded(self) -> Encoded | None:
        """The column as codes, if it is constant or lent, and has a quick way to them."""
        return None

    def lengths(self, axis: int = 0) -> np.ndarray:
        """The size of each row along `axis`, or -1 for a missing row."""
        sizes = (_size(value, axis) for value in self.all_values())
        return np.fromiter(sizes, np.int64, self.length)

    def all_values(self) -> Iterator[Any]:
        """The value of each row, of which only a few exist at a time."""
        for span in spans(self.length, BLOCK // 100):
            yield from self.values(np.arange(span.start, span.stop, dtype=np.int64))

    def views(self) -> Sequence[np.ndarray]:
        """Arrays that show whether the column's files are still whole."""
        return ()


class Fields(dict[Hashable, "Column | Fields"]):
    """Named columns. `absent` marks the rows in which the whole record is missing."""

    absent: np.ndarray | None = None


def values_of(column: Column | Fields, rows: np.ndarray) -> list[Any]:
    """The value of each of these rows, which for several columns is a dict."""
    if isinstance(column, Column):
        return column.values(rows)
    records: list[Any] = [{} for _ in range(len(rows))]
    found = each(values_of, column, column.values(), repeat(rows))
    for name, field in zip(column, found, strict=True):
        for record, value in zip(records, field, strict=True):
            record[name] = value
    for index in () if column.absent is None else np.flatnonzero(column.absent[rows]):
        records[index] = None
    return records


def leaves(fields: Fields, path: Path = ()) -> Iterator[tuple[Path, Column]]:
    """Each column at any depth, with its path."""
    for name, column in fields.items():
        if isinstance(column, Column):
            yield (*path, name), column
        else:
            yield from leaves(column, (*path, name))


def map_columns(change: Callable[[Column], Column], column: Column | Fields) -> Any:
    """`column` with `change` applied to each column at any depth."""
    if isinstance(column, Column):
        return change(column)
    changed = Fields({name: map_columns(change, child) for name, child in column.items()})
    changed.absent = column.absent
    return changed


def _size(value: Any, axis: int) -> int:
    if value is None:
        return -1
    if axis == 0 and isinstance(value, (list, tuple, str, bytes)):
        return len(value)
    if not hasattr(value, "shape") and not hasattr(value, "__array_interface__"):
        raise Refusal(TypeError, f"has {a_type(value)} in a row, which has no axis {axis}.")
    return size_along(np.shape(value), axis)


def size_along(row_shape: Sequence[int], axis: int) -> int:
    """The size of a row of this shape along `axis`."""
    if not -len(row_shape) <= axis < len(row_shape):
        raise Refusal(
            ValueError,
            f"has rows of shape {tuple(row_shape)}, which have no axis {axis}. "
            "Name a column of lists or arrays.",
        )
    return int(row_shape[axis])


def marked_as_text(value: Any) -> Any:
    """`value`, or if it is a list of strings, a copy that collate leaves as one row."""
    is_text = type(value) is list and any(isinstance(item, (str, bytes)) for item in value)
    if is_text and all(item is None or isinstance(item, (str, bytes)) for item in value):
        return TextRow(value)
    return value


def leaves_text(options: Options) -> bool:
    """Whether text and times stay as they are, with no codes, no cast and no joining."""
    return options.vocabulary is None and not {"dtypes", "flat"} & set(options.named)


def _is_plain(options: Options) -> bool:
    """Whether rows of one shape need no more than a fill and a cast."""
    return options.flat is None and options.vocabulary is None and options.arrangement is None


class ArrayColumn(Column):
    """An array that the C core does not read, such as one of dates or in Fortran order."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.length = keep_mapped(array), len(array)

    def values(self, rows: np.ndarray) -> list[Any]:
        check_source(self.array)
        return row_reader.values(self._taken(rows))

    def batch(self, rows: np.ndarray, options: Options) -> object:
        array = self.array
        check_source(array)
        if array.dtype.kind in "mM" and type(array) is np.ndarray and _is_plain(options):
            return to_torch.leaf(options, array[rows])
        if dtypes.number_kind(array.dtype) and _is_plain(options):
            with contextlib.suppress(Refusal):  # the rows give the same words as other samples
                return nested.build(self._taken(rows), options, EAGER)
        return super().batch(rows, options)

    def _taken(self, rows: np.ndarray) -> Any:
        taken = self.array[rows]
        return taken if np.ma.isMaskedArray(taken) else fresh(taken, "was taken from a column")

    def lengths(self, axis: int = 0) -> np.ndarray:
        if self.array.ndim == 1 and self.array.dtype.kind in "SU":
            return super().lengths(axis)
        return np.full(self.length, size_along(self.array.shape[1:], axis), np.int64)


class TensorColumn(Column):
    """A tensor on any device. Gradients reach it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self.length = tensor, tensor.size(0)

    def _take(self, rows: np.ndarray) -> torch.Tensor:
        tensor = self._tensor
        tensor_memory.check_memory(tensor)
        on_device = torch.as_tensor(rows, device=tensor.device)
        if tensor.dtype in dtypes.WIDE_UNSIGNED:  # index_select lacks these
            signed = getattr(torch, dtypes.name(tensor.dtype).removeprefix("u"))
            return tensor.view(signed).index_select(0, on_device).view(tensor.dtype)
        return tensor_memory.to_dense(tensor.index_select(0, on_device))

    def values(self, rows: np.ndarray) -> list[Any]:
        return [row.clone() for row in self._take(rows)]  # each with a storage of its own

    def batch(self, rows: np.ndarray, options: Options) -> object:
        if not _is_plain(options):
            return super().batch(rows, options)
        taken = self._take(rows)
        asks_more = options.pad is not None or options.nan_is_missing or modes.is_intercepted()
        if asks_more or options.tensor_dtype(taken.dtype) != taken.dtype:
            return nested.build(taken, options, EAGER)
        return taken

    def lengths(self, axis: int = 0) -> np.ndarray:
        return np.full(self.length, size_along(self._tensor.shape[1:], axis), np.int64)


class SparseColumn(Column):
    """A SciPy sparse matrix, whose batches are sparse tensors."""

    def __init__(self, matrix: Any) -> None:
        self._matrix, self.length = sys.modules["scipy.sparse"].csr_array(matrix), matrix.shape[0]

    def values(self, rows: np.ndarray) -> list[Any]:
        return [self._matrix[[row]].tocoo().reshape(-1) for row in rows.tolist()]

    def batch(self, rows: np.ndarray, options: Options) -> object:
        if not _is_plain(options):
            return super().batch(rows, options)
        return to_torch.leaf(options, self._matrix[rows])


class ObjectColumn(Column):
    """Python objects. A list of numbers is given as an array, as a row of any other column is."""

    def __init__(self, items: Sequence[Any] | np.ndarray) -> None:
        self._items, self.length = items, len(items)

    def values(self, rows: np.ndarray) -> list[Any]:
        return [_own_value(self._items[row]) for row in rows.tolist()]

    def example(self) -> object:
        return self._example

    @functools.cached_property
    def _example(self) -> object:
        first = next((item for item in self._items if item is not None), None)
        return first if isinstance(first, (str, bytes)) or encoding.is_time(first) else None


def _own_value(item: Any) -> Any:
    if isinstance(item, (np.ndarray, torch.Tensor)):
        return item.copy() if isinstance(item, np.ndarray) else item.clone()
    if type(item) is not list or not item or isinstance(item[0], torch.Tensor):
        return item
    numbers = EAGER.try_core(item, Options("Rows", real=torch.float64))
    if isinstance(numbers, torch.Tensor):
        return dtypes.view_as_array(numbers)
    return marked_as_text(list(item))


class IndexedColumn(Column):
    """The rows `index` of another column."""

    def __init__(self, column: Column, index: np.ndarray) -> None:
        self._column, self._index, self.length = column, index, len(index)
        self.is_lent = column.is_lent

    def values(self, rows: np.ndarray) -> list[Any]:
        return self._column.values(self._index[rows])

    def batch(self, rows: np.ndarray, options: Options) -> object:
        return self._column.stored(options).batch(self._index[rows], options)

    def lengths(self, axis: int = 0) -> np.ndarray:
        is_small_part = 8 * self.length < self._column.length
        return super().lengths(axis) if is_small_part else self._column.lengths(axis)[self._index]

    def views(self) -> Sequence[np.ndarray]:
        return self._column.views()


class CategoryColumn(Column):
    """A categorical column, whose codes are numbered over all of its rows."""

    def __init__(self, plain: Column, encode: Callable[[], Encoded]) -> None:
        self.plain, self.length, self.form = plain, plain.length, ("categories", plain.form)
        self._encode = functools.cache(encode)

    def values(self, rows: np.ndarray) -> list[Any]:
        return self.plain.values(rows)

    def stored(self, options: Options) -> Column:
        return self._encode().codes if options.codes else self.plain

    def encoded(self) -> Encoded:
        return self._encode()

    def lengths(self, axis: int = 0) -> np.ndarray:
        return self.plain.lengths(axis)

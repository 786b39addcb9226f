"""Opens the columns of any table."""

import functools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from torchferry import _readers, _tree
from torchferry._containers import is_subclass
from torchferry._errors import Refusal, a_type, each, format_path
from torchferry._memory.sources import keep_mapped
from torchferry._readers import rows as row_reader
from torchferry._readers.libraries import pandas
from torchferry._readers.source import Dense, OnDevice, Ragged, Sparse, Table, fresh
from torchferry._rules import dtypes
from torchferry._rules.options import Options
from torchferry._tensordicts import is_tensordict
from torchferry.data._table import arrow, hugging_face, packing
from torchferry.data._table.chunks import Chunk, NumberColumn, is_native, offsets_of
from torchferry.data._table.columns import (
    ArrayColumn,
    CategoryColumn,
    Column,
    Encoded,
    Fields,
    IndexedColumn,
    ObjectColumn,
    SparseColumn,
    TensorColumn,
)

# With a pad value, a reader tells a missing row from a row of missing elements.
_READING = Options("Rows", pad=0, real=torch.float64)


def as_names(columns: Iterable[Hashable] | None) -> list[Hashable] | None:
    """The argument ``columns=`` as a list."""
    return None if columns is None else [columns] if isinstance(columns, str) else list(columns)


def select(available: Iterable[Hashable], names: list[Hashable] | None) -> list[Any]:
    """`names`, or by default all that are `available`."""
    known = dict.fromkeys(available)
    for name in names or ():
        if name not in known:
            raise Refusal(
                ValueError, f"has no column {name!r}. Its columns are {list(known)!s:.500}."
            )
    return list(known if names is None else dict.fromkeys(names))


def named_columns(data: object, names: list[Hashable] | None) -> dict[Hashable, Any]:
    """The columns `names` of a table, each yet to be read, in a form that can be pickled."""
    columns = children(data)
    if columns is None:
        raise Refusal(
            TypeError,
            f'is {a_type(data)}. Pass a table, or a dict of columns such as {{"x": data}}.',
        )
    return {name: columns[name] for name in select(columns, names)}


def children(x: object) -> Mapping[Hashable, Any] | None:
    """The columns of `x`, if it is a table."""
    source = _readers.read(x, Options("Rows"))
    if not isinstance(source, Table):
        return x if source is None and isinstance(x, Mapping) else None
    return _columns_of(x, source)


def _columns_of(x: Any, source: Table) -> Mapping[Hashable, Any]:
    if is_tensordict(type(x)):  # whose entries that are no tensors come as lists in this way
        return {name: _entry(x, name) for name in source.columns}
    if arrow.is_table(x):
        return dict(zip(x.column_names, x.columns, strict=True))
    # Unlike the arrays that a reader gives, these show that their library does not change them.
    if is_subclass(type(x), "polars", "DataFrame"):
        return {series.name: series for series in x.get_columns()}
    if is_subclass(type(x), "pandas", "DataFrame"):
        return dict(x.copy(deep=False).items())
    return {
        name: column.array if isinstance(column, Dense) and column.array is not None else column
        for name, column in source.columns.items()
    }


def _entry(tensordict: Any, name: Hashable) -> object:
    entry = tensordict.get(name)
    is_other = not isinstance(entry, torch.Tensor) and not isinstance(entry, Mapping)
    return entry.tolist() if is_other and hasattr(entry, "tolist") else entry


class Opener:
    """One walk over a table."""

    def __init__(self) -> None:
        self._repeats = _tree.Repeats()

    def fields(self, columns: Mapping[Any, Any], ancestors: tuple[object, ...] = ()) -> Fields:
        """Each of `columns`, ready to take rows from."""
        check_dimensions(columns)
        self._repeats.note(columns, len(columns))
        open_child = functools.partial(self.column, ancestors=_tree.descend(ancestors, columns))
        return Fields(zip(columns, each(open_child, columns, columns.values()), strict=True))

    def column(self, x: Any, ancestors: tuple[object, ...]) -> Column | Fields:
        if isinstance(x, (Column, Fields)):
            return x
        if isinstance(x, range):
            x = (
                np.arange(x.start, x.stop, x.step, dtype=np.int64)
                if abs(x.start) + abs(x.stop) < 2**52
                else list(x)
            )
        if isinstance(x, (list, tuple)):
            return packing.pack(x)
        if isinstance(x, torch.Tensor):
            if x.ndim == 0:
                raise _no_rows()
            return ObjectColumn(x.unbind()) if x.is_nested else TensorColumn(x)
        if hugging_face.is_dataset(x):
            fields, order = open_dataset(x, None), hugging_face.order_of(x)
            return fields if order is None else taken(fields, order)
        if (chunked := arrow.as_arrow(x)) is not None:
            column = arrow.open_arrow(chunked)
            is_polars = is_subclass(type(x), "polars", "Series")
            return _with_own_codes(column, x) if is_polars else column
        source = _readers.read(x, _READING)
        if isinstance(source, Table) or (source is None and isinstance(x, Mapping)):
            return self.fields(x if source is None else _columns_of(x, source), ancestors)
        if source is None:
            advice = "Pass an array, a tensor, or a list with an item for each row."
            raise Refusal(TypeError, f"is {a_type(x)}, which is not a column. {advice}")
        if getattr(getattr(x, "dtype", None), "name", None) == "category":
            return _categorical(_described(source), x)
        column = _described(source)
        is_series = is_subclass(type(x), "pandas", "Series")
        # The reader holds a snapshot, so pandas copies the data before it writes to it.
        if is_series and pandas.copies_on_write():
            if type(column) is NumberColumn:
                return column.of_frame()
            column.is_lent = type(column) is ArrayColumn
        return column


def _categorical(plain: Column, x: object) -> CategoryColumn:
    # The codes are read now, since polars can hang in a forked worker.
    codes: Any = _readers.read(x, _READING._replace(codes=True))
    encoded = Encoded(_described(codes), codes.labels.categories())
    return CategoryColumn(plain, lambda: encoded)


def _with_own_codes(column: Column | Fields, series: Any) -> Column | Fields:
    """`column`, with the codes that the library of `series` gives, and its Arrow form may not."""
    if isinstance(column, Fields):
        for name, child in column.items():
            column[name] = _with_own_codes(child, series.struct.field(name))
    return _categorical(column.plain, series) if isinstance(column, CategoryColumn) else column


def open_dataset(dataset: Any, names: list[Hashable] | None) -> Fields:
    """The columns of a Hugging Face dataset, in the order in which they are stored."""
    shown = hugging_face.shown_columns(dataset)
    chosen = select(dataset.column_names, shown if names is None else names)
    opened = each(functools.partial(hugging_face.open_column, dataset), chosen, chosen)
    return Fields(zip(chosen, opened, strict=True))


def taken(column: Column | Fields, rows: np.ndarray) -> Any:
    """These rows of `column`, as a column."""
    if isinstance(column, Column):
        return IndexedColumn(column, rows)
    fields = Fields({name: taken(child, rows) for name, child in column.items()})
    fields.absent = None if column.absent is None else column.absent[rows]
    return fields


def check_dimensions(columns: Mapping[Any, Any]) -> None:
    """Refuse labelled arrays, such as xarray's, whose rows lie along different dimensions."""
    labelled = {
        name: dims[0]
        for name, column in columns.items()
        for attribute in ("dims", "dimensions")
        if hasattr(type(column), attribute)
        and isinstance(dims := getattr(column, attribute), tuple)
        and dims
    }
    for name, dim in labelled.items():
        first, wanted = next(iter(labelled.items()))
        if dim != wanted:
            raise Refusal(
                ValueError,
                f"has its rows along {dim!r}, but {first!r} has them along {wanted!r}. Put one "
                f"dimension first in all, as with transpose({wanted!r}, ...), or pass columns=.",
            ).inside(name)


def common_length(lengths: Iterable[tuple[tuple[Hashable, ...], int]]) -> int:
    """The number of rows of columns, from the path and the length of each."""
    found = list(lengths)
    if not found:
        raise Refusal(ValueError, "has no columns. Pass at least one.")
    (first, length), *others = found
    for path, other in others:
        if other != length:
            raise Refusal(
                ValueError,
                f"has {other} rows, but data{format_path(first)} has {length}. "
                "Give all columns one length.",
            ).inside(*path)
    return length


def _no_rows() -> Refusal:
    return Refusal(ValueError, "has no dimensions, and a column needs one for its rows.")


def _described(source: Any) -> Column:
    if isinstance(source, OnDevice):
        return TensorColumn(source.tensor)
    if isinstance(source, Sparse):
        matrix = source.matrix
        return (
            SparseColumn(matrix)
            if matrix.ndim == 2
            else _described(fresh(matrix.toarray(), "is sparse"))
        )
    if isinstance(source, Ragged):
        flat = None if source.flat is None else _chunk(source.flat)
        if flat is None or (flat.missing is not None and flat.values.ndim > 1):
            return ObjectColumn(row_reader.values(source))
        lengths = source.row_lengths()
        absent = lengths < 0 if (lengths < 0).any() else None
        return NumberColumn([flat._replace(offsets=offsets_of(lengths.clip(0)), absent=absent)])
    if not source.shape:
        raise _no_rows()
    if (chunk := _chunk(source)) is not None:
        return NumberColumn([chunk])
    array, missing = row_reader.whole(source)
    if array.dtype.kind == "O":
        is_vector = type(array) is np.ndarray and array.ndim == 1
        return packing.pack(array) if is_vector else ArrayColumn(array)
    return ArrayColumn(array if missing is None else np.ma.array(array, mask=missing))


def _chunk(source: Dense) -> Chunk | None:
    if not source.is_typed or not dtypes.number_kind(source.dtype):
        return None
    array, missing = row_reader.whole(source)
    if not is_native(array):
        return None
    return Chunk(keep_mapped(array), None if missing is None else np.ascontiguousarray(missing))

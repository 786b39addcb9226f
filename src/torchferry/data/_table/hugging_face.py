"""The columns of a Hugging Face dataset, with the dtypes and the layout of its format."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from torchferry._errors import Refusal
from torchferry._readers.libraries import arrow_types, hugging_face
from torchferry._rules import dtypes
from torchferry.data._table import lent
from torchferry.data._table.arrow import ArrowColumn, open_arrow
from torchferry.data._table.chunks import NATIVE_DTYPES, NumberColumn
from torchferry.data._table.columns import Column, Fields, leaves, map_columns


def is_dataset(data: object) -> bool:
    return isinstance(data, getattr(sys.modules.get("datasets"), "Dataset", ()))


def shown_columns(dataset: Any) -> list[Hashable]:
    """The names that the format of `dataset` shows. Refuses a transform."""
    if dataset.format["type"] == "custom":
        raise Refusal(
            ValueError,
            "has a transform, which would not be run. Apply it with map or in collate_fn, "
            "and pass data.with_format(None).",
        )
    return list(hugging_face.shown_names(dataset))


def order_of(dataset: Any) -> np.ndarray | None:
    """For each row of `dataset`, its row in the columns. None if they are the same."""
    order = hugging_face.order_of(dataset)
    return None if order is None else order.to_numpy().astype(np.int64)


def open_column(dataset: Any, name: str) -> Column | Fields:
    """A column in the order in which it is stored."""
    stored, shown = dataset.data.column(name), dataset.format
    is_formatted = shown["type"] not in hugging_face.AS_STORED and name in shown["columns"]
    formatter = sys.modules["datasets.formatting"].get_formatter(
        shown["type"] if is_formatted else None,
        features=dataset.features,
        **(shown["format_kwargs"] if is_formatted else {}),
    )
    if hugging_face.is_decoded(dataset, name):
        return _Formatted(stored, name, formatter)
    column = open_arrow(stored)
    if dataset.cache_files:
        column = map_columns(lent.settled, column)
    if not is_formatted:
        return column
    cast = map_columns(lambda leaf: _in_dtype_of(formatter, leaf), column)
    if any(_needs_formatter(leaf) for _, leaf in leaves(Fields(column=cast))):
        return _Formatted(stored, name, formatter)
    return cast  # type: ignore[no-any-return]


def _in_dtype_of(formatter: Any, column: Column) -> Column:
    if not isinstance(column, NumberColumn):
        return column
    row = np.zeros(1, column.dtype)
    sample = formatter.recursive_tensorize(
        row if column.is_ragged or column.entry_shape else row[0]
    )
    dtype: np.dtype[Any] | None
    if not isinstance(sample, torch.Tensor):
        dtype = np.asarray(sample).dtype
    else:
        is_plain = sample.is_cpu and not sample.requires_grad
        dtype = dtypes.TO_NUMPY.get(sample.dtype) if is_plain else None
    if dtype not in NATIVE_DTYPES:
        return Column()
    is_exact = np.can_cast(column.dtype, dtype)
    cast = NumberColumn(column.chunks, column.encode if is_exact else None, dtype)
    cast.is_lent = column.is_lent
    return cast


def _needs_formatter(column: Column) -> bool:
    """Whether `column` has numbers to which the format's dtype has not been given."""
    if not isinstance(column, ArrowColumn):
        return type(column) is Column
    return _has_numbers(column.arrow.type)


def _has_numbers(kind: Any) -> bool:
    children: Sequence[Any] = [kind.field(i).type for i in range(kind.num_fields)]
    return arrow_types.element_dtype(kind) is not None or any(map(_has_numbers, children))


class _Formatted(Column):
    """A column whose rows the dataset's own code decodes or formats, such as images."""

    def __init__(self, column: Any, name: str, formatter: Any) -> None:
        self._stored, self._name, self._formatter = ArrowColumn(column), name, formatter
        self.length = len(column)

    def values(self, rows: np.ndarray) -> list[Any]:
        table = arrow_types.pyarrow().table({self._name: self._stored.take(rows)})
        format_row = self._formatter.format_row
        return [format_row(table.slice(row, 1))[self._name] for row in range(len(rows))]

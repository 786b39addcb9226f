"""Reader of Hugging Face datasets and their columns, in the order and the format that they show."""

import sys
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from torchferry._containers import is_subclass
from torchferry._errors import Refusal, a_type
from torchferry._readers import ndarrays
from torchferry._readers.libraries import arrow, images
from torchferry._readers.source import OnDevice, Source, Table, derived, fresh, gathered, table
from torchferry._rules import dtypes
from torchferry._rules.options import Options

_REASON = "is decoded or formatted by its dataset"
# Formats that show the stored values. The others choose dtypes, or run the user's transform.
AS_STORED = (None, "arrow", "pandas", "polars")


def owns(cls: type) -> bool:
    """Whether `cls` is a dataset or a column."""
    return is_subclass(cls, "datasets", "Dataset", "Column", "IterableDataset", "IterableColumn")


def read(x: Any, options: Options) -> Source | None:
    """The columns of a dataset, or the elements of a column."""
    if is_subclass(type(x), "datasets", "IterableDataset", "IterableColumn"):
        raise Refusal(TypeError, f"is {a_type(x)}, which may have no end. Convert its batches.")
    if is_subclass(type(x), "datasets", "Column"):
        stored = _stored_column(x)
        return _described(x[:], options) if stored is None else arrow.read(stored, options)
    columns: dict[Hashable, object] = {name: _stored(x, name) for name in shown_names(x)}
    if x.format["type"] not in AS_STORED:
        columns = {name: _described(values, options) for name, values in x[:].items()}
    for name in [name for name, column in columns.items() if column is None]:
        columns[name] = _described(x.with_format(None)[name][:], options)
    return table(list(columns.items()))


def shown_names(dataset: Any) -> list[str]:
    """The columns that the format of `dataset` shows."""
    shown = dataset.format
    return [n for n in dataset.column_names if shown["output_all_columns"] or n in shown["columns"]]


def is_decoded(dataset: Any, name: str) -> bool:
    """Whether the dataset's features decode a column, as they do images."""
    return bool(sys.modules["datasets.features.features"].require_decoding(dataset.features[name]))


def order_of(dataset: Any) -> Any:
    """The stored row of each row, after a shuffle, a filter or a select. Else None."""
    order = dataset._indices  # it has no public name
    return None if order is None else order.column(0)


def _stored(dataset: Any, name: str) -> Any:
    """An Arrow column with the values that `dataset` shows, or None if it computes them."""
    if is_decoded(dataset, name) or dataset.format["type"] not in AS_STORED:
        return None
    order, column = order_of(dataset), dataset.data.column(name)
    return column if order is None else column.take(order)


def _stored_column(column: Any) -> Any:
    if not isinstance(column.source, type(column)):
        return _stored(column.source, column.column_name)
    struct = _stored_column(column.source)
    if struct is None:
        return None
    return struct.flatten()[struct.type.get_field_index(column.column_name)]


def _described(values: Any, options: Options) -> Source:
    """The description of what indexing a dataset gave for one column."""
    if isinstance(values, torch.Tensor) and not values.is_cpu:
        return OnDevice(values, _REASON)
    if isinstance(values, np.ndarray) and values.dtype.kind == "O" and values.ndim == 1:
        values = list(values)
    if not isinstance(values, list):
        is_tensor = isinstance(values, torch.Tensor)
        array = dtypes.view_as_array(values.detach()) if is_tensor else np.asanyarray(values)
        source = ndarrays.read(array, options)
        if isinstance(source, Table) or not dtypes.number_kind(array.dtype):
            return source
        return derived(source, _REASON)
    if values and all(isinstance(row, dict) for row in values):
        names = {name: None for row in values for name in row}
        return table([(n, _described([row.get(n) for row in values], options)) for n in names])
    return fresh(np.fromiter((_row(row, options) for row in values), object, len(values)), _REASON)


def _row(row: object, options: Options) -> object:
    if not images.owns(type(row)):
        return row
    pixels = images.read(row, options)
    return gathered(pixels.blocks(), pixels.shape).values

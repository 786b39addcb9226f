"""Tables in Ray's own column types, from what a function returns and from pandas blocks."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from ray.data.extensions import (
    ArrowPythonObjectArray,
    ArrowTensorArray,
    ArrowVariableShapedTensorArray,
    TensorDtype,
)

from torchferry._errors import Attribute, Refusal
from torchferry.data._results.arrow_writer import Writer, open_record


class _RayWriter(Writer):
    """Ray gives its tensor types back as arrays, and joins blocks in which their shapes differ."""

    def stacked(self, array: np.ndarray) -> pa.Array:
        return ArrowTensorArray.from_numpy(array)

    def ragged(self, items: list[Any]) -> pa.Array:
        present = [item for item in items if item is not None]
        kinds = {(item.dtype, item.ndim) if type(item) is np.ndarray else None for item in present}
        if len(kinds) > 1 or None in kinds or present[0].dtype.kind not in "biuf":
            try:
                return pa.array([_as_list(item) for item in items])
            except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
                return self.objects(items, str(error))
        # Also when the shapes happen to agree: the next batch must get the same type.
        tensors = ArrowVariableShapedTensorArray.from_numpy(present)
        if len(present) == len(items):
            return tensors
        missing = np.array([item is None for item in items])
        return tensors.take(pa.array(np.cumsum(~missing) - 1, mask=missing))

    def objects(self, items: list[Any], problem: str) -> pa.Array:
        return ArrowPythonObjectArray.from_objects(items)


def _as_list(item: Any) -> Any:
    is_text = isinstance(item, np.ndarray) and item.dtype.kind in "SU"
    return item.tolist() if is_text or isinstance(item, np.ma.MaskedArray) else item


_WRITER = _RayWriter()


def as_table(block: pa.Table | pd.DataFrame) -> pa.Table:
    """An Arrow or pandas block as an Arrow table."""
    if isinstance(block, pa.Table):
        return block
    # Ray's own conversion would turn NaN into a missing value.
    return pa.table(
        {
            str(name): _WRITER.array(np.asarray(series.array))
            if isinstance(series.dtype, (np.dtype, TensorDtype))
            else pa.array(series)
            for name, series in block.items()
        }
    )


def to_table(result: Any, kept: dict[str, pa.ChunkedArray], input_rows: int) -> pa.Table:
    """The `kept` input columns, then a column for each field of `result`."""
    if result is None:
        raise Refusal(TypeError, "is None. Return tensors, such as a dict of columns.")
    if isinstance(result, (pa.Table, pd.DataFrame)):
        table = as_table(result.copy() if isinstance(result, pd.DataFrame) else result)
        result = dict(zip(table.column_names, table.columns, strict=True))
    if isinstance(result, list) and result and all(isinstance(x, torch.Tensor) for x in result):
        _check_columns(result, input_rows)
        result = tuple(result)
    node = open_record(result)
    pairs = [("output", result)] if node is None else zip(node.keys, node.children, strict=True)
    fields = {_name(key): value for key, value in pairs if value is not None}
    return _WRITER.table({name: kept[name] for name in kept if name not in fields} | fields)


def _name(key: object) -> object:
    if isinstance(key, Attribute):
        return key.name
    return f"output_{key}" if isinstance(key, int) else key


def _check_columns(tensors: list[torch.Tensor], rows: int) -> None:
    """Refuse a list of tensors, unless it can only be a list of columns."""
    if any(tensor.ndim == 0 or tensor.size(0) != rows for tensor in tensors):
        problem = f"stands for several columns, but they do not have {rows} rows each"
    elif len(tensors) == rows > 1:
        problem = f"could be {rows} rows or {rows} columns"
    else:
        return
    raise Refusal(
        ValueError,
        f"is a list of tensors, which {problem}. "
        'For one tensor per row, return {"name": tensors}. For columns, return a tuple.',
    )

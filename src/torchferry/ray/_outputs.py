"""What a function returns for a batch, as a table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from torchferry import _tree
from torchferry._api import to_numpy
from torchferry._containers import Node, open_node
from torchferry._errors import Attribute, Refusal, a_type, each
from torchferry.ray import _blocks, _to_arrow


def to_table(result: Any, kept: Mapping[str, pa.ChunkedArray], input_rows: int) -> pa.Table:
    """The `kept` input columns, then a column for each field of `result`."""
    if result is None:
        raise Refusal(TypeError, "is None. Return tensors, such as a dict of columns.")
    if isinstance(result, (pa.Table, pd.DataFrame)):
        table = _blocks.as_table(result.copy() if isinstance(result, pd.DataFrame) else result)
        result = dict(zip(table.column_names, table.columns, strict=True))
    if isinstance(result, list) and result and all(isinstance(x, torch.Tensor) for x in result):
        if any(x.ndim == 0 or x.size(0) != input_rows for x in result):
            raise Refusal(
                ValueError,
                "is a list of tensors, which stands for several columns, but they do not have "
                f'{input_rows} rows each. For one tensor per row, return {{"name": tensors}}.',
            )
        result = tuple(result)
    node = _open_record(result) or Node(["output"], [result], dict)
    fields = _read_fields(node, "output_", (result,))
    columns = {name: value for name, value in kept.items() if name not in fields} | fields
    return pa.table(_with_rows(columns, _count_rows(columns)))


def _open_record(value: Any) -> Node | None:
    """The fields of a mapping, tuple or dataclass. A list holds rows instead."""
    if isinstance(value, tuple) and hasattr(value, "n_sequence_fields"):  # as from torch.topk
        names = type(value).__match_args__  # type: ignore[attr-defined]
        return Node([Attribute(name) for name in names], value, tuple)
    return None if isinstance(value, list) else open_node(value)


def _read_fields(node: Node, prefix: str, ancestors: tuple[Any, ...]) -> dict[str, Any]:
    """An Arrow array, an Arrow scalar or a dict of those for each field that is not None."""
    values = each(lambda child: _read_field(child, ancestors), node.keys, node.children)
    return {
        _field_name(key, prefix): value
        for key, value in zip(node.keys, values, strict=True)
        if value is not None
    }


def _field_name(key: object, prefix: str) -> str:
    if isinstance(key, Attribute):
        return key.name
    return f"{prefix}{key}" if isinstance(key, int) else str(key)


def _read_field(value: Any, ancestors: tuple[Any, ...]) -> Any:
    if value is None or isinstance(value, (pa.Array, pa.ChunkedArray)):
        return value
    node = _open_record(value)
    if node is not None:
        return _read_fields(node, "", _tree.descend(ancestors, value)) or None
    if type(value) in _tree.ATOMS:
        return _Constant(_to_arrow.from_rows([value]))
    value = _own_arrays(value)
    if isinstance(value, list):
        return _read_rows(value)
    if not isinstance(value, (np.ndarray, np.generic)):
        raise Refusal(
            TypeError,
            f"is {a_type(value)}, which is not a column. Return a tensor, an array, or "
            "a list with an item for each row.",
        )
    if value.ndim == 0:
        return _Constant(_to_arrow.from_array(value.reshape(1)))
    return _to_arrow.from_array(np.asanyarray(value))


def _own_arrays(value: Any) -> Any:
    def dense(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and not leaf.is_nested and leaf.layout != torch.strided:
            return leaf.to_dense()
        return leaf

    # Ray gathers several outputs before it stores them, and the function may write its
    # next result into the same buffer.
    return to_numpy(_tree.map_leaves(dense, value), copy=True)


def _read_rows(rows: list[Any]) -> pa.Array:
    first = rows[0] if rows else None
    if isinstance(first, dict) and first and all(_has_keys(row, first) for row in rows):
        fields = [_read_rows([row[key] for row in rows]) for key in first]
        return pa.StructArray.from_arrays(fields, [str(key) for key in first])
    return _to_arrow.from_rows(rows)


def _has_keys(row: Any, first: dict[Any, Any]) -> bool:
    return isinstance(row, dict) and row.keys() == first.keys()


class _Constant:
    """One value that stands for every row of the batch."""

    def __init__(self, row: pa.Array) -> None:
        self.row = row


def _count_rows(columns: dict[str, Any]) -> int:
    flat = _tree.flatten(columns)
    lengths = {
        ".".join(map(str, path)): len(leaf)
        for path, leaf in zip(flat.paths, flat.leaves, strict=True)
        if not isinstance(leaf, _Constant)
    }
    if len(set(lengths.values())) > 1:
        found = ", ".join(f'"{name}" has {rows}' for name, rows in lengths.items())
        raise Refusal(
            ValueError,
            f"has columns with different numbers of rows: {found}. Put rows on the first axis.",
        )
    return next(iter(lengths.values()), 1)


def _with_rows(columns: dict[str, Any], rows: int) -> dict[str, pa.Array]:
    def finish(value: Any) -> pa.Array:
        if isinstance(value, _Constant):
            return value.row.take(np.zeros(rows, np.int64))
        if isinstance(value, dict):
            fields = _with_rows(value, rows)
            return pa.StructArray.from_arrays(list(fields.values()), list(fields))
        return value

    return {name: finish(value) for name, value in columns.items()}

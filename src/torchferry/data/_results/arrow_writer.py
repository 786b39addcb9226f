"""Writes the fields of a batch as Arrow columns."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from torchferry import _readers, _tensordicts, _tree
from torchferry._containers import Node, open_node
from torchferry._convert import encoding, to_numpy
from torchferry._errors import Attribute, Refusal, a_type, each
from torchferry._readers import rows, tensor_memory
from torchferry._readers.source import Dense, Ragged, Table
from torchferry._rules import dtypes
from torchferry._rules.options import Options
from torchferry.data._results.layouts import Cut

# The caller may write its next result into the same tensors, and Arrow data never changes.
_COPYING = Options("to_numpy", copy=True)


class _Constant(NamedTuple):
    """One value that stands for every row."""

    row: pa.Array


class Writer:
    """Makes tables of Arrow's standard types. Ray's subclass stores some columns in its own."""

    def table(self, batch: object) -> pa.Table:
        """A column for each field of `batch`."""
        node = open_record(batch) or _open_table(batch)
        if node is None:
            raise Refusal(TypeError, f'is {a_type(batch)}. Name its columns, as in {{"x": x}}.')
        fields = self._fields(node, (batch,))
        return pa.table(_with_rows(fields, _count_rows(fields)))

    def table_with(self, batch: object, schema: pa.Schema) -> pa.Table:
        """The table of `batch`, with the order and the types of `schema`."""
        table, node = self.table(batch), open_record(batch)
        names = _names(node) if node is not None else table.column_names
        if not set(table.column_names) <= set(schema.names) <= set(names):
            problem = f"has the fields {names}, but the schema has {schema.names}."
            raise Refusal(ValueError, f"{problem} Give both the same ones.")

        def cast(field: pa.Field) -> Any:
            is_none = field.name not in table.column_names
            column = pa.nulls(len(table), field.type) if is_none else table[field.name]
            try:
                return pa.table({field.name: column}).cast(pa.schema([field]))[0]
            except (pa.ArrowException, ValueError) as error:
                problem = f"cannot be stored as {field.type}: {str(error).rstrip('.')}."
                raise Refusal(ValueError, f"{problem} Change its type in the schema.") from None

        return pa.Table.from_arrays(each(cast, schema.names, schema), schema=schema)

    def stacked(self, array: np.ndarray) -> pa.Array:
        """A column of real numbers with more than one dimension, none of them missing."""
        return self._fixed_lists(array)

    def ragged(self, items: list[Any]) -> pa.Array:
        """A column whose rows are arrays, lists or None."""
        present = [item for item in items if item is not None]
        lengths = (0 if item is None else len(item) for item in items)
        offsets = np.cumsum([0, *lengths], dtype=np.int64)
        if all(type(item) is np.ndarray for item in present) and _are_alike(present):
            values = self.array(np.concatenate(present))
        else:
            values = self.rows([element for item in present for element in item])
        kind = pa.ListArray if offsets[-1] < 2**31 else pa.LargeListArray
        return kind.from_arrays(offsets, values, mask=_missing(items))

    def objects(self, items: list[Any], problem: str) -> pa.Array:
        """A column that Arrow has no type for. `problem` is what pyarrow said."""
        advice = "Store numbers, strings or dates, with complex ones as torch.view_as_real."
        raise Refusal(TypeError, f"has no Arrow type: {problem}. {advice}")

    def array(self, array: np.ndarray) -> pa.Array:
        """A column with the entries along the first axis of `array` as its rows."""
        array = _storable(array)
        if array.dtype.kind in "Oc":
            return self.rows(list(array))
        if array.ndim == 1:
            return pa.array(array)
        is_plain = array.dtype.kind in "biuf" and not np.ma.is_masked(array)
        return self.stacked(np.asarray(array)) if is_plain else self._fixed_lists(array)

    def rows(self, items: Sequence[Any]) -> pa.Array:
        """A column with a row for each item. None is a missing row."""
        items = [_storable_item(item) for item in items]
        present = [item for item in items if item is not None]
        if present and all(isinstance(item, dict) and item for item in present):
            names = {name: None for item in present for name in item}
            columns = ([item and item.get(name) for item in items] for name in names)
            fields = each(self.rows, names, columns)
            return pa.StructArray.from_arrays(fields, list(map(str, names)), mask=_missing(items))
        if present and all(isinstance(item, (np.ndarray, list)) for item in present):
            return self.ragged(items)
        try:
            return _single_values(items)
        except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
            return self.objects(items, str(error))

    def _fixed_lists(self, array: np.ndarray) -> pa.Array:
        column = self.array(array.reshape(-1))
        for axis in range(array.ndim - 1, 0, -1):
            kind, length = pa.list_(column.type, array.shape[axis]), math.prod(array.shape[:axis])
            column = pa.Array.from_buffers(kind, length, [None], children=[column])
        return column

    def _cut(self, field: Cut) -> pa.Array:
        """Lists for the axes that may differ, even where they do not: batches share one schema."""
        whole = _to_arrays(field.whole)
        samples = [whole[place] for place in field.places]
        inner = whole.shape[field.ragged + (not field.is_flat) :]
        shapes = np.array([x.shape[: field.ragged] for x in samples], np.int64)
        shapes = shapes.reshape(len(samples), field.ragged)
        parts = [x.reshape(n, *inner) for x, n in zip(samples, shapes.prod(1), strict=True)]
        join = np.ma.concatenate if np.ma.is_masked(whole) else np.concatenate
        column = self.array(join([np.empty((0, *inner), whole.dtype), *parts]))
        for axis in reversed(range(field.ragged)):
            offsets = np.append(0, shapes[:, axis].repeat(shapes[:, :axis].prod(1)).cumsum())
            kind = pa.ListArray if offsets[-1] < 2**31 else pa.LargeListArray
            column = kind.from_arrays(offsets, column)
        return column

    def _fields(self, node: Node, ancestors: tuple[object, ...]) -> dict[str, Any]:
        """An Arrow array, a constant or a dict of those, for each field that is not None."""
        names = _names(node)
        if len(set(names)) < len(names):
            raise Refusal(ValueError, f"has the fields {names}, whose names repeat. Rename one.")
        values = each(lambda child: self._field(child, ancestors), node.keys, node.children)
        return {name: value for name, value in zip(names, values, strict=True) if value is not None}

    def _field(self, value: Any, ancestors: tuple[object, ...]) -> Any:
        if value is None or isinstance(value, (pa.Array, pa.ChunkedArray)):
            return value
        if isinstance(value, Cut):
            return self._cut(value)
        node = open_record(value)
        if node is not None:
            return self._fields(node, _tree.descend(ancestors, value)) or None
        if isinstance(value, (list, tuple)):
            return self.rows(_to_arrays(list(value)))
        if type(value) in _tree.ATOMS:
            return _Constant(self.rows([value]))
        if not isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
            return self._foreign(value, ancestors)
        value = _to_arrays(value)
        if isinstance(value, list):
            return self.rows(value)
        return self.array(value) if value.ndim else _Constant(self.array(value.reshape(1)))

    def _foreign(self, value: Any, ancestors: tuple[object, ...]) -> Any:
        """A column of another library, which may have missing values."""
        has_own_types = not isinstance(getattr(value, "dtype", np.dtype(int)), np.dtype)
        if has_own_types and hasattr(value, "__arrow_c_stream__"):
            return pa.chunked_array(copy.deepcopy(value))
        source = _readers.read(value, _COPYING)
        if source is None:
            raise Refusal(
                TypeError,
                f"is {a_type(value)}, which is not a column. Give a tensor, an array, or "
                "a list with an item for each row.",
            )
        if isinstance(source, Table):
            return self._field(source.columns, ancestors)
        if isinstance(source, Ragged):
            return self.rows(rows.values(source))
        if isinstance(source, Dense) and source.array is None:
            elements, missing = rows.whole(source)
            return self.array(
                np.ma.array(elements, mask=False if missing is None else missing, copy=True)
            )
        return self._field(_to_arrays(source), ancestors)


def open_record(value: Any) -> Node | None:
    """The fields of a mapping, tuple or dataclass. A list, or a tuple of strings, holds rows."""
    if _tensordicts.has_rows(value) and _tensordicts.entries_of(value) is None:
        # The members of a lazy stack differ. A row that lacks a field has a null there.
        records = [row.to_dict(retain_none=True) for row in value.unbind(0)]
        names = {name: None for record in records for name in record}
        return open_node({name: [record.get(name) for record in records] for name in names})
    if isinstance(value, tuple) and hasattr(value, "n_sequence_fields"):  # as from torch.topk
        names = type(value).__match_args__  # type: ignore[attr-defined]
        return Node([Attribute(name) for name in names], value, tuple)
    is_text = type(value) is tuple and value and all(isinstance(item, str) for item in value)
    return None if isinstance(value, list) or is_text else open_node(value)


def _names(node: Node) -> list[str]:
    return [key.name if isinstance(key, Attribute) else str(key) for key in node.keys]


def _single_values(items: list[Any]) -> pa.Array:
    """pyarrow takes the times of pandas for Python's, which have neither nanoseconds nor NaT."""
    if not any(hasattr(cls, "to_numpy") for cls in set(map(type, items))):
        return pa.array(items)
    items = [None if encoding.is_time(item) and item != item else item for item in items]
    column = pa.array(items)
    if any(getattr(item, "unit", None) == "ns" for item in items):
        if pa.types.is_timestamp(column.type):
            return pa.array(items, pa.timestamp("ns", column.type.tz))
        if pa.types.is_duration(column.type):
            return pa.array(items, pa.duration("ns"))
    return column


def _open_table(value: object) -> Node | None:
    source = _readers.read(value, _COPYING)
    return open_node(source.columns) if isinstance(source, Table) else None


def _to_arrays(value: object) -> Any:
    def dense(leaf: object) -> object:
        is_tensor = isinstance(leaf, torch.Tensor) and not leaf.is_nested
        return tensor_memory.to_dense(leaf) if is_tensor else leaf  # type: ignore[arg-type]

    return to_numpy.structure(_tree.map_leaves(dense, value), _COPYING)


def _storable_item(item: object) -> object:
    if not isinstance(item, (np.ndarray, np.generic)):
        return item
    array = _storable(np.asanyarray(item))
    return array if array.ndim else None if np.ma.is_masked(array) else array[()]


def _storable(array: np.ndarray) -> np.ndarray:
    # Arrow has neither bfloat16 nor float8. float32 holds all their values exactly.
    if dtypes.number_kind(array.dtype) == "f" and not np.issubdtype(array.dtype, np.floating):
        return array.astype(np.float32)
    return dtypes.canonical(array.astype(dtypes.native(array.dtype), copy=False))


def _are_alike(arrays: list[np.ndarray]) -> bool:
    return len({(array.dtype, array.shape[1:]) for array in arrays}) == 1


def _missing(items: list[Any]) -> pa.Array | None:
    marks = [item is None for item in items]
    return pa.array(marks) if any(marks) else None


def _lengths(fields: dict[str, Any], prefix: str = "") -> dict[str, int]:
    lengths: dict[str, int] = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            lengths |= _lengths(value, f"{prefix}{name}.")
        elif not isinstance(value, _Constant):
            lengths[prefix + name] = len(value)
    return lengths


def _count_rows(fields: dict[str, Any]) -> int:
    lengths = _lengths(fields)
    if len(set(lengths.values())) > 1:
        found = ", ".join(f'"{name}" has {length}' for name, length in lengths.items())
        raise Refusal(
            ValueError,
            f"has columns with different numbers of rows: {found}. Put rows on the first axis.",
        )
    return next(iter(lengths.values()), 1)


def _with_rows(fields: dict[str, Any], length: int) -> dict[str, pa.Array]:
    def finish(value: Any) -> pa.Array:
        if isinstance(value, _Constant):
            return value.row.take(np.zeros(length, np.int64))
        if not isinstance(value, dict):
            return value
        inner = _with_rows(value, length)
        arrays = [a.combine_chunks() if hasattr(a, "chunks") else a for a in inner.values()]
        return pa.StructArray.from_arrays(arrays, list(inner))

    return {name: finish(value) for name, value in fields.items()}

"""The one schema of several files. Whether there is one does not depend on their order."""

import re
from collections.abc import Hashable
from typing import Any, NamedTuple

import pyarrow as pa

from torchferry._errors import Refusal
from torchferry.data._table import opening

# Where pandas stores an index that has no name.
_INDEX = re.compile(r"__index_level_\d+__")


class Stored(NamedTuple):
    """What one file has."""

    path: str
    schema: Any
    partition_keys: dict[str, Any]
    has_rows: bool


def common_schema(declared: Any, files: list[Stored], names: list[Hashable] | None) -> Any:
    """The schema of the columns `names`, in a dataset whose own schema is `declared`."""
    # pyarrow takes the schema of the first file, unless it was given one to cast to.
    first = dict(zip(files[0].schema.names, files[0].schema.types, strict=True))
    given = {field.name: field.type for field in declared if first.get(field.name) != field.type}
    files = [file for file in files if file.has_rows] or files[:1]
    keys = {key for file in files for key in file.partition_keys}
    available = declared.names
    if [n for n in available if n in first or n not in keys] == list(first):
        stored = (name for file in files for name in file.schema.names)
        available = [*dict.fromkeys(stored), *(name for name in available if name in keys)]
    if names is None:
        available = [name for name in available if not _INDEX.fullmatch(name)]
    return pa.schema(_field(n, given.get(n), files) for n in opening.select(available, names))


def _field(name: str, given: Any, files: list[Stored]) -> Any:
    """The field of one column, which every file must have, and with one type unless `given`."""
    kind, origin = pa.null(), files[0]
    for file in files:
        index = file.schema.get_field_index(name)
        if index < 0 and name not in file.partition_keys:
            raise Refusal(
                ValueError,
                f"has the file {file.path}, which lacks the column {name!r}. "
                "Leave out the file, or select other columns with columns=.",
            )
        if index < 0 or given is not None or (own := file.schema.field(index).type) == kind:
            continue
        if (wider := _holder(kind, own)) is None:
            raise Refusal(
                TypeError,
                f"is {own} in the file {file.path}, but {kind} in {origin.path}. "
                "Give the files one type, or pass a pyarrow dataset with a schema to cast to.",
            ).inside(name)
        kind, origin = wider, origin if wider == kind else file
    return pa.field(name, kind if given is None else given)


def _holder(a: Any, b: Any) -> Any:
    """The type for both, if they differ only in how they are stored or where one has no values."""
    types, both = pa.types, (a, b)
    if a == b or types.is_null(a) or types.is_null(b):
        return b if types.is_null(a) else a
    if all(map(types.is_dictionary, both)):
        index = max(a.index_type, b.index_type, key=lambda kind: kind.bit_width)
        values = _holder(a.value_type, b.value_type)
        return None if values is None else pa.dictionary(index, values)
    if any(map(types.is_dictionary, both)):
        return _holder(*(kind.value_type if types.is_dictionary(kind) else kind for kind in both))
    if all(kind in (pa.string(), pa.large_string(), pa.string_view()) for kind in both):
        return pa.large_string()
    if all(kind in (pa.binary(), pa.large_binary(), pa.binary_view()) for kind in both):
        return pa.large_binary()
    if all(types.is_list(kind) or types.is_large_list(kind) for kind in both):
        inner = _holder(a.value_type, b.value_type)
        return None if inner is None else pa.large_list(inner)
    if all(map(types.is_struct, both)) and sorted(a.names) == sorted(b.names):
        fields = {field.name: _holder(field.type, b.field(field.name).type) for field in a}
        return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
    return None

"""The files of a pyarrow dataset as blocks. A block is a row group of Parquet, or another file."""

import contextlib
import os
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchferry._errors import Refusal, missing_extra
from torchferry.data._epochs.blocks import Blocks, Piece, Reader
from torchferry.data._table import opening
from torchferry.data._table.column_set import ColumnSet

try:
    import pyarrow as pa
    import pyarrow.dataset as ds
    import pyarrow.parquet as pq
except ImportError as error:
    raise missing_extra("data") from error


class _File(NamedTuple):
    fragment: Any
    # The size and the time of the last change, when its rows were counted.
    status: tuple[int, int] | None
    # Whether it is Parquet, and stores each column with the type that it has in the dataset.
    is_plain: bool


class Files(Blocks):
    """A `pyarrow.dataset.Dataset`, or paths of Parquet files and folders."""

    def __init__(self, data: Any, names: list[Hashable] | None) -> None:
        self.data = dataset = data if isinstance(data, ds.Dataset) else _discover(data)
        try:
            fragments = list(dataset.get_fragments())
        except ValueError as error:
            advice = "Pass the dataset without its filter, or pass its to_table()."
            raise Refusal(ValueError, f"cannot be read file by file: {error} {advice}") from None
        if not fragments:
            raise Refusal(FileNotFoundError, "has no files. Check its path.")
        self.names = opening.select(dataset.schema.names, names)
        schemas = [_schema_of(fragment) for fragment in fragments]
        self._schema = pa.schema(_field(dataset.schema, n, fragments, schemas) for n in self.names)
        self._files: list[_File] = []
        blocks: list[tuple[int, int, int]] = []
        nbytes = 0
        for number, (fragment, schema) in enumerate(zip(fragments, schemas, strict=True)):
            with _naming(fragment):
                status, groups = _status(fragment), _groups(fragment)
            types = dict(zip(schema.names, schema.types, strict=True))
            is_plain = all(types.get(field.name) == field.type for field in self._schema)
            is_plain = is_plain and isinstance(fragment, ds.ParquetFileFragment)
            # To Parquet's own reader, a dot leads into a struct.
            is_plain = is_plain and not any("." in name for name in self._schema.names)
            self._files.append(_File(fragment, status, is_plain))
            blocks += [(number, group, rows) for group, rows, _ in groups]
            nbytes += sum(size for _, _, size in groups)
        self._blocks = np.array(blocks, np.int64).reshape(-1, 3)
        self.sizes = self._blocks[:, 2]
        # Encodings make the stored size less than that in memory, which a type gives at least.
        stored = nbytes / max(int(self.sizes.sum()), 1) * len(self.names) / len(dataset.schema)
        self.row_bytes = max(stored, sum(map(_least_bytes, self._schema.types)))

    def identity(self) -> object:
        files = [
            (os.path.basename(_path(f.fragment)), f.status and f.status[0]) for f in self._files
        ]
        return super().identity(), files

    def reader(self, names: list[Hashable] | None = None) -> Reader:
        schema = pa.schema(map(self._schema.field, opening.select(self.names, names)))
        # The block in which one window ends is the one in which the next begins.
        rest: dict[int, Any] = {}

        def read(pieces: Sequence[Piece]) -> ColumnSet:
            parts = []
            for block, start, stop in pieces:
                table = rest[block] if block in rest else self._read(block, schema)
                parts.append(table.slice(start, stop - start))
                rest.clear()
                if stop < table.num_rows:
                    rest[block] = table
            return ColumnSet.open(pa.concat_tables(parts), None)

        return read

    def _read(self, block: int, schema: Any) -> Any:
        number, group, rows = self._blocks[block].tolist()
        fragment, status, is_plain = self._files[number]
        with _naming(fragment):
            if _status(fragment) != status:
                raise OSError("it was changed or removed after its rows were counted")
            if is_plain and fragment.format.equals(ds.ParquetFileFormat()):
                with fragment.open() as file:
                    parquet = pq.ParquetFile(file, metadata=fragment.metadata)
                    table = parquet.read_row_group(group, schema.names)
                table = pa.Table.from_arrays(table.columns, schema=schema)
            else:
                part = fragment if group < 0 else fragment.subset(row_group_ids=[group])
                table = part.to_table(schema=schema)
            if table.num_rows != rows:
                raise OSError(f"it gave {table.num_rows} rows where it had {rows}")
        return table


def _discover(paths: Any) -> Any:
    listed = isinstance(paths, (list, tuple))
    source = list(map(os.fspath, paths)) if listed else os.fspath(paths)
    try:
        return ds.dataset(source)
    except FileNotFoundError as error:
        raise Refusal(FileNotFoundError, f"names {error}, which does not exist.") from None
    except (OSError, pa.ArrowException) as error:  # pyarrow names the file
        raise Refusal(OSError, f"cannot be read: {error}") from None


def _path(fragment: Any) -> str:
    return str(getattr(fragment, "path", "a table in memory"))


@contextlib.contextmanager
def _naming(fragment: Any) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        if isinstance(error, MemoryError):
            raise
        kind = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
        problem = f"has the file {_path(fragment)}, which cannot be read: {error}"
        raise Refusal(kind, f"{problem.rstrip('. ')}. Repair it, or leave it out.") from None


def _schema_of(fragment: Any) -> Any:
    with _naming(fragment):
        return fragment.physical_schema


def _status(fragment: Any) -> tuple[int, int] | None:
    if getattr(fragment, "filesystem", None) is None:
        return None
    info = fragment.filesystem.get_file_info(fragment.path)
    return info.size, info.mtime_ns


def _groups(fragment: Any) -> list[tuple[int, int, int]]:
    """The number, the rows and the bytes of each row group. Any other file is one, of number -1."""
    if isinstance(fragment, ds.ParquetFileFragment):
        return [(group.id, group.num_rows, group.total_byte_size) for group in fragment.row_groups]
    status = _status(fragment)
    return [(-1, fragment.count_rows(), status[0] if status else 0)]


def _field(declared: Any, name: Any, fragments: list[Any], schemas: list[Any]) -> Any:
    """The field of one column, which every file must have, and with one type."""
    kind = declared.field(name).type
    # pyarrow takes the types of the first file, unless it was given a schema to cast to.
    is_cast = name in schemas[0].names and schemas[0].field(name).type != kind
    origin = fragments[0]
    for fragment, schema in zip(fragments, schemas, strict=True):
        index = schema.get_field_index(name)
        if index < 0 and name not in ds.get_partition_keys(fragment.partition_expression):
            raise Refusal(
                ValueError,
                f"has the file {_path(fragment)}, which lacks the column {name!r}. "
                "Leave out the file, or select other columns with columns=.",
            )
        if index < 0 or is_cast or (own := schema.field(index).type) == kind:
            continue
        if (wider := _holder(kind, own)) is None:
            raise Refusal(
                TypeError,
                f"is {own} in the file {_path(fragment)}, but {kind} in {_path(origin)}. "
                "Give the files one type, or pass a pyarrow dataset with a schema to cast to.",
            ).inside(name)
        kind, origin = wider, origin if wider == kind else fragment
    return pa.field(name, kind)


def _holder(a: Any, b: Any) -> Any:
    """The type for both, if they differ only in the size of offsets or where one has no values."""
    types = pa.types
    if a == b or types.is_null(a) or types.is_null(b):
        return b if types.is_null(a) else a
    if all(types.is_string(kind) or types.is_large_string(kind) for kind in (a, b)):
        return pa.large_string()
    if all(types.is_list(kind) or types.is_large_list(kind) for kind in (a, b)):
        inner = _holder(a.value_type, b.value_type)
        return None if inner is None else pa.large_list(inner)
    if types.is_dictionary(a) and types.is_dictionary(b) and a.value_type == b.value_type:
        return max(a, b, key=lambda kind: kind.index_type.bit_width)
    return None


def _least_bytes(kind: Any) -> float:
    if pa.types.is_fixed_size_list(kind):
        return float(kind.list_size * _least_bytes(kind.value_type))
    return float(kind.bit_width / 8 if pa.types.is_primitive(kind) and kind != pa.null() else 16)

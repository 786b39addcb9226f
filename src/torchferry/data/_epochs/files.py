"""The files of a pyarrow dataset as blocks. A block is a row group of Parquet, or another file."""

import contextlib
import os
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchferry._errors import Refusal, missing_extra
from torchferry.data._epochs.blocks import Blocks, Piece, Reader
from torchferry.data._table import lent, opening
from torchferry.data._table.column_set import ColumnSet
from torchferry.data._table.columns import map_columns

try:
    import pyarrow as pa
    import pyarrow.dataset as ds
    import pyarrow.parquet as pq

    from torchferry.data._epochs import schemas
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
        found = list(map(_inspect, fragments))
        parts = [
            schemas.Stored(
                _path(f),
                schema,
                ds.get_partition_keys(f.partition_expression),
                any(rows for _, rows, _ in groups),
            )
            for f, (schema, _, groups) in zip(fragments, found, strict=True)
        ]
        self._schema = schemas.common_schema(dataset.schema, parts, names)
        self.names = self._schema.names
        self._files: list[_File] = []
        blocks: list[tuple[int, int, int]] = []
        nbytes = 0
        for number, fragment in enumerate(fragments):
            schema, status, groups = found[number]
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
        width = max(1, *(len(part.schema) for part in parts))
        stored = nbytes / max(int(self.sizes.sum()), 1) * len(self.names) / width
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
            columns = opening.Opener().fields(opening.named_columns(pa.concat_tables(parts), None))
            return ColumnSet(map_columns(lent.settled, columns))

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
    source = list(map(_anchored, paths)) if listed else _anchored(paths)
    try:
        dataset = ds.dataset(source)
        # Some writers store the keys in the files too, with types that folder names do not tell.
        if isinstance(source, str) and _folder_keys(source, dataset) - set(dataset.schema.names):
            return ds.dataset(source, partitioning="hive")
        return dataset
    except FileNotFoundError as error:
        raise Refusal(FileNotFoundError, f"names {error}, which does not exist.") from None
    except (OSError, pa.ArrowException) as error:  # pyarrow names the file
        raise Refusal(OSError, f"cannot be read: {error}") from None


def _anchored(path: str | os.PathLike[str]) -> str:
    """A path or URI that names the same files after the working directory has changed."""
    text = os.fspath(path)
    return text if not text or ":/" in text else os.path.join(os.getcwd(), text)


def _folder_keys(root: str, dataset: Any) -> set[str]:
    """The keys of the folders under `root` that have names such as ``day=3``."""
    paths = (os.path.relpath(file, root.split("://")[-1]) for file in dataset.files)
    folders = {folder for path in paths for folder in path.split(os.sep)[:-1]}
    return {folder.partition("=")[0] for folder in folders if "=" in folder}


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


def _inspect(fragment: Any) -> tuple[Any, tuple[int, int] | None, list[tuple[int, int, int]]]:
    with _naming(fragment):
        return fragment.physical_schema, _status(fragment), _groups(fragment)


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


def _least_bytes(kind: Any) -> float:
    if pa.types.is_fixed_size_list(kind):
        return float(kind.list_size * _least_bytes(kind.value_type))
    return float(kind.bit_width / 8 if pa.types.is_primitive(kind) and kind != pa.null() else 16)

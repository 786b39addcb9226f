"""Replaces the dictionary-encoded values of an Arrow column with integer codes."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa


def has_dictionary(kind: pa.DataType) -> bool:
    """Whether `kind` is a dictionary type, or lists of one to any depth."""
    while hasattr(kind, "value_field"):
        kind = kind.value_type
    return hasattr(kind, "index_type")


def encode(column: pa.Array | pa.ChunkedArray) -> tuple[pa.ChunkedArray, pa.Array]:
    """`column` with int64 codes for its values, and the value of each code.

    Each chunk has a dictionary of its own. Values are numbered as they first appear in those,
    so a column with one dictionary keeps its indices.
    """
    import pyarrow as pa

    chunks = getattr(column, "chunks", [column]) or [pa.nulls(0, column.type)]
    dictionaries, starts, size = [_dictionary(chunks[0])], [], 0
    for dictionary in map(_dictionary, chunks):
        if not dictionary.equals(dictionaries[-1]):
            size += len(dictionaries[-1])
            dictionaries.append(dictionary)
        starts.append(size)
    numbering = pa.concat_arrays(dictionaries).dictionary_encode()
    codes = numbering.indices.cast(pa.int64())
    coded = [_with_codes(chunk, codes[start:]) for chunk, start in zip(chunks, starts, strict=True)]
    return pa.chunked_array(coded), numbering.dictionary


def _dictionary(array: pa.Array) -> pa.Array:
    return _dictionary(array.values) if hasattr(array.type, "value_field") else array.dictionary


def _with_codes(array: pa.Array, codes: pa.Array) -> pa.Array:
    """`array` with ``codes[i]`` in place of the entry `i` of its dictionary."""
    import pyarrow as pa

    kind = array.type
    if not hasattr(kind, "value_field"):
        return codes.take(array.indices)
    values = _with_codes(array.values, codes)
    if pa.types.is_fixed_size_list(kind):
        coded = pa.list_(values.type, kind.list_size)
    else:
        makers = (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)
        coded = next(made for make in makers if (made := make(values.type)).id == kind.id)
    buffers = array.buffers()[: kind.num_buffers]
    return pa.Array.from_buffers(coded, len(array), buffers, offset=array.offset, children=[values])

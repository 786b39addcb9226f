"""Columns whose rows can be taken in any order, without a copy of the rest."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from torchferry import _readers
from torchferry._build import batches, nested
from torchferry._build.eager import EAGER
from torchferry._build.selection import Columns
from torchferry._compat import modes
from torchferry._convert import write
from torchferry._errors import Refusal, a_type, each
from torchferry._memory.sources import check_source, keep_mapped
from torchferry._native import core as native
from torchferry._readers import join, rows, tensor_memory
from torchferry._readers.libraries import arrow_codes
from torchferry._readers.source import (
    MISSING,
    Block,
    Dense,
    OnDevice,
    Ragged,
    Table,
    fresh,
    in_blocks,
)
from torchferry._rules import dtypes
from torchferry._rules.layout import padding
from torchferry._rules.options import Options

_TAKEN = "was taken from a column"
# With a pad value, a reader tells a missing row from a row of missing elements.
_READING = Options("Rows", pad=0, real=torch.float64)


class _Column:
    """What all kinds of column have in common. Each kind says how to `take` rows."""

    length: int
    holds_numbers = True

    def take(self, indices: np.ndarray) -> Any:
        """A copy of these rows, as anything that has a reader."""
        raise NotImplementedError

    def values(self, indices: np.ndarray) -> list[Any]:
        return rows.values(self.take(indices))

    def batch(self, indices: np.ndarray, options: Options) -> object:
        if not self.holds_numbers:
            return None
        source = join.join([self.take(indices)], options)
        return nested.build(source, options, EAGER) if isinstance(source, (Dense, Ragged)) else None


class _Array(_Column):
    """One array of any dtype and layout, perhaps with a mask."""

    def __init__(self, array: np.ndarray, missing: np.ndarray | None = None) -> None:
        self._array, self._missing = keep_mapped(array), missing
        self.length = len(array)
        self.holds_numbers = bool(dtypes.number_kind(array.dtype))

    def take(self, indices: np.ndarray) -> Dense:
        check_source(self._array)
        taken = self._array[indices]
        if self._missing is None:
            return fresh(taken, _TAKEN)
        block = Block(taken, self._missing[indices])
        return in_blocks(taken.shape, taken.dtype, MISSING, lambda: iter([block]))


class _Chunks(_Column):
    """Numbers with none missing, in arrays that are only read. The C core gathers them.

    Each row is an entry of an array or, given the `lengths` of the rows in each array, a run of
    entries.
    """

    def __init__(self, arrays: list[np.ndarray], lengths: list[np.ndarray] | None = None) -> None:
        self._checked = arrays[-1]  # a file is cut from its end
        self._arrays = tuple(map(keep_mapped, arrays))
        self._dtype, self._inner = dtypes.native(arrays[0].dtype), arrays[0].shape[1:]
        self._first_rows = np.cumsum([0, *map(len, lengths or arrays)])
        self._offsets = None if lengths is None else np.concatenate([[0], *lengths]).cumsum()
        self.length = int(self._first_rows[-1])

    def _locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any, int]:
        check_source(self._checked)
        return native.locate(indices, self._first_rows, self._offsets)

    def take(self, indices: np.ndarray) -> Dense | Ragged:
        which, starts, lengths, _ = self._locate(indices)
        if lengths is None:
            taken = np.empty((len(indices), *self._inner), self._dtype)
            self._gather(taken[:, None], which, starts)
            return fresh(taken, _TAKEN)
        edges = np.concatenate([[0], lengths.cumsum()])
        flat = np.empty((edges[-1], *self._inner), self._dtype)
        entries = np.arange(len(flat)) + (starts - edges[:-1]).repeat(lengths)
        self._gather(flat[:, None], which.repeat(lengths), entries)

        def read_rows() -> list[Dense | Ragged | None]:
            return [fresh(flat[start:stop], _TAKEN) for start, stop in pairwise(edges.tolist())]

        return Ragged(self._dtype, read_rows, fresh(flat, _TAKEN), lengths)

    def _gather(self, out: np.ndarray, which: np.ndarray, starts: np.ndarray) -> None:
        is_done = native.gather(out, self._arrays, which=which, starts=starts)
        assert is_done, "there is no cast"

    def batch(self, indices: np.ndarray, options: Options) -> object:
        """Gathered, cast and padded in one pass, into the memory of the batch."""
        dtype = options.array_dtype(self._dtype)
        is_ragged = self._offsets is not None
        if (
            options.nan_is_missing
            or dtype not in dtypes.TO_TORCH
            or (options.pad is None if is_ragged else _is_arranged(self._inner, options))
            or modes.is_intercepted()
        ):
            return super().batch(indices, options)
        pad = None if options.pad is None else write.scalar("pad", options.pad, dtype)
        which, starts, lengths, longest = self._locate(indices)
        arrangement, shape = options.arrangement if is_ragged else None, self._inner
        if is_ragged:
            width = longest if arrangement is None else padding.width_for(arrangement, longest)
            if width < longest:
                return None
            shape = (width, *shape)
        tensor, out = write.allocate((len(indices), *shape), dtype, options)
        left = arrangement is not None and arrangement.side == "left"
        out = out if is_ragged else out[:, None]
        if not native.gather(
            out, self._arrays, which=which, starts=starts, lengths=lengths, pad=pad, left=left
        ):
            return super().batch(indices, options)
        return tensor if arrangement is None else _with_siblings(tensor, lengths, options)


def _is_arranged(row_shape: tuple[int, ...], options: Options) -> bool:
    """Whether a Pad acts on rows of one shape. One for all fields passes over single numbers."""
    return options.arrangement is not None and (bool(row_shape) or "pad" in options.named)


def _with_siblings(tensor: torch.Tensor, lengths: np.ndarray, options: Options) -> object:
    """`tensor`, whose rows are padded, with the fields that its Pad asks for."""
    pad, siblings = options.arrangement, {}
    assert pad is not None
    if pad.mask is not None:
        siblings[pad.mask], out = write.allocate(tuple(tensor.shape[:2]), np.dtype(bool), options)
        real, starts = np.ones(out.shape[1], bool), np.zeros_like(lengths)
        native.gather(
            out,
            (real,),
            starts=starts,
            lengths=lengths,
            pad=np.array(False),
            left=pad.side == "left",
        )
    if pad.lengths is not None:
        siblings[pad.lengths] = torch.tensor(lengths)
    return padding.Padded(tensor, siblings) if siblings else tensor


class _Arrow(_Column):
    """Arrow data that NumPy cannot view, such as text. Only the rows that are taken are decoded."""

    def __init__(self, column: Any, holds_numbers: bool) -> None:
        self._chunks = column.chunks
        self._first_rows = np.cumsum([0, *map(len, self._chunks)])
        self.length, self.holds_numbers = len(column), holds_numbers
        self._is_text = _is_text(column.type)

    def _locate(self, indices: np.ndarray) -> list[tuple[Any, int]]:
        which = self._first_rows[1:].searchsorted(indices, "right")
        chunks = [self._chunks[number] for number in which.tolist()]
        return list(zip(chunks, (indices - self._first_rows[which]).tolist(), strict=True))

    def take(self, indices: np.ndarray) -> Any:
        pa = sys.modules["pyarrow"]
        if len(self._chunks) == 1:  # with more, pyarrow's take would first join them all
            with contextlib.suppress(pa.ArrowNotImplementedError):
                return self._chunks[0].take(indices)
        slices = [chunk.slice(index, 1) for chunk, index in self._locate(indices)]
        try:
            return pa.concat_arrays(slices)
        except pa.ArrowException:  # such as dictionaries that are too large to merge
            return pa.chunked_array(slices)

    def values(self, indices: np.ndarray) -> list[Any]:
        if self._is_text:
            return [chunk[index].as_py() for chunk, index in self._locate(indices)]
        return super().values(indices)


class _Tensor(_Column):
    """A tensor on any device. Gradients reach it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self.length = tensor, tensor.size(0)

    def take(self, indices: np.ndarray) -> torch.Tensor:
        tensor_memory.check_memory(self._tensor)
        on_device = torch.as_tensor(indices, device=self._tensor.device)
        return tensor_memory.to_dense(self._tensor.index_select(0, on_device))

    def values(self, indices: np.ndarray) -> list[Any]:
        return [row.clone() for row in self.take(indices)]  # each with a storage of its own

    def batch(self, indices: np.ndarray, options: Options) -> object:
        taken = self.take(indices)
        asks_more = options.pad is not None or options.nan_is_missing or modes.is_intercepted()
        if asks_more or options.tensor_dtype(taken.dtype) != taken.dtype:
            return nested.build(taken, options, EAGER)
        return taken


class _Objects(_Column):
    """Python objects. A list of numbers is given as an array, as a row of any other column is."""

    holds_numbers = False

    def __init__(self, items: Sequence[Any] | np.ndarray) -> None:
        self._items, self.length = items, len(items)

    def values(self, indices: np.ndarray) -> list[Any]:
        return [_own_value(self._items[index]) for index in indices.tolist()]


def _own_value(item: Any) -> Any:
    if isinstance(item, (np.ndarray, torch.Tensor)):
        return item.copy() if isinstance(item, np.ndarray) else item.clone()
    if type(item) is not list or not item or isinstance(item[0], torch.Tensor):
        return item
    numbers = EAGER.try_core(item, _READING._replace(pad=None))
    return dtypes.view_as_array(numbers) if isinstance(numbers, torch.Tensor) else list(item)


class _Categories(_Column):
    """A categorical column, whose codes are numbered over all of its rows."""

    def __init__(self, values: _Column, whole: object) -> None:
        self._values, self._whole, self.length = values, whole, values.length

    @functools.cached_property
    def codes(self) -> _Column:
        return _described(_readers.read(self._whole, _READING._replace(codes=True)))

    def values(self, indices: np.ndarray) -> list[Any]:
        return self._values.values(indices)

    def batch(self, indices: np.ndarray, options: Options) -> object:
        if not options.codes:
            return self._values.batch(indices, options)
        with contextlib.suppress(Refusal):
            if (made := self.codes.batch(indices, options)) is not None:
                return made
        return batches.field(self.codes.values(indices), options, EAGER)


class Decoded(_Column):
    """A column of a Hugging Face dataset whose rows its features decode, such as images."""

    holds_numbers = False

    def __init__(self, column: Any, features: Any, name: str) -> None:
        self._stored, self._features, self._name = _Arrow(column, False), features, name
        self.length = len(column)

    def values(self, indices: np.ndarray) -> list[Any]:
        stored = self._stored.take(indices).to_pylist()
        return list(self._features.decode_column(stored, self._name))


def open_columns(columns: Mapping[Any, object]) -> Columns:
    """Each of `columns`, ready to take rows from. A table or a struct among them is a dict."""
    return dict(zip(columns, each(_open, columns, columns.values()), strict=True))


def lengths(columns: Columns, path: tuple[object, ...] = ()) -> dict[tuple[object, ...], int]:
    """The number of rows of each column, by its path."""
    found: dict[tuple[object, ...], int] = {}
    for name, column in columns.items():
        place = (*path, name)
        found |= {place: column.length} if isinstance(column, _Column) else lengths(column, place)  # type: ignore[arg-type]
    return found


def _open(x: Any) -> _Column | Columns:
    if isinstance(x, _Column):
        return x
    if isinstance(x, (list, tuple, range)):
        return _Objects(x)
    if isinstance(x, torch.Tensor):
        if x.ndim == 0:
            raise _no_rows()
        return _Objects(x.unbind()) if x.is_nested else _Tensor(x)
    chunked = _as_arrow(x)
    if chunked is not None:
        column = _from_arrow(chunked)
        is_categorical = arrow_codes.has_dictionary(chunked.type)
    else:
        source = _readers.read(x, _READING)
        if isinstance(source, Table) or (source is None and isinstance(x, Mapping)):
            return open_columns(x if source is None else source.columns)
        if not isinstance(source, (Dense, Ragged, OnDevice)):
            advice = "Pass a dense array, a tensor, or a list with an item for each row."
            raise Refusal(TypeError, f"is {a_type(x)}, which is not a column. {advice}")
        column = _described(source)
        is_categorical = getattr(getattr(x, "dtype", None), "name", None) == "category"
    if not is_categorical:
        return column
    categories = _Categories(column, x)
    if x is not chunked:
        _ = categories.codes  # now, since polars can hang in a forked worker
    return categories


def _no_rows() -> Refusal:
    return Refusal(ValueError, "has no dimensions, and a column needs one for its rows.")


def _described(source: Any) -> _Column:
    if isinstance(source, OnDevice):
        return _Tensor(source.tensor)
    if isinstance(source, Dense) and not source.shape:
        raise _no_rows()
    if (chunks := _from_views([source])) is not None:
        return chunks
    if isinstance(source, Ragged):
        return _Objects(rows.values(source))
    array, missing = rows.whole(source)
    return _Objects(array) if array.dtype.kind == "O" else _Array(array, missing)


def _as_arrow(x: Any) -> Any:
    """`x` as a chunked array if it is stored as Arrow data, unless it holds structs."""
    pd, pl = sys.modules.get("pandas"), sys.modules.get("polars")
    if pd is not None and isinstance(getattr(x, "dtype", None), (pd.ArrowDtype, pd.StringDtype)):
        with contextlib.suppress(ImportError):
            x = getattr(x, "array", x).__arrow_array__()
    elif pl is not None and isinstance(x, pl.Series) and x.dtype not in (pl.Object, pl.Int128):
        with contextlib.suppress(ImportError):
            x = importlib.import_module("pyarrow").chunked_array(x)
    pa = sys.modules.get("pyarrow")
    if pa is None or not isinstance(x, (pa.Array, pa.ChunkedArray)) or pa.types.is_struct(x.type):
        return None
    return x if isinstance(x, pa.ChunkedArray) else pa.chunked_array([x])


def _is_text(kind: Any) -> bool:
    kind = kind.value_type if hasattr(kind, "index_type") else kind
    return str(kind).removeprefix("large_").startswith(("string", "binary"))


def _from_arrow(column: Any) -> _Column:
    sample = None if _is_text(column.type) else _readers.read(column[:0], _READING)
    holds_numbers = isinstance(sample, (Dense, Ragged)) and bool(dtypes.number_kind(sample.dtype))
    if holds_numbers and not column.null_count:
        chunks = _from_views(_readers.read(c, _READING) for c in column.chunks if len(c))
        if chunks is not None:
            return chunks
    return _Arrow(column, holds_numbers)


def _from_views(sources: Iterable[Any]) -> _Chunks | None:
    """The column of `sources`, if each is an array of plain numbers, or rows that lie in one."""
    parts: list[tuple[np.ndarray, np.ndarray | None]] = []
    for source in sources:
        is_ragged = isinstance(source, Ragged)
        flat = source.flat if is_ragged else source
        if (
            flat is None
            or flat.array is None
            or not flat.is_typed
            or flat.dtype not in dtypes.TO_TORCH
        ):
            return None
        if is_ragged and (source.row_lengths() < 0).any():
            return None
        parts.append((flat.array, source.row_lengths() if is_ragged else None))
    if all(n is None for _, n in parts) and len({array.shape[1:] for array, _ in parts}) == 1:
        return _Chunks([array for array, _ in parts])
    # In a column of lists, the rows of a chunk may happen to have one length.
    runs = [(array, n) if n is not None else _as_runs(array) for array, n in parts]
    if len({array.shape[1:] for array, _ in runs}) != 1:
        return None
    return _Chunks([array for array, _ in runs], [n for _, n in runs])


def _as_runs(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count, width, *inner = array.shape
    return array.reshape(count * width, *inner), np.full(count, width)

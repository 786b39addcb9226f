"""Batches of tensors from spans of blocks."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from torchferry._convert import write
from torchferry._errors import Refusal
from torchferry._rules import dtypes
from torchferry.ray import _blocks, _columns
from torchferry.ray._blocks import Piece, Span
from torchferry.ray._options import Options

# Up to this size a copy costs no more than sharing, and does not hold on to its block.
_COPY_BYTES = 1 << 16


class Converter:
    """Converts the batches of one dataset for the public function `function`."""

    def __init__(
        self, function: str, options: Options, types: Mapping[str, pa.DataType] | None = None
    ) -> None:
        self.options = options
        self._function = function
        self._types = dict(types or {})
        self._schema: pa.Schema | None = None
        self._by_name: dict[str, Options] = {}
        self._copy_bytes = -1 if options.copy is False or options.moves else _COPY_BYTES

    def read(self, block: Any) -> list[Span]:
        """The rows of an Arrow or pandas block."""
        table = _blocks.as_table(block)
        if self._schema is None or table.schema != self._schema:
            for name, count in Counter(table.column_names).items():
                if count > 1:
                    raise ValueError(
                        f"{self._function}: batch has {count} columns named {name!r}. "
                        "Rename all but one."
                    )
            self._types |= {f.name: f.type for f in table.schema if not _blocks.is_untyped(f.type)}
            self._schema = table.schema
        return _blocks.read_table(table, self._types)

    def convert_table(self, table: pa.Table) -> dict[str, Any]:
        """All of `table` as one batch."""
        spans = self.read(table)
        if not spans:
            spans = [Span({field.name: pa.nulls(0, field.type) for field in table.schema}, 0, 0, 0)]
        return self.convert(spans)

    def convert(self, spans: list[Span]) -> dict[str, Any]:
        """One batch. Each tensor has a storage and a version counter of its own."""
        try:
            return self._convert_span(spans[0]) if len(spans) == 1 else self._join_spans(spans)
        except Refusal as refusal:
            # The shared conversion names its own arguments.
            refusal.problem = refusal.problem.replace("dtype=", "dtypes=")
            raise refusal.error(self._function, "batch") from None

    def _convert_span(self, span: Span) -> dict[str, Any]:
        columns, start, stop, _ = span
        by_name = self._options_of(columns)
        batch = {}
        # This loop is most of the cost of a batch of scalars, so it avoids calls.
        for name, column in columns.items():
            piece, options = column[start:stop], by_name[name]
            if type(piece) is not np.ndarray or piece.nbytes > self._copy_bytes:
                batch[name] = _columns.convert(name, [piece], options)
            elif options.dtype is None:
                batch[name] = torch.from_numpy(piece.copy())
            else:
                batch[name] = _cast(name, piece, options.dtype)
        return batch

    def _join_spans(self, spans: list[Span]) -> dict[str, Any]:
        names = _columns.all_names([span.columns for span in spans])
        by_name = self._options_of(names)

        def pieces(name: str) -> list[Piece]:
            return [
                columns[name][start:stop] if name in columns else pa.nulls(stop - start)
                for columns, start, stop, _ in spans
            ]

        return {name: _columns.convert(name, pieces(name), by_name[name]) for name in names}

    def _options_of(self, columns: dict[str, Any]) -> dict[str, Options]:
        if not self._by_name.keys() >= columns.keys():
            self.options.check_names(columns)
            self._by_name |= {name: self.options.for_column(name) for name in columns}
        return self._by_name


def _cast(name: str, numbers: NDArray[Any], dtype: torch.dtype) -> torch.Tensor:
    try:
        return dtypes.view_as_tensor(write.copy_array(numbers, dtypes.TO_NUMPY[dtype]))
    except Refusal as refusal:
        refusal.inside(name)
        raise

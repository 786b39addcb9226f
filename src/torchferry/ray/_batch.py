"""Batches of tensors from spans of blocks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from torchferry import _dtypes
from torchferry._errors import Refusal
from torchferry.ray import _blocks, _columns
from torchferry.ray._blocks import Piece, Span
from torchferry.ray._options import Options

# Up to this size a copy costs no more than sharing, and does not hold on to its block.
_COPY_BYTES = 1 << 16
_JAGGED = ", or tensor's layout=torch.jagged"


class Converter:
    """Converts the batches of one dataset for the public function `function`."""

    def __init__(
        self, function: str, options: Options, types: Mapping[str, pa.DataType] | None = None
    ) -> None:
        self.options = options
        self._function = function
        self._types = dict(types or {})
        self._column_options: dict[str, Options] = {}

    def read(self, block: Any) -> list[Span]:
        """The rows of an Arrow or pandas block."""
        table = _blocks.as_table(block)
        for name, kind in zip(table.column_names, table.schema.types, strict=True):
            if not _blocks.is_untyped(kind):
                self._types[name] = kind
        return _blocks.read_table(table, self._types)

    def convert_table(self, table: pa.Table) -> dict[str, Any]:
        """All of `table` as one batch."""
        empty = zip(table.column_names, table.schema.types, strict=True)
        spans = self.read(table) or [Span({n: pa.nulls(0, kind) for n, kind in empty}, 0, 0, 0)]
        return self.convert(spans)

    def convert(self, spans: list[Span]) -> dict[str, Any]:
        """One batch. Each tensor has a storage and a version counter of its own."""
        names = (
            spans[0].columns if len(spans) == 1 else _columns.all_names([s.columns for s in spans])
        )
        try:
            if not self._column_options.keys() >= names.keys():
                self.options.check_names(names)
                self._column_options |= {name: self.options.for_column(name) for name in names}
            return {name: self._column(name, spans) for name in names}
        except Refusal as refusal:
            # The shared conversion names its own arguments.
            refusal.problem = refusal.problem.replace("dtype=", "dtypes=").replace(_JAGGED, "")
            raise refusal.error(self._function, "batch") from None

    def _column(self, name: str, spans: list[Span]) -> Any:
        options = self._column_options[name]
        if len(spans) == 1:
            columns, start, stop, _ = spans[0]
            piece = columns[name][start:stop]
            if _is_plain_copy(piece, options):
                return _dtypes.view_as_tensor(piece.copy())
            pieces = [piece]
        else:
            pieces = [
                columns[name][start:stop] if name in columns else pa.nulls(stop - start)
                for columns, start, stop, _ in spans
            ]
        return _columns.convert(name, pieces, options)


def _is_plain_copy(piece: Piece, options: Options) -> bool:
    return (
        type(piece) is np.ndarray
        and piece.nbytes < _COPY_BYTES
        and options.dtype is None
        and options.device is None
        and options.copy is not False
        and not options.pin_memory
    )

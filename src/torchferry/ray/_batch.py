"""Batches of tensors from spans of blocks."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from torchferry import _tree
from torchferry._build import joined
from torchferry._convert import write
from torchferry._convert.devices import Transfer
from torchferry._errors import Refusal
from torchferry._formats import format1
from torchferry._memory.batches import hand_over
from torchferry._readers import join
from torchferry._rules import dtypes
from torchferry._rules.options import Options, parse
from torchferry.ray._blocks import BlockReader, BlockRows

# Up to this size a copy costs no more than sharing, and does not hold on to its block.
_COPY_BYTES = 1 << 16


class Converter:
    """Converts the batches of one dataset for the public `function`, whose `arguments` it checks.

    It may be made on a driver that lacks the `device`, and be sent to a worker that has it.
    """

    def __init__(
        self,
        function: str,
        arguments: Mapping[str, Any],
        device: Any = None,
        pin_memory: bool = False,
    ) -> None:
        self._arguments = dict(arguments)
        self.options = parse(function, arguments)._replace(device=_concrete(device))
        self._pin_memory = pin_memory
        self._plain: dict[Hashable, Options | None] = {}
        self.reader = BlockReader(self.options)
        # Whether tensors are pinned or sent to a device, either of which copies them.
        self.moves = pin_memory or self.options.device is not None
        if self.options.copy is False and self.moves:
            raise ValueError(
                f"{function}: copy=False, but pinning a batch or moving it to a device copies it. "
                "Pass copy=None."
            )
        if pin_memory and not torch.accelerator.is_available():
            raise RuntimeError(
                f"{function}: pin_memory=True needs an accelerator, and torch finds none. "
                "Pass pin_memory=False."
            )

    def __reduce__(self) -> tuple[object, ...]:
        options = self.options
        return Converter, (options.function, self._arguments, options.device, self._pin_memory)

    __setstate__ = format1.set_converter_state

    def read(self, block: Any) -> list[BlockRows]:
        """The rows of an Arrow or pandas block."""
        try:
            return self.reader.read(block)
        except Refusal as refusal:
            raise refusal.error(self.options.function, "batch") from None

    def convert_table(self, table: pa.Table) -> dict[str, Any]:
        """All of `table` as one batch."""
        spans = self.read(table)
        if not spans:
            spans = [
                BlockRows({field.name: pa.nulls(0, field.type) for field in table.schema}, 0, 0, 0)
            ]
        return self.convert(spans)

    def convert(self, spans: list[BlockRows]) -> dict[str, Any]:
        """One batch. Each tensor has a storage and a version counter of its own."""
        try:
            if len(spans) == 1 and self._plain.keys() >= spans[0].columns.keys():
                return self._convert_span(spans[0])
            tables = [{name: c[start:stop] for name, c in t.items()} for t, start, stop, _ in spans]
            fields = join.fields(tables, [span.stop - span.start for span in spans])
            batch = self._join(fields)
            if not self._plain.keys() >= fields.keys():
                _check_names(self.options, fields)
                self._plain |= {name: self._plain_options(name) for name in fields}
            return batch
        except Refusal as refusal:
            raise refusal.error(self.options.function, "batch") from None

    def _plain_options(self, name: Hashable) -> Options | None:
        """The options of a column, if a copy and a cast are all that they ask for."""
        options = self.options.field(name)
        asks_more = options.keep or options.nan_is_missing or options.arrangement is not None
        return None if asks_more or self.moves or options.copy is False else options

    def _convert_span(self, span: BlockRows) -> dict[str, Any]:
        columns, start, stop, _ = span
        batch: dict[Any, Any] = {}
        is_done = True
        # This loop is most of the cost of a batch of scalars, so it avoids calls.
        for name, column in columns.items():
            piece, options = column[start:stop], self._plain[name]
            if type(column) is not np.ndarray or piece.nbytes > _COPY_BYTES or options is None:
                batch[name], is_done = [piece], False
            elif options.dtype is None and options.casts is None:
                batch[name] = torch.from_numpy(piece.copy())
            else:
                batch[name] = _cast(name, piece, options)
        return batch if is_done else self._join(batch)

    def _join(self, fields: dict[Hashable, Any]) -> dict[str, Any]:
        options = self.options._replace(empty=hand_over.allocator())
        batch: dict[str, Any] = joined.table(fields, options)
        if options.device is not None:
            transfer = Transfer(options.device)
            batch = transfer.complete(_map_tensors(transfer.add, batch))
        elif self._pin_memory:
            batch = _map_tensors(torch.Tensor.pin_memory, batch)
        return batch


def _cast(name: str, numbers: np.ndarray, options: Options) -> torch.Tensor:
    try:
        return dtypes.view_as_tensor(write.copy_array(numbers, options.array_dtype(numbers.dtype)))
    except Refusal as refusal:
        raise refusal.inside(name) from None


def _check_names(options: Options, columns: Mapping[Hashable, object]) -> None:
    """Refuse a name that matched nothing. As in Ray, a mapping of every column may name more."""
    by_name = options.by_name or {}
    partial = {k: names for k, names in by_name.items() if not names.keys() >= columns.keys()}
    options._replace(by_name=partial).check_names()


def _map_tensors(fn: Callable[[torch.Tensor], torch.Tensor], batch: dict[str, Any]) -> Any:
    return _tree.map_leaves(lambda x: fn(x) if isinstance(x, torch.Tensor) else x, batch)


def _concrete(device: Any) -> torch.device | None:
    """`device` with its index, or None for the CPU."""
    target = torch.device("cpu" if device is None else device)
    if target.type == "cpu":
        return None
    # Without an index it means the current device of whichever thread converts the batch.
    if target.type == "cuda" and target.index is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return target

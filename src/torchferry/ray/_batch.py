"""Batches of tensors from the rows of blocks."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from torchferry._errors import Refusal
from torchferry._formats import format1
from torchferry._rules.options import Options, parse
from torchferry.data import _prefetch
from torchferry.data._table.columns import Fields
from torchferry.data._table.plan import Plan
from torchferry.ray._blocks import BlockReader, BlockRows
from torchferry.ray._columns import chunks_like, open_columns


class _Planned(NamedTuple):
    """The plan for batches of `size` rows of one block's `columns`."""

    columns: object
    size: int
    plan: Plan
    opened: Fields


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
        self.options = parse(function, arguments, real=torch.float64)
        # As it was given: without an index it means the device of whichever process loads this.
        self.given_device = torch.device("cpu" if device is None else device)
        self.device = _prefetch.with_index(device)
        self._pin_memory = pin_memory
        self._latest: _Planned | None = None
        self._has_checked_names = False
        self.reader = BlockReader(self.options)
        # Whether tensors are pinned or sent to a device, either of which copies them.
        self.moves = pin_memory or self.device is not None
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
        function = self.options.function
        return Converter, (function, self._arguments, self.given_device, self._pin_memory)

    __setstate__ = format1.set_converter_state

    def read(self, block: Any) -> list[BlockRows]:
        """The rows of an Arrow or pandas block."""
        try:
            return self.reader.read(block)
        except Refusal as refusal:
            raise refusal.error(self.options.function, "batch") from None

    def convert_table(self, table: pa.Table) -> dict[str, Any]:
        """All of `table` as one batch."""
        if not (parts := self.read(table)):
            parts = [BlockRows({f.name: pa.nulls(0, f.type) for f in table.schema}, 0, 0, 0)]
        return self.convert(parts)

    def convert(self, parts: list[BlockRows]) -> dict[str, Any]:
        """One batch. Each tensor has a storage and a version counter of its own."""
        try:
            size = sum(part.stop - part.start for part in parts)
            start = parts[0].start if len(parts) == 1 else 0
            rows = np.arange(start, start + size, dtype=np.int64)
            batch = self._of_whole_block(parts, rows) or self._plan_for(parts, size).run(rows)
            if not self._has_checked_names:
                _check_names(self.options, [name for part in parts for name in part.columns])
                self._has_checked_names = True
            if self.device is not None:
                batch = _prefetch.send(batch, self.device)
        except Refusal as refusal:
            raise refusal.error(self.options.function, "batch") from None
        if self._pin_memory and self.device is None:
            batch = _prefetch.map_tensors(torch.Tensor.pin_memory, batch)
        return batch

    def close(self) -> None:
        """Let go of the latest block, which its plan keeps in the object store."""
        self._latest = None

    def _of_whole_block(self, parts: list[BlockRows], rows: np.ndarray) -> dict[str, Any] | None:
        """The batch of a block that is used once, as those that Ray cuts are, if it is quick."""
        latest, block = self._latest, parts[0].columns
        if latest is None or latest.columns is None or latest.size != len(rows) or len(parts) > 1:
            return None
        is_whole = len(next(iter(block.values()), ())) == len(rows)
        chunks = chunks_like(latest.opened, block) if is_whole else None
        return None if chunks is None else latest.plan.run_on(chunks, rows)

    def _plan_for(self, parts: list[BlockRows], size: int) -> Plan:
        latest, block = self._latest, parts[0].columns if len(parts) == 1 else None
        if (
            latest is not None
            and block is not None
            and latest.columns is block
            and latest.size == size
        ):
            return latest.plan
        if block is None:
            tables = [{name: c[start:stop] for name, c in t.items()} for t, start, stop, _ in parts]
            columns = open_columns(tables, [part.stop - part.start for part in parts], size)
        else:
            columns = open_columns([block], [len(next(iter(block.values()), ()))], size)
        plan = latest.plan.on(columns) if latest else Plan(columns, self.options, check_names=False)
        self._latest = _Planned(block, size, plan, columns)
        return plan


def _check_names(options: Options, columns: list[str]) -> None:
    """Refuse a name that matched nothing. As in Ray, a mapping of every column may name more."""
    by_name = options.by_name or {}
    partial = {k: names for k, names in by_name.items() if not names.keys() >= set(columns)}
    options._replace(by_name=partial).check_names()


def train_device() -> torch.device | None:
    """The device of this Ray Train worker, or None in any other process."""
    # A worker of a TorchTrainer has this module loaded. It is slow to import, and optional.
    train = sys.modules.get("ray.train.torch")
    if train is not None:
        with contextlib.suppress(RuntimeError):  # raised outside a worker
            return torch.device(train.get_device())
    return None

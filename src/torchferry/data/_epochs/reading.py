"""Reads the windows of an epoch and gathers their batches, ahead of the loop where that pays."""

import contextlib
import functools
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from torchferry._errors import Refusal
from torchferry._rules.options import Options
from torchferry.data import _prefetch
from torchferry.data._categories import Numbering
from torchferry.data._epochs.blocks import Blocks
from torchferry.data._epochs.schedule import Schedule, Window
from torchferry.data._prefetch import Job
from torchferry.data._table.chunks import NumberColumn
from torchferry.data._table.column_set import ColumnSet
from torchferry.data._table.columns import CategoryColumn, Fields, Path, leaves
from torchferry.data._table.plan import Plan

Batch = dict[Any, Any]

# How many batches a thread keeps ready, where there is one.
_BATCHES_AHEAD = 2


class _Loaded(NamedTuple):
    """A window in memory, and the rows of each of its batches."""

    table: ColumnSet
    batches: Iterator[np.ndarray]


class Gatherer:
    """Makes batches of `blocks`. It keeps the plan of a table in memory for all epochs."""

    def __init__(self, blocks: Blocks, options: Options, is_shuffled: bool) -> None:
        self._blocks, self._options, self._is_shuffled = blocks, options, is_shuffled
        self._plan: Plan | None = None
        self._numbering = Numbering()
        # The first block gives the codes, whichever a rank or a worker reads first.
        self._has_numbering = False

    def batches(
        self, schedule: Schedule, seed: int, epoch: int, wanted: range, device: torch.device | None
    ) -> Generator[Batch, None, None]:
        """The `wanted` batches of an epoch."""
        read = self._blocks.reader()

        def load(window: Window, own: range) -> _Loaded:
            with reporting():
                return _Loaded(read(window.pieces), schedule.batches(seed, epoch, window, own))

        windows = schedule.windows(seed, epoch, wanted)
        is_costly = not self._blocks.is_in_memory
        loaded = _prefetch.ahead((Job(functools.partial(load, *w), is_costly) for w in windows), 1)
        # A DataLoader's worker is ahead of the loop already, and sends batches from its own thread.
        gathered = _prefetch.ahead(
            self._jobs(loaded, device), 0 if get_worker_info() else _BATCHES_AHEAD
        )
        with contextlib.closing(loaded), contextlib.closing(gathered):
            yield from gathered if device is None else map(_prefetch.receive, gathered)

    def _jobs(self, windows: Iterator[_Loaded], device: torch.device | None) -> Iterator[Job]:
        for table, batches in windows:
            # This overlaps with the reading of the next window, which takes longer.
            with reporting():
                plan = self._plan_for(table)
                plan.copy_stacks()
            row_bytes = _row_bytes(table)
            for rows in batches:
                is_costly = device is not None or len(rows) * row_bytes >= _prefetch.THREAD_BYTES
                yield Job(functools.partial(_gather, table, plan, rows, device), is_costly)
            del table, plan, batches  # before the window after the next is read

    def _plan_for(self, table: ColumnSet) -> Plan:
        if self._blocks.is_in_memory:
            self._plan = self._plan or table.plan(self._options, self._is_shuffled)
            return self._plan
        for path, column in _coded(table.columns, self._options):
            if not self._has_numbering:
                self._has_numbering = True
                self._plan_for(next(self._blocks.tables()))
            self._numbering.check(path, column.encoded().categories)
        return table.plan(self._options, self._is_shuffled, is_shared=False)


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Turns a Refusal of the data into the error of `Batches`."""
    try:
        yield
    except Refusal as refusal:
        raise refusal.error("Batches", "data") from None


def _coded(
    columns: Fields, options: Options, path: Path = ()
) -> Iterator[tuple[Path, CategoryColumn]]:
    """The categorical columns whose own codes are asked for."""
    for (name, column), own in zip(columns.items(), options.fields(list(columns)), strict=True):
        if isinstance(column, Fields):
            yield from _coded(column, own, (*path, name))
        elif isinstance(column, CategoryColumn) and own.codes and not own.keep:
            yield (*path, name), column


def _row_bytes(table: ColumnSet) -> float:
    numbers = [c for _, c in leaves(table.columns) if isinstance(c, NumberColumn) and c.length]
    return sum(sum(chunk.values.nbytes for chunk in c.chunks) / c.length for c in numbers)


def _gather(table: ColumnSet, plan: Plan, rows: np.ndarray, device: torch.device | None) -> Any:
    try:
        table.check_files()
        batch = plan.run(table.locate(rows))
        return batch if device is None else _prefetch.send(batch, device)
    except Refusal as refusal:
        raise refusal.error("Batches", "batch") from None

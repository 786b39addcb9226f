"""Which rows make each batch of an epoch. It follows from the seed and the epoch alone.

The blocks are put in an order and cut into windows, and each window into batches. Ranks and workers
then take parts of that one sequence of batches, so none needs to know what another does.
Stored states rely on this order: a change to it needs a new format.
"""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from torchferry._errors import Refusal
from torchferry._native import core as native
from torchferry.data._epochs.blocks import Piece
from torchferry.data._epochs.budgets import Budget, cut_by_budget
from torchferry.data._table.chunks import offsets_of

# What an order is drawn for.
_BLOCKS, _WINDOWS, _ROWS, _BATCHES = range(4)


class Window(NamedTuple):
    """Rows that are read together, and the number of rows in each of their batches."""

    number: int
    pieces: list[Piece]
    sizes: np.ndarray


class Schedule:
    """The epochs of blocks of `block_sizes` rows, in batches of `batch_size` or within `budgets`.

    Each of `ranks` gets `length` batches, in every epoch.
    """

    def __init__(
        self,
        block_sizes: np.ndarray,
        *,
        batch_size: int | None,
        budgets: Sequence[Budget],
        window: int,
        shuffle: bool,
        drop_last: bool,
        ranks: int,
    ) -> None:
        self._block_sizes, self._budgets, self._shuffle = block_sizes, budgets, shuffle
        self._first_rows = offsets_of(block_sizes)
        total = int(self._first_rows[-1])
        if batch_size is None:
            self._sizes = self._cut_by_budget(total, window, 1 if drop_last else ranks)
            self.length = sum(map(len, self._sizes)) // ranks
        else:
            sizes = _even_sizes(total, batch_size, ranks, drop_last)
            step = -(-window // batch_size) if window < total else max(len(sizes), 1)
            self._sizes = [sizes[start : start + step] for start in range(0, len(sizes), step)]
            if self._sizes and (dropped := total - int(sizes.sum())):
                # They take part in the shuffle, so that other rows are left out in each epoch.
                self._sizes[-1] = np.append(self._sizes[-1], dropped)
            self.length = len(sizes) // ranks

    def _cut_by_budget(self, total: int, window: int, multiple: int) -> list[np.ndarray]:
        # The rows of a window never change, or the number of batches would.
        edges = [*range(0, total, max(window, 1)), total]
        windows = self._pieces(self._block_order(seed=0, epoch=0), edges)
        sizes = [cut_by_budget(self._budgets, self._by_length(self._rows(w))) for w in windows]
        self._fixed_pieces = windows
        return _split_up(sizes, -sum(map(len, sizes)) % multiple, multiple)

    def _order(self, count: int, *key: int) -> np.ndarray:
        """``range(count)``, which if epochs are shuffled is in the order that `key` stands for."""
        if not self._shuffle:
            return np.arange(count, dtype=np.int64)
        digest = hashlib.sha256(repr(key).encode()).digest()
        return native.permutation(count, int.from_bytes(digest[:8], "little"))

    def _block_order(self, seed: int, epoch: int) -> np.ndarray:
        return self._order(len(self._block_sizes), seed, epoch, _BLOCKS)

    def _pieces(self, order: np.ndarray, edges: Sequence[int]) -> list[list[Piece]]:
        """The pieces between each two `edges`, of the rows of the blocks in `order`."""
        order = order[self._block_sizes[order] > 0]
        firsts = offsets_of(self._block_sizes[order])
        windows = []
        for start, stop in itertools.pairwise(edges):
            low, high = firsts.searchsorted(start, "right") - 1, firsts.searchsorted(stop)
            bounds = zip(
                order[low:high].tolist(),
                itertools.pairwise(firsts[low : high + 1].tolist()),
                strict=True,
            )
            windows.append([Piece(k, max(start, a) - a, min(stop, b) - a) for k, (a, b) in bounds])
        return windows

    def _rows(self, pieces: list[Piece]) -> np.ndarray:
        """The number of each row of `pieces` among all rows."""
        runs = [self._first_rows[k] + np.arange(a, b, dtype=np.int64) for k, a, b in pieces]
        return np.concatenate(runs)

    def _by_length(self, rows: np.ndarray) -> np.ndarray:
        return rows.take(self._sorting(rows))

    def _sorting(self, rows: np.ndarray) -> np.ndarray:
        return np.lexsort([budget.widths[rows] for budget in reversed(self._budgets)])

    def windows(self, seed: int, epoch: int, wanted: range) -> Iterator[tuple[Window, range]]:
        """Each window with any of the `wanted` batches of an epoch, and their numbers in it."""
        numbers = np.arange(len(self._sizes))
        if self._budgets:
            pieces = self._fixed_pieces
            numbers = self._order(len(numbers), seed, epoch, _WINDOWS)
        else:
            edges = offsets_of(np.array([sizes.sum() for sizes in self._sizes], np.int64))
            pieces = self._pieces(self._block_order(seed, epoch), edges.tolist())
        first = 0
        for number in numbers.tolist():
            sizes = self._sizes[number]
            # How many of the wanted batches come before this window, and before the next.
            before, through = (
                len(range(wanted.start, edge, wanted.step)) for edge in (first, first + len(sizes))
            )
            if part := wanted[before:through]:
                own = range(part.start - first, part.stop - first, part.step)
                yield Window(number, pieces[number], sizes), own
            first += len(sizes)

    def batches(self, seed: int, epoch: int, window: Window, wanted: range) -> Iterator[np.ndarray]:
        """The rows of each `wanted` batch of `window`, counted from its first."""
        edges = offsets_of(window.sizes)
        rows = self._order(int(edges[-1]), seed, epoch, _ROWS, window.number)
        numbers = np.arange(len(window.sizes))
        if self._budgets:
            rows = rows[self._sorting(self._rows(window.pieces)[rows])]
            numbers = self._order(len(numbers), seed, epoch, _BATCHES, window.number)
        numbers = numbers[wanted.start : wanted.stop : wanted.step]
        runs = map(slice, edges[numbers].tolist(), edges[numbers + 1].tolist())
        return map(rows.__getitem__, runs)


def _even_sizes(total: int, size: int, ranks: int, drop_last: bool) -> np.ndarray:
    """The size of each batch, rank after rank. Each rank's last one or two share what is left."""
    full, left = divmod(total, size * ranks)
    if drop_last or not left:
        return np.full(full * ranks, size, np.int64)
    short = 1 if left >= ranks else 2  # with a row for each rank, or with a full batch cut in two
    full, left = full - (short - 1), left + (short - 1) * size * ranks
    if full < 0 or left < short * ranks:
        raise _cannot_share(total, ranks)
    ends = left // (short * ranks) + (np.arange(short * ranks) < left % (short * ranks))
    return np.hstack([np.full((ranks, full), size, np.int64), ends.reshape(short, ranks).T]).ravel()


def _split_up(sizes: list[np.ndarray], more: int, ranks: int) -> list[np.ndarray]:
    """`sizes` with `more` batches, each from cutting the largest in two."""
    for _ in range(more):
        number = max(range(len(sizes)), key=lambda number: sizes[number].max())
        at = int(sizes[number].argmax())
        if (size := sizes[number][at]) < 2:
            raise _cannot_share(int(sum(map(np.sum, sizes))), ranks)
        sizes[number] = np.insert(sizes[number], at, size // 2)
        sizes[number][at + 1] -= size // 2
    return sizes


def _cannot_share(total: int, ranks: int) -> Refusal:
    return Refusal(
        ValueError,
        f"has {total} rows, which cannot give {ranks} ranks the same number of batches. "
        "Pass drop_last=True, or allow larger batches.",
    )

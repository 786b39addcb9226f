"""Batches."""

import contextlib
import dataclasses
import functools
import hashlib
import multiprocessing.context
from collections.abc import Collection, Generator, Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from torchferry._api import (
    Categories,
    DeviceOption,
    DTypeOption,
    FillOption,
    FlatOption,
    PadOption,
    StackOption,
)
from torchferry._errors import a_type
from torchferry._rules.options import Options, as_integer, parse
from torchferry.data import _prefetch
from torchferry.data._epochs import ranks
from torchferry.data._epochs.blocks import open_blocks
from torchferry.data._epochs.budgets import Budget, read_budget
from torchferry.data._epochs.counter import Counter, Start
from torchferry.data._epochs.reading import Batch, Gatherer, reporting
from torchferry.data._epochs.schedule import Schedule
from torchferry.data._table import opening

# Of what `state_dict` gives, and of the order of rows that it stands for.
_FORMAT = 1
_NOT_PICKLED = ("_gatherer", "_schedules", "_resumes_worker")


@dataclasses.dataclass
class _Position:
    """How many batches a loop has received since `start`, from one worker among `workers`."""

    start: Start
    done: int = 0
    worker: int = 0
    workers: int = 1


class Batches(IterableDataset[Batch]):
    """Finished batches of a table in memory or in files. Each loop over it is an epoch.

    It needs no DataLoader, since threads read and gather ahead of the loop. In one, pass
    ``batch_size=None`` and ``collate_fn=torchferry.hand_over``. Every epoch has every row once,
    and `len` is exact.

    Parameters
    ----------
    data
        Whatever `Rows` takes, a ``pyarrow.dataset.Dataset``, or the path of a Parquet file or of
        a folder of them, or a list of files. Files, and arrays of zarr, HDF5, netCDF and dask,
        are read a window at a time.
    batch_size
        The rows in a batch.
    columns
        The names of the columns to use, in order. By default, all.
    shuffle
        Whether each epoch has a new order. What is in memory or mapped is shuffled whole.
        Anything else is read in shuffled blocks, whose rows are shuffled within a window.
    seed
        The seed of all epochs. By default it is drawn from torch's generator, on rank 0.
    drop_last
        Whether to leave out the rows of a short last batch. With `budget`, it leaves out the
        batches that some ranks would have more than others.
    budget
        In place of `batch_size`, a mapping from the name of a ragged column to the most elements
        that a batch may have of it, padding included. Rows of similar length go together.
    window
        How many rows of files are in memory and shuffled together. The next window is read
        meanwhile. By default it is about 16 MB, or four blocks if those are larger.
    shard
        True splits the rows among the ranks of ``torch.distributed``, which all get the same
        number of batches. False gives each rank all rows. A pair is a rank and the number of
        ranks. With several ranks, the default raises ValueError.
    device
        Where the tensors go. They are copied ahead of the loop, on a stream of their own.
    pad, flat, stack, keep, dtype, dtypes, fill_value, categories, nan_is_missing
        As in `torchferry.collate`.

    Examples
    --------
    >>> from torchferry.data import Batches
    >>> table = {"ids": [[7, 8, 9], [5], [6]], "label": [1, 0, 1]}
    >>> for batch in Batches(table, budget={"ids": 4}, pad=0):
    ...     print(batch)
    {'ids': tensor([[5],
            [6]]), 'label': tensor([0, 1])}
    {'ids': tensor([[7, 8, 9]]), 'label': tensor([1])}
    """

    def __init__(
        self,
        data: object,
        batch_size: int | None = None,
        *,
        columns: Iterable[Hashable] | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        budget: Mapping[Hashable, int] | None = None,
        window: int | None = None,
        shard: bool | tuple[int, int] | None = None,
        device: DeviceOption = None,
        pad: PadOption = None,
        flat: FlatOption = None,
        stack: StackOption = None,
        keep: Collection[Hashable] = (),
        dtype: DTypeOption = None,
        dtypes: Mapping[Any, Any] | None = None,
        fill_value: FillOption = None,
        categories: Categories = "values",
        nan_is_missing: bool = False,
    ) -> None:
        if (batch_size is None) == (budget is None):
            raise TypeError('Batches: pass either batch_size or a budget=, such as {"ids": 8192}.')
        if budget is not None and not (isinstance(budget, Mapping) and budget):
            raise TypeError(f'Batches: budget must be like {{"ids": 8192}}, not {a_type(budget)}.')
        limits = {
            name: as_integer("Batches", "budget", limit, 1)
            for name, limit in (budget or {}).items()
        }
        window = None if window is None else as_integer("Batches", "window", window, 1)
        self._batch_size = (
            None if batch_size is None else as_integer("Batches", "batch_size", batch_size, 1)
        )
        self._shuffle, self._drop_last = _flag("shuffle", shuffle), _flag("drop_last", drop_last)
        ranks.check_shard(shard)
        self._shard, self._limits, self._asked_window = shard, limits, window
        self._arguments = arguments = {
            "pad": pad,
            "flat": flat,
            "stack": stack,
            "keep": keep,
            "dtype": dtype,
            "dtypes": dtypes,
            "fill_value": fill_value,
            "categories": categories,
            "nan_is_missing": nan_is_missing,
        }
        options = _options(arguments)
        self._device = None
        if parse("Batches", {"device": device}).device not in (None, torch.device("cpu")):
            self._device = torch.device(device)  # type: ignore[arg-type]
        self._counter = Counter()
        self._counter.seed = 0 if seed is None else as_integer("Batches", "seed", seed, 0)
        with reporting():
            self._blocks = blocks = open_blocks(data, opening.as_names(columns), window)
            self._budgets = [read_budget(blocks, *item, options) for item in limits.items()]
            self._gatherer = Gatherer(blocks, options, self._shuffle or bool(limits))
        total = max(int(blocks.sizes.sum()), 1)
        self._window = total if blocks.is_in_memory else window or blocks.default_window()
        # Whether the seed is this process's own draw, which other ranks do not have.
        self._is_own_seed = seed is None and self._shuffle
        if self._is_own_seed:
            self._counter.seed = int(torch.randint(2**62, (), device="cpu"))
        self._share: ranks.Share | None = None
        self._schedules: dict[int, Schedule] = {}
        self._position: _Position | None = None
        self._resumes_worker = False
        if ranks.is_distributed():
            self._settle()

    def _settle(self) -> ranks.Share:
        """This rank's share. It is fixed once there are ranks, which may start after `__init__`."""
        if self._share is not None:
            return self._share
        share, is_distributed = ranks.share_of(self._shard), ranks.is_distributed()
        if self._is_own_seed and (is_distributed or share.ranks > 1):
            if get_worker_info() is not None or not is_distributed:
                raise ValueError(
                    "Batches: the ranks cannot agree on a seed from here. Pass seed=, or make "
                    "the Batches after torch.distributed has started."
                )
            self._counter.seed = ranks.common_seed(self._counter.seed)
        self._share = share if is_distributed else None
        return share

    def _schedule(self, share: ranks.Share) -> Schedule:
        if share.ranks not in self._schedules:
            with reporting():
                self._schedules[share.ranks] = Schedule(
                    self._blocks.sizes,
                    batch_size=self._batch_size,
                    budgets=self._budgets,
                    window=self._window,
                    shuffle=self._shuffle,
                    drop_last=self._drop_last,
                    ranks=share.ranks,
                )
        return self._schedules[share.ranks]

    def __len__(self) -> int:
        """The number of batches that this rank gets in an epoch."""
        return self._schedule(self._settle()).length

    def __iter__(self) -> Iterator[Batch]:
        share, worker = self._settle(), get_worker_info()
        if worker is None:
            self._position = None
            return self._pass_in_process(share)
        if self._device is not None:
            raise ValueError(
                "Batches: a DataLoader's worker cannot use device=. Loop over the Batches itself, "
                "or move the batches in the loop."
            )
        if not self._resumes_worker or self._position is None:
            # A loader seeds its workers from one draw.
            start = self._counter.join(worker.seed - worker.id, worker.id)
            self._position = _Position(start, 0, worker.id, worker.num_workers)
        elif (self._position.worker, self._position.workers) != (worker.id, worker.num_workers):
            raise _other_workers()
        self._resumes_worker = False
        return self._pass(share, self._position)

    def _pass_in_process(self, share: ranks.Share) -> Iterator[Batch]:
        start = self._counter.upcoming()
        position = self._position = _Position(start)
        with contextlib.closing(self._pass(share, position)) as batches:
            # If one rank alone looks at a first batch, it must not get an epoch ahead.
            if share.ranks > 1 and (first := next(batches, None)) is not None:
                yield first
                del first
            if self._counter.upcoming() == start:
                self._counter.set_upcoming(Start(start.epoch + 1))
            yield from batches
        if self._position is position:
            self._position = None

    def _pass(self, share: ranks.Share, position: _Position) -> Generator[Batch, None, None]:
        schedule = self._schedule(share)
        first = share.rank * schedule.length
        wanted = range(first, first + schedule.length)[position.start.skip :]
        worker, workers = position.worker, position.workers
        if self._shuffle and not self._blocks.is_in_memory:  # so that each reads other files
            edges = [-(-len(wanted) * number // workers) for number in (worker, worker + 1)]
            wanted = wanted[edges[0] : edges[1]]
        else:  # in the order in which a DataLoader asks its workers
            wanted = wanted[worker::workers]
        batches = self._gatherer.batches(
            schedule,
            self._counter.seed,
            position.start.epoch,
            wanted[position.done :],
            _prefetch.with_index(self._device),
        )
        with contextlib.closing(batches):
            for batch in batches:
                position.done += 1
                yield batch

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop that epoch. Without a call, each loop is the one after the last."""
        epoch = as_integer("Batches", "epoch", epoch, 0, 2**32 - 1)
        # A loaded state keeps its place in its own epoch. A worker's epoch is its loader's.
        if get_worker_info() is None:
            upcoming = self._counter.upcoming()
            self._counter.set_upcoming(upcoming if upcoming.epoch == epoch else Start(epoch))
            self._position = None

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that the loop received, plain enough for JSON."""
        if get_worker_info() is None and self._counter.is_in_workers:
            raise RuntimeError(
                "Batches: only a DataLoader's workers know its place. Use torchdata's "
                "StatefulDataLoader, loop over the Batches itself, or call set_epoch first."
            )
        position = self._position or _Position(self._counter.upcoming())
        return {
            "format": _FORMAT,
            **self._identity(),
            "seed": self._counter.seed,
            "epoch": position.start.epoch,
            "skip": position.start.skip,
            "done": position.done,
            "worker": position.worker,
            "workers": position.workers,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop go on from `state`. It refuses that of other data or settings.

        Ranks that have received the same number of batches have the same state.
        """
        found = state.get("format") if isinstance(state, Mapping) else None
        if found != _FORMAT:
            raise ValueError(
                f"Batches: the state has format {found!r}, and this version reads format {_FORMAT}."
                " Pass what state_dict gave, and load it with that version or a later one."
            )
        numbers = ("seed", "epoch", "skip", "done", "worker", "workers")
        seed, epoch, skip, done, worker, workers = (
            as_integer("Batches", f"the state's {key}", state.get(key), 0) for key in numbers
        )
        expected = self._identity() | ({} if self._is_own_seed else {"seed": self._counter.seed})
        for key, value in expected.items():
            if state.get(key) != value:
                raise ValueError(
                    f"Batches: the state is for other data or settings: its {key} is "
                    f"{state.get(key)!r}, and here it is {value!r}. Make the Batches as it was."
                )
        if worker >= workers or skip + done > len(self) or epoch >= 2**32:
            raise ValueError("Batches: the state has a place that is in no epoch of this data.")
        in_worker = get_worker_info() is not None
        if workers > 1 and not in_worker:
            raise _other_workers()
        self._counter.seed, self._resumes_worker = seed, in_worker
        self._position = _Position(Start(epoch, skip), done, worker, workers) if in_worker else None
        self._counter.set_upcoming(Start(epoch + 1) if in_worker else Start(epoch, skip + done))

    def _identity(self) -> dict[str, Any]:
        """All that the order of rows depends on, but the seed."""
        return {
            "data": self._digest,
            "batch_size": self._batch_size,
            "budget": list(self._limits.values()),
            "shuffle": self._shuffle,
            "drop_last": self._drop_last,
            "window": self._window,
            "ranks": self._settle().ranks,
        }

    @functools.cached_property
    def _digest(self) -> str:
        with reporting():
            digest = hashlib.sha256(repr(self._blocks.identity()).encode(errors="replace"))
        for budget in self._budgets:
            digest.update(bytes([budget.is_padded]) + budget.widths.astype("<i8").tobytes())
        return digest.hexdigest()[:16]

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._blocks.sizes.sum()} rows of {self._blocks.names}>"

    def __getstate__(self) -> dict[str, Any]:
        if multiprocessing.context.get_spawning_popen() is not None:
            self._settle()  # a spawned worker knows nothing of ranks
        state = {key: value for key, value in vars(self).items() if key not in _NOT_PICKLED}
        position = self._position
        return state | {
            "format": _FORMAT,
            "_digest": self._digest,
            "_blocks": (self._blocks.data, self._blocks.names),
            "_budgets": list(map(tuple, self._budgets)),
            "_counter": self._counter.memory,
            "_share": self._share and tuple(self._share),
            "_position": position and (tuple(position.start), position.done),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({key: value for key, value in state.items() if key != "format"})
        self._budgets = [Budget(*budget) for budget in state["_budgets"]]
        self._counter = Counter(state["_counter"])
        self._share = state["_share"] and ranks.Share(*state["_share"])
        if state["_position"] is not None:
            start, done = state["_position"]
            self._position = _Position(Start(*start), done)
        self._schedules, self._resumes_worker = {}, False
        data, names = state["_blocks"]
        with reporting():
            self._blocks = open_blocks(data, names, self._asked_window)
        is_shuffled = self._shuffle or bool(self._limits)
        self._gatherer = Gatherer(self._blocks, _options(self._arguments), is_shuffled)
        del self._digest
        if self._digest != state["_digest"]:
            raise ValueError("Batches: the data has changed since the Batches was made.")


def _options(arguments: dict[str, Any]) -> Options:
    return parse("Batches", arguments, real=torch.float64)


def _other_workers() -> ValueError:
    return ValueError(
        "Batches: the state is that of another worker. Load it through a StatefulDataLoader "
        "with the num_workers that it had."
    )


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"Batches: {name} must be True or False, not {value!r}.")
    return bool(value)

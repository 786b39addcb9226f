"""Work that a thread does ahead of a loop, and the way of a batch to its device."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch

from torchferry import _tree
from torchferry._convert.devices import Transfer

_Result = TypeVar("_Result")

# A smaller batch is gathered in less time than it takes to pass it between threads.
THREAD_BYTES = 1 << 20


class Job(NamedTuple):
    """A call, and whether it is worth a thread."""

    run: Callable[[], Any]
    is_costly: bool = True


def ahead(jobs: Iterable[Job], depth: int) -> Generator[Any, None, None]:
    """The result of each job, in order. A thread works on up to `depth` costly ones in advance.

    The thread has ended when the generator has, or has been closed.
    """
    pending: deque[Future[Any]] = deque()
    own = threading.local()
    pool = ThreadPoolExecutor(1, "torchferry", lambda: setattr(own, "is_pools", True))
    try:
        for job in jobs:
            if job.is_costly and depth:
                pending.append(pool.submit(job.run))
                if len(pending) > depth:
                    yield pending.popleft().result()
            else:
                while pending:
                    yield pending.popleft().result()
                yield job.run()
        while pending:
            yield pending.popleft().result()
    finally:
        # The garbage collector may close this generator on the pool's own thread.
        pool.shutdown(wait=not hasattr(own, "is_pools"), cancel_futures=True)


def with_index(device: Any) -> torch.device | None:
    """`device` with its index, or None for the CPU."""
    target = torch.device("cpu" if device is None else device)
    if target.type == "cpu":
        return None
    # Without an index it means the current device of whichever thread moves the batch.
    if target.type == "cuda" and target.index is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return target


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], batch: Any) -> Any:
    """`batch` with `change` applied to each tensor."""
    return _tree.map_leaves(lambda x: change(x) if isinstance(x, torch.Tensor) else x, batch)


def send(batch: Any, device: torch.device) -> Any:
    """`batch` on `device`. The copies have ended, and did not wait for the kernels of the loop."""
    transfer = Transfer(device)
    placed = map_tensors(lambda t: t if t.device == device else transfer.add(t), batch)
    is_cuda = device.type == "cuda"
    with torch.cuda.stream(_side_stream(device)) if is_cuda else contextlib.nullcontext():
        return transfer.complete(placed)


def receive(batch: _Result) -> _Result:
    """Keep the memory of a batch that was sent from reuse until the current stream is past it."""

    def record(tensor: Any) -> Any:
        if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
        return tensor

    _tree.map_leaves(record, batch)
    return batch


_streams: dict[torch.device, Any] = {}


def _side_stream(device: torch.device) -> Any:
    # torch caches memory by stream, so a new one for each epoch would strand that of the last.
    if device not in _streams:
        _streams[device] = torch.cuda.Stream(device)
    return _streams[device]

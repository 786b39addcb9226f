"""Copy on write by torch: a hook that copies a storage before its first write."""

import contextlib
import functools
import itertools
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from torchferry._compat import storage as compat_storage
from torchferry._memory import holds, sources
from torchferry._memory.readonly import loans, threads
from torchferry._memory.readonly.loans import Loan
from torchferry._memory.switches import Unavailable, require_enabled
from torchferry._native import core as native
from torchferry._rules import transforms

NAME = "write-hook"

_Watched = tuple[weakref.ref[Loan], threads.Snapshot]

_tickets = itertools.count(1)
# By ticket: a loan, and the threads as they were when it began.
_unwritten: dict[int, _Watched] = {}
# Loans whose storage has moved to a copy, and the threads that may still read them.
_copied: deque[_Watched] = deque()


def share(array: np.ndarray) -> torch.Tensor:
    """A tensor on the memory of `array` until it is first written. Raises Unavailable."""
    check()
    return _lend(array)


def check() -> None:
    """Raise Unavailable unless the hook works with this torch."""
    require_enabled(NAME)
    failure = _prepare()
    if failure is not None:
        raise Unavailable(failure)


def _lend(array: np.ndarray) -> torch.Tensor:
    # The C core's own call never comes while the main thread waits.
    release_copied()
    span = sources.span_of(sources.keep_mapped(array))
    loan, ticket = Loan(span), next(_tickets)
    forget = functools.partial(_unwritten.pop, ticket)
    _unwritten[ticket] = weakref.ref(loan, forget), threads.snapshot()
    return loan.tensor(array, functools.partial(native.install_hook, ticket, span.size))


def release_copied() -> None:
    """End the loans that were copied and that no thread can still be reading."""
    # Threads share this work with no lock: whoever takes an item out deals with it.
    tickets = iter(native.next_copied, 0)
    fresh = [item for ticket in tickets if (item := _unwritten.pop(ticket, None))]
    waiting = []
    with contextlib.suppress(IndexError):
        while _copied:
            waiting.append(_copied.popleft())
    if not fresh and not waiting:
        return
    now = threads.snapshot()
    items = [(loan, threads.ran_between(lent, now)) for loan, lent in fresh]
    items += [(loan, threads.still_in_call(readers, now)) for loan, readers in waiting]
    for reference, readers in items:
        if (loan := reference()) is None:
            continue
        if readers and loan.has_tensors():  # A kernel holds the tensors that it reads.
            _copied.append((reference, readers))
        else:
            loan.end()


_WRITES: dict[str, Callable[[torch.Tensor], object]] = {
    "an in-place op": lambda t: t.zero_(),
    "a view": lambda t: t[:].copy_(torch.zeros_like(t)),
    "out=": lambda t: torch.sub(t, t, out=t),
    "numpy()": lambda t: t.numpy().fill(0),
    "DLPack": lambda t: from_dlpack(t).zero_(),
    "the storage": lambda t: t.untyped_storage().copy_(torch.zeros_like(t).untyped_storage()),
}


@functools.cache
def _prepare() -> str | None:
    """Find the hook's place in a storage, and try it on writable memory. Returns what is wrong."""
    with transforms.suspended():
        layout = holds.storage_layout() if native.can_hold() else None
        hook_layout = layout and compat_storage.find_hook_layout(layout)
        if hook_layout is None:
            return f"torch {torch.__version__} has no place for it, or `{holds.NAME}` is inactive"
        native.prepare_hook(hook_layout, release_copied)
        try:
            failure = _self_test()
        except Unavailable as error:
            return str(error)
    return failure and f"its self-test failed with torch {torch.__version__}: {failure}"


def _self_test() -> str | None:
    for route, write in _WRITES.items():
        source = np.ones(1024, np.float32)
        tensor = _lend(source)
        if tensor.sum() != source.size or loans.shared_view(tensor) is None:
            return "a read did not share the source"
        write(tensor)
        if not source.all():
            return f"a write through {route} reached the source"
        if tensor.any() or loans.shared_view(tensor) is not None:
            return f"a write through {route} was lost"
    return None

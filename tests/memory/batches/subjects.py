"""Datasets and collate functions for the loader tests, where a spawned worker can import them."""

import contextlib
import ctypes
import functools
import multiprocessing.queues
import os
import queue
import re
import signal
import sys
import tempfile
import time
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import cloudpickle
import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from tests.platforms import QUICKEST_START
from torchferry import collate

BATCH = 2
# The bytes of one sample. A batch of the first two is copied on its way, and the third is mapped.
SIZES = {"small": 8, "medium": 40_000, "large": 160_000}


class Numbered:
    """Sample `n` has the number `n` in every element of every field."""

    def __init__(self, batches, sizes=SIZES):
        self.length, self.sizes = batches * BATCH, sizes

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {name: np.full(size // 4, index, np.int32) for name, size in self.sizes.items()}


class Sendable:
    """A function that a spawned worker can get, even if it is a local one."""

    def __init__(self, function):
        self.function = function

    def __call__(self, samples):
        return self.function(samples)

    def __reduce__(self):
        return cloudpickle.loads, (cloudpickle.dumps(self.function),)


def turn_off(names, worker):
    os.environ["TORCHFERRY_DISABLE"] = names


def load(dataset, collate_fn=collate, start=QUICKEST_START, workers=1, **options):
    # A fork server keeps the environment with which it started.
    disable = functools.partial(turn_off, os.environ.get("TORCHFERRY_DISABLE", ""))
    options.setdefault("worker_init_fn", disable)
    options = {"num_workers": workers, "multiprocessing_context": start, "timeout": 120} | options
    return DataLoader(dataset, BATCH, collate_fn=Sendable(collate_fn), **options)


def is_batch(values, number):
    """Whether `values` is a field of the batch `number`, or some columns of one."""
    expected = np.arange(BATCH)[:, None] + number * BATCH
    return len(values) == BATCH and (np.asarray(values) == expected).all()


def segments(process="self"):
    """The inodes of the segments that a process has mapped, and how many it has open. Linux."""
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    opened = 0
    for link in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            opened += "torchferry-batch" in os.readlink(link)
    return {line.split()[4] for line in lines if "torchferry-batch" in line}, opened


def mapped_count():
    """How many segments this process has mapped, by the system's own account."""
    if sys.platform != "win32":
        return len(segments()[0]) if sys.platform == "linux" else _open_on_macos()
    # A MEMORY_BASIC_INFORMATION. Python and torch map no other memory copy on write.
    fields, address, views = (ctypes.c_size_t * 6)(), 0, set()
    kernel, name = ctypes.windll.kernel32, ctypes.create_unicode_buffer(300)
    while kernel.VirtualQuery(ctypes.c_void_p(address), fields, ctypes.sizeof(fields)):
        start, base, first_protection, size, _, kind = fields
        if (first_protection & 0xFFFFFFFF, kind & 0xFFFFFFFF) == (0x8, 0x40000):
            where = ctypes.c_void_p(-1), ctypes.c_void_p(base)
            views |= set() if kernel.K32GetMappedFileNameW(*where, name, len(name)) else {base}
        address = start + size
    return len(views)


def _open_on_macos():
    import fcntl

    count = 0
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            count += b"torchferry-batch" in fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024))
    return count


class _Watched(multiprocessing.queues.Queue):
    def get(self, block=True, timeout=None):
        if get_worker_info() is not None:
            return super().get(block, timeout)
        if not self._reader.poll(timeout):
            raise queue.Empty
        return ForkingPickler.loads(self.see(self._reader.recv_bytes()))


def spying_context(see):
    """A context in which the bytes of each message to the loader pass through `see`."""

    class Context(type(multiprocessing.get_context(QUICKEST_START))):
        def Queue(self, maxsize=0):
            watched = _Watched(maxsize, ctx=self)
            watched.see = see
            return watched

    return Context()


def kill(batches, worker):
    """Kill a worker, without the error that torch's signal handler would raise at some line."""
    (process,) = [child for child in multiprocessing.active_children() if child.pid == worker]
    handler = hasattr(signal, "SIGCHLD") and signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # A worker takes this lock for each batch. If it dies with it, torch waits for it for ever.
    with batches._workers_done_event._cond:
        process.kill()
        process.join()
    if hasattr(signal, "SIGCHLD"):
        signal.signal(signal.SIGCHLD, handler)


def exists(name):
    """Whether any process has the segment of this name."""
    if sys.platform != "win32":
        return any(Path(tempfile.gettempdir()).glob(f"torchferry-*/{name}"))
    handle = ctypes.windll.kernel32.OpenFileMappingW(4, False, name)
    return bool(handle and ctypes.windll.kernel32.CloseHandle(handle))


def names_in(message):
    """The names of the segments in a message from a worker."""
    return {name.decode() for name in re.findall(rb"torchferry-batch-[a-z0-9_]{8,16}", message)}


def wait_until(condition):
    """Wait for another process, for up to a minute."""
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)


def with_pid(samples):
    return os.getpid(), collate(samples)


def edit(samples):
    """Does what wrapping collate functions do. Gives the same in a worker and outside one."""
    batch = collate(samples)
    for name in list(batch):
        values = batch[name].add_(1)
        batch[name] = {
            "edited": values,
            "view": values.T[1:],
            "other dtype": values.view(torch.uint8),
            "array": values.numpy(),
            "through numpy": torch.from_numpy(values.numpy()),
            "computed": values.to(torch.bfloat16),
            "parameter": torch.nn.Parameter(values.float()),
            "tracked": values.float().requires_grad_(),
            "moved": collate(samples)[name].share_memory_().neg_(),
            "sparse": values[:, :2].to_sparse(),
            "empty": values[:0].clone(),
            "scalar": values.sum(),
            "conjugate": (values * 1j).conj(),
            "negative": (values * 1j).conj().imag,
        }
    return batch | {"added": "text"}


def count_faults(samples):
    import resource

    collate(samples)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

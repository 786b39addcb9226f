"""Copy on write by the kernel: map an array's file a second time, privately."""

import contextlib
import ctypes
import functools
import mmap
import os
import stat
from collections.abc import Generator

import numpy as np
import torch

from torchferry._memory import linux, sources
from torchferry._memory.linux import Mapping, Region, Unavailable
from torchferry._memory.readonly import leases, spawning
from torchferry._memory.readonly.loans import Loan
from torchferry._memory.sources import Span

NAME = "file-map"


def share(array: np.ndarray, *, may_copy: bool) -> torch.Tensor:
    """A tensor on a private mapping of the file behind `array`. Raises Unavailable."""
    check()
    span = leases.protected(_map_again(sources.span_of(array)), may_copy=may_copy)
    return spawning.marked(Loan(span).tensor(array))


def check() -> None:
    """Raise Unavailable unless this process can share file-backed arrays."""
    linux.require_enabled(NAME)
    failure = _self_test()
    if failure is not None:
        raise Unavailable(failure)


def is_stored_file(array: np.ndarray) -> bool:
    """Whether `array` lies in a mapped file, and not on the heap or in a shared-memory segment."""
    if sources.is_on_heap(array):
        return False
    try:
        linux.require_enabled(NAME)
        region = linux.region_at(array.ctypes.data)
        return region.inode != 0 and not (region.writable and region.path().endswith("(deleted)"))
    except (OSError, Unavailable):
        return False


def _map_again(span: Span) -> Span:
    """The bytes of `span` in a new private mapping."""
    try:
        region = _file_region(span)
        lead = span.address % mmap.PAGESIZE
        position = region.file_position(span.address - lead)
        problem = "the mapped file has been deleted or replaced, and is no longer open"
        with contextlib.closing(_descriptors(region)) as descriptors:
            for descriptor in descriptors:
                try:
                    mapping = Mapping(descriptor, position[2], lead + span.size)
                except OSError as error:
                    problem = f"the file cannot be mapped again ({error.strerror})"
                    continue
                # Only the kernel can tell that it is the same file: names and descriptors
                # get reused, and overlay file systems report other devices to stat.
                if linux.region_at(mapping.address).file_position(mapping.address) == position:
                    end = position[2] + mapping.size
                    sources.check_file_length(os.fstat(descriptor).st_size, end)
                    # The source may be what stops its owner from reusing these pages.
                    return Span(mapping.address + lead, span.size, (mapping, span.owner))
    except OSError as error:
        problem = f"the mapping cannot be examined ({error})"
    raise Unavailable(problem)


def _file_region(span: Span) -> Region:
    """The region where `span` starts, if all of the span shows one file's own bytes."""
    first = region = linux.region_at(span.address)
    while True:
        if region.inode == 0:
            raise Unavailable("the array is not in a mapped file")
        if not region.shared and (
            region.writable or linux.has_private_pages(span.address, span.size)
        ):
            raise Unavailable("the array is in a private mapping that may differ from its file")
        if span.address + span.size <= region.end:
            return first
        # madvise and mlock split a mapping into several regions.
        region = linux.region_at(region.end)
        if region.file_position(region.start) != first.file_position(region.start):
            raise Unavailable("the array is in more than one mapping")


# Inode numbers to descriptors that other code holds. Only hints: each is checked before use.
_open_files: dict[int | None, int] = {}
_last_found = 0
_NEARBY = 16


def _descriptors(region: Region) -> Generator[int, None, None]:
    """Descriptors that may be of the file of `region`, each valid until the next."""
    global _last_found
    # One that is open already comes first. It outlasts the file's name, and closing one of
    # our own would drop the POSIX locks that the process holds on the file.
    for descriptor in _open_descriptors(region.inode):
        if _inode(descriptor) == region.inode:
            _last_found = descriptor
            yield descriptor
    path = region.path()
    if _inode(path) == region.inode:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def _open_descriptors(inode: int) -> Generator[int, None, None]:
    """Guesses at a descriptor of the file `inode`, then a search of all that are open."""
    global _open_files
    yield _open_files.get(inode, _last_found)
    # Files that are opened and converted in turn have neighbouring descriptors.
    yield from range(_last_found, _last_found + _NEARBY)
    found = [(_inode(fd), fd) for fd in map(int, os.listdir("/proc/self/fd"))]
    _open_files = dict(found)
    yield from (descriptor for other, descriptor in found if other == inode)


def _inode(file: int | str) -> int | None:
    """The inode number of a regular file, or None for anything else."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino if stat.S_ISREG(status.st_mode) else None


@functools.cache
def _self_test() -> str | None:
    """Map a scratch file again and write to it. Returns what went wrong, if anything."""
    content = np.arange(mmap.PAGESIZE, dtype=np.int32).tobytes()
    start = mmap.PAGESIZE + 4
    try:
        with open(linux.anonymous_file("torchferry"), "r+b", buffering=0) as file:
            file.write(content)
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        span = _map_again(sources.span_of(np.frombuffer(mapped, np.uint8, offset=start)))
    except (AttributeError, OSError, Unavailable) as error:
        return f"its self-test failed: {error}"
    seen = ctypes.string_at(span.address, span.size)
    ctypes.memset(span.address, 0, span.size)
    if seen != content[start:] or mapped[:] != content:
        return "its self-test failed: private mappings do not behave as on Linux"
    return None

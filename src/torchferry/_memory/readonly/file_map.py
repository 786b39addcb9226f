"""Copy on write by the kernel: map an array's file a second time, privately."""

import contextlib
import ctypes
import functools
import mmap
import os
import stat
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

from torchferry._memory import sources
from torchferry._memory.readonly import clones, leases, spawning
from torchferry._memory.readonly.loans import Loan
from torchferry._memory.sources import Span
from torchferry._memory.switches import Unavailable, require_enabled
from torchferry._memory.system import IS_LINUX, IS_WINDOWS, linux
from torchferry._memory.system.mappings import Mapping
from torchferry._memory.system.regions import Region, region_at, status_of

NAME = "file-map"


def share(array: np.ndarray, *, may_copy: bool) -> torch.Tensor:
    """A tensor on a private mapping of the file behind `array`. Raises Unavailable."""
    check()
    span = leases.protected(_map_again(array), may_copy=may_copy)
    return spawning.marked(Loan(span).tensor(array))


def check() -> None:
    """Raise Unavailable unless this process can share file-backed arrays."""
    require_enabled(NAME)
    failure = _self_test()
    if failure is not None:
        raise Unavailable(failure)


def is_stored_file(array: np.ndarray) -> bool:
    """Whether `array` lies in a mapped file, and not on the heap or in a shared-memory segment."""
    if sources.is_on_heap(array):
        return False
    try:
        require_enabled(NAME)
        region = sources.region_of(array)
        return region.inode != 0 and not (region.writable and region.path().endswith("(deleted)"))
    except (OSError, Unavailable):
        return False


def _map_again(array: np.ndarray) -> Span:
    """The bytes of `array` in a new private mapping."""
    span = sources.span_of(array)
    try:
        region = sources.region_of(array)
        _check_shows_file(span, region)
        lead = region.file_position(span.address)[2] % mmap.ALLOCATIONGRANULARITY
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
                if region_at(mapping.address).file_position(mapping.address) == position:
                    end = position[2] + mapping.size
                    sources.check_file_length(os.fstat(descriptor).st_size, end)
                    mapping = clones.map_clone(descriptor, position[2], mapping.size) or mapping
                    # The source may be what stops its owner from reusing these pages.
                    return Span(mapping.address + lead, span.size, (mapping, span.owner))
    except OSError as error:
        problem = f"the mapping cannot be examined ({error})"
    raise Unavailable(problem)


def _check_shows_file(span: Span, first: Region) -> None:
    """Raise Unavailable unless `span`, which starts in `first`, is all one file's own bytes."""
    region = first
    while True:
        if region.inode == 0:
            raise Unavailable("the array is not in a mapped file")
        if not region.shared and (
            region.writable or not IS_LINUX or linux.has_private_pages(span.address, span.size)
        ):
            raise Unavailable("the array is in a private mapping that may differ from its file")
        if span.address + span.size <= region.end:
            return
        # madvise and mlock split a mapping into several regions.
        region = region_at(region.end)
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
    for descriptor in () if IS_WINDOWS else _open_descriptors(region.inode):
        if _inode(descriptor) == region.inode:
            _last_found = descriptor
            yield descriptor
    path = region.path()
    if _inode(path) == region.inode:
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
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
    found = [
        (_inode(fd), fd) for fd in map(int, os.listdir("/proc/self/fd" if IS_LINUX else "/dev/fd"))
    ]
    _open_files = dict(found)
    yield from (descriptor for other, descriptor in found if other == inode)


def _inode(file: int | str) -> int | None:
    """The inode number of a regular file, or None for anything else."""
    try:
        status = status_of(file)
    except OSError:
        return None
    return status.st_ino if stat.S_ISREG(status.st_mode) else None


@functools.cache
def _self_test() -> str | None:
    """Map a scratch file again and write to it. Returns what went wrong, if anything."""
    try:
        if IS_LINUX:  # A container may have no folder that can be written to.
            with open(linux.anonymous_file("torchferry"), "r+b", buffering=0) as file:
                works = _maps_privately(file)
        else:
            with (
                tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
                Path(folder, "file").open("w+b", buffering=0) as file,
            ):
                works = _maps_privately(file)
    except (AttributeError, OSError, Unavailable) as error:
        return f"its self-test failed: {error}"
    return None if works else "its self-test failed: a private mapping did not behave as one"


def _maps_privately(file: BinaryIO) -> bool:
    content = np.arange(mmap.ALLOCATIONGRANULARITY, dtype=np.int32).tobytes()
    start = mmap.ALLOCATIONGRANULARITY + 4
    file.write(content)
    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    span = _map_again(np.frombuffer(mapped, np.uint8, offset=start))
    seen = ctypes.string_at(span.address, span.size)
    ctypes.memset(span.address, 0, span.size)
    return seen == content[start:] and mapped[:] == content

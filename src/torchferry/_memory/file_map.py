"""Copy on write by the kernel: map an array's file a second time, privately."""

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import stat
from collections.abc import Generator
from typing import ClassVar

import numpy as np
import torch

from torchferry._errors import Refusal
from torchferry._memory import loans, regions
from torchferry._memory.loans import Span
from torchferry._memory.regions import Region
from torchferry._memory.support import Unavailable, require_enabled

NAME = "file-map"

# A process may have about 65,000 mappings, and malloc fails once they are used up.
MAX_MAPPINGS = 16_384

# Without this flag, Linux refuses a private writable mapping that is larger than memory.
# Python names it from 3.13.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x40 if "ppc" in platform.machine() else 0x4000)
_MAP_FAILED = ctypes.c_void_p(-1).value


def share(array: np.ndarray, span: Span) -> torch.Tensor:
    """A tensor on a private mapping of the file behind `array`. Raises Unavailable."""
    check()
    return loans.lend(_map_again(span), array)


def check() -> None:
    """Raise Unavailable unless this process can share file-backed arrays."""
    require_enabled(NAME)
    failure = _self_test()
    if failure is not None:
        raise Unavailable(failure)


def is_stored_file(array: np.ndarray, span: Span) -> bool:
    """Whether `array` lies in a mapped file, as against heap or a shared-memory segment."""
    owner: object = array
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    if isinstance(owner, bytes) or (isinstance(owner, np.ndarray) and owner.flags.owndata):
        return False
    try:
        require_enabled(NAME)
        region = regions.region_at(span.address)
        return region.inode != 0 and not (region.writable and region.path().endswith("(deleted)"))
    except (OSError, Unavailable):
        return False


def _map_again(span: Span) -> Span:
    """The bytes of `span` in a new private mapping."""
    if len(_Mapping.live) >= MAX_MAPPINGS:
        raise Unavailable(f"{MAX_MAPPINGS} tensors hold a mapping already")
    try:
        region = _file_region(span)
        lead = span.address % mmap.PAGESIZE
        position = region.file_position(span.address - lead)
        problem = "the mapped file has been deleted or replaced, and is no longer open"
        with contextlib.closing(_descriptors(region)) as descriptors:
            for descriptor in descriptors:
                try:
                    mapping = _Mapping(descriptor, position[2], lead + span.size)
                except OSError as error:
                    problem = f"the file cannot be mapped again ({error.strerror})"
                    continue
                # Only the kernel can tell that it is the same file: names and descriptors
                # get reused, and overlay file systems report other devices to stat.
                if regions.region_at(mapping.address).file_position(mapping.address) == position:
                    _require_length(descriptor, position[2] + lead + span.size)
                    # The source may be what stops its owner from reusing these pages.
                    return Span(mapping.address + lead, span.size, (mapping, span.owner))
    except OSError as error:
        problem = f"the mapping cannot be examined ({error})"
    raise Unavailable(problem)


def _file_region(span: Span) -> Region:
    """The region where `span` starts, if all of the span shows one file's own bytes."""
    first = region = regions.region_at(span.address)
    while True:
        if region.inode == 0:
            raise Unavailable("the array is not in a mapped file")
        if not region.shared and (
            region.writable or regions.has_private_pages(span.address, span.size)
        ):
            raise Unavailable("the array is in a private mapping that may differ from its file")
        if span.address + span.size <= region.end:
            return first
        # madvise and mlock split a mapping into several regions.
        region = regions.region_at(region.end)
        if region.file_position(region.start) != first.file_position(region.start):
            raise Unavailable("the array is in more than one mapping")


def _require_length(descriptor: int, length: int) -> None:
    found = os.fstat(descriptor).st_size
    if found < length:
        # No reason to fall back on: a copy would read the same pages and die of SIGBUS.
        raise Refusal(
            ValueError,
            f"ends at byte {length} of a mapped file that has been cut to {found} bytes. "
            "Load the file again.",
        )


# Inode numbers to descriptors that other code holds. Only hints: each is checked before use.
_open_files: dict[int | None, int] = {}


def _descriptors(region: Region) -> Generator[int, None, None]:
    """Descriptors that may be of the file of `region`, each valid until the next."""
    global _open_files
    # One that is open already comes first. It outlasts the file's name, and closing one of
    # our own would drop the POSIX locks that the process holds on the file.
    hint = _open_files.get(region.inode)
    if hint is not None and _inode(hint) == region.inode:
        yield hint
    found = [(_inode(fd), fd) for fd in map(int, os.listdir("/proc/self/fd"))]
    _open_files = dict(found)
    yield from (fd for inode, fd in found if inode == region.inode)
    path = region.path()
    if _inode(path) == region.inode:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def _inode(file: int | str) -> int | None:
    """The inode number of a regular file. Devices and the like have none for us."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino if stat.S_ISREG(status.st_mode) else None


class _Mapping:
    """A private, writable mapping. Unlike ``mmap.mmap`` it holds no descriptor."""

    live: ClassVar[list[None]] = []
    address = 0

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        self._libc = _libc()
        self._size = size
        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE
        address = self._libc.mmap(None, size, protection, flags, descriptor, offset)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.live.append(None)
        self.address = address

    def __del__(self) -> None:
        if self.address:
            self._libc.munmap(self.address, self._size)
            self.live.pop()


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


@functools.cache
def _self_test() -> str | None:
    """Map a scratch file again and write to it. Returns what went wrong, if anything."""
    content = np.arange(mmap.PAGESIZE, dtype=np.int32).tobytes()
    start = mmap.PAGESIZE + 4
    try:
        with open(os.memfd_create("torchferry"), "r+b", buffering=0) as file:
            file.write(content)
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        span = _map_again(loans.span_of(np.frombuffer(mapped, np.uint8, offset=start)))
    except (AttributeError, OSError, Unavailable) as error:
        return f"its self-test failed: {error}"
    seen = ctypes.string_at(span.address, span.size)
    ctypes.memset(span.address, 0, span.size)
    if seen != content[start:] or mapped[:] != content:
        return "its self-test failed: private mappings do not behave as on Linux"
    return None

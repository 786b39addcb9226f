"""Makes mappings of files, and remembers where in its file each one starts."""

import errno
import functools
import mmap
import platform
import weakref
from typing import ClassVar, TypeVar

import numpy as np

from torchferry._memory.system import IS_LINUX, IS_WINDOWS, libc, linux
from torchferry._native import core as native

_T = TypeVar("_T")

# Linux gives a process about 65,000 mappings, and malloc fails once they are used up.
MAX_MAPPINGS = 16_384

# Without this flag, Linux refuses a private writable mapping that is larger than memory.
# Python names it from 3.13.
_MAP_NORESERVE = 0x40 if not IS_LINUX or "ppc" in platform.machine() else 0x4000


class Mapping:
    """A writable mapping of a file. Unlike ``mmap.mmap`` it holds no descriptor."""

    _live: ClassVar[dict[int, weakref.ref["Mapping"]]] = {}

    def __init__(self, descriptor: int, offset: int, size: int, *, shared: bool = False) -> None:
        """`offset` is a multiple of ``mmap.ALLOCATIONGRANULARITY``. Raises OSError."""
        if len(self._live) >= MAX_MAPPINGS:
            raise OSError(errno.ENOMEM, f"{MAX_MAPPINGS} tensors hold a mapping already")
        self.offset, self.size = offset, size
        make = _map_on_windows if IS_WINDOWS else _map_on_posix
        self.address, self._unmapper = make(descriptor, offset, size, shared)
        list_while_alive(self._live, self.address, self)


def _map_on_posix(descriptor: int, offset: int, size: int, shared: bool) -> tuple[int, object]:
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE | _MAP_NORESERVE
    hint = linux.address_for_huge_pages(size) if IS_LINUX and offset == 0 else None
    address = libc.library().mmap(hint, size, protection, flags, descriptor, offset)
    if address == libc.MAP_FAILED:
        raise libc.last_error()
    return address, native.own_mapping(address, size)


def _map_on_windows(descriptor: int, offset: int, size: int, shared: bool) -> tuple[int, object]:
    # It holds two handles, of which a process may have millions.
    access = mmap.ACCESS_WRITE if shared else mmap.ACCESS_COPY
    memory = mmap.mmap(descriptor, size, access=access, offset=offset)
    return address_of(memory), memory


def list_while_alive(register: dict[int, weakref.ref[_T]], key: int, value: _T) -> None:
    """Enter a weak reference to `value`, and take it out again when `value` is freed.

    Python ignores an exception in a finalizer, so a Ctrl-C that arrived during one would be lost,
    and so would torch's report of a dead worker. The finalizers of this package run no Python code.
    """
    register[key] = weakref.ref(value, functools.partial(register.pop, key))


def address_of(memory: mmap.mmap) -> int:
    """Where an open map starts in memory."""
    return np.frombuffer(memory, np.uint8).ctypes.data


def offset_of(memory: mmap.mmap) -> int:
    """Where an open map starts in its file. It shows that nowhere but in its repr."""
    return int(repr(memory).rpartition("offset=")[2].rstrip(">"))


_noted: dict[int, weakref.ref[mmap.mmap]] = {}


def note(memory: mmap.mmap) -> None:
    """Let `offset_at` know a map of the user's. Only Linux tells the offset by itself."""
    if not IS_LINUX and not memory.closed:
        list_while_alive(_noted, address_of(memory), memory)


def offset_at(start: int) -> int | None:
    """The offset in its file of the `Mapping` or the noted map that begins at `start`."""
    if (own := Mapping._live.get(start)) and (mapping := own()):
        return mapping.offset
    memory = noted() if (noted := _noted.get(start)) else None
    if memory is None or memory.closed or address_of(memory) != start:  # A resize moves a map.
        return None
    return offset_of(memory)

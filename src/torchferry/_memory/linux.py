"""What this package asks of Linux: making mappings, and describing the ones that exist."""

import ctypes
import errno
import functools
import mmap
import os
import platform
import struct
import sys
import weakref
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np

from torchferry._native import core as native

_T = TypeVar("_T")

# A process may have about 65,000 mappings, and malloc fails once they are used up.
MAX_MAPPINGS = 16_384

# Without this flag, Linux refuses a private writable mapping that is larger than memory.
# Python names it from 3.13.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x40 if "ppc" in platform.machine() else 0x4000)
_MAP_FAILED = ctypes.c_void_p(-1).value
_MADV_POPULATE_READ, _MADV_COLLAPSE = 22, 25
_MFD_CLOEXEC = 1
_PR_GET_DUMPABLE = 3

# From <linux/fs.h>: struct procmap_query, its ioctl and its flags.
_REGION_QUERY = struct.Struct("9Q4I2Q")
_PROCMAP_QUERY = 0xC0686611
_WRITABLE, _SHARED = 0x2, 0x8

# Likewise for struct pm_scan_arg.
_PAGE_QUERY = struct.Struct("12Q")
_PAGEMAP_SCAN = 0xC0606610
_IS_FILE, _IS_PRESENT, _IS_SWAPPED = 0x4, 0x8, 0x10

_PAGES_PER_READ = 1 << 14
_HUGE_PAGE = 2 << 20
_LARGEST_HEAP_BLOCK = 31 << 20


class Unavailable(Exception):
    """A mechanism cannot serve this process or this array. The message says why."""


def require_enabled(mechanism: str) -> None:
    """Raise Unavailable if the system or the user rules out `mechanism`."""
    if sys.platform != "linux":
        raise Unavailable(f"it needs Linux, and this is {sys.platform}")
    if is_turned_off(mechanism):
        raise Unavailable("TORCHFERRY_DISABLE turns it off")


def is_turned_off(mechanism: str) -> bool:
    """Whether the user has ruled out `mechanism`."""
    return mechanism in os.environ.get("TORCHFERRY_DISABLE", "").replace(",", " ").split()


class Mapping:
    """A writable mapping of a file. Unlike ``mmap.mmap`` it holds no descriptor."""

    _live: ClassVar[dict[int, weakref.ref["Mapping"]]] = {}

    def __init__(self, descriptor: int, offset: int, size: int, *, shared: bool = False) -> None:
        if len(self._live) >= MAX_MAPPINGS:
            raise OSError(errno.ENOMEM, f"{MAX_MAPPINGS} tensors hold a mapping already")
        self.size = size
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        flags = mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE | _MAP_NORESERVE
        hint = _aligned_gap(size) if size >= _HUGE_PAGE and offset == 0 else None
        address = _libc().mmap(hint, size, protection, flags, descriptor, offset)
        if address == _MAP_FAILED:
            raise _last_error()
        self._unmapper = native.own_mapping(address, size)
        self.address: int = address
        list_while_alive(self._live, address, self)


def list_while_alive(register: dict[int, weakref.ref[_T]], key: int, value: _T) -> None:
    """Enter a weak reference to `value`, and take it out again when `value` is freed.

    Python ignores an exception in a finalizer, so a Ctrl-C that arrived during one would be lost,
    and so would torch's report of a dead worker. The finalizers of this package run no Python code.
    """
    register[key] = weakref.ref(value, functools.partial(register.pop, key))


def _aligned_gap(size: int) -> int:
    """An address at which `size` bytes were free just now, and that suits huge pages."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address: int = _libc().mmap(None, size + _HUGE_PAGE, 0, flags, -1, 0)
    if address == _MAP_FAILED:
        return 0
    _libc().munmap(address, size + _HUGE_PAGE)
    return address + -address % _HUGE_PAGE


def anonymous_file(name: str) -> int:
    """The descriptor of a new, empty file in memory."""
    # conda's Python is built without os.memfd_create.
    descriptor: int = _libc().memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise _last_error()
    return descriptor


def allocate(descriptor: int, address: int, start: int, stop: int) -> None:
    """Give memory to bytes `start` to `stop` of an anonymous file that is mapped at `address`.

    A lack of memory is an OSError here, where a write would end in SIGBUS.
    """
    # Huge pages are several times faster to make, to map and to free. Linux 6.1 and later make
    # one on request, of any range that has a page already. A refusal costs only that speed.
    for offset in range(start - start % _HUGE_PAGE, stop - _HUGE_PAGE // 2, _HUGE_PAGE):
        os.posix_fallocate(descriptor, offset, 1)
        _libc().madvise(address + offset, _HUGE_PAGE, _MADV_COLLAPSE)
    os.posix_fallocate(descriptor, start, stop - start)


def keep_freed_heap() -> None:
    """Have glibc keep up to 64 MB of freed memory, where it would unmap it and fault it in again.

    It does so once a process has freed one block of half that size, unless the user has set its
    thresholds. The block is never touched.
    """
    _libc().free(_libc().malloc(_LARGEST_HEAP_BLOCK))


class Region(NamedTuple):
    """One line of ``/proc/self/maps``. Memory without a file has inode 0."""

    start: int
    end: int
    writable: bool
    shared: bool
    offset: int
    device: int
    inode: int

    def file_position(self, address: int) -> tuple[int, int, int]:
        """The device, inode and offset of the byte at `address`."""
        return self.device, self.inode, self.offset + address - self.start

    def path(self) -> str:
        """The file's present name, with " (deleted)" after it if it has none."""
        return os.readlink(f"/proc/self/map_files/{self.start:x}-{self.end:x}")


def region_at(address: int) -> Region:
    """The region that holds `address`. Raises OSError if there is none."""
    query = bytearray(_REGION_QUERY.pack(_REGION_QUERY.size, 0, address, *[0] * 12))
    try:
        _ioctl("/proc/self/maps", _PROCMAP_QUERY, query)
    except OSError:  # Before Linux 6.11 the file can only be read from its start.
        return listed_region_at(address)
    start, end, flags, _, offset, inode, major, minor = _REGION_QUERY.unpack(query)[3:11]
    writable, shared = bool(flags & _WRITABLE), bool(flags & _SHARED)
    return Region(start, end, writable, shared, offset, os.makedev(major, minor), inode)


def listed_region_at(address: int) -> Region:
    """As `region_at`, in time that grows with the number of regions."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            bounds, mode, offset, device, inode = line.split(maxsplit=5)[:5]
            start, end = (int(bound, 16) for bound in bounds.split(b"-"))
            if start <= address < end:
                number = os.makedev(*(int(part, 16) for part in device.split(b":")))
                access = b"w" in mode, b"s" in mode
                return Region(start, end, *access, int(offset, 16), number, int(inode))
    raise OSError(f"/proc/self/maps does not list address {address:#x}")


def has_private_pages(address: int, size: int) -> bool:
    """Whether this part of a private file mapping was ever written to."""
    pages = range(address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE + 1)
    found = (ctypes.c_uint64 * 3)()
    where = (pages.start * mmap.PAGESIZE, pages.stop * mmap.PAGESIZE, 0)
    not_from_file = (_IS_FILE, _IS_FILE, _IS_PRESENT | _IS_SWAPPED, _IS_FILE)
    query = _PAGE_QUERY.pack(
        _PAGE_QUERY.size, 0, *where, ctypes.addressof(found), 1, 1, *not_from_file
    )
    try:
        return _ioctl("/proc/self/pagemap", _PAGEMAP_SCAN, bytearray(query)) > 0
    except OSError:  # Before Linux 6.7 the kernel cannot search.
        return lists_private_pages(pages)


def lists_private_pages(pages: range) -> bool:
    """As `has_private_pages`, by reading the state of every page."""
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for page in pages[::_PAGES_PER_READ]:
            count = min(_PAGES_PER_READ, pages.stop - page)
            content = os.pread(pagemap.fileno(), 8 * count, 8 * page)
            if len(content) != 8 * count:
                raise OSError("/proc/self/pagemap is incomplete")
            # The top three bits of an entry mean present, swapped and from a file. As signed
            # numbers, present private pages (100) are the lowest and swapped ones the highest.
            entries = np.frombuffer(content, np.int64)
            if entries.min() < -(3 << 61) or entries.max() >= 1 << 62:
                return True
    return False


def read_would_fault(address: int) -> bool:
    """Whether reading `address` would end in SIGBUS or SIGSEGV. Linux can tell from 5.14."""
    if sys.platform != "linux":
        return False
    failed = _libc().madvise(address - address % mmap.PAGESIZE, 1, _MADV_POPULATE_READ)
    return bool(failed) and ctypes.get_errno() in (errno.EFAULT, errno.ENOMEM)


def shows_descriptors() -> bool:
    """Whether the user's other processes may open this one's descriptors through /proc."""
    return bool(_libc().prctl(_PR_GET_DUMPABLE, 0, 0, 0, 0) == 1)


def _ioctl(path: str, request: int, argument: bytearray) -> int:
    import fcntl  # Windows has none.

    with open(path, "rb", buffering=0) as file:
        return int(fcntl.ioctl(file, request, argument))


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    libc.malloc.restype = ctypes.c_void_p
    libc.malloc.argtypes = [ctypes.c_size_t]
    libc.free.argtypes = [ctypes.c_void_p]
    return libc

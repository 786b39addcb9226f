"""What only Linux offers: files in memory, huge pages, and the state of each mapped page."""

import ctypes
import errno
import functools
import mmap
import os
import struct

import numpy as np

from torchferry._memory.system import libc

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


# The start, end, writability, sharing, offset, device and inode of a line of /proc/self/maps.
_Line = tuple[int, int, bool, bool, int, int, int]


def address_for_huge_pages(size: int) -> int | None:
    """An address at which `size` bytes were free just now, if they would fill a huge page."""
    if size < _HUGE_PAGE:
        return None
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address: int = libc.library().mmap(None, size + _HUGE_PAGE, 0, flags, -1, 0)
    if address == libc.MAP_FAILED:
        return None
    libc.library().munmap(address, size + _HUGE_PAGE)
    return address + -address % _HUGE_PAGE


def anonymous_file(name: str) -> int:
    """The descriptor of a new, empty file in memory."""
    # conda's Python is built without os.memfd_create.
    descriptor: int = libc.library().memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise libc.last_error()
    return descriptor


def allocate(descriptor: int, address: int, start: int, stop: int) -> None:
    """Give memory to bytes `start` to `stop` of an anonymous file that is mapped at `address`.

    A lack of memory is an OSError here, where a write would end in SIGBUS.
    """
    # Huge pages are several times faster to make, to map and to free. Linux 6.1 and later make
    # one on request, of any range that has a page already. A refusal costs only that speed.
    for offset in range(start - start % _HUGE_PAGE, stop - _HUGE_PAGE // 2, _HUGE_PAGE):
        os.posix_fallocate(descriptor, offset, 1)
        libc.library().madvise(address + offset, _HUGE_PAGE, _MADV_COLLAPSE)
    os.posix_fallocate(descriptor, start, stop - start)


def keep_freed_heap() -> None:
    """Have glibc keep up to 64 MB of freed memory, where it would unmap it and fault it in again.

    It does so once a process has freed one block of half that size, unless the user has set its
    thresholds. The block is never touched.
    """
    libc.library().free(libc.library().malloc(_LARGEST_HEAP_BLOCK))


def describe_region(address: int) -> _Line:
    """The region that holds `address`. Raises OSError if there is none."""
    query = bytearray(_REGION_QUERY.pack(_REGION_QUERY.size, 0, address, *[0] * 12))
    try:
        _ioctl("/proc/self/maps", _PROCMAP_QUERY, query)
    except OSError:  # Before Linux 6.11 the file can only be read from its start.
        return listed_region(address)
    start, end, flags, _, offset, inode, major, minor = _REGION_QUERY.unpack(query)[3:11]
    writable, shared = bool(flags & _WRITABLE), bool(flags & _SHARED)
    return start, end, writable, shared, offset, os.makedev(major, minor), inode


def listed_region(address: int) -> _Line:
    """As `describe_region`, in time that grows with the number of regions."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            bounds, mode, offset, device, inode = line.split(maxsplit=5)[:5]
            start, end = (int(bound, 16) for bound in bounds.split(b"-"))
            if start <= address < end:
                number = os.makedev(*(int(part, 16) for part in device.split(b":")))
                access = b"w" in mode, b"s" in mode
                return start, end, *access, int(offset, 16), number, int(inode)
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


def read_would_fault(address: int) -> bool | None:
    """Whether reading `address` would end in SIGBUS or SIGSEGV. None before Linux 5.14."""
    if libc.library().madvise(address - address % mmap.PAGESIZE, 1, _MADV_POPULATE_READ) == 0:
        return False if _heeds_advice() else None
    return True if ctypes.get_errno() in (errno.EFAULT, errno.ENOMEM) else None


@functools.cache
def _heeds_advice() -> bool:
    """qemu reports success for advice that it does not know, even at an address with no memory."""
    return bool(libc.library().madvise(0, 1, _MADV_POPULATE_READ) != 0)


def shows_descriptors() -> bool:
    """Whether the user's other processes may open this one's descriptors through /proc."""
    return bool(libc.library().prctl(_PR_GET_DUMPABLE, 0, 0, 0, 0) == 1)


def _ioctl(path: str, request: int, argument: bytearray) -> int:
    import fcntl  # Windows has none.

    with open(path, "rb", buffering=0) as file:
        return int(fcntl.ioctl(file, request, argument))

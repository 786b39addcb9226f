"""What Linux knows about the memory at an address."""

import ctypes
import mmap
import os
import struct
from typing import NamedTuple

import numpy as np

# From <linux/fs.h>: struct procmap_query, its ioctl and its flags.
_REGION_QUERY = struct.Struct("9Q4I2Q")
_PROCMAP_QUERY = 0xC0686611
_WRITABLE, _SHARED = 0x2, 0x8

# Likewise for struct pm_scan_arg.
_PAGE_QUERY = struct.Struct("12Q")
_PAGEMAP_SCAN = 0xC0606610
_IS_FILE, _IS_PRESENT, _IS_SWAPPED = 0x4, 0x8, 0x10

_PAGES_PER_READ = 1 << 14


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
    """The region that holds `address`. Raises OSError if that cannot be learnt."""
    try:
        return query_region(address)
    except OSError:
        return scan_for_region(address)


def query_region(address: int) -> Region:
    """Ask the kernel for one region, which Linux 6.11 and later can answer."""
    query = bytearray(_REGION_QUERY.size)
    struct.pack_into("3Q", query, 0, _REGION_QUERY.size, 0, address)
    _ioctl("/proc/self/maps", _PROCMAP_QUERY, query)
    start, end, flags, _, offset, inode, major, minor = _REGION_QUERY.unpack(query)[3:11]
    writable, shared = bool(flags & _WRITABLE), bool(flags & _SHARED)
    return Region(start, end, writable, shared, offset, os.makedev(major, minor), inode)


def scan_for_region(address: int) -> Region:
    """Read through the list of all regions, which works on any Linux but is slower."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            start, _, end = line[: line.index(b" ")].partition(b"-")
            if address < int(end, 16) and int(start, 16) <= address:
                mode, offset, device, inode = line.split()[1:5]
                return Region(
                    start=int(start, 16),
                    end=int(end, 16),
                    writable=b"w" in mode,
                    shared=b"s" in mode,
                    offset=int(offset, 16),
                    device=os.makedev(*(int(part, 16) for part in device.split(b":"))),
                    inode=int(inode),
                )
    raise OSError(f"/proc/self/maps does not list address {address:#x}")


def has_private_pages(address: int, size: int) -> bool:
    """Whether this part of a private file mapping was ever written to."""
    pages = range(address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE + 1)
    try:
        return query_private_pages(pages)
    except OSError:
        return scan_for_private_pages(pages)


def query_private_pages(pages: range) -> bool:
    """Have the kernel look for a page that is not the file's, which Linux 6.7 and later can."""
    found = (ctypes.c_uint64 * 3)()
    where = (pages.start * mmap.PAGESIZE, pages.stop * mmap.PAGESIZE, 0)
    output = (ctypes.addressof(found), 1, 1)
    not_from_file = (_IS_FILE, _IS_FILE, _IS_PRESENT | _IS_SWAPPED, _IS_FILE)
    query = bytearray(_PAGE_QUERY.pack(_PAGE_QUERY.size, 0, *where, *output, *not_from_file))
    return _ioctl("/proc/self/pagemap", _PAGEMAP_SCAN, query) > 0


def scan_for_private_pages(pages: range) -> bool:
    """Read the state of every page, which works on any Linux but is slower."""
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for page in pages[::_PAGES_PER_READ]:
            count = min(_PAGES_PER_READ, pages.stop - page)
            content = os.pread(pagemap.fileno(), 8 * count, 8 * page)
            if len(content) != 8 * count:
                raise OSError("/proc/self/pagemap is incomplete")
            # The top three bits of an entry mean present, swapped and from a file.
            state = (np.frombuffer(content, np.uint64) >> np.uint64(61)).astype(np.uint8)
            if ((state & 0b110 != 0) & (state & 0b001 == 0)).any():
                return True
    return False


def _ioctl(path: str, request: int, argument: bytearray) -> int:
    import fcntl  # Windows has none.

    descriptor = os.open(path, os.O_RDONLY)
    try:
        return int(fcntl.ioctl(descriptor, request, argument))
    finally:
        os.close(descriptor)

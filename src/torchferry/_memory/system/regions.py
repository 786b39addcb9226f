"""Describes the mappings of this process: which file an address shows, and how."""

import ctypes
import errno
import mmap
import os
import sys
from typing import NamedTuple

from torchferry._memory.system import IS_LINUX, IS_WINDOWS, linux, mappings
from torchferry._native import core as native

_COMPARED_AT_ONCE = 1 << 18


class Region(NamedTuple):
    """Addresses that show consecutive bytes of one file. Memory without a file has inode 0."""

    start: int
    end: int
    writable: bool
    shared: bool
    offset: int | None
    device: int
    inode: int
    name: str | None = None  # On Linux, `path` asks for it.

    def file_position(self, address: int) -> tuple[int, int, int]:
        """The device, inode and offset of the byte at `address`. Raises OSError."""
        if self.offset is None:
            raise OSError("this system does not say which part of its file a map shows")
        return self.device, self.inode, self.offset + address - self.start

    def path(self) -> str:
        """The file's present name. On Linux, " (deleted)" follows it if the file has none."""
        return self.name or os.readlink(f"/proc/self/map_files/{self.start:x}-{self.end:x}")


def region_at(address: int) -> Region:
    """The region that holds `address`. Raises OSError if there is none, or it is not known."""
    if IS_LINUX:
        return Region(*linux.describe_region(address))
    start, end, writable, shared, name = native.describe_region(address)
    if not name:
        return Region(start, end, writable, shared, 0, 0, 0)
    path = _windows_path(name) if IS_WINDOWS else name
    status = status_of(path)
    offset = mappings.offset_at(start)
    if offset is None and end - start == status.st_size + -status.st_size % mmap.PAGESIZE:
        offset = 0  # It shows the whole file, as Arrow's maps do.
    return Region(start, end, writable, shared, offset, status.st_dev, status.st_ino, path)


def _windows_path(name: str) -> str:
    """A lasting path for a kernel's name, which starts at a device, or in Wine at a drive."""
    drive = name.removeprefix("\\??\\")
    root = "\\\\?\\" if drive != name else "\\\\?\\GLOBALROOT"
    return os.path.realpath(root + drive)


def status_of(file: int | str) -> os.stat_result:
    """As ``os.stat``, which in Wine gives no inode for a file that has a writable map."""
    if IS_WINDOWS and isinstance(file, str):
        with open(file, "rb", buffering=0) as opened:
            return os.fstat(opened.fileno())
    return os.stat(file)


def differs_from_file(region: Region, address: int, size: int) -> bool:
    """Whether these bytes of a private region may have been written to. Raises OSError.

    Only Linux can tell without reading them.
    """
    if IS_LINUX:
        return linux.has_private_pages(address, size)
    with open(region.path(), "rb") as file:
        file.seek(region.file_position(address)[2])
        for start in range(address, address + size, _COMPARED_AT_ONCE):
            length = min(_COMPARED_AT_ONCE, address + size - start)
            content = file.read(length)
            # A region ends with a whole page, which may reach past the end of the file.
            if length - len(content) >= mmap.PAGESIZE:
                return True
            if content != ctypes.string_at(start, len(content)):
                return True
    return False


def read_would_fault(address: int) -> bool:
    """Whether reading `address` would crash, as its map was closed or its file was cut."""
    if sys.platform == "win32":
        # Windows cuts no mapped file. VirtualQuery would take time for each page that follows.
        found = (ctypes.c_size_t * 4)()
        process, where, size = map(ctypes.c_void_p, (-1, address, ctypes.sizeof(found)))
        query = ctypes.windll.kernelbase.QueryVirtualMemoryInformation
        return not (query(process, where, 0, found, size, None) and found[0])  # its base address
    answer = linux.read_would_fault(address) if IS_LINUX else None
    return kernel_cannot_read(address) if answer is None else answer


def kernel_cannot_read(address: int) -> bool:
    """As `read_would_fault`, on any POSIX system: have the kernel copy the byte into a pipe."""
    reader, writer = os.pipe()
    try:
        os.write(writer, (ctypes.c_char * 1).from_address(address))
    except OSError as error:
        return error.errno == errno.EFAULT
    finally:
        os.close(reader)
        os.close(writer)
    return False

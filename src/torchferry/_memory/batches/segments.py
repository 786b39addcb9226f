"""Shared memory that one process fills and another receives. Only this differs by system.

The last byte of a segment is a flag that is not zero while it is sent and not yet received. The
receiver opens the segment, marks it as held, clears the flag, and reads it or maps it privately.
The system takes that mark away once the mapping is gone, in the receiver and in any process that it
forked, however they end. So the sender may fill a segment again when the flag is clear and the mark
is gone, and the receiver keeps no state.

==========  ==========================  ====================================================
System      Segment                     Mark
==========  ==========================  ====================================================
Linux       an anonymous file           a lock, which lasts as long as the mapping
other Unix  a file in a `Folder`        a lock, which lasts as long as the open file
Windows     a named section of memory   a second section, which exists while it has a handle
==========  ==========================  ====================================================
"""

import abc
import ctypes
import errno
import functools
import io
import mmap
import multiprocessing.util
import os
import secrets
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from torchferry._memory import switches
from torchferry._memory.sources import Span
from torchferry._memory.switches import Unavailable
from torchferry._memory.system import linux, mappings
from torchferry._memory.system.mappings import Mapping

if sys.platform != "win32":
    import fcntl

# The name that turns off Linux's own segments, in favour of those of any Unix.
ANONYMOUS_FILES = "memfd"

# Outside Linux, a mapped segment holds a descriptor or some handles in the receiver. That copies
# the batches which it keeps beyond this many. macOS allows a process 256 descriptors.
MAX_KEPT_OPEN = 64

_ZEROS_AT_ONCE = 1 << 20
_STALE = "This tensor was received before, or its sender has ended."


class Received(Protocol):
    """A segment as the receiver has it. As with torch's own sharing, the sender must be alive."""

    def read_into(self, content: memoryview, offset: int) -> None:
        """Fill `content` with the bytes from `offset`."""

    def map(self, size: int) -> Span:
        """The first `size` bytes, copy on write. Raises OSError."""


# The function and the arguments with which the receiver opens a segment.
Opening = tuple[Callable[..., Received], tuple[object, ...]]


class Segment(abc.ABC):
    """A segment as the sender has it."""

    def __init__(self, capacity: int, address: int) -> None:
        self.capacity, self.address = capacity, address
        self.last_used = 0
        self.user: Callable[[], object] = lambda: None  # then a weak reference
        self.in_transit = ctypes.c_uint8.from_address(address + capacity)
        self._allocated = self._sendings = 0

    def is_needed(self) -> bool:
        """Whether this process still has the bytes, or the receiver has yet to open the segment."""
        # In this order, because a segment is sent while its user lives.
        return self.user() is not None or self.in_transit.value != 0

    def is_free(self) -> bool:
        """Whether no process has the bytes."""
        return not self.is_needed() and not self._is_held()

    def reserve(self, size: int) -> None:
        """Give memory to the first `size` bytes. Raises OSError where a write would crash."""
        if size > self._allocated:
            self._allocate(self._allocated, size)
            self._allocated = size

    def send(self) -> Opening:
        """How the receiver opens this segment, once."""
        self._sendings += 1
        flag = self.in_transit.value = 1 + self._sendings % 255
        return self._opening(flag)

    def give_up(self) -> None:  # noqa: B027
        """Called when the segment will not be sent again."""

    @abc.abstractmethod
    def _is_held(self) -> bool: ...

    @abc.abstractmethod
    def _allocate(self, start: int, stop: int) -> None: ...

    @abc.abstractmethod
    def _opening(self, flag: int) -> Opening: ...


def maker() -> Callable[[int], Segment]:
    """What makes a segment of a given capacity in this process. Raises Unavailable."""
    if sys.platform == "win32":
        return _tested(_Section)
    if sys.platform == "linux" and not switches.is_turned_off(ANONYMOUS_FILES):
        try:
            return _tested(_AnonymousFile)
        except Unavailable:
            pass  # It needs /proc, and other processes must be allowed to look there.
    return _tested(functools.partial(_NamedFile, Folder()))


def _tested(make: Callable[[int], Segment]) -> Callable[[int], Segment]:
    try:
        segment = make(mmap.PAGESIZE)
        segment.reserve(1)
        ctypes.memset(segment.address, 1, 1)
        open_segment, arguments = segment.send()
        span = open_segment(*arguments).map(1)
        segment.give_up()
    except (AttributeError, OSError) as error:
        raise Unavailable(f"its self-test failed: {error}") from error
    seen = ctypes.string_at(span.address, 1)
    ctypes.memset(span.address, 2, 1)
    if not seen == ctypes.string_at(segment.address, 1) == b"\1":
        raise Unavailable("its self-test failed: a private mapping did not behave as one")
    was_free = segment.is_free()
    del span
    if was_free or not segment.is_free():
        raise Unavailable("its self-test failed: a lock did not last as long as its mapping")
    return make


class _File(io.FileIO):
    """Closes itself with no warning, and with no Python code: see `mappings.list_while_alive`."""

    __del__ = io.FileIO.close


class _FileSegment(Segment):
    def __init__(self, descriptor: int, path: str, capacity: int) -> None:
        self._file, self._descriptor, self._path = _File(descriptor, "r+"), descriptor, path
        os.pwrite(descriptor, b"\0", capacity)
        self._inode = os.fstat(descriptor).st_ino
        self._mapping = Mapping(descriptor, 0, capacity + 1, shared=True)
        super().__init__(capacity, self._mapping.address)

    def _is_held(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        return False


class _ReceivedFile(_File):
    def __init__(self, path: str, inode: int, flag: int) -> None:
        super().__init__(path, "r+")
        status = os.fstat(self.fileno())
        if status.st_ino != inode or os.pread(self.fileno(), 1, status.st_size - 1)[0] != flag:
            raise FileNotFoundError(_STALE)
        fcntl.flock(self, fcntl.LOCK_SH)
        os.pwrite(self.fileno(), b"\0", status.st_size - 1)

    def read_into(self, content: memoryview, offset: int) -> None:
        while content:  # One read gives at most 2 GB.
            done = os.preadv(self.fileno(), [content[: 1 << 30]], offset)
            content, offset = content[done:], offset + done

    def map(self, size: int) -> Span:
        mapping = Mapping(self.fileno(), 0, size)
        return Span(mapping.address, size, mapping)


class _AnonymousFile(_FileSegment):
    def __init__(self, capacity: int) -> None:
        if not linux.shows_descriptors():
            raise Unavailable("other processes may not open this one's descriptors")
        folder = f"/proc/{os.readlink('/proc/self')}/fd"
        descriptor = linux.anonymous_file("torchferry-batch")
        super().__init__(descriptor, f"{folder}/{descriptor}", capacity)

    def _allocate(self, start: int, stop: int) -> None:
        linux.allocate(self._descriptor, self.address, start, stop)

    def _opening(self, flag: int) -> Opening:
        return _ReceivedFile, (self._path, self._inode, flag)


class Folder:
    """A temporary folder that is removed when this process ends, even if it is killed.

    POSIX shared memory would not do: macOS cannot map it privately, nor list what is left of it.
    """

    def __init__(self) -> None:
        """Raises Unavailable."""
        try:
            self.path = os.path.join(tempfile.gettempdir(), f"torchferry-{secrets.token_hex(8)}")
            # The shell waits for a line, or for the end of the pipe. In a session of its own, it
            # gets no signal that is meant for the loader.
            remover = subprocess.Popen(
                ["/bin/sh", "-c", 'read line; rm -rf "$0"', self.path],
                stdin=subprocess.PIPE,
                env={"PATH": os.environ.get("PATH", "") + os.pathsep + os.defpath},
                start_new_session=True,
            )
            # Unlike atexit, this runs in a forked worker, and not in the processes that it forks.
            multiprocessing.util.Finalize(self, remover.communicate, [b"\n"], exitpriority=-10)
            os.mkdir(self.path, 0o700)
        except OSError as error:
            raise Unavailable(f"it cannot make a temporary folder: {error}") from error


class _NamedFile(_FileSegment):
    def __init__(self, folder: Folder, capacity: int) -> None:
        descriptor, path = tempfile.mkstemp(prefix="torchferry-batch-", dir=folder.path)
        try:
            super().__init__(descriptor, path, capacity)
        except OSError:
            os.unlink(path)
            raise

    def give_up(self) -> None:
        Path(self._path).unlink(missing_ok=True)

    def _allocate(self, start: int, stop: int) -> None:
        while start < stop:  # macOS has no posix_fallocate.
            start += os.pwrite(self._descriptor, bytes(min(_ZEROS_AT_ONCE, stop - start)), start)

    def _opening(self, flag: int) -> Opening:
        return _ReceivedNamedFile, (self._path, self._inode, flag)


class _ReceivedNamedFile(_ReceivedFile):
    def map(self, size: int) -> Span:
        _keep_open(self)
        span = super().map(size)
        return span._replace(owner=(span.owner, self))


_kept_open: dict[int, weakref.ref[object]] = {}


def _keep_open(holder: object) -> None:
    if len(_kept_open) >= MAX_KEPT_OPEN:
        raise OSError(errno.EMFILE, f"{MAX_KEPT_OPEN} tensors hold a segment already")
    mappings.list_while_alive(_kept_open, id(holder), holder)


if sys.platform == "win32":
    # mmap opens the section of a name, or makes one of zeros if no process has a handle of it.

    class _Section(Segment):
        def __init__(self, capacity: int) -> None:
            self._name = f"torchferry-batch-{secrets.token_hex(8)}"
            self._memory = mmap.mmap(-1, capacity + 1, self._name)
            super().__init__(capacity, mappings.address_of(self._memory))

        def _is_held(self) -> bool:
            with mmap.mmap(-1, 1, f"{self._name}-held") as mark:
                return mark[0] != 0

        def _allocate(self, start: int, stop: int) -> None:
            """Windows has set memory aside for all of it."""

        def _opening(self, flag: int) -> Opening:
            return _ReceivedSection, (self._name, self.capacity, flag)

    class _ReceivedSection:
        def __init__(self, name: str, capacity: int, flag: int) -> None:
            self._name, self._memory = name, mmap.mmap(-1, capacity + 1, name)
            if self._memory[capacity] != flag:
                raise FileNotFoundError(_STALE)
            self._mark = mmap.mmap(-1, 1, f"{name}-held")
            self._mark[0] = 1
            self._memory[capacity] = 0

        def read_into(self, content: memoryview, offset: int) -> None:
            content[:] = memoryview(self._memory)[offset : offset + len(content)]

        def map(self, size: int) -> Span:
            _keep_open(self._mark)
            memory = mmap.mmap(-1, size, self._name, mmap.ACCESS_COPY)
            return Span(mappings.address_of(memory), size, (memory, self._mark))

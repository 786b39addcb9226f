"""How much memory this process may take for a copy that it could do without."""

import contextlib
import functools
from pathlib import Path

from torchferry._native import core as native


def can_spare(size: int) -> bool:
    """Whether a copy of `size` bytes would leave half of this process's memory for other uses."""
    return native.can_allocate(size) and native.has_room(size, memory_limit() / 2)


@functools.cache
def memory_limit() -> float:
    """The machine's memory, or less if a container or a batch system limits this process."""
    limits = [native.physical_memory()]
    places = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}  # v2, v1
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if controller in places:
                folder, name = places[controller]
                for part in (Path(f".{group}"), *Path(f".{group}").parents):
                    with contextlib.suppress(OSError, ValueError):  # There is none, or it is "max".
                        limits.append(int(Path("/sys/fs/cgroup", folder, part, name).read_text()))
    return min(limits)

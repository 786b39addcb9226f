"""Protects a mapping from a save over its file on macOS, by mapping a clone of the file.

A clone takes no time and no room, as it shares the blocks of the file until that is written to.
"""

import contextlib
import os
import sys
import tempfile

from torchferry._memory import switches
from torchferry._memory.system import libc
from torchferry._memory.system.mappings import Mapping

NAME = "clone"

_AT_FDCWD = -2


def map_clone(descriptor: int, offset: int, size: int) -> Mapping | None:
    """A private mapping of a clone that has no name, or None if the file cannot be cloned.

    That needs APFS, and the file on the same volume as the temporary folder.
    """
    if sys.platform == "darwin" and not switches.is_turned_off(NAME):
        with contextlib.suppress(AttributeError, OSError), tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "clone")
            os.fsync(descriptor)  # The clone is to have what was written through other maps.
            if libc.library().fclonefileat(descriptor, _AT_FDCWD, os.fsencode(path), 0) == 0:
                with open(path, "rb", buffering=0) as clone:
                    return Mapping(clone.fileno(), offset, size)
    return None

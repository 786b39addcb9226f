import ctypes
import os
import sys

import numpy as np
import pytest
import torch

from torchferry import _memory
from torchferry._memory.readonly import write_hook

SIZE = 1 << 19  # 2 MB of float32: large enough for either mechanism to be chosen.


def frozen(array):
    view = array.view()
    view.flags.writeable = False
    return view


def is_mapped(address, path):
    """Whether `address` shows the file `path`, by the system's own account."""
    if sys.platform == "win32":
        name = ctypes.create_unicode_buffer(1000)
        where = ctypes.c_void_p(-1), ctypes.c_void_p(address)
        ctypes.windll.kernel32.K32GetMappedFileNameW(*where, name, len(name))
        return name.value.endswith(os.path.splitdrive(os.path.realpath(path))[1])
    if sys.platform != "linux":
        pytest.skip("cannot list this system's mappings")
    with open("/proc/self/maps", encoding="utf-8") as maps:
        ranges = [line.split()[0].split("-") for line in maps if str(path) in line]
    return any(int(low, 16) <= address < int(high, 16) for low, high in ranges)


@pytest.fixture
def hook():
    """Skip on a torch that cannot have the write hook. On any other it must work."""
    if torch.__version__ < "2.13":
        pytest.skip("the write hook needs torch 2.13")
    assert _memory.mechanisms()[write_hook.NAME] is None


@pytest.fixture
def values():
    return np.arange(SIZE, dtype=np.float32) + 1


@pytest.fixture
def path(tmp_path, values):
    np.save(tmp_path / "values.npy", values)
    return tmp_path / "values.npy"


@pytest.fixture(params=["file-map", "write-hook"])
def source(request, values, path, monkeypatch):
    """A read-only array of `values`, with only the mechanism of that name turned on."""
    if request.param == "file-map":
        monkeypatch.setenv("TORCHFERRY_DISABLE", "write-hook")
        return np.load(path, mmap_mode="r")
    request.getfixturevalue("hook")
    return frozen(values.copy())

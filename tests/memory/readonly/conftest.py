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

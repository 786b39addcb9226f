import pathlib
import sys

import pytest


@pytest.fixture(autouse=True)
def paths_from_linux(monkeypatch):
    """PyTensor's DimShuffle pickles the path of its C source, in a class that Windows refuses."""
    if sys.platform == "win32":
        monkeypatch.setattr(pathlib, "PosixPath", pathlib.WindowsPath)

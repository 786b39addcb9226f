import gc
import sys

import pytest
import torch

from tests.memory.batches.subjects import mapped_count, segments

OWN_KIND = {"linux": "anonymous files", "win32": "sections"}.get(sys.platform, "named files")


@pytest.fixture(params=[OWN_KIND, "named files"] if sys.platform == "linux" else [OWN_KIND])
def kind(request, monkeypatch):
    """Each kind of segment that this system has. None may be left when the test ends."""
    if request.param != OWN_KIND:
        monkeypatch.setenv("TORCHFERRY_DISABLE", "memfd")
    yield request.param
    gc.collect()
    # torch 2.9 keeps a storage's attributes while this cache has a weak reference to it.
    torch.multiprocessing.reductions.shared_cache.free_dead_references()
    assert mapped_count() == 0
    assert sys.platform != "linux" or segments() == (set(), 0)

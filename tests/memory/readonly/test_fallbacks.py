"""Without a mechanism, copy=None copies and copy=False says why."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.memory.readonly.conftest import frozen
from tests.platforms import needs_memory_limit
from torchferry import __main__, to_torch


def assert_copies(reason, source=None):
    source = frozen(np.ones(1 << 19)) if source is None else source
    before = source.copy()
    assert np.array_equal(to_torch(source).neg_().numpy(), -before)
    assert np.array_equal(source, before)
    with pytest.raises(ValueError, match=reason):
        to_torch(source, copy=False)


def test_both_mechanisms_turned_off(path, monkeypatch):
    monkeypatch.setenv("TORCHFERRY_DISABLE", "file-map, write-hook")
    assert_copies("TORCHFERRY_DISABLE turns it off", np.load(path, mmap_mode="r"))


def test_sharing_starts_no_program_and_writes_no_file(hook, tmp_path):
    script = """if True:
        import numpy as np, sys, torchferry
        events = []
        sys.addaudithook(lambda event, _: events.append(event))
        source = np.frombuffer(bytes(64_000_000), np.uint8)
        assert torchferry.to_torch(source).const_data_ptr() == source.ctypes.data
        assert not {"subprocess.Popen", "os.posix_spawn", "os.mkdir", "os.fork"} & set(events)
    """
    subprocess.run([sys.executable, "-B", "-c", script], env=os.environ | {"PATH": ""}, check=True)


@needs_memory_limit
def test_a_first_write_that_finds_no_memory_raises_and_can_be_tried_again(hook):
    import resource

    source = np.frombuffer(bytes(200_000_000), np.uint8)
    tensor, limits = to_torch(source), resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 50_000_000, limits[1]))
    try:
        with pytest.raises(RuntimeError, match="memory"):
            tensor[0] = 1
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    tensor[0] = 1
    assert (tensor[0], source[0]) == (1, 0)


def test_the_report_gives_versions_and_reasons(capsys, monkeypatch):
    monkeypatch.setenv("TORCHFERRY_DISABLE", "write-hook")
    __main__.main()
    lines = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    assert ["torch", torch.__version__] in lines
    assert ["numpy", np.__version__] in lines
    assert ["hold", "active"] in lines
    assert ["file-map", "active"] in lines
    assert (["lease", "active"] in lines) == (sys.platform == "linux")
    assert ["hand-over", "active"] in lines
    assert ["write-hook", "inactive: TORCHFERRY_DISABLE turns it off"] in lines

"""No op in torch's OpInfo database changes the source of a shared tensor."""

import json
import subprocess
import sys

import pytest

from tests.platforms import needs_linux


def assert_clean_sweep(request, *arguments):
    pytest.importorskip("expecttest")
    command = [sys.executable, "-m", "tests.memory.readonly.sweep", *arguments]
    result = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout.splitlines()[-1])
    assert report["faults"] == []
    assert set(report["calls"]) == {"functional", "in_place", "out", "backward"}
    assert sum(report["calls"].values()) > 10 * report["ops"]


def test_a_sample_of_ops_with_the_hook(hook, request):
    assert_clean_sweep(request, "write-hook", "30")


@pytest.mark.slow
def test_every_op_with_the_hook(hook, request):
    assert_clean_sweep(request, "write-hook")


@needs_linux
@pytest.mark.slow
def test_every_op_with_a_file_map(request):
    assert_clean_sweep(request, "file-map")

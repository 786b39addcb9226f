"""Forked workers and interpreter exit, each in a new process that holds no other threads."""

import subprocess
import sys

import pytest

PRELUDE = """
import os, signal, sys, threading
import numpy as np, torch
from torchferry import to_numpy, to_torch

torch.set_num_threads(1)
values = np.load(sys.argv[1])
source = np.load(sys.argv[1], mmap_mode="r")
"""

WORKERS = """
shared = to_torch(source, copy=False)

class Writers(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        shared.zero_()
        fresh = to_torch(source, copy=False)
        return fresh.neg_() if index % 2 else fresh

loader = torch.utils.data.DataLoader(
    Writers(), batch_size=None, num_workers=2, multiprocessing_context="fork"
)
for sign, batch in zip([1, -1, 1, -1], loader, strict=True):
    assert np.array_equal(batch.numpy(), sign * values)
assert np.array_equal(shared.numpy(), values)
"""

FORKS_DURING_WRITES = """
def write_for_ever():
    global shared
    while not done.is_set():
        shared = to_torch(source, copy=False)
        shared[0] = 0

done = threading.Event()
writer = threading.Thread(target=write_for_ever)
writer.start()
try:
    for _ in range(30):
        child = os.fork()
        if child == 0:
            signal.alarm(20)
            os._exit(0 if np.array_equal(shared.neg_().numpy()[1:], -values[1:]) else 1)
        assert os.waitpid(child, 0)[1] == 0
finally:
    done.set()
    writer.join()
"""

EXIT = """
assert np.array_equal(source, values)

class LastWords:
    def __del__(self, write=os.write):
        write(1, b"%d" % self.tensor.neg_()[1].item())

words = LastWords()
words.tensor = to_torch(source, copy=False)
torch.kept_until_exit = [to_torch(source, copy=False), to_numpy(to_torch(source, copy=False))]
torch.kept_until_exit.append(torch.kept_until_exit)
"""


@pytest.mark.parametrize("mechanism", ["file-map", "write-hook"])
def test_forks_and_exit_are_safe(mechanism, path, request, monkeypatch):
    if mechanism == "write-hook":
        request.getfixturevalue("hook")
    monkeypatch.setenv("TORCHFERRY_DISABLE", "file-map write-hook".replace(mechanism, ""))
    script = PRELUDE + WORKERS + FORKS_DURING_WRITES + EXIT
    command = [sys.executable, "-W", "ignore", "-c", script, path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stdout, result.stderr) == (0, "-2", "")

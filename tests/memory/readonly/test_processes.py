"""Forked and spawned workers, and interpreter exit."""

import copy
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.memory.readonly.conftest import frozen
from tests.platforms import HAS_FORK
from torchferry import to_torch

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
    script = PRELUDE + (WORKERS + FORKS_DURING_WRITES if HAS_FORK else "") + EXIT
    command = [sys.executable, "-W", "ignore", "-c", script, path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stdout, result.stderr) == (0, "-2", "")


@pytest.mark.skipif(sys.platform == "darwin", reason="a clone has no name to be sent by")
def test_a_mapped_file_stays_shared_with_a_spawned_worker(path, values):
    def load():
        return to_torch(np.load(path, mmap_mode="r")[1000:])

    clean, written, moved = load(), load(), load().share_memory_()
    written.numpy()[7] = -1
    other = path.with_name(f"{path.name}.other.npy")  # Opening `path` to write would end its maps.
    np.save(other, values)
    writable = [to_torch(np.load(file, mode)[1000:]) for file, mode in ((other, "r+"), (path, "c"))]
    columns = [clean, clean.view(torch.int32), *writable, written, moved]
    columns.insert(0, to_torch(np.load(other, "r")[1000:], copy=False))
    dataset = torch.utils.data.TensorDataset(*columns)
    loader = torch.utils.data.DataLoader(
        dataset, 9, num_workers=1, multiprocessing_context="spawn", persistent_workers=True
    )
    before = set(torch.multiprocessing.active_children())
    for batch, column in zip(next(iter(loader)), columns, strict=True):
        assert torch.equal(batch, column[:9])
    (worker,) = set(torch.multiprocessing.active_children()) - before
    if sys.platform == "linux":
        assert Path(f"/proc/{worker.pid}/maps").read_text().count(str(path)) == 4
    assert [column.is_shared() for column in columns] == [False] * 5 + [True] * 2
    assert np.array_equal(clean.numpy(), values[1000:])


def negate(*tensors):
    for tensor in tensors:
        tensor.neg_()


BY_THE_HOOK = ("", None) if sys.platform == "win32" else ("file-map", False)


@pytest.mark.skipif(sys.platform == "darwin", reason="a clone has no name to be sent by")
@pytest.mark.parametrize(("disable", "copies"), [("", False), BY_THE_HOOK])
def test_a_spawned_process_writes_to_a_file_only_through_a_writable_map(
    hook, path, values, disable, copies, monkeypatch
):
    monkeypatch.setenv("TORCHFERRY_DISABLE", disable)
    source, half = np.load(path, "r+"), len(values) // 2
    tensors = to_torch(frozen(source[:half]), copy=copies), to_torch(source[half:])
    child = torch.multiprocessing.get_context("spawn").Process(target=negate, args=tensors)
    child.start()
    child.join()
    values[half:] *= -1
    assert child.exitcode == 0
    assert np.array_equal(np.load(path), values) and np.array_equal(torch.cat(tensors), values)


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_the_storage_of_a_mapped_file_is_copied_and_saved_like_any_other(path, values):
    storage = to_torch(np.load(path, mmap_mode="r")).untyped_storage()
    file = io.BytesIO()
    torch.save([storage], file)
    (saved,) = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (saved.untyped(), storage.clone(), copy.deepcopy(storage)):
        assert type(other) is torch.UntypedStorage
        assert np.array_equal(torch.empty(0).set_(other).numpy(), values)

"""Saving a tensor over the file that it was mapped from loses nothing."""

import contextlib
import gc
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

from tests.memory.readonly.conftest import SIZE, is_mapped
from tests.platforms import (
    needs_kernel_mappings,
    needs_linux,
    needs_thread_clocks,
    needs_truncation,
)
from torchferry import to_numpy, to_torch


def arrow_map(path):
    with pytest.importorskip("pyarrow").memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), np.float32, offset=128)


LOADS = {
    "read-only": lambda path: np.load(path, mmap_mode="r"),
    "copy on write": lambda path: np.load(path, mmap_mode="c"),
    "Arrow": arrow_map,
    "through a tensor": lambda path: to_numpy(to_torch(np.load(path, mmap_mode="r"))),
}


def save_array(path, t):
    np.save(path, to_numpy(t))
    return np.load(path)


def save_tensor(path, t):
    torch.save(t, path)
    return torch.load(path).numpy()


def truncate_in_a_shell(path, t):
    subprocess.run(["sh", "-c", ': > "$0"', path], check=True)
    return t.numpy()


SAVES = {
    "np.save": save_array,
    "torch.save": save_tensor,
    "by a shell": truncate_in_a_shell,
}


@pytest.fixture(params=["", "lease", "file-map", "a writer"])
def obstacle(request, path, monkeypatch):
    monkeypatch.setenv("TORCHFERRY_DISABLE", request.param)
    with open(path, "ab") if request.param == "a writer" else contextlib.nullcontext():
        yield


@needs_truncation
@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
@pytest.mark.parametrize("part", [slice(None), slice(3, 50_000), slice(5, None, 3)], ids=str)
@pytest.mark.parametrize("is_edited", [True, False])
def test_file_and_tensor_keep_the_values(obstacle, path, values, load, save, part, is_edited):
    t = to_torch(load(path)[part])
    if is_edited:
        t[0] = values[part][0] = -2
    assert np.array_equal(save(path, t), values[part])
    assert np.array_equal(t.add_(1).numpy(), values[part] + 1)


@needs_linux
def test_every_tensor_and_array_of_the_file_is_kept_and_other_files_stay_mapped(path, values):
    other = path.with_name("other.npy")
    np.save(other, values)
    source = np.load(path, mmap_mode="r")
    halves = to_torch({"a": source[: SIZE // 2], "b": source[SIZE // 2 :]})
    array, bystander = to_numpy(to_torch(source)), to_torch(np.load(other, mmap_mode="r"))
    halves["a"] *= -1
    np.load(path)  # Reading the file changes nothing.
    assert is_mapped(halves["b"].data_ptr(), path)
    torch.save(halves, path)
    saved = torch.load(path)
    assert np.array_equal(torch.cat([-saved["a"], saved["b"]]), values)
    assert np.array_equal(array, values)
    assert is_mapped(bystander.data_ptr(), other)


@needs_linux
def test_a_file_can_be_loaded_edited_and_saved_many_times(path, values):
    threads = None
    for step in range(30):
        t = to_torch(np.load(path, mmap_mode="r"))
        assert is_mapped(t.data_ptr(), path)
        t[step] = values[step] = 0
        np.save(path, to_numpy(t))
        threads = threads or len(os.listdir("/proc/self/task"))
    assert np.array_equal(np.load(path), values)
    assert len(os.listdir("/proc/self/task")) <= threads


@needs_truncation
def test_no_write_of_another_thread_is_lost_while_the_file_is_opened(tmp_path):
    for attempt in range(5):
        path = tmp_path / f"{attempt}.npy"
        np.save(path, np.zeros(8 * SIZE, np.int32))
        t = to_torch(np.load(path, mmap_mode="r"))
        started, done, passes = threading.Event(), threading.Event(), []

        def count(t=t, started=started, done=done, passes=passes):
            while not done.is_set():
                passes.append(t.add_(1))
                started.set()

        thread = threading.Thread(target=count)
        thread.start()
        started.wait()
        path.write_bytes(b"")
        done.set()
        thread.join()
        assert t.min() == t.max() == len(passes)


@needs_truncation
@pytest.mark.parametrize("saver", ["parent", "child"])
def test_a_forked_process_keeps_its_tensor_too(path, values, saver):
    t = to_torch(np.load(path, mmap_mode="r"))
    context = torch.multiprocessing.get_context("fork")
    barrier = context.Barrier(2, timeout=60)

    def edit_and_check(name, value):
        t[0] = value
        barrier.wait()
        if name == saver:
            np.save(path, to_numpy(t))
        barrier.wait()
        assert t[0] == value and np.array_equal(to_numpy(t)[1:], values[1:])

    child = context.Process(target=edit_and_check, args=("child", -1))
    child.start()
    edit_and_check("parent", -2)
    child.join()
    assert (child.exitcode, np.load(path)[0]) == (0, -1 if saver == "child" else -2)


@needs_linux
def test_without_a_lease_copy_false_still_shares(path):
    with open(path, "ab"):
        source = np.load(path, mmap_mode="r")
        assert not is_mapped(to_torch(source).data_ptr(), path)
        assert is_mapped(to_torch(source, copy=False).data_ptr(), path)


@needs_kernel_mappings
@pytest.mark.parametrize("disable", ["", "lease"])
def test_a_file_larger_than_memory_is_never_copied(tmp_path, monkeypatch, disable):
    monkeypatch.setenv("TORCHFERRY_DISABLE", disable)
    path = tmp_path / "huge"
    with open(path, "wb") as file:
        file.truncate(2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    t = to_torch(np.memmap(path, np.uint8, "r"))
    t[-1] = 7
    with open(path, "ab"):
        assert is_mapped(t.data_ptr(), path) and t[-2:].tolist() == [0, 7]
    path.unlink()


@needs_thread_clocks
@pytest.mark.parametrize("save", [save_array, save_tensor])
@pytest.mark.parametrize("load", ["read-only", "Arrow", "through a tensor"])
def test_every_system_can_load_edit_and_save(hook, path, values, load, save):
    t = to_torch(LOADS[load](path))
    assert sys.platform == "darwin" or is_mapped(t.const_data_ptr(), path)
    t[0] = values[0] = -2
    assert np.array_equal(save(path, t), values)


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows refuses")
@pytest.mark.parametrize("save", [save_array, save_tensor])
@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
def test_windows_refuses_a_save_over_a_map_and_nothing_is_lost(path, values, load, save):
    source = load(path)
    t = to_torch(source)
    t[0] = -2
    with pytest.raises((OSError, RuntimeError)):
        save(path, t)
    assert np.array_equal(np.load(path), values)
    assert t[0] == -2 and np.array_equal(t[1:], values[1:])
    t, source = t.clone(), None
    gc.collect()
    assert np.array_equal(save(path, t), t)


def test_writes_to_a_writable_map_still_reach_the_file(path):
    to_torch(np.load(path, mmap_mode="r+"))[0] = -1
    assert np.load(path)[0] == -1


def test_a_writer_that_comes_after_the_tensor_is_gone_goes_ahead(path, values):
    to_torch(np.load(path, mmap_mode="r"))
    gc.collect()
    np.save(path, -values)
    assert np.array_equal(to_torch(np.load(path, mmap_mode="r")), -values)


@needs_kernel_mappings
def test_a_save_loses_nothing_where_proc_is_missing(path):
    in_a_container = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*in_a_container, "true"]).returncode:
        pytest.skip("cannot make a mount namespace")
    script = """if True:
        import numpy as np, subprocess, sys
        from torchferry import to_numpy, to_torch
        subprocess.run(["mount", "-t", "tmpfs", "none", "/proc"], check=True)
        path = sys.argv[1]
        values = np.load(path)
        for mode in "r", "c":
            t = to_torch(np.load(path, mmap_mode=mode))
            t[0] = values[0] = float(-values[0])
            np.save(path, to_numpy(t))
            assert np.array_equal(np.load(path), values), mode
        to_torch(np.load(path, mmap_mode="r+"))[1] = 7
        assert np.load(path)[1] == 7
    """
    subprocess.run([*in_a_container, sys.executable, "-c", script, path], check=True)

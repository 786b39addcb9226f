"""Without a mechanism, copy=None copies and copy=False says why."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.readonly.conftest import frozen
from torchferry import __main__, to_torch
from torchferry._memory.linux import Unavailable
from torchferry._memory.readonly import hook_build


@pytest.fixture
def good_library(hook):
    return hook_build.library()


@pytest.fixture
def cache(good_library, tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("TORCHFERRY_CACHE_DIR", str(tmp_path / "cache"))
    return hook_build.directory()


@pytest.fixture
def cached_library(good_library, cache):
    cache.mkdir(mode=0o755, parents=True)
    return Path(shutil.copy(good_library, cache))


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Make a shell script the compiler. Returns the file in which it counts its runs."""

    def install(script):
        (tmp_path / "compile").write_text(f"echo run >> {tmp_path}/runs\n{script}\n")
        monkeypatch.setenv("CXX", f"sh {tmp_path}/compile")
        return tmp_path / "runs"

    return install


def assert_copies(reason, source=None):
    source = frozen(np.ones(1 << 19)) if source is None else source
    before = source.copy()
    assert np.array_equal(to_torch(source).neg_().numpy(), -before)
    assert np.array_equal(source, before)
    with pytest.raises(ValueError, match=reason):
        to_torch(source, copy=False)


def test_another_system(path, monkeypatch):
    source = np.load(path, mmap_mode="r")
    monkeypatch.setattr(sys, "platform", "darwin")
    assert_copies("write-hook: it needs Linux.*file-map: it needs Linux", source)


def test_both_mechanisms_turned_off(path, monkeypatch):
    monkeypatch.setenv("TORCHFERRY_DISABLE", "file-map, write-hook")
    assert_copies("TORCHFERRY_DISABLE turns it off", np.load(path, mmap_mode="r"))


@pytest.mark.parametrize(
    ("header", "reason"),
    [("StorageImpl.h", "has no StorageImpl::set_materializer"), ("Other.h", "without its C")],
)
def test_a_torch_without_the_hook(cache, tmp_path, monkeypatch, header, reason):
    (tmp_path / "c10/core").mkdir(parents=True)
    (tmp_path / "c10/core" / header).write_text("struct StorageImpl {};")
    monkeypatch.setattr("torch.utils.cpp_extension.include_paths", lambda: [str(tmp_path)])
    assert_copies(reason)


def test_no_compiler(cache, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", "")
    assert_copies(r"no C\+\+ compiler was found")


def test_a_failed_build_is_not_repeated_by_this_process(cache, compiler):
    runs = compiler("echo 'hook.cpp:1: error: too old' >&2; echo '1 failure' >&2; exit 1")
    assert_copies("build failed with status 1 .hook.cpp:1: error: too old")
    assert runs.read_text() == "run\n"


def test_a_failed_build_is_repeated_only_on_request_or_after_a_day(cache, compiler, capsys):
    runs = compiler("exit 1")
    with ThreadPoolExecutor(3) as pool:
        errors = [pool.submit(hook_build.library) for _ in range(3)]
    assert all("build failed" in str(error.exception()) for error in errors)
    assert_copies("status 1.*run `python -m torchferry` to try again")
    assert runs.read_text() == "run\n"
    compiler("exit 2")
    __main__.main()
    assert "build failed with status 2" in capsys.readouterr().out
    compiler("exit 3")
    (record,) = cache.glob("*.failed")
    os.utime(record, (0, 0))
    with pytest.raises(Unavailable, match="status 3"):
        hook_build.library()


def test_a_process_forked_during_a_build_gets_its_outcome(cache, compiler, tmp_path):
    def convert():
        signal.alarm(60)
        with pytest.raises(ValueError, match="build failed"):
            to_torch(frozen(np.ones(9)), copy=False)

    os.mkfifo(tmp_path / "gate")
    runs = compiler(f"read line < {tmp_path}/gate; exit 1")
    with ThreadPoolExecutor(1) as pool:
        build = pool.submit(hook_build.library)
        with open(tmp_path / "gate", "wb", buffering=0) as gate:  # Waits for the compiler.
            child = torch.multiprocessing.get_context("fork").Process(target=convert)
            child.start()
            gate.write(b"go\n")
        child.join()
    assert "build failed" in str(build.exception())
    assert (child.exitcode, runs.read_text()) == (0, "run\n")


def test_no_compiler_starts_until_it_would_pay(cache, compiler, values):
    compiler("exit 1")
    script = """if True:
        import os, sys, numpy as np
        from torchferry import _memory
        source = np.frombuffer(bytes(10_000_000), np.uint8)
        for count in range(1, 200):
            _memory.share(source, optional=True)
            if os.path.exists(sys.argv[1]):
                sys.exit(print(count))
    """
    command = [sys.executable, "-c", script, cache.parent.with_name("runs")]
    assert subprocess.check_output(command, text=True) == "100\n"


def test_one_large_array_is_worth_a_build(cache, compiler):
    runs = compiler("exit 1")
    assert not to_torch(frozen(np.zeros(64_000_000, np.uint8)))[-1]
    assert runs.read_text() == "run\n"


def test_a_compiler_that_hangs(cache, compiler, monkeypatch):
    compiler("exec sleep 60")
    monkeypatch.setattr(hook_build, "TIMEOUT_SECONDS", 0.2)
    assert_copies("build took more than")


@pytest.mark.parametrize(
    ("body", "reason"),
    [("return true;", "reached the source"), ("__builtin_trap();", "status -")],
    ids=["lets writes through", "crashes"],
)
def test_a_library_that_fails_its_self_test(cache, compiler, body, reason):
    compiler(
        'while [ "$1" != -o ]; do shift; done\n'
        f"""echo 'extern "C" bool torchferry_protect() {{ {body} }}"""
        """ extern "C" long torchferry_next_copied() { return 0; }"""
        """ extern "C" void torchferry_call_after_copies() {}' |"""
        'c++ -shared -fPIC -x c++ - -o "$2"'
    )
    assert_copies(f"self-test failed.*{reason}")
    assert not list(cache.glob("*.so"))


def test_an_unwritable_cache(cache):
    cache.parent.write_text("Not even root can make a directory in a file.")
    assert_copies("cache is unusable.*TORCHFERRY_CACHE_DIR")


@pytest.mark.parametrize(("level", "mode"), [(0, 0o775), (0, 0o1777), (1, 0o777)])
def test_a_cache_that_others_can_write_to(cached_library, level, mode):
    cached_library.parents[level].chmod(mode)
    assert_copies("other users can write to")


def test_a_cached_library_is_used_at_once_with_no_compiler(cached_library, compiler, values):
    compiler("exit 1")
    assert to_torch(frozen(values)).const_data_ptr() == values.ctypes.data


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:5000]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"\0", b"\1", 1)),
        lambda path: path.chmod(0o666),
    ],
)
def test_a_damaged_library_is_built_again_and_never_loaded(cached_library, compiler, damage):
    damage(cached_library)
    compiler("exit 1")
    assert_copies("build failed")


def test_a_library_of_another_torch_is_never_loaded(cached_library, compiler, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    monkeypatch.setattr(hook_build, "fingerprint", hook_build.fingerprint.__wrapped__)
    shutil.copy(cached_library, cached_library.with_stem(hook_build.fingerprint()))
    compiler("exit 1")
    assert_copies("build failed")


def test_processes_that_start_together_mend_the_cache_with_one_build(cached_library, compiler):
    cached_library.write_bytes(b"damaged")
    runs = compiler('exec c++ "$@"')
    command = [sys.executable, "-m", "torchferry"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    reports = [process.communicate()[0] for process in processes]
    assert all("write-hook  active" in report for report in reports), reports
    assert runs.read_text() == "run\n"
    assert {path.suffix for path in cached_library.parent.iterdir()} <= {".lock", ".so"}


def test_the_report_gives_versions_and_reasons(capsys, monkeypatch):
    monkeypatch.setenv("TORCHFERRY_DISABLE", "write-hook")
    __main__.main()
    lines = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    assert ["torch", torch.__version__] in lines
    assert ["numpy", np.__version__] in lines
    assert ["file-map", "active"] in lines
    assert ["hand-over", "active"] in lines
    assert ["write-hook", "inactive: TORCHFERRY_DISABLE turns it off"] in lines

"""Compiles hook.cpp, and keeps one tested build for each torch, shared by all processes."""

import functools
import hashlib
import os
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from torchferry._memory.linux import Unavailable

TIMEOUT_SECONDS = 120
# A failed build is not repeated for this long. Its cause may pass, as a full disk does.
FAILURE_SECONDS = 24 * 60 * 60

_SOURCE = Path(__file__).with_name("hook.cpp")
_LIBRARIES = Path(torch.__file__).with_name("lib")
_SEAL_SIZE = hashlib.sha256().digest_size
_SELF_TEST = f"""
import sys
from {__package__}.write_hook import self_test
sys.exit(self_test(*sys.argv[1:]))
"""


class NotBuilt(Unavailable):
    """The cache has no library, and the caller did not ask for a build."""


def directory() -> Path:
    """Where builds are kept."""
    root = os.environ.get("TORCHFERRY_CACHE_DIR")
    if not root:
        root = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torchferry")
    root = os.path.expanduser(root)
    if root.startswith("~"):
        raise Unavailable("there is no home directory for its cache; set TORCHFERRY_CACHE_DIR")
    return Path(root, "write-hook")


@functools.cache
def fingerprint() -> str:
    """A digest of all that a build depends on. A build for another torch corrupts memory."""
    digest = hashlib.sha256(f"{torch.__version__} {torch.version.git_version}".encode())
    for part in (_SOURCE, _LIBRARIES / "libc10.so"):
        digest.update(part.read_bytes())
    return digest.hexdigest()[:24]


def library(*, build: bool = True, retry: bool = False) -> Path:
    """The library for the running torch. Raises Unavailable, or NotBuilt unless `build` is set.

    `retry` runs the compiler even if it has failed before.
    """
    path = directory() / f"{fingerprint()}.so"
    try:
        if not build and not os.path.exists(path):
            raise NotBuilt("it has not been built")
        path = Path(os.path.realpath(path.parent), path.name)
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        _require_private(path.parent)
        if not _is_intact(path):
            if not build:
                raise NotBuilt("its build is damaged")
            _build_once(path, retry)
    except OSError as error:
        raise Unavailable(f"its cache is unusable ({error}); set TORCHFERRY_CACHE_DIR") from error
    return path


def _require_private(folder: Path) -> None:
    # Whoever can put a file here can run code in this process.
    if not _is_private(folder):
        raise PermissionError(f"other users can write to {folder}")
    for parent in folder.parents:
        if parent.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
            raise PermissionError(f"other users can write to {parent}")


def _is_private(path: Path) -> bool:
    status = path.stat()
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _seal(code: bytes) -> bytes:
    """The checksum that follows a tested library in its file, where the loader ignores it."""
    return hashlib.sha256(fingerprint().encode() + code).digest()


def _is_intact(path: Path) -> bool:
    # Loading a damaged library can crash, so it is checked first.
    if not path.exists() or not _is_private(path):
        return False
    content = path.read_bytes()
    return content[-_SEAL_SIZE:] == _seal(content[:-_SEAL_SIZE])


def _build_once(path: Path, retry: bool) -> None:
    """Build, unless another process has succeeded or failed with the same compiler."""
    import filelock  # Only a build needs it.

    include, compiler = headers(), _compiler()
    failure = path.with_suffix(f".{hashlib.sha256(repr(compiler).encode()).hexdigest()[:8]}.failed")
    if retry:
        failure.unlink(missing_ok=True)
    with filelock.FileLock(path.with_suffix(".lock"), timeout=2 * TIMEOUT_SECONDS):
        if _is_intact(path):
            return
        if failure.exists() and time.time() - failure.stat().st_mtime < FAILURE_SECONDS:
            reason = failure.read_text(errors="replace")
            raise Unavailable(f"{reason}; run `python -m torchferry` to try again")
        try:
            _build(path, [*compiler, f"-I{include}"])
        except Unavailable as error:
            failure.write_text(str(error), errors="replace")
            raise


def _build(path: Path, compiler: list[str]) -> None:
    if not sys.executable or getattr(sys, "frozen", False):
        raise Unavailable("there is no Python executable to run its self-test with")
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    options = ["-std=c++20", "-O2", "-DNDEBUG", abi, "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        built = Path(scratch, path.name)
        files = [str(_SOURCE), "-o", str(built), f"-L{_LIBRARIES}", "-lc10", "-pthread"]
        _run("its build", [*compiler, *options, *files])
        # A bad library may crash whoever loads it. Our import path leads the child to our torch.
        imports = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        self_test = [sys.executable, "-P", "-c", _SELF_TEST, str(built), fingerprint()]
        _run("its self-test", self_test, PYTHONPATH=imports)
        code = built.read_bytes()
        built.write_bytes(code + _seal(code))
        built.chmod(0o755)
        built.replace(path)


def headers() -> Path:
    """The directory of torch's C++ headers. Raises Unavailable if they cannot give a hook."""
    try:
        from torch.utils.cpp_extension import include_paths  # It imports setuptools.
    except ImportError as error:
        raise Unavailable(f"torch cannot say where its C++ headers are ({error})") from error
    # A wheel's own headers come before those of an environment, which conda's torch uses.
    for folder in sorted(map(Path, include_paths()), key=lambda f: f.parent != _LIBRARIES.parent):
        header = folder / "c10/core/StorageImpl.h"
        if not header.exists():
            continue
        if b"set_materializer" not in header.read_bytes():
            raise Unavailable(f"torch {torch.__version__} has no StorageImpl::set_materializer")
        return folder
    raise Unavailable(f"torch {torch.__version__} is installed without its C++ headers")


def _compiler() -> list[str]:
    chosen = os.environ.get("CXX", "").strip()
    try:
        commands = [shlex.split(chosen)] if chosen else [["c++"], ["g++"], ["clang++"]]
    except ValueError as error:
        raise Unavailable(f"CXX={chosen} is not a command ({error})") from error
    for command in commands:
        if program := shutil.which(command[0]):
            return [program, *command[1:]]
    tried = ", ".join(command[0] for command in commands)
    raise Unavailable(f"no C++ compiler was found (tried {tried}); install one or set CXX")


def _run(step: str, command: list[str], **environment: str) -> None:
    # With a file for its messages and close_fds=False, subprocess makes no pipe. A process that
    # another thread forks just now would hold one open, and this call would wait for it to end.
    with tempfile.TemporaryFile("w+", errors="replace") as messages:
        try:
            status = subprocess.call(
                command,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=messages,
                close_fds=False,
                timeout=TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise Unavailable(f"{step} took more than {TIMEOUT_SECONDS} s") from None
        except OSError as error:
            raise Unavailable(f"{step} did not start ({error})") from error
        messages.seek(0)
        lines = messages.read().strip().splitlines() or ["no message"]
    if status != 0:
        message = next((line for line in lines if "error: " in line), lines[-1])
        raise Unavailable(f"{step} failed with status {status} ({message})")

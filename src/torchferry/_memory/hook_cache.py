"""Keep one tested build of the write hook for each torch, shared by all processes."""

import contextlib
import hashlib
import os
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from torchferry._memory import hook_build
from torchferry._memory.support import Unavailable

_SEAL_SIZE = hashlib.sha256().digest_size


def directory() -> Path:
    """Where builds are kept."""
    root = os.environ.get("TORCHFERRY_CACHE_DIR")
    if not root:
        root = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torchferry")
    root = os.path.expanduser(root)
    if root.startswith("~"):
        raise Unavailable("there is no home directory for its cache; set TORCHFERRY_CACHE_DIR")
    return Path(os.path.realpath(root), "write-hook")


def library() -> Path:
    """The library for the running torch, built now if need be. Raises Unavailable."""
    key = hook_build.fingerprint()
    path = directory() / f"{key}.so"
    try:
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        _require_private(path.parent)
        if not _is_intact(path, key):
            _build_once(path, key)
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


def _seal(code: bytes, key: str) -> bytes:
    """What follows a tested library in its file, where the loader ignores it."""
    return hashlib.sha256(key.encode() + code).digest()


def _is_intact(path: Path, key: str) -> bool:
    # Loading a damaged library can crash, so it is checked first.
    if not path.exists() or not _is_private(path):
        return False
    content = path.read_bytes()
    return content[-_SEAL_SIZE:] == _seal(content[:-_SEAL_SIZE], key)


def _build_once(path: Path, key: str) -> None:
    """Build, unless another process does so while we wait for our turn."""
    with open(path.with_suffix(".lock"), "a+", errors="replace") as log:
        known = log.tell()
        with _locked(log):
            if _is_intact(path, key):
                return
            # A failure that we waited for would be ours too. An older one may have been mended.
            log.seek(known)
            if failure := log.readline().strip():
                raise Unavailable(failure)
            try:
                _build(path, key)
            except Unavailable as error:
                print(error, file=log, flush=True)
                raise


def _build(path: Path, key: str) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        built = Path(scratch, path.name)
        hook_build.build(built, key)
        code = built.read_bytes()
        built.write_bytes(code + _seal(code, key))
        built.chmod(0o755)
        built.replace(path)


@contextlib.contextmanager
def _locked(file: TextIO) -> Iterator[None]:
    """Hold out other processes and threads. The kernel frees the lock of one that dies."""
    import fcntl  # Windows has none.

    deadline = time.monotonic() + 2 * hook_build.TIMEOUT_SECONDS
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise Unavailable(f"another process does not release {file.name}") from None
            time.sleep(0.05)
    try:
        yield
    finally:
        # Closing would not do: a child forked meanwhile shares the open file.
        fcntl.flock(file, fcntl.LOCK_UN)

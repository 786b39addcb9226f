"""Compile hook.cpp for the running torch, and have another process try the result."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from torchferry._memory.support import Unavailable

TIMEOUT_SECONDS = 120

_SOURCE = Path(__file__).with_name("hook.cpp")
_TORCH = Path(torch.__file__).parent
_HEADER = _TORCH / "include/c10/core/StorageImpl.h"


def fingerprint() -> str:
    """A digest of all that a build depends on. A build for another torch corrupts memory."""
    if not _HEADER.exists():
        raise Unavailable(f"torch {torch.__version__} is installed without its C++ headers")
    header = _HEADER.read_bytes()
    if b"set_materializer" not in header:
        raise Unavailable(f"torch {torch.__version__} has no StorageImpl::set_materializer")
    digest = hashlib.sha256(f"{torch.__version__} {torch.version.git_version}".encode())
    for part in (header, _SOURCE.read_bytes(), (_TORCH / "lib/libc10.so").read_bytes()):
        digest.update(part)
    return digest.hexdigest()[:24]


def build(library: Path, key: str) -> None:
    """Write a library that passes its self-test on the torch whose fingerprint is `key`."""
    if not sys.executable or getattr(sys, "frozen", False):
        raise Unavailable("there is no Python executable to run its self-test with")
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    options = ["-std=c++20", "-O2", "-DNDEBUG", abi, "-shared", "-fPIC", f"-I{_TORCH / 'include'}"]
    files = [str(_SOURCE), "-o", str(library), f"-L{_TORCH / 'lib'}", "-lc10", "-pthread"]
    _run("its build", [*_compiler(), *options, *files])
    # A bad library may crash whoever loads it. Our import path leads the child to our torch.
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    self_test = [sys.executable, "-P", "-m", f"{__package__}.hook_self_test", str(library), key]
    _run("its self-test", self_test, PYTHONPATH=path)


def _compiler() -> list[str]:
    chosen = os.environ.get("CXX", "").strip()
    try:
        commands = [shlex.split(chosen)] if chosen else [["c++"], ["g++"], ["clang++"]]
    except ValueError as error:
        raise Unavailable(f"CXX={chosen} is not a command ({error})") from error
    for command in commands:
        if shutil.which(command[0]):
            return command
    tried = ", ".join(command[0] for command in commands)
    raise Unavailable(f"no C++ compiler was found (tried {tried}); install one or set CXX")


def _run(step: str, command: list[str], **environment: str) -> None:
    try:
        result = subprocess.run(
            command,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(f"{step} took more than {TIMEOUT_SECONDS} s") from None
    except OSError as error:
        raise Unavailable(f"{step} did not start ({error})") from error
    if result.returncode != 0:
        lines = result.stderr.strip().splitlines() or ["no message"]
        message = next((line for line in lines if "error: " in line), lines[-1])
        raise Unavailable(f"{step} failed with status {result.returncode} ({message})")

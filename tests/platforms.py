"""Marks for what a system or a machine cannot do."""

import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec

import pytest


def _has_compiler():
    """Whether Inductor's C++ compiler is installed, and builds for the processor that runs us."""
    default = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    compiler = shutil.which(os.environ.get("CXX", default))
    if compiler is None or sys.platform != "linux":
        return compiler is not None
    # An emulated Python finds the compiler of its host.
    target = subprocess.run([compiler, "-dumpmachine"], capture_output=True, text=True).stdout
    return target.startswith(platform.machine())


def _is_qemu():
    """qemu accepts a limit on the address space, and does not set it."""
    if sys.platform != "linux":
        return False
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if soft != resource.RLIM_INFINITY:
        return False
    resource.setrlimit(resource.RLIMIT_AS, (2**60, hard))
    is_set = resource.getrlimit(resource.RLIMIT_AS)[0] == 2**60
    resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
    return not is_set


IS_WINE = sys.platform == "win32" and "WINEPREFIX" in os.environ
HAS_FORK = "fork" in multiprocessing.get_all_start_methods()
HAS_COMPILER = _has_compiler()
IS_QEMU = _is_qemu()
HAS_RAY = find_spec("ray") is not None

needs_fork = pytest.mark.skipif(not HAS_FORK, reason="needs fork")
needs_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="needs Linux's /proc, resource limits or system calls"
)
needs_memory_limit = pytest.mark.skipif(
    sys.platform != "linux" or IS_QEMU,
    reason="needs Linux's limit on the address space, which qemu ignores",
)
needs_kernel_mappings = pytest.mark.skipif(
    sys.platform != "linux" or IS_QEMU,
    reason="needs Linux's own mmap and /proc/self/maps, which qemu imitates",
)
needs_thread_clocks = pytest.mark.skipif(
    IS_WINE and "PYTEST_XDIST_WORKER" in os.environ,
    reason="Wine has no clock for a thread, so that of xdist seems busy; run without -n",
)
needs_compiler = pytest.mark.skipif(not HAS_COMPILER, reason="needs a C++ compiler")
needs_pandas_3 = pytest.mark.skipif(
    int(version("pandas").split(".")[0]) < 3,
    reason="needs pandas 3, which copies on write and counts time in microseconds",
)
needs_ray = pytest.mark.skipif(not HAS_RAY, reason="needs Ray")
needs_truncation = pytest.mark.skipif(
    sys.platform == "win32", reason="Windows cannot truncate, replace or delete a mapped file"
)

# How to start a process: each way, and one for a test in which the way does not matter.
START_METHODS = [pytest.param("fork", marks=needs_fork), "spawn"]
QUICKEST_START = "fork" if HAS_FORK else "spawn"

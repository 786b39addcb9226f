"""A pytest plugin that gives a CPU build of torch two simulated CUDA devices.

    python -m pytest -p tests.simulated_cuda -m gpu

It models the errors of mixing devices, pinned memory, streams, copies that arrive late, and a
device without float64. New memory holds 0xFF bytes, so that a missing wait gives a wrong result.
Its kernels are the CPU's. It has no Triton and no graph capture, so a pass is not a GPU run.

It must load before torch does. With a CUDA build of torch it does nothing.
"""

import collections
import contextlib
import ctypes
import hashlib
import importlib.metadata
import importlib.util
import itertools
import subprocess
import sys
import warnings
from pathlib import Path

import filelock

_HERE = Path(__file__).parent
_TORCH = Path(importlib.util.find_spec("torch").origin).parent
# conda-forge keeps torch's headers and libraries in the environment's own folders.
_PREFIX = _TORCH if (_TORCH / "include/ATen").exists() else Path(sys.prefix)


def _build():
    """The backend for this torch, compiled if need be."""
    sources = sorted(_HERE.glob("*.cpp")) + sorted(_HERE.glob("*.h"))
    identity = f"{_TORCH} {importlib.metadata.version('torch')}".encode()
    digest = hashlib.sha256(identity + b"".join(path.read_bytes() for path in sources))
    library = Path.home() / ".cache/torchferry-tests" / f"cuda-{digest.hexdigest()[:16]}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(library.with_suffix(".lock")):
        if not library.exists():
            scratch = library.with_suffix(".part")
            options = ["-std=c++20", "-DNDEBUG", "-shared", "-fPIC", f"-I{_PREFIX}/include"]
            links = [f"-L{_PREFIX}/lib", f"-Wl,-rpath,{_PREFIX}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(
                ["c++", *options, _HERE / "backend.cpp", "-o", scratch, *links], check=True
            )
            scratch.replace(library)
    return library


class Stream:
    """Stands in for torch.cuda.Stream. The backend knows it by its number."""

    _numbers = itertools.count(1)
    # The stream and the address of each of the latest calls of record_stream.
    recorded = collections.deque(maxlen=1000)  # noqa: RUF012

    def __init__(self, device=None, priority=0, *, number=None):
        self.cuda_stream = next(self._numbers) if number is None else number

    def __eq__(self, other):
        return isinstance(other, Stream) and other.cuda_stream == self.cuda_stream

    def __hash__(self):
        return self.cuda_stream

    def synchronize(self):
        _wait(self.cuda_stream)

    def wait_stream(self, other):
        _backend.simulated_finish_uploads(other.cuda_stream)


def _wait(stream):
    if _setting("sync_mode").value == 2:
        raise RuntimeError("called a synchronizing CUDA operation")
    if _setting("sync_mode").value == 1:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=3)
    _backend.simulated_wait(stream)


def _setting(name):
    return ctypes.c_int.in_dll(_backend, f"simulated_{name}")


def _exchange_device(index):
    return _backend.simulated_device(index)


def _index(device):
    index = device if isinstance(device, int) else torch.device(device).index
    return -1 if index is None else index


@contextlib.contextmanager
def _on_stream(stream):
    previous = _backend.simulated_stream(-1 if stream is None else stream.cuda_stream)
    try:
        yield
    finally:
        _backend.simulated_stream(previous)


def _install():
    def set_sync_debug_mode(mode):
        _setting("sync_mode").value = ["default", "warn", "error"].index(mode)

    def resize_storage(storage, size, on_host=torch.UntypedStorage.resize_):
        if not storage.is_cuda:
            return on_host(storage, size)
        _backend.simulated_resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
        return storage

    def record_stream(tensor, stream):
        assert tensor.is_cuda
        stream.recorded.append((stream.cuda_stream, tensor.data_ptr()))

    torch.UntypedStorage.resize_ = resize_storage
    torch.Tensor.record_stream = record_stream
    vars(torch.cuda).update(
        Stream=Stream,
        _exchange_device=_exchange_device,
        _lazy_init=lambda: None,
        _maybe_exchange_device=lambda index: _exchange_device(index),  # Dynamo needs two
        _sleep=lambda cycles: None,
        current_device=lambda: _backend.simulated_device(-1),
        current_stream=lambda device=None: Stream(number=_backend.simulated_stream(-1)),
        default_stream=lambda device=None: Stream(number=0),
        device_count=lambda: 2,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        is_available=lambda: True,
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: False,
        manual_seed_all=lambda seed: None,
        set_device=lambda device: _backend.simulated_device(_index(device)),
        set_rng_state=lambda state, device=None: None,
        set_sync_debug_mode=set_sync_debug_mode,
        stream=_on_stream,
        synchronize=lambda device=None: _wait(-1),
    )


@contextlib.contextmanager
def without_float64():
    """Make the devices refuse float64 and complex128, as Apple's MPS does."""
    _setting("lacks_float64").value = 1
    try:
        yield
    finally:
        _setting("lacks_float64").value = 0


def pytest_report_header():
    return "CUDA: simulated" if IS_ACTIVE else "CUDA: not simulated"


IS_ACTIVE = "torch" not in sys.modules and not list(_PREFIX.glob("lib/libtorch_cuda*"))
if IS_ACTIVE:
    _backend = ctypes.PyDLL(str(_build()))
    import torch

    _install()

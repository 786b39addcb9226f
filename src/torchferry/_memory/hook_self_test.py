"""Try a new build of the write hook. Runs as a process of its own, which may crash."""

import sys
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from torchferry._memory import hook_build, loans, write_hook

_WRITES: dict[str, Callable[[torch.Tensor], object]] = {
    "an in-place op": lambda t: t.zero_(),
    "a view": lambda t: t[:].copy_(torch.zeros_like(t)),
    "out=": lambda t: torch.sub(t, t, out=t),
    "numpy()": lambda t: t.numpy().fill(0),
    "DLPack": lambda t: from_dlpack(t).zero_(),
    "the storage": lambda t: t.untyped_storage().copy_(torch.zeros_like(t).untyped_storage()),
}


def fault(protect: write_hook.Protect) -> str | None:
    """What is wrong with the hook that `protect` installs, if anything."""
    for route, write in _WRITES.items():
        source = np.ones(1024, np.float32)
        tensor = loans.lend(loans.span_of(source), source, protect)
        if tensor.sum() != source.size or loans.shared_view(tensor) is None:
            return "a read did not share the source"
        write(tensor)
        if not source.all():
            return f"a write through {route} reached the source"
        if tensor.any() or loans.shared_view(tensor) is not None:
            return f"a write through {route} was lost"
        alive = weakref.ref(source)
        del source, tensor
        if alive() is not None:
            return "the source was not released"
    return None


def main(library: str, key: str) -> str | None:
    """What is wrong with `library`, built for the torch whose fingerprint is `key`."""
    if hook_build.fingerprint() != key:
        return f"a new process imports another torch, {torch.__version__}"
    return fault(write_hook.load(Path(library)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

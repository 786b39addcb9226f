"""Gives PyTensor's C backend a BLAS, so that comparing with it is fair."""

import itertools
import sys
from pathlib import Path

import pytensor
import scipy

_ROUTINES = [
    f"{kind}{name}_" for kind, name in itertools.product("sd", ("dot", "gemm", "gemv", "ger"))
]


def link_c_backend() -> None:
    """Use the OpenBLAS in SciPy's Linux wheel if PyTensor found no BLAS. Call before compiling."""
    if pytensor.config.blas__ldflags:
        return
    folder = Path(scipy.__file__).parent.with_name("scipy.libs")
    library = next(folder.glob("libscipy_openblas-*.so"), None)
    if library is None:
        sys.exit("PyTensor found no BLAS. Install OpenBLAS, or set its flag blas__ldflags.")
    # SciPy's build puts a prefix on every symbol.
    renames = [f"-D{name}=scipy_{name}" for name in _ROUTINES]
    name = library.stem.removeprefix("lib")
    pytensor.config.blas__ldflags = " ".join([f"-L{folder}", f"-l{name}", *renames])

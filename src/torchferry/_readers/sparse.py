"""Reader of scipy.sparse arrays and matrices."""

import sys
from typing import Any

from torchferry._readers.gather import too_large
from torchferry._readers.model import Fresh, Source


def owns(cls: type) -> bool:
    """Whether `cls` is a sparse array or matrix."""
    module = sys.modules.get("scipy.sparse")
    return module is not None and issubclass(cls, (module.sparray, module.spmatrix))


def read(x: Any) -> Source:
    """The elements of `x`, with its zeros written out."""
    try:
        return Fresh(x.toarray(), "is sparse")
    except MemoryError:
        raise too_large(x.shape, x.dtype) from None

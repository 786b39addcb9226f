"""Reader of scipy.sparse arrays and matrices."""

import sys

from torchferry._readers.source import Sparse
from torchferry._rules.options import Options


def owns(cls: type) -> bool:
    """Whether `cls` is a sparse array or matrix."""
    module = sys.modules.get("scipy.sparse")
    return module is not None and issubclass(cls, (module.sparray, module.spmatrix))


def read(x: object, options: Options) -> Sparse:
    """`x` as it is, since the description of sparse data has its form."""
    return Sparse(x)

"""The built-in lowerings. Importing a module registers those in it."""

from torchferry.pytensor._lowerings import (  # noqa: F401
    blockwise,
    creation,
    elemwise,
    indexing,
    pymc,
    reductions,
    scalar,
    scalar_loop,
    shapes,
    sorting,
    special,
)
from torchferry.pytensor._lowerings.linalg import factorizations, products, solvers  # noqa: F401
from torchferry.pytensor._lowerings.scan import python_loop  # noqa: F401

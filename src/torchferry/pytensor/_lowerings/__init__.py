"""The built-in lowerings. Importing a module registers those in it."""

from torchferry.pytensor._lowerings import (  # noqa: F401
    blockwise,
    creation,
    elemwise,
    factorizations,
    indexing,
    products,
    pymc,
    reductions,
    scalar,
    scan,
    shapes,
    solvers,
    sorting,
    special,
)

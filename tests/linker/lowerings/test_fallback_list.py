"""The lists of fallbacks in docs/pytensor.md are complete and true."""

import importlib
import pkgutil
import re
import warnings
from pathlib import Path

import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile import MonitorMode
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.op import Op
from pytensor.tensor import linalg
from pytensor.tensor.random.op import RNGConsumerOp

from tests.linker.oracle import function, plain, table
from torchferry.pytensor import fallbacks
from torchferry.pytensor._core import registry

PAGE = (Path(__file__).parents[3] / "docs" / "pytensor.md").read_text()


def documented(heading, column):
    rows = PAGE.partition(f"| {heading} |")[2].partition("\n\n")[0].splitlines()[2:]
    return {name for row in rows for name in re.findall(r"`(\w+)`", row.split("|")[column])}


def subclasses(cls):
    return {cls}.union(*map(subclasses, cls.__subclasses__()))


@pytest.fixture(scope="module")
def ops():
    """PyTensor's Ops on dense arrays that compute something, random draws aside."""
    with warnings.catch_warnings(action="ignore"):
        for package in (pytensor.tensor, pytensor.scalar):
            for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
                importlib.import_module(module.name)
        importlib.import_module("pytensor.breakpoint")
    return {
        op
        for op in subclasses(Op)
        if re.match(r"pytensor\.(tensor|scalar|scan|compile|printing|break|raise)", op.__module__)
        and not issubclass(op, (OpFromGraph, RNGConsumerOp))
        and ("perform" in vars(op) or "impl" in vars(op) or not op.__subclasses__())
    }


def test_the_ops_with_no_lowering_are_the_documented_ones(ops):
    lacking = {op.__name__ for op in ops if registry.find(op, registry.LOWERINGS) is None}
    # The planner reads shapes itself, and the others are only base classes.
    lacking -= {"Shape", "Shape_i", "AbstractRNGConstructor", "SolveBase"}
    lacking -= {"ScalarOp", "ScalarInnerGraphOp"}
    # The page also names Ops that only some versions of PyTensor have.
    assert lacking == documented("Always", 2) & {op.__name__ for op in ops}


A, Z, U = pt.dmatrix(), pt.zvector(), pt.vector(dtype="uint64")


def watched_scan():
    watching = MonitorMode()
    return pytensor.scan(lambda row: row * 2, [A], mode=watching, return_updates=False)


SOMETIMES = {
    "QR": lambda: [linalg.qr(A, pivoting=True)[0]],
    "SolveSylvester": lambda: [linalg.solve_sylvester(A, A, A)],
    "TensorSolve": lambda: [linalg.tensorsolve(A, A[0])],
    "Elemwise": lambda: [pt.erf(Z), U < U, U // U, U % U, U.clip(U, U), abs(U), pt.sign(U), U**U],
    "Max": lambda: [U.max()],
    "Argmax": lambda: [U.argmax(), Z.argmax()],
    "SortOp": lambda: [U.sort(), Z.sort()],
    "SearchsortedOp": lambda: [pt.searchsorted(U, U)],
    "Unique": lambda: [pt.unique(U), pt.unique(Z)],
    "Scan": lambda: [watched_scan()],
}


def test_each_documented_condition_has_an_example():
    assert documented("Sometimes", 1) == set(SOMETIMES)


@pytest.mark.filterwarnings("ignore:The `mode` argument")
@pytest.mark.parametrize("build", **table(SOMETIMES))
def test_an_op_falls_back_under_its_documented_condition(build):
    for output in build():
        assert fallbacks(function([A, Z, U], output, plain(fallback="allow")))

"""Ops with no lowering, and giving them one."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.sparse
import torch
from pytensor import sparse
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.op import Op
from pytensor.scalar.basic import UnaryScalarOp
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.extra_ops import CumOp

from tests.linker.ops import Cbrt
from tests.linker.oracle import check, normal
from torchferry.pytensor import Kernel, fallbacks, mode, register_lowering

X = pt.dvector("x")
PLACES = {
    "alone": lambda m: Cbrt()(m[0] * 2) + 1,
    "in a scan": lambda m: pytensor.scan(Cbrt(), [m], return_updates=False),
    "in an inner graph": lambda m: OpFromGraph([X], [Cbrt()(X)])(m[0]),
    "in a branch": lambda m: pytensor.ifelse(m[0, 0] < 9, Cbrt()(m[0]), m[1]),
    "in a stack": lambda m: pt.blockwise.Blockwise(Cbrt(), signature="(n)->(n)")(m),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_fallback_runs_and_is_listed_or_forbidden(place):
    op, *loops = fallbacks(check(PLACES[place], normal(3, 2), mode=mode()))
    assert op == Cbrt()
    assert [type(loop).__name__ for loop in loops] == ["Scan"] * (place == "in a scan")
    with pytest.raises(NotImplementedError, match="Cbrt.*register_lowering"):
        check(PLACES[place], normal(3, 2), mode=mode(fallback="raise"))


def test_fallbacks_of_another_linker():
    with pytest.raises(TypeError, match="TorchLinker"):
        fallbacks(pytensor.function([X], X + 1, mode="FAST_COMPILE"))


def test_an_op_that_reuses_its_output_or_its_input_changes_nothing():
    class Negate(Op):
        itypes = otypes = (pt.dvector,)

        def __init__(self):
            self.destroy_map = {0: [0]}
            self.buffer = np.zeros(2)

        def perform(self, node, inputs, outputs):
            self.buffer[:] = np.negative(inputs[0], out=inputs[0])
            outputs[0][0] = self.buffer

    f = pytensor.function(
        [pytensor.In(X, mutable=True)], Negate()(X), mode=mode(), accept_inplace=True
    )
    given = np.ones(2)
    first, second = f(given), f(given * 2)
    assert (given[0], first[0], second[0]) == (1, -1, -2)


def test_a_subclass_that_computes_something_else_gets_no_lowering():
    class Backwards(CumOp):
        def perform(self, node, inputs, outputs):
            outputs[0][0] = inputs[0][::-1].cumsum()

    assert pytensor.function([X], Backwards(0)(X), mode=mode())([1, 2]).tolist() == [2, 3]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pytensor.tensor.random.utils")
@pytest.mark.filterwarnings("ignore:RandomStream is deprecated", "ignore:RandomVariable Ops")
def test_draws_follow_the_seed():
    def draws(backend):
        stream = pt.random.RandomStream(5)
        y = stream.gamma(pt.exp(stream.normal(size=3)), scale=2.0)
        f = pytensor.function([], [y, stream.poisson(y)], mode=backend)
        return [f(), f()]

    np.testing.assert_allclose(draws(mode(fallback="raise")), draws("FAST_COMPILE"))


def test_a_registered_lowering_is_used():
    class Mine(Cbrt):
        pass

    @register_lowering(Mine)
    def lower(node, context):
        return lambda x: x.sign() * x.abs() ** (1 / 3)

    assert fallbacks(check(Mine(), [-27.0, 8.0])) == []


def test_a_lowering_of_a_scalar_op_serves_elemwise():
    class Cube(UnaryScalarOp):
        def __init__(self):
            self.name = "cube"

        def output_types(self, types):
            return types

        def impl(self, x):
            return x**3

    register_lowering(Cube)(lambda node, context: lambda x: x * x * x)
    check(Elemwise(Cube()), [[1, 2], [3, 4]])


@pytest.mark.parametrize(
    ("run", "message"),
    [(torch.sum, "1-D tensor"), (torch.Tensor.numpy, "ndarray"), (lambda x: (x, x), "returned 2")],
)
def test_a_lowering_is_held_to_the_declared_type(run, message):
    class Mine(Cbrt):
        pass

    register_lowering(Mine)(lambda node, context: Kernel(run))
    with pytest.raises(TypeError, match=message):
        check(Mine(), [1.0, 2.0])


def test_registering_an_instance():
    with pytest.raises(TypeError, match="not a class"):
        register_lowering(Cbrt())


def test_a_fallback_may_set_the_flags_of_its_inputs():
    # SciPy does that to the indices of a sparse matrix.
    x, rows, columns = sparse.csr_matrix(dtype="float64"), pt.lvector(), pt.lvector()
    picked = sparse.get_item_2lists(x, rows + 1, columns)
    f = pytensor.function([x, rows, columns], picked, mode=mode(compile=False))
    assert f(scipy.sparse.csr_matrix([[1.0, 2], [3, 4]]), [0, -1], [0, 1]).tolist() == [3, 2]

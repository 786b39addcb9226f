"""Scalar and elementwise Ops, against the Python backend."""

import itertools

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode
from pytensor.scalar.loop import ScalarLoop
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.xlogx import xlogx, xlogy0

from tests.linker.lowerings import test_special
from tests.linker.oracle import check, function, normal, plain, table
from tests.platforms import needs_compiler
from torchferry.pytensor import mode

EDGES = [0, 1e-12, 1e-3, 0.3, 0.5, 1, 1.5, 2, 2.5, 7.3, 21, 40, 800, np.inf]
FLOATS = np.array([*EDGES, *(-x for x in EDGES[1:]), np.nan])
UNARY = """abs neg sign sqr sqrt reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin
    arccos arctan sinh cosh tanh arcsinh arccosh arctanh deg2rad rad2deg ceil floor trunc isnan
    erf erfc erfcx erfinv erfcinv sigmoid softplus log1mexp gamma gammaln psi tri_gamma i0 i1 j0 j1
    isinf real imag angle conj identity""".split()  # noqa: SIM905
BINARY = """add sub mul true_div int_div mod maximum minimum arctan2 lt le gt ge eq neq
    second""".split()  # noqa: SIM905
DTYPES = ["bool", "int8", "uint8", "int32", "uint32", "int64", "float32", "float64"]


def sample(dtype):
    if dtype.startswith("float"):
        return FLOATS.astype(dtype)
    return np.array([0, 1, 2, 3, 21] + ([-1, -7] if dtype.startswith("int") else [])).astype(dtype)


@pytest.mark.parametrize("name", UNARY)
def test_unary_op_on_edge_values(name):
    check(getattr(pt, name), FLOATS, atol=1e-15 if name in ("gammaln", "erfcinv") else 1e-300)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64", "float32"])
def test_unary_ops_keep_their_declared_dtype(dtype):
    names = [name for name in UNARY if name != "log1mexp"]
    values = np.array([1, 2, 3, 21], dtype)
    check(
        lambda x: [getattr(pt, name)(x) for name in names],
        values,
        mode=plain(fallback="allow"),
        rtol=2e-3 if "8" in dtype else 2e-5,
    )


@pytest.mark.parametrize(
    ("left", "right"), list(itertools.combinations_with_replacement(DTYPES, 2))
)
def test_binary_ops_on_each_pair_of_dtypes(left, right):
    x, y = (grid.ravel() for grid in np.meshgrid(sample(left), sample(right), copy=True))
    names = [n for n in BINARY if right != "bool" or n not in ("sub", "int_div", "mod")]
    if right in ("bool", "int8", "uint8"):
        names.remove("arctan2")  # NumPy computes it in float16.
    check(lambda a, b: [getattr(pt, name)(a, b) for name in names], x, y)


INTS = np.array([5, -3, 0, 12, -128])
COMPLEX = normal(4) + 1j * normal(4, seed=1)
HUGE = np.array([2**63 + 5, 3, 2**64 - 1], "uint64")
CASES = {
    "pow": (lambda x, y: x**y, np.abs(normal(5)), normal(5, seed=1)),
    "pow of integers": (lambda x, y: x**y, [3, -2, 0, 7], [39, 5, 0, 1]),
    "bitwise": (lambda x, y: [x & y, x | y, x ^ y, ~x], INTS, INTS[::-1]),
    "logical": (lambda x, y: [x & y, x | y, x ^ y, ~x], INTS > 0, INTS % 2 == 0),
    "least integer // -1": (lambda x, y: [x // y, x % y], [-(2**63), 5], [-1, -1]),
    "switch on an integer": (pt.switch, INTS, normal(5), INTS.astype("int8")),
    "switch on a float": (pt.switch, [0.0, 0.5, np.nan], [1, 2, 3], [4, 5, 6]),
    "clip": (pt.clip, FLOATS, [-1.0], [2]),
    "clip with crossed bounds": (pt.clip, INTS, [4], [1]),
    "round": (lambda x: [pt.round(x), pt.round(x, "half_away_from_zero")], FLOATS),
    "cast": (lambda x: [x.astype(d) for d in [*DTYPES, "complex128"]], [0.0, 1.7, 100.2]),
    "many operands": (lambda x, y, z: [pt.add(x, y, z), pt.mul(x, y, z)], INTS, normal(5), [2.5]),
    "broadcasting": (lambda x, y: x * y, normal(3, 1), normal(1, 4)),
    "no elements": (lambda x: pt.exp(x) + x, np.zeros((0, 3))),
    "uint64 wraps": (lambda x: [x + x, x * x, pt.eq(x, x), x.astype("float64"), x / 2], HUGE),
    "complex": (
        lambda z: [z * z, z / (z + 1), abs(z), z.real, z.imag, z.conj(), pt.exp(z), pt.angle(z)],
        COMPLEX,
    ),
    "complex from parts": (
        lambda x, y: [pt.complex(x, y), pt.complex_from_polar(abs(x), y)],
        normal(3),
        normal(3, seed=1),
    ),
    "xlogx": (lambda x, y: [xlogx(x), xlogy0(x, y)], [0, 0, 0.3, 2], [0, np.nan, 0, 5]),
    "logaddexp": (pt.logaddexp, normal(4), normal(4, seed=1)),
    "polygamma": (pt.polygamma, [0, 1, 2, 3, 2], [0.3, 2.5, 7, 0.1, -1.5]),
}


@pytest.mark.parametrize("case", **table(CASES))
def test_elementwise(case):
    check(*case)


def grid(*axes):
    return [axis.ravel() for axis in np.meshgrid(*map(np.float64, axes), copy=True)]


SHAPES = [0.05, 0.5, 1, 3.7, 60]
FRACTIONS = [0, 1e-9, 0.02, 0.5, 0.93, 1, 1.5]
ARGUMENTS = [1e-6, 0.1, 2, 17, 130, 5000]
SPECIAL = {
    "gammainc": grid(SHAPES, [0, *ARGUMENTS]),
    "gammaincc": grid(SHAPES, [0, *ARGUMENTS]),
    "gammaincinv": grid(SHAPES, FRACTIONS),
    "gammainccinv": grid(SHAPES, FRACTIONS),
    "betainc": grid([*SHAPES, 3000], [*SHAPES, 3000], FRACTIONS),
    "betaincinv": grid(SHAPES[1:], SHAPES[1:], FRACTIONS),
    "ive": grid([-2.5, -1, 0, 0.3, 1, 8, 70], [-3, *ARGUMENTS, 1e7]),
    "iv": grid([0, 0.3, 2], [0, *ARGUMENTS[:-1]]),
    "kve": grid([-2.5, 0, 0.3, 1, 8, 30], [-1, 0, *ARGUMENTS, 1e7]),
    "jv": grid([-2.5, -1, 0, 0.3, 70], [-3, 0, *ARGUMENTS, np.inf]),
    "hyp2f1": grid([-2, 0.5], [1.5], [-1, 3.2], [-40, 0, 0.7, 1, 2]),
    "gammal": grid(SHAPES, [0, *ARGUMENTS]),
    "gammau": grid(SHAPES, [0, *ARGUMENTS]),
    "owens_t": grid([-3, 0, 0.2, 1, 6, 15], [-20, -0.4, 0, 1, 1.3, np.inf]),
    "ndtri_exp": [np.array([-np.inf, -1e5, -800, -51, -3, -0.5, -1e-20, 0, 1])],
}


@pytest.mark.parametrize("name", SPECIAL)
def test_special_function_over_its_domain(name):
    if not hasattr(pt, name):
        pytest.skip("not in this PyTensor")
    check(getattr(pt, name), *SPECIAL[name], rtol=1e-8, atol=1e-250)


def test_gradients_that_loop():
    def gradients(a, b, x):
        return pytensor.grad((pt.betainc(a, b, x) + pt.gammaincc(a, b)).sum(), [a, b, x])

    check(gradients, [0.7, 3.0], [2.0, 9.0], [0.2, 0.6], rtol=1e-8)


def test_each_element_of_a_scalar_loop_stops_by_itself():
    x, limit = ps.float64(), ps.float64()
    loop = Elemwise(ScalarLoop([x], [x * 2], [limit], until=x * 2 > limit))
    check(loop, [10, 10, 2, 0], [1.0, 3.0, 1.0, 5.0], [20.0, 4.0, 100.0, 1.0])


def test_composite():
    x, y = ps.float64(), ps.int32()
    fused = Elemwise(ps.Composite([x, y], [ps.exp(x) * y + 2, ps.gt(y, 1)]))
    check(fused, normal(3, 1), np.array([[1, 2]], "int32"))


def test_scalar_types():
    x, n = ps.float32(), ps.int64()
    assert function([x, n], ps.log(n) + x, plain())(0.5, 3) == [np.log(3) + 0.5]


@pytest.mark.parametrize(("length", "message"), [(1, "Runtime broadcasting"), (2, "mismatch")])
def test_shapes_that_differ_raise(length, message):
    x, y = pt.dvectors("x", "y")
    with pytest.raises(ValueError, match=message):
        function([x, y], x + y, plain())(np.ones(3), np.ones(length))


def test_uint64_is_not_compared_as_if_signed():
    check(lambda x: [x > 3, x // np.uint64(2), x.max()], HUGE, mode=plain(fallback="allow"))


def test_rewrites_for_stability_apply():
    x = pt.dscalar()
    inner = pytensor.compile.builders.OpFromGraph([x], [pt.log(1 + pt.exp(x))])
    assert function([x], [pt.log(1 + pt.exp(x)), inner(x)], mode())(900.0) == [900, 900]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@needs_compiler
def test_compiled_ops_on_edge_values(dtype):
    names = [name for name in UNARY if name not in test_special.UNARY]
    compiled = Mode(plain(compile=True).linker, None)
    values = FLOATS.astype(dtype)
    # Values of ordinary size go first, so that it is not the linker's own trial that finds a fault.
    ours = check(
        lambda x: [getattr(pt, name)(x) for name in names], np.full_like(values, 0.6), mode=compiled
    )
    x = pt.vector(dtype=dtype)
    eager = function([x], [getattr(pt, name)(x) for name in names], plain())
    tolerance = {"rtol": 200 * np.finfo(dtype).eps, "atol": np.finfo(dtype).tiny, "equal_nan": True}
    pairs = zip(names, ours(values), eager(values), strict=True)
    assert [name for name, a, b in pairs if not np.allclose(a, b, **tolerance)] == []
    for left in (dtype, "int64", "int8"):
        x, y = (axis.ravel() for axis in np.meshgrid(sample(left), sample(left), copy=True))
        check(
            lambda a, b: [getattr(pt, n)(a, b) for n in BINARY if n != "arctan2"],
            x,
            y,
            mode=compiled,
        )

"""Elementary and special functions against SciPy, at poles, infinities and near overflow."""

import sys

import numpy as np
import pytensor.tensor as pt
import pytest
import torch
from scipy import special

from tests.linker.oracle import check, function, plain, versions
from tests.platforms import needs_compiler
from torchferry.pytensor import mode

# Around where exp, cosh, erfc, erfcx, gamma and i0 leave the range of float32 and of float64.
OVERFLOW = [9, 9.3, 26.5, 27, 34, 35.1, 36, 88.5, 89, 91, 92, 127.5, 171.5, 172, 709, 710, 713, 715]
SIZES = [0, 1e-300, 1e-30, 1e-12, 1e-3, 0.3, 0.5, 0.999, 1, 1.5, 2, 2.5, 3, 5, 7.3, 21, 40]
SIZES += [*OVERFLOW, 1023.5, 1e5 + 0.25, 1e10, 1e20, 3e38, 1e155, 1.7e308, np.inf]
VALUES = [*SIZES, *(-size for size in map(float, SIZES)), np.nan]


def log1mexp(x):
    return np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


NUMPY = """sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan sinh cosh tanh
    arcsinh arccosh arctanh"""
SCIPY = "erf erfc erfcx erfinv erfcinv gamma gammaln psi i0 i1 j0 j1"
UNARY = {
    **{name: getattr(np, name) for name in NUMPY.split()},
    **{name: getattr(special, name) for name in SCIPY.split()},
    "sigmoid": special.expit,
    "softplus": lambda x: np.logaddexp(0, x),
    "log1mexp": log1mexp,
    "tri_gamma": lambda x: special.polygamma(1, x),
    **{f"polygamma {n}": lambda x, n=n: special.polygamma(n, x) for n in (0, 2, 5)},
}


def build(name, x):
    name, *order = name.split()
    return getattr(pt, name)(*[pt.constant(int(n), dtype="int8") for n in order], x)


def errors(name, x, result):
    """The arguments at which `result` is wrong, with the value found and the one expected."""
    limits = np.finfo(x.dtype)
    with np.errstate(all="ignore"):
        expected = UNARY[name](x.astype("float64")).astype(result.dtype)
        tolerance = 1e-12 if x.dtype == "float64" else 1e-5
        # Left of zero, terms near 8 cancel. SciPy and torch round them alike only with one pow.
        cancels = sys.platform == "win32" and name == "polygamma 2"
        floor = np.where(cancels & (x < 0), 1e-15, limits.tiny)
        right = np.isclose(result, expected, tolerance, floor, equal_nan=True)
    return sorted({repr(case) for case in np.stack([x, result, expected], 1)[~right].tolist()})


def long_vector(dtype):
    # Each value twice, so that it meets vector code wherever the scalar remainder begins.
    with np.errstate(over="ignore"):
        return np.array(VALUES * 2).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", UNARY)
def test_function_of_one_argument(name, dtype):
    x, values = pt.vector(dtype=dtype), long_vector(dtype)
    f = function([x], build(name, x), plain())
    assert errors(name, values, f(values)[0]) == []
    one_by_one = np.concatenate([f(value)[0] for value in values[: len(VALUES), None]])
    assert errors(name, values[: len(VALUES)], one_by_one) == []


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("length", [1, 2 * len(VALUES)])
def test_compiled_functions_of_one_argument(dtype, length):
    x, values = pt.vector(dtype=dtype), long_vector(dtype)
    f = function([x], [build(name, x) for name in UNARY], plain(compile=True))
    # An ordinary value goes first, so that it is not the linker's own trial that finds a fault.
    f(np.full(length, 0.6, dtype))
    results = np.concatenate([f(part) for part in values.reshape(-1, length)], axis=1)
    found = {name: errors(name, values, y) for name, y in zip(UNARY, results, strict=True)}
    assert {name: wrong for name, wrong in found.items() if wrong} == {}


@pytest.mark.parametrize("name", ["gammainc", "gammaincc"])
@needs_compiler
def test_compiled_incomplete_gamma_has_the_eager_tail_of_a_large_shape(name):
    a, x = pt.dvectors("a", "x")
    eager, compiled = (
        function([a, x], pt.log(getattr(pt, name)(a, x)), plain(compile=flag))
        for flag in (False, True)
    )
    compiled([2.0], [1.0])
    tail = [1e8], [1e8 - 5e4]
    np.testing.assert_allclose(compiled(*tail), eager(*tail), rtol=1e-8)
    assert versions(compiled) == 1


@needs_compiler
def test_compiled_inverse_hyperbolic_functions_of_huge_values():
    x, values, names = pt.dvector(), long_vector("float64"), ["arccosh", "arcsinh"]
    f = function([x], [build(name, x) for name in names], plain(compile=True))
    f(np.full_like(values, 2))
    assert [errors(name, values, y) for name, y in zip(names, f(values), strict=True)] == [[], []]


@pytest.mark.slow
def test_functions_from_scipy_stay_inside_compiled_code():
    f = check(
        lambda v, x: pt.jv(v, x) * pt.hyp2f1(v, 1, 3, x / 9) + pt.betainc(v, 2, x / 9),
        [0.5, 2.0],
        [1.0, 7.0],
        mode=plain(compile=True),
    )
    assert versions(f) == 1


@pytest.mark.parametrize("name", ["jv", "kve", "gammainc", "gammaincinv"])
def test_torch_differentiates_by_the_parameter_too(name):
    v, x = pt.dvectors("v", "x")
    f = function([v, x], getattr(pt, name)(v, x), mode(False, compile=False))
    values = torch.tensor([[0.7, 2.5], [0.2, 0.9]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda both: f(*both)[0], values)

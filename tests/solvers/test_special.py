"""torchferry.scipy.special, against mpmath."""

import functools
import pickle

import mpmath as mp
import numpy as np
import pytest
import scipy.special
import torch

from torchferry.scipy import special
from torchferry.testing import check_op


def inverse(forward, guess):
    def solve(*args):
        *shapes, p = args
        start = mp.log(guess(*map(float, args)))
        gap = lambda u: mp.log(forward(*shapes, mp.exp(u)) / p)  # noqa: E731
        return mp.exp(mp.findroot(gap, (start, start - mp.mpf(10) ** -20), verify=False).real)

    return solve


def betainc(a, b, x):
    return mp.betainc(a, b, 0, x, regularized=True)


def gammainc(a, x):
    return mp.gammainc(a, 0, x, regularized=True)


def stdtr(df, t):
    tail = betainc(df / 2, 0.5, df / (df + t * t)) / 2
    return tail if t < 0 else 1 - tail


# The reference, and the domain that docs/scipy.md states.
ORDER, SHAPE, UNIT = (-10, 50), (0.1, 100), (0.001, 0.999)
TABLE = {
    "jv": (mp.besselj, ORDER, (0.01, 100)),
    "yv": (mp.bessely, ORDER, (0.01, 100)),
    "iv": (mp.besseli, ORDER, (0.01, 100)),
    "kv": (mp.besselk, ORDER, (0.01, 100)),
    "ive": (lambda v, x: mp.besseli(v, x) * mp.exp(-x), ORDER, (0.01, 1e4)),
    "kve": (lambda v, x: mp.besselk(v, x) * mp.exp(x), ORDER, (0.01, 1e4)),
    "betainc": (betainc, SHAPE, SHAPE, UNIT),
    "betaincc": (lambda a, b, x: betainc(b, a, 1 - x), SHAPE, SHAPE, UNIT),
    "betaincinv": (inverse(betainc, scipy.special.betaincinv), (0.1, 100), (0.5, 100), UNIT),
    "gammainc": (gammainc, SHAPE, (0.01, 200)),
    "gammaincc": (lambda a, x: mp.gammainc(a, x, regularized=True), SHAPE, (0.01, 200)),
    "gammaincinv": (inverse(gammainc, scipy.special.gammaincinv), SHAPE, UNIT),
    "stdtr": (stdtr, (0.1, 1000), (-30, 30)),
    "hyp1f1": (mp.hyp1f1, (-10, 10), (0.1, 20), (-30, 30)),
    "hyp2f1": (mp.hyp2f1, (-5, 5), (-5, 5), (0.1, 10), (-5, 0.95)),
    "lambertw": (mp.lambertw, (-0.367, 100)),
    "ellipk": (mp.ellipk, (-100, 0.999)),
    "ellipe": (mp.ellipe, (-100, 0.999)),
    "expi": (mp.ei, (-100, 100)),
}
ORDINARY = {1: [0.4], 2: [1.5, 0.4], 3: [1.5, 2.25, 0.4], 4: [1.5, 0.3, 2.25, 0.4]}


def sample(name, count):
    """Random points, half of them with whole or half parameters, where SciPy changes method."""
    rng, columns = np.random.default_rng(0), []
    for low, high in TABLE[name][1:]:
        even = rng.uniform(low, high, count)
        small = np.exp(rng.uniform(np.log(low), np.log(high), count)) if low > 0 else even / 10
        columns.append(np.where(rng.random(count) < 0.5, even, small))
    for column in columns[:-1]:
        rounded = np.ceil(2 * column) / 2
        column[::2] = rounded[::2]
    return np.stack(columns, 1)


def exact(name, point, *wrt):
    with mp.workdps(60):
        orders = [wrt.count(i) for i in range(len(point))]
        function = TABLE[name][0]
        found = mp.diff(function, [mp.mpf(x) for x in point], orders, h=mp.mpf(10) ** -15)
        return float(mp.re(found))


def leaves(*values):
    return [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in values]


def test_the_table_is_complete():
    assert sorted(TABLE) == special.__all__


def check_values_and_first_derivatives(name, points):
    inputs = leaves(*points.T)
    value = getattr(special, name)(*inputs)
    expected = np.array([exact(name, point) for point in points])
    np.testing.assert_allclose(value.detach(), expected, 1e-6, 1e-300)
    for index, grad in enumerate(torch.autograd.grad(value.sum(), inputs)):
        slopes = np.array([exact(name, point, index) for point in points])
        wrong = ~(abs(grad.numpy() - slopes) <= 1e-6 * abs(slopes) + 1e-9 * abs(expected) + 1e-290)
        assert not wrong.any(), (index, points[wrong], grad[wrong], slopes[wrong])


@pytest.mark.parametrize("count", [6, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", TABLE)
def test_values_and_first_derivatives(name, count):
    check_values_and_first_derivatives(name, sample(name, count))


HARD = [
    ("hyp2f1", -3.124922842722151, -6.124922842722042, 6.246998094357518, -4.81987622731288),
    ("hyp2f1", 1.5, 3.5 + 1e-8, 2.25, -4.0),
    ("hyp2f1", 1.5, 3.5, 2.25, -4.0),
    ("hyp2f1", 1.25, 0.5, 2.75 + 1e-9, 0.97),
    ("hyp2f1", -5.263656959669214, 7.470057908241353, 4.206400948572121, 0.9801336098163714),
    ("hyp2f1", 40.5, -30.25, 3.5, 0.6),
    ("hyp2f1", 0.0, 2.0, 1.0, 1.0),
    ("hyp2f1", -1.0, 2.0, 1.0, 1.0),
    ("hyp1f1", -1.0, -2.0, 1.0),
    ("hyp1f1", -60.5, 2.0, 40.0),
    ("ive", 1.0, 2e9),
    ("ive", 0.0, 1e6),
    ("kve", 1.0, 1e6),
    ("kve", 2.5, 1e14),
    ("jv", 1.5, 1e12),
    ("kv", 1.0, 700.0),
    ("betaincinv", 50.0, 0.5, 0.999),
    ("betaincinv", 5.0, 0.1, 0.999),
    ("gammaincinv", 0.1, 1e-5),
    ("lambertw", -0.367879),
    ("expi", 90.0),
]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("case", HARD, ids=str)
def test_values_and_slopes_at_hard_points(case, dtype):
    name, *point = case
    *parameters, x = (torch.tensor(value, dtype=dtype) for value in point)
    point = [value.item() for value in (*parameters, x)]
    found = torch.func.grad_and_value(lambda x: getattr(special, name)(*parameters, x))(x)
    if name == "betaincinv":  # by symmetry, since the quantile is too close to 1
        point = [point[1], point[0], 1 - point[2]]
    slope, value = exact(name, point, len(parameters)), exact(name, point)
    expected = [slope, 1 - value if name == "betaincinv" else value]
    expected = torch.tensor(expected, dtype=torch.float64).to(dtype)
    torch.testing.assert_close(torch.stack(found), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("count", [12, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", TABLE)
def test_no_second_derivative_is_refused_inside_the_domain(name, count):
    inputs = leaves(*sample(name, count).T)
    grads = torch.autograd.grad(getattr(special, name)(*inputs).sum(), inputs, create_graph=True)
    for second in torch.autograd.grad(sum(grad.sum() for grad in grads), inputs):
        assert second.isfinite().all()


@pytest.mark.parametrize("name", TABLE)
def test_second_derivatives(name):
    point = ORDINARY[len(TABLE[name]) - 1]
    hessian = torch.func.hessian(lambda x: getattr(special, name)(*x))(*leaves(point))
    indices = range(len(point))
    expected = [[exact(name, point, i, j) for j in indices] for i in indices]
    np.testing.assert_allclose(hessian.detach(), expected, 1e-5)


@pytest.mark.parametrize(
    "skip", [("compile", "export"), pytest.param((), marks=pytest.mark.slow)], ids=["eager", "all"]
)
@pytest.mark.parametrize("name", TABLE)
def test_check_op(name, skip):
    *parameters, x = ORDINARY[len(TABLE[name]) - 1]
    skip = () if name == "jv" else skip
    check_op(getattr(special, name), *leaves(*parameters, [x, 2 * x]), skip=skip)


@pytest.mark.parametrize("name", ["jv", "yv", "iv", "kv", "ive", "kve", "hyp1f1", "hyp2f1", "expi"])
def test_a_complex_argument(name):
    *parameters, _ = ORDINARY[len(TABLE[name]) - 1]
    z = torch.tensor(0.4 + 0.3j, dtype=torch.complex128, requires_grad=True)
    function = getattr(special, name)
    expected = getattr(scipy.special, name)(*parameters, z.item())
    assert function(*parameters, z).item() == pytest.approx(expected)
    assert torch.autograd.gradcheck(function, (*leaves(*parameters), z), check_forward_ad=True)


@pytest.mark.parametrize(
    ("name", "parameters", "x", "slope"),
    [
        ("jv", [0], 0.0, 0),
        ("jv", [1], 0.0, 0.5),
        ("jv", [2], -3.0, scipy.special.jvp(2, -3.0)),
        ("iv", [1], 0.0, 0.5),
        ("ive", [1], -2.0, (scipy.special.ivp(1, -2.0) + scipy.special.iv(1, -2.0)) / np.e**2),
        ("gammainc", [1], 0.0, 1),
        ("gammainc", [2], np.inf, 0),
        ("betainc", [1, 3], 0.0, 3),
        ("betainc", [2, 1], 1.0, 2),
        ("stdtr", [np.inf], 0.0, (2 * np.pi) ** -0.5),
        ("hyp1f1", [1, 3], 0.0, 1 / 3),
        ("lambertw", [], 0.0, 1),
        ("ellipk", [], 0.0, np.pi / 8),
        ("ellipe", [], 0.0, -np.pi / 8),
    ],
)
def test_slopes_at_special_points(name, parameters, x, slope):
    function = functools.partial(getattr(special, name), *parameters)
    assert torch.func.grad(function)(*leaves(x)).item() == pytest.approx(slope, 1e-13)


def test_the_branches_of_lambertw():
    x = torch.tensor([-1.0, -np.exp(-1), -0.2, 1.0], dtype=torch.float64)
    np.testing.assert_allclose(special.lambertw(x), [np.nan, -1, -0.2591711018, 0.5671432904])
    np.testing.assert_array_equal(special.lambertw(x, -1), special.lambertw(x, k=-1))
    np.testing.assert_allclose(special.lambertw(x, k=-1), [np.nan, -1, -2.542641358, np.nan])
    assert torch.autograd.gradcheck(functools.partial(special.lambertw, k=-1), leaves(-0.2))
    assert special.lambertw(x[3] + 0j, k=2).item() == pytest.approx(scipy.special.lambertw(1, 2))
    with pytest.raises(ValueError, match="Pass a complex x"):
        special.lambertw(x, k=2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int64])
def test_dtypes(dtype):
    x = torch.tensor([1, 2, 3], dtype=dtype, requires_grad=dtype.is_floating_point)
    y = special.jv(1, x)
    result_dtype = dtype if dtype.is_floating_point else torch.float32
    torch.testing.assert_close(y, torch.tensor(scipy.special.jv(1, [1, 2, 3])).to(result_dtype))
    if x.requires_grad:
        y.sum().backward()
        torch.testing.assert_close(x.grad, torch.tensor(scipy.special.jvp(1, [1, 2, 3])).to(dtype))


def test_a_function_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(special.jv)) is special.jv


@pytest.mark.gpu
def test_on_a_device():
    point = leaves(1.5, [0.4, 2.0])
    moved = [x.detach().cuda().requires_grad_() for x in point]
    for inputs in (point, moved):
        special.gammainc(*inputs).sum().backward()
    torch.testing.assert_close([x.grad for x in moved], [x.grad.cuda() for x in point])


@pytest.mark.parametrize(
    ("name", "point", "value", "slope"),
    [
        ("hyp2f1", (-4, -3, 2, -1), 0, -3),  # 1 + 6 x + 6 x**2 + x**3
        ("hyp2f1", (5, 3, 2, -1), -1 / 128, 0),  # (1 + 1.5 x) / (1 - x)**6
        ("hyp2f1", (5, 3, 2, -2 / 3), 0, 1.5 * 0.6**6),
        ("hyp1f1", (-1, 6, 6 + 0j), 0, None),
    ],
)
def test_a_series_that_cancels_exactly_is_zero(name, point, value, slope):
    x = torch.from_numpy(np.array(point[-1] * 1.0))
    function = functools.partial(getattr(special, name), *point[:-1])
    assert function(x).item() == pytest.approx(value, abs=1e-14)
    if slope is not None:
        assert torch.func.grad(function)(x).item() == pytest.approx(slope, abs=1e-14)


def test_hyp2f1_is_finite_at_whole_parameters_and_round_arguments():
    grid = np.meshgrid(np.arange(-5.0, 6), np.arange(-5.0, 6), [1.0, 2, 3], [-3.0, -1, 0.5])
    assert special.hyp2f1(*grid).isfinite().all()


@pytest.mark.parametrize(("a", "x"), [(1e6, 995_000), (1e6, 970_000), (2e5, 197_000)])
def test_the_lower_tail_of_a_gamma_distribution_with_a_large_shape(a, x):
    with mp.workdps(30):
        series = mp.hyp1f1(1, a + 1, x, maxterms=10**6)
        p = float(mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1)) * series)
    a = torch.tensor(a, dtype=torch.float64)
    np.testing.assert_allclose(special.gammainc(a, x), p, 1e-12)
    np.testing.assert_allclose(special.gammaincc(a, x), 1 - p, 1e-15)
    np.testing.assert_allclose(special.gammaincinv(a, p), x, 1e-13)


@pytest.mark.parametrize(
    ("name", "point", "exact"),
    [
        ("yv", (170, 2), mp.bessely),
        ("jv", (170, 2), mp.besselj),
        ("kve", (150, 1), lambda v, x: mp.besselk(v, x) * mp.exp(x)),
        ("expi", (715,), mp.ei),
    ],
)
def test_values_near_the_end_of_the_range_of_a_double(name, point, exact):
    found = getattr(special, name)(*torch.tensor(point, dtype=torch.float64))
    np.testing.assert_allclose(found, float(exact(*point)), 1e-12)

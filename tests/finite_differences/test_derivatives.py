"""The finite-difference engine, against closed forms and mpmath."""

import math

import mpmath
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.special import gammainc

from torchferry._finite_differences.derivatives import differentiate

X, Y = (0, False), (1, False)


def derive(function, *arrays, wrt=(X,), loop=0, **options):
    arrays = [np.asarray(array) for array in arrays]
    found = differentiate(lambda a: [np.asarray(function(*a))], arrays, wrt, loop, **options)
    return found.values[0], found.errors[0], found.problem


def assert_right(found, expected, rtol=1e-7, atol=0.0):
    value, _, problem = found
    np.testing.assert_allclose(value, expected, rtol, atol)
    assert problem is None


def exact(function, x, order, scale=1.0):
    with mpmath.workdps(120):
        step = mpmath.mpf(scale) * mpmath.mpf(10) ** -25
        return float(mpmath.diff(lambda t: function(mpmath, t), mpmath.mpf(x), order, h=step))


class Counted:
    def __init__(self, function):
        self.function, self.calls = function, 0

    def __call__(self, *args):
        self.calls += 1
        return self.function(*args)


RTOL = {1: 1e-8, 2: 1e-6, 3: 1e-5, 4: 1e-4}
SHAPES = {
    "exp": lambda m, x: m.exp(x),
    "sin": lambda m, x: m.sin(x + 0.5),
    "log1p": lambda m, x: m.log1p(x),
    "expm1": lambda m, x: m.expm1(x),
    "runge": lambda m, x: 1 / (1 + (x + 0.2) ** 2),
    "quartic": lambda m, x: x + x**2 + x**3 + x**4,
    "wave on a slope": lambda m, x: 2 * x + m.sin(x + 0.5),
    "cancelling": lambda m, x: m.exp(x) - 1,
}


@pytest.mark.parametrize("order", [1, 2, 3, 4])
@pytest.mark.parametrize("name", SHAPES)
def test_a_smooth_function_is_right_at_any_scale(name, order):
    shape = SHAPES[name]
    points = [0.0, 1e-17, 1e-9, 1e-3, 0.7, -0.6, 3.1]
    scale, t = np.meshgrid([1e-20, 1e-12, 1e-5, 1.0, 1e3, 1e12, 1e30], points)
    expected = np.array([[exact(shape, x, order)] for x in points]) / scale**order
    found = derive(lambda x: shape(np, x / scale), t * scale, wrt=[X] * order, loop=2)
    assert_right(found, expected, RTOL[order])


CANCELLING = {
    "sqrt": lambda m, t: m.sqrt(1 + t * t) - 1,
    "log cosh": lambda m, t: m.log(m.cosh(t)),
    "cos": lambda m, t: 1 - m.cos(t),
    "exp": lambda m, t: m.exp(t) - 1 - t,
    "log": lambda m, t: m.log(1 + t) - t,
    "scaled": lambda m, t: 1e3 * (m.sqrt(4 + t * t) - 2),
}


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", CANCELLING)
def test_terms_that_cancel_near_zero_do_not_derail_the_search(name, order):
    shape, rng = CANCELLING[name], np.random.default_rng(0)
    points = [1e-9, -1e-11, 1e-5, 3e-9, 1e-30, -8.860291552906892e-13]
    points += list(rng.choice([-1, 1], 200) * 10 ** rng.uniform(-20, -2, 200))
    expected = [exact(shape, t, order) for t in points]
    found = derive(lambda t: shape(np, t), points, wrt=[X] * order, loop=1)
    assert_right(found, expected, rtol=1e-5, atol=1e-9 * abs(exact(shape, 0, 2)))


HARD = {
    "spectral line": (lambda m, x: m.exp(-((x - 6563) ** 2) / 2e-4), 6563.005),
    "line on a continuum": (lambda m, x: x - 1e-2 * m.exp(-((x - 6563) ** 2) / 2e-4), 6563.005),
    "odd line": (lambda m, x: (x - 500) * (1 + x - 500) * m.exp(-((x - 500) ** 2) / 1e-6), 500.0),
    "interference": (lambda m, x: m.sin(2 * math.pi * 1e-5 / x), 532e-9),
    "fast sine": (lambda m, x: m.sin(1e12 * x), 1e-12),
    "distant sine": (lambda m, x: m.sin(x), 1e9),
    "whole periods": (lambda m, x: m.sin(2 * math.pi * x + 1), 4096.0),
    "ripple": (lambda m, x: x + 1e-3 * m.sin(1e4 * x), 2.0),
    "sqrt": (lambda m, x: m.sqrt(x), 1e-12),
    "log": (lambda m, x: m.log(x), 1e-20),
    "shifted edge": (lambda m, x: m.sqrt(x - 1), 1 + 1e-9),
    "upper edge": (lambda m, x: m.log(1 - x), 1 - 1e-10),
    "pole": (lambda m, x: m.tan(x), 1.5707),
    "steep": (lambda m, x: m.exp(x), 300.0),
    "tail": (lambda m, x: m.exp(-(x**2)), 20.0),
    "offset": (lambda m, x: 1e5 + m.sin(x), 1.0),
    "Planck": (lambda m, x: 1e-16 / x**5 / m.expm1(2.5e-6 / x), 4e-7),
}


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", HARD)
def test_narrow_features_and_edges(name, order):
    function, x = HARD[name]
    expected = exact(function, x, order, min(x, 1))
    value, error, problem = derive(lambda x: function(np, x), x, wrt=[X] * order)
    assert_right((value, error, problem), expected, 10 * RTOL[order])
    assert abs(value - expected) <= 10 * error <= 1e-2 * abs(expected)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_a_term_that_is_lost_in_rounding_near_zero_is_found(order):
    x = np.array([0, 1e-30, 1e-17, 1e-10])
    found = derive(lambda x: np.exp(x) - 1 + x, x, wrt=[X] * order, loop=1)
    assert_right(found, 2 if order == 1 else 1, RTOL[order])


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize(
    "coefficients",
    [[0], [3], [0, 1], [2, -3], [0, 0, 1], [1, 0, 0, 1], [-1, 3, -3, 1], [0] * 7 + [1]],
)
def test_polynomials_are_not_reported(coefficients, order):
    polynomial = np.polynomial.Polynomial(coefficients)
    x = np.array([0.0, 1e-20, 1e-4, 1.0, -2.5, 100.0])
    found = derive(polynomial, x, wrt=[X] * order, loop=1)
    assert_right(found, polynomial.deriv(order)(x), 1e-6, 1e-7)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: np.sin(x) ** 2 + np.cos(x) ** 2, np.linspace(-3, 3, 13)),
        (lambda x: np.sin(x) ** 2 + np.cos(x) ** 2 - 1, np.linspace(-3, 3, 13)),
        (lambda x: np.cos(x) ** 3 * np.sin(x) ** 3, np.arange(5) * np.pi / 2),
        (np.tanh, np.linspace(15, 40, 26)),
        (lambda x: np.exp(-(x**2)), [30.0, 1e5]),
        (lambda x: np.maximum(x, 0), [-1e-20, -1e-3, -5.0]),
        (lambda a: gammainc(a, 60.0), [0.5, 2.0]),
        (np.floor, [0.5, 2.25, -3.999]),
    ],
)
def test_zero_derivatives_are_not_reported(function, x, order):
    assert_right(derive(function, x, wrt=[X] * order, loop=1), 0, atol=1e-7)


@pytest.mark.parametrize("order", [1, 2])
def test_values_that_are_only_rounding_have_no_derivative_at_any_point(order):
    x = np.linspace(-3, 3, 1201)
    value, _, _ = derive(lambda x: np.sin(x) ** 2 + np.cos(x) ** 2 - 1, x, wrt=[X] * order, loop=1)
    np.testing.assert_allclose(value, 0, atol=1e-7)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(("offset", "period"), [(1e6, 1e3), (1e10, 1.0), (1e8, 1e6)])
def test_a_bounded_function_on_a_large_offset_is_not_taken_for_rounding(offset, period, order):
    value, _, _ = derive(lambda x: offset + np.sin(x / period + 1), 1.0, wrt=[X] * order)
    expected = np.sin(1 / period + 1 + order * np.pi / 2) / period**order
    np.testing.assert_allclose(value, expected, 1e-2)


def test_a_kink_or_a_jump_nearby_does_not_matter():
    x = np.array([1e-20, -1e-9, 0.999999, 1.000001, 3.0])
    found = derive(lambda x: abs(x) + 0.01 * (x > 1), x, loop=1)
    assert_right(found, np.sign(x))


def guarded(x):
    if (x < 1).any():
        raise ValueError("x must be at least 1")
    return np.exp(x)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("function", [guarded, lambda x: np.where(x < 1, np.nan, np.exp(x))])
def test_the_edge_of_the_domain(function, order):
    x = np.array([1.0, 1 + 1e-14, 1 + 1e-7, 1.001, 5.0])
    assert_right(derive(function, x, wrt=[X] * order, loop=1), np.exp(x), RTOL[order])


def test_an_exception_at_the_point_itself_propagates():
    with pytest.raises(ValueError, match="at least 1"):
        derive(guarded, 0.5)


def test_a_value_that_is_nan_has_a_derivative_that_is_nan():
    assert_right(derive(np.log, [-1.0, np.nan, 2.0], loop=1), [np.nan, np.nan, 0.5])


def test_outputs_of_different_scales_get_their_own_steps():
    found = derive(lambda x: np.array([np.sin(1e12 * x), np.exp(x), 7.0]), 1e-12)
    assert_right(found, [1e12 * np.cos(1), 1, 0])


@pytest.mark.parametrize("point", [(0.3, 0.8), (0.0, 0.0), (0.0, 1.0), (1e-9, 2.0)])
@pytest.mark.parametrize("scales", [(1.0, 1.0), (1e-20, 1e30), (1e6, 1e-9)])
def test_a_hessian_in_physical_units(scales, point):
    scales, (a, b) = np.array(scales), point

    def function(x):
        a, b = x / scales
        return np.exp(a) * np.sin(b) + a * a

    mixed = np.exp(a) * np.cos(b)
    expected = [[np.exp(a) * np.sin(b) + 2, mixed], [mixed, -np.exp(a) * np.sin(b)]]
    value, error, problem = derive(function, scales * point, wrt=[X, X])
    assert_right((value * np.outer(scales, scales), error, problem), expected, 1e-6, 1e-8)


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_a_mixed_derivative_where_the_first_ones_vanish(scale):
    found = derive(lambda x, y: np.exp(x * y / scale**2), 0.0, 0.0, wrt=[X, Y])
    assert_right(found, scale**-2, 1e-6)


def test_several_inputs_and_outputs():
    a, b = np.arange(1.0, 7).reshape(2, 3), np.array([0.5, -1.0, 2.0])
    function = lambda v: [v[0] @ v[1] ** 2, np.argmax(v[1]), np.sum(v[1]) * 1j]  # noqa: E731
    found = differentiate(function, [a, b], [X, Y])
    expected = np.einsum("ij,kl->ijkl", np.eye(2), np.diag(2 * b))
    np.testing.assert_allclose(found.values[0], expected, atol=1e-8)
    assert [value.dtype.kind for value in found.values] == ["f", "f", "c"]
    np.testing.assert_allclose(found.values[1:], np.zeros((2, 2, 3, 3)), atol=1e-8)
    assert found.problem is None


def test_complex_inputs():
    z = np.array([1 + 2j, 1e-9j, -3.0])
    assert_right(derive(np.exp, z, wrt=[(0, True)], loop=1), 1j * np.exp(z))
    assert_right(derive(np.exp, z, wrt=[X, (0, True)], loop=1), 1j * np.exp(z), 1e-6)
    assert_right(derive(np.conj, z, wrt=[{0: np.array(2 + 1j)}], loop=1), [2 - 1j] * 3)


def single_only(x):
    if x.dtype != np.float32:
        raise TypeError("float32 only")
    return np.exp(x)


@pytest.mark.parametrize(
    ("function", "rtol"),
    [(np.exp, 1e-8), (single_only, 1e-3), (lambda x: np.exp(x.astype("f4")), 1e-3)],
)
def test_single_precision(function, rtol):
    x = np.array([0, 1e-20, 1e-3, 1, -7, 30], "f4")
    assert_right(derive(function, x, loop=1), np.exp(x.astype(float)), rtol)
    assert_right(derive(function, x, wrt=[X, X], loop=1), np.exp(x.astype(float)), 10 * rtol)


def test_single_precision_inside_the_function_is_found():
    x = np.array([0, 1e-9, 0.3, 2.0])
    value, _, _ = derive(lambda x: np.exp(x.astype("f4")).astype(float), x, loop=1)
    np.testing.assert_allclose(value, np.exp(x), 1e-4)


@pytest.mark.parametrize("size", [5, 500, 20000])
def test_a_direction_takes_few_calls(size):
    x, v = np.random.default_rng(0).normal(size=(2, size))
    function = Counted(lambda x: np.sin(x).sum())
    assert_right(derive(function, x, wrt=[{0: v}]), np.cos(x) @ v)
    assert function.calls < 65


@pytest.mark.parametrize("relative", [False, True])
def test_a_direction_whose_elements_differ_in_scale(relative):
    scales = np.logspace(-20, 30, 300)
    t = np.random.default_rng(0).uniform(0.5, 1, 300) * (np.arange(300) != 120)
    v = scales if relative else np.ones(300)
    function = Counted(lambda x: np.sin(x / scales))
    assert_right(derive(function, t * scales, wrt=[{0: v}]), np.cos(t) * v / scales, 1e-6)
    assert function.calls < 500


def test_directions_mix_with_each_other_and_with_partials():
    x, u, v = np.random.default_rng(1).normal(size=(3, 2, 4))
    u[1] = 0
    function = lambda x: np.exp(x).sum(-1)  # noqa: E731
    assert_right(derive(function, x, wrt=[{0: u}, X], loop=1), np.exp(x) * u, 1e-6)
    assert_right(derive(function, x, wrt=[{0: u}, {0: v}], loop=1), (np.exp(x) * u * v).sum(-1))


def test_an_ordinary_function_takes_few_calls():
    x = np.linspace(0.5, 2, 10)
    function = Counted(lambda x: np.sin(x).prod())
    derive(function, x)
    assert function.calls <= 7 * 10 + 30


def test_empty_arrays():
    assert derive(np.sum, np.zeros(0))[0].shape == (0,)
    assert derive(np.sin, np.zeros(0), loop=1)[0].shape == (0,)
    assert_right(derive(np.sum, np.zeros(0), wrt=[{0: np.zeros(0)}]), 0)


def test_a_jacobian_that_cannot_fit_is_refused_at_once():
    function = Counted(np.cumsum)
    with pytest.raises(MemoryError, match="GB for this Jacobian"):
        derive(function, np.ones(10**6), fits_in_memory=lambda nbytes: nbytes < 10**9)
    assert function.calls == 1


def jitter(x):
    """Noise in [-1, 1] that is a pure function of `x`."""
    return np.random.default_rng(np.asarray(x).reshape(-1).view("u8")).uniform(-1, 1)


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (lambda x: x + np.random.default_rng().normal(), 1.0, "not pure"),
        (lambda x: np.sin(x) + 1e-4 * jitter(x), 1.0, "noisy"),
        (lambda x: np.sin(x) + jitter(x), 1.0, "noisy"),
        (lambda x: np.round(np.sin(x), 4), 1.0, "noisy"),
        (np.sin, 1e30, "noisy"),
        (np.sqrt, 0.0, "not smooth"),
        (np.cbrt, 0.0, "not smooth"),
        (np.sign, 0.0, "not smooth"),
        (np.floor, 1.0, "not smooth"),
        (lambda x: x + 1e-3 * (x >= 1), 1.0, "not smooth"),
        (lambda x: np.sqrt(-((x - 1) ** 2)), 1.0, "not finite on both sides"),
    ],
)
@pytest.mark.parametrize("order", [1, 2])
def test_an_unreliable_derivative_is_reported(function, x, message, order):
    assert message in (derive(function, x, wrt=[X] * order)[2] or "")


@pytest.mark.parametrize(("order", "expected"), [(1, np.cos(1)), (2, -np.sin(1))])
@pytest.mark.parametrize("noise", [1e-10, 1e-6, 1e-3])
def test_a_declared_noise_level_sets_the_step(noise, order, expected):
    found = derive(lambda x: np.sin(x) * (1 + noise * jitter(x)), 1.0, wrt=[X] * order, noise=noise)
    assert_right(found, expected, 10 * noise ** (4 / (4 + order)))


@pytest.mark.parametrize("order", [1, 2])
def test_a_given_step_is_the_farthest_move(order):
    seen = []
    found = derive(lambda x: seen.append(x) or np.exp(x), 0.0, wrt=[X] * order, step=0.01)
    assert_right(found, 1)
    assert max(seen) == pytest.approx(0.01 * order)
    assert "another step=" in derive(np.sin, 1.0, wrt=[X] * order, step=10.0)[2]


def predators(rates, **tolerances):
    a, b, c, d = rates

    def slope(_, y):
        return [a * y[0] - b * y[0] * y[1], d * y[0] * y[1] - c * y[1]]

    return solve_ivp(slope, (0, 5), [1.0, 1.0], **tolerances).y[0, -1]


@pytest.mark.parametrize(
    ("function", "x", "slope"),
    [
        (abs, 0.0, 0),
        (lambda x: np.maximum(x, 0), 0.0, 0.5),
        (lambda x: np.maximum(x, 0) ** 2, 0.0, 0),
        (lambda x: np.clip(x, 0, 1), 1.0, 0.5),
        (lambda x: np.interp(x, [0, 1, 2], [0, 1, 4]), 1.0, 2),
        (lambda x: abs(x - 0.3) + np.exp(x), 0.3, np.exp(0.3)),
        (lambda x: 1e9 * abs(x - 1e-9) + 3e9 * x, 1e-9, 3e9),
    ],
)
def test_a_clean_kink_has_the_mean_of_its_slopes(function, x, slope):
    assert_right(derive(function, x), slope, atol=1e-9)
    assert_right(derive(function, x, wrt=[{0: np.array(-2.0)}]), -2 * slope, atol=1e-9)


def test_a_kink_has_no_second_derivative():
    assert "not smooth" in derive(lambda x: 1 + np.maximum(x, 2), 2.0, wrt=[X, X])[2]


ROUGH = {
    **{f"{k} decimals": lambda x, k=k: np.round(np.sin(x), k) for k in (1, 3, 7, 12)},
    "rounded input": lambda x: np.sin(np.round(x, 3)),
    "eight bits": lambda x: np.floor(np.sin(x) * 256) / 256,
    "float32 inside": lambda x: np.sin(x.astype("f4").astype(float)),
    "float16 inside": lambda x: np.sin(x).astype("f2").astype(float),
    "float16": lambda x: np.sin(x).astype("f2"),
    **{f"noise {k}": lambda x, k=k: np.sin(x) + k * jitter(x) for k in (1e-2, 1e-8, 1e-11)},
}


@pytest.mark.parametrize("wrt", [[X], [X, X], [{0: np.array(1.0)}]], ids=["1", "2", "forward"])
@pytest.mark.parametrize("name", ROUGH)
def test_a_rough_function_is_right_or_reported(name, wrt):
    for x in (0.0, 1e-6, 0.003, 0.3, 1.0, 2.5):
        value, _, problem = derive(ROUGH[name], x, wrt=wrt)
        assert problem or value == pytest.approx(np.sin(x + len(wrt) * np.pi / 2), 1e-2, 1e-3), x


def test_the_worst_entry_is_named():
    def function(x):
        return np.array([x[0] + 1e-3 * (x[0] >= 1), x[0], x[1] + 1.0 * (x[1] >= 2)])

    assert "output[2] by input[1]" in derive(function, [1.0, 2.0])[2]
    problem = derive(lambda x: np.array([x.sum(), x[0] + np.round(x[1], 2)]), [1.0, 2.0])[2]
    assert "output[1]" in problem
    assert "input[1]" in problem


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("noise", [None, 1e-6, 1e-3])
def test_a_noisy_function_is_probed_near_its_input(noise, order):
    x, seen = np.array([-3.0, 17.0]), []

    def function(x):
        seen.append(x)
        return np.array([np.sin(x[0]) + x[1], 1 + 1e-7 * x[1]]) * (1 + (noise or 1e-6) * jitter(x))

    derive(function, x, wrt=[X] * order, noise=noise)
    assert (abs(np.array(seen) - x) <= abs(x)).all()


def test_a_change_below_the_declared_noise_is_reported():
    found = derive(lambda x: 1e6 + x + 1e3 * jitter(x), 1.0, noise=1e-3)
    assert "less than noise=" in found[2]


def test_a_large_constant_does_not_hide_a_slope():
    assert_right(derive(lambda x: 1e20 + x, 1.0), 1)
    assert "changes too little" in derive(lambda x: 1e13 + np.sin(x), 1.0)[2]


def test_rounding_inside_a_smooth_function_does_not_hide_its_curvature():
    assert_right(derive(lambda x: x - np.sin(x), 1e-3, wrt=[X, X]), np.sin(1e-3), 1e-3)


def test_an_adaptive_solver_is_reported_or_right_with_its_tolerance():
    rates, along = np.array([1.5, 1, 3, 1]), [{0: np.array([1.0, 0, 0, 0])}] * 2
    precise = [predators(rates + h * along[0][0], rtol=1e-12, atol=1e-12) for h in (-1e-3, 0, 1e-3)]
    expected = np.diff(precise, 2)[0] / 1e-6
    assert "noise=" in derive(predators, rates, wrt=along)[2]
    assert "noise=" in derive(predators, rates)[2]
    # At its default rtol of 1e-3 the solver is off by 1%, which leaves one digit of the curvature.
    assert_right(derive(predators, rates, wrt=along, noise=1e-3), expected, 0.3)


def single(x):
    return x.astype("f4").astype(float)


BESIDE_A_SMOOTH_TERM = {
    "float32": (lambda x: single(288 + 0.01 * x) + 0.01 * x * x, lambda x: 0.01 + 0.02 * x),
    "slight float32": (lambda x: single(1 + 1e-3 * x) + np.sin(x), lambda x: 1e-3 + np.cos(x)),
    "offset": (lambda x: 1e6 + np.round(x, 2) + x, lambda x: 2),
    "very wide stairs": (lambda x: np.round(x * 1e-6, 2), lambda x: 1e-6),
    "wide stairs": (lambda x: np.round(x * 1e-3, 2), lambda x: 1e-3),
    **{
        f"{k} decimals": (lambda x, k=k: np.round(np.sin(x), k) + x, lambda x: 1 + np.cos(x))
        for k in (1, 2, 4, 8)
    },
}


@pytest.mark.parametrize("wrt", [X, {0: np.array(1.0)}], ids=["reverse", "forward"])
@pytest.mark.parametrize("name", BESIDE_A_SMOOTH_TERM)
def test_the_slope_of_a_rounded_term_is_kept_or_reported(name, wrt):
    function, slope = BESIDE_A_SMOOTH_TERM[name]
    for x in (0.0, 1e-6, 0.02, 0.1, 0.3, -0.6, 1.0, 7.0):
        value, _, problem = derive(function, x, wrt=[wrt])
        assert problem or value == pytest.approx(slope(x), 1e-4), x


@pytest.mark.parametrize("x", [1e5, 1e6, 1e9, 1e12])
def test_a_large_count_does_not_get_its_trend(x):
    assert derive(np.floor, x)[2]


@pytest.mark.parametrize(
    ("function", "x", "slope"),
    [
        (lambda x: np.where(abs(x) < 5, 0.5, 0.25), 1.0, 0),
        (lambda x: np.floor(x / 10), 1.0, 0),
        (lambda x: np.maximum(abs(x) - 5, 0), 1.0, 0),
        (lambda x: np.mod(x, 0.1), 0.03, 1),
        (lambda x: x + np.floor(x), 0.5, 1),
    ],
)
def test_deliberate_jumps_on_both_sides_leave_the_slope(function, x, slope):
    assert_right(derive(function, x), slope)


@pytest.mark.parametrize("t", [0, 1e-12, 1e-9, 1e-6])
def test_curvature_that_is_rounded_away_is_not_zero_where_the_function_overflows_further_on(t):
    value, _, problem = derive(lambda x: 1e12 * np.log(np.cosh(x / 1e-9)), t * 1e-9, wrt=[X, X])
    assert problem or value == pytest.approx(1e30, 1e-3)

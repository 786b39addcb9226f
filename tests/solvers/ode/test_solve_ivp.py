"""solve_ivp against closed forms, the matrix exponential and diffrax."""

import functools
import gc
import weakref

import numpy as np
import pytest
import scipy.integrate
import torch
from torch.func import grad, jacfwd, jacrev, vmap
from torch.testing import assert_close

from torchferry.scipy import solve_ivp

f64 = functools.partial(torch.tensor, dtype=torch.float64)
TIMES = f64([0.0, 0.5, 1.0, 3.0])


def logistic(t, y, rate, limit):
    return rate * y * (1 - y / limit)


def branching_logistic(t, y, rate, limit):
    return logistic(t, y, rate, limit) if y[0] > -1 else y


@functools.cache
def compiled(function):
    return pytest.importorskip("numba").njit(function)


# How each kind of right-hand side is given.
KINDS = {
    "traced": lambda: (logistic, False),
    "eager": lambda: (branching_logistic, False),
    "numpy": lambda: (logistic, True),
    "numba": lambda: (compiled(logistic), True),
}


def grown(kind, x, times=TIMES, **options):
    fun, numpy = KINDS[kind]()
    return solve_ivp(fun, (0, 3), x[:1], t_eval=times, args=(x[1], x[2]), numpy=numpy, **options)[0]


def exactly_grown(x, times=TIMES):
    return x[2] / (1 + (x[2] / x[0] - 1) * torch.exp(-x[1] * times))


X = f64([0.2, 1.3, 2.0])
close = functools.partial(assert_close, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("mode", [jacrev, jacfwd])
@pytest.mark.parametrize("kind", KINDS)
def test_values_and_derivatives_in_both_modes(kind, mode):
    close(grown(kind, X), exactly_grown(X))
    close(mode(functools.partial(grown, kind))(X), jacrev(exactly_grown)(X))


@pytest.mark.parametrize("method", ["RK23", "DOP853", "Radau", "BDF", "LSODA"])
@pytest.mark.parametrize("kind", ["traced", "numpy"])
def test_every_method_under_autograd(kind, method):
    x = X.clone().requires_grad_()
    grown(kind, x, method=method).sum().backward()
    close(x.grad, grad(lambda x: exactly_grown(x).sum())(X))


@pytest.mark.parametrize("kind", ["traced", "numpy"])
def test_vmap_inside_and_outside_grad(kind):
    batch = torch.stack([X, 2 * X])
    expected = vmap(grad(lambda x: exactly_grown(x).sum()))(batch)
    close(vmap(grad(lambda x: grown(kind, x).sum()))(batch), expected)
    close(grad(lambda x: vmap(functools.partial(grown, kind))(x).sum())(batch), expected)


@pytest.mark.parametrize("kind", ["traced", "numpy", "numba"])
@pytest.mark.parametrize("seed", range(4))
def test_results_follow_the_units_of_the_state_and_of_time(kind, seed):
    size, time = 10.0 ** np.random.default_rng(seed).integers(-9, 13, 2)
    fun, numpy = KINDS[kind]()
    units = f64([size, 1 / time, size])

    def in_units(x):
        y0, *args = x * units
        options = {"t_eval": TIMES * time, "args": args, "numpy": numpy, "method": "LSODA"}
        return solve_ivp(fun, (0, 3 * time), y0[None], **options)[0] / size

    close(in_units(X), exactly_grown(X))
    close(jacrev(in_units)(X), jacrev(exactly_grown)(X))


@pytest.mark.parametrize("unit", [1e-9, 1e12])
@pytest.mark.parametrize("numpy", [False, True])
def test_a_component_that_starts_at_zero_may_have_any_unit(unit, numpy):
    cos = np.cos if numpy else torch.cos

    def wave(speed):
        def fun(t, y, speed):
            return [-y[0], unit * speed * cos(speed * t)]

        return solve_ivp(fun, (0, 3), f64([1, 0]), t_eval=TIMES, args=speed, numpy=numpy)[1] / unit

    close(wave(f64(20.0)), torch.sin(20 * TIMES), atol=1e-6)
    close(jacrev(wave)(f64(20.0)), TIMES * torch.cos(20 * TIMES), atol=1e-6)


@pytest.mark.parametrize("source", [0.0, 1e-20, 1e-7])
def test_a_parameter_near_zero_keeps_its_derivative(source):
    def level(source):
        return solve_ivp(
            lambda t, y, s: s - y, (0, 3), [1.0], t_eval=TIMES, args=source, numpy=True
        )

    close(jacrev(level)(f64(source))[0], 1 - torch.exp(-TIMES))


@pytest.mark.parametrize("method", ["RK45", "LSODA", "BDF"])
@pytest.mark.parametrize("size", [2, 5])
def test_a_module_gets_the_gradients_of_the_matrix_exponential(size, method):
    torch.manual_seed(0)
    layer, y0 = torch.nn.Linear(size, size, bias=False).double(), torch.randn(size).double()
    solution = solve_ivp(lambda t, y: layer(y), (0, 1), y0, t_eval=[1], method=method)[:, 0]
    exact = torch.linalg.matrix_exp(layer.weight) @ y0
    close(solution, exact)
    found, expected = (
        torch.autograd.grad(y.square().sum(), layer.weight) for y in (solution, exact)
    )
    close(found, expected, atol=1e-6)


def test_derivatives_by_the_times_and_integration_backward():
    def decay(times):
        return solve_ivp(lambda t, y: -t * y, (times[0], -5), f64([1.0]), t_eval=times[1:])[0]

    def exact(times):
        return torch.exp((times[0] ** 2 - times[1:] ** 2) / 2)

    times = f64([2.0, -1.0, 1.5, -1.0, 2.0])  # in any order, and repeated
    close(decay(times), exact(times))
    for mode in (jacrev, jacfwd):
        close(mode(decay)(times), jacrev(exact)(times))


ROUGH = {
    "abs": lambda t, y, p: [-p[0] * abs(y[0]) - p[1]],
    "maximum": lambda t, y, p: -p[0] * np.maximum(y, 0.3) - p[1],
    "table": lambda t, y, p: -np.interp(y, np.array([-2, 0.5, 2]), np.array([p[1], p[0], 3])),
    "dose": lambda t, y, p: -p[0] * y + (p[1] if t < 1 else 0.0),
    "root of a state at zero": lambda t, y, p: p[0] - p[1] * np.sqrt(1 - y) ** 3 - 2,
}


@pytest.mark.parametrize("is_compiled", [False, True], ids=["numpy", "numba"])
@pytest.mark.parametrize("name", ROUGH)
def test_code_that_is_not_analytic_gets_right_derivatives(name, is_compiled):
    if is_compiled and name not in ("abs", "table"):
        pytest.skip("two functions show the compiled path")
    fun, x = ROUGH[name], np.array([1.0, 1.2, 0.7])

    def reference(x):
        options = {"args": (x[1:],), "rtol": 1e-13, "atol": 1e-14, "method": "DOP853"}
        return scipy.integrate.solve_ivp(fun, (0, 2), x[:1], **options).y[0, -1]

    steps = -1e-4 * np.eye(3)
    expected = [
        (4 * reference(x + h) - reference(x + 2 * h) - 3 * reference(x)) / -2e-4 for h in steps
    ]
    given = compiled(fun) if is_compiled else fun

    def end(x):
        return solve_ivp(given, (0, 2), x[:1], t_eval=[2], args=(x[1:],), numpy=True)[0, 0]

    close(grad(end)(f64(x)), f64(expected), rtol=1e-4)


def robertson(t, y, k):
    first, second, third = k[0] * y[0], k[1] * y[1] * y[1], k[2] * y[1] * y[2]
    return [third - first, first - second - third, second]


@pytest.fixture(scope="module")
def stiff_reference():
    diffrax, jax = pytest.importorskip("diffrax"), pytest.importorskip("jax")
    times = np.logspace(-2, 3, 6)

    def solve(k):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, k: jax.numpy.stack(robertson(t, y, k))),
            diffrax.Kvaerno5(),
            *(0, 1e3, None, jax.numpy.array([1.0, 0, 0]), jax.numpy.exp(k)),
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol=1e-10, atol=1e-14),
            adjoint=diffrax.ForwardMode(),
        ).ys.T

    with jax.enable_x64():
        logs = np.log([0.04, 3e7, 1e4])
        return times, f64(logs), f64(np.array(jax.jacfwd(solve)(logs)))


@pytest.mark.parametrize("method", ["LSODA", "Radau"])
@pytest.mark.parametrize("numpy", [False, True])
def test_stiff_kinetics_agree_with_diffrax(stiff_reference, numpy, method):
    times, logs, expected = stiff_reference
    options = {"t_eval": times, "method": method, "numpy": numpy, "rtol": 1e-6, "atol": 1e-10}
    found = jacrev(lambda k: solve_ivp(robertson, (0, 1e3), [1, 0, 0], args=k.exp(), **options))(
        logs
    )
    scale = expected.abs().amax((1, 2), keepdim=True)
    assert_close(found / scale, expected / scale, rtol=0, atol=1e-4)


def test_nested_arguments_and_a_reused_buffer():
    out = np.empty(1)

    def fun(t, y, given, table):
        out[:] = logistic(t, y, given["rate"], given["limit"][0]) * table[1]
        return out

    def solved(x):
        args = {"rate": x[1], "limit": x[2:], "name": "a"}, torch.ones(2)
        return solve_ivp(fun, (0, 3), x[:1], t_eval=TIMES, args=args, numpy=True)[0]

    close(jacrev(solved)(X), jacrev(exactly_grown)(X))


@pytest.mark.parametrize("kind", ["traced", "eager", "numpy"])
def test_float32_in_gives_float32_out(kind):
    expected = jacrev(exactly_grown)(X).float()
    assert_close(jacrev(functools.partial(grown, kind))(X.float()), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("is_argument", [False, True])
def test_a_write_to_data_that_is_read_only_early_is_refused(is_argument):
    rate, doses = f64(1.0, requires_grad=True), np.array([1.0, 0.0])

    def by_argument(t, y, rate, given):
        return rate * np.interp(t, [0, 0.5], given) - y

    fun = by_argument if is_argument else lambda t, y, rate: by_argument(t, y, rate, doses)
    args = (rate, doses) if is_argument else rate
    result = solve_ivp(fun, (0, 1), [1.0], t_eval=[1], args=args, numpy=True)
    doses[0] += 1e-3
    with pytest.raises(RuntimeError, match="another value since the forward pass"):
        result.backward()


@pytest.mark.parametrize("method", ["RK45", "DOP853", "LSODA", "Radau"])
@pytest.mark.parametrize("start, width", [(5, 0.1), (1, 0.3), (7, 1)])
def test_the_value_and_the_derivative_agree_on_a_short_pulse(start, width, method):
    def solved(**options):
        dose = f64(0.005, requires_grad=True)
        fun = lambda t, y, dose: dose * (start <= t < start + width) / width - y / 20  # noqa: E731
        options |= {"t_eval": [10], "args": dose, "method": method, "numpy": True}
        y = solve_ivp(fun, (0, 10), [1.0], **options)
        return (y.item() - np.exp(-0.5)) / 0.005, torch.autograd.grad(y, dose)[0].item()

    exact = 20 * np.exp(start / 20 - 0.5) * np.expm1(width / 20) / width
    np.testing.assert_allclose(solved(max_step=width / 2), exact, 1e-3)
    try:
        effect, slope = solved()
    except RuntimeError as error:
        assert "max_step" in str(error)
    else:
        assert effect == pytest.approx(slope, abs=1e-3)


def test_the_backward_pass_follows_a_rebound_variable_and_refuses_changed_data():
    rate, results = f64(1.0, requires_grad=True), []
    for factor in (1.0, 2.0):
        fun = lambda t, y, rate: -factor * rate * y  # noqa: B023, E731
        results.append(solve_ivp(fun, (0, 1), [1.0], t_eval=[1], args=rate, numpy=True))
    close(torch.autograd.grad(sum(results), rate)[0], f64(-np.exp(-1) - 2 * np.exp(-2)))
    factor = np.ones(1)
    result = solve_ivp(fun, (0, 1), [1.0], t_eval=[1], args=rate, numpy=True)
    factor += 1e-3
    with pytest.raises(RuntimeError, match="other values than it did"):
        result.backward()


HIDDEN = {
    "a jump at a level": (lambda t, y, p: torch.where(y > 0.5, -p, -4 * p), False),
    "a jump at a time": (lambda t, y, p: -y + (t < p), False),
    "detach": (lambda t, y, p: -p.detach() * y, False),
    "item": (lambda t, y, p: -p.item() * y, False),
    "torch.tensor": (lambda t, y, p: torch.tensor([-p.detach() * y[0].detach()]), False),
}


@pytest.mark.parametrize(("fun", "numpy"), HIDDEN.values(), ids=HIDDEN)
def test_a_derivative_that_the_equations_miss_is_refused(fun, numpy):
    p = f64(1.0, requires_grad=True)
    result = solve_ivp(fun, (0, 2), f64([1.0]), t_eval=[2], args=p, numpy=numpy)
    with pytest.raises(RuntimeError, match=r"y\[0\] at t=2 predict"):
        result.backward()


def lockdown(t, y, p):
    infections = p[0] * (1 - 0.1 * (t > p[2])) * y[0] * y[1]
    return [-infections, infections - p[1] * y[1]]


# The slopes are from a solve of each side by itself, and from the closed form.
SMALL_JUMPS = {
    "a lockdown": (lockdown, [1e7, 10], [4e-8, 0.1, 20], 40, 22454),
    "2% more": (lambda t, y, p: p[0] * (1 + 0.02 * (t > p[1])) - y, [0], [100, 1], 1.5, -1.2131),
}


@pytest.mark.parametrize("numpy", [False, True])
@pytest.mark.parametrize(("fun", "y0", "p", "end", "slope"), SMALL_JUMPS.values(), ids=SMALL_JUMPS)
def test_the_slope_by_the_time_of_a_small_jump_is_right_or_refused(fun, y0, p, end, slope, numpy):
    def last(p):
        options = {"t_eval": [end], "args": p, "numpy": numpy, "method": "LSODA"}
        return solve_ivp(fun, (0, end), y0, **options)[-1, 0]

    try:
        found = grad(last)(f64(p))[-1]
    except RuntimeError as error:
        assert "may jump" in str(error)
    else:
        assert found == pytest.approx(slope, rel=1e-3)


def test_a_solve_that_chatters_at_a_threshold_is_refused():
    def thermostat(t, y):
        return -0.1 * (y - 10) + 3.0 * (y < 20)

    with pytest.raises(RuntimeError, match="almost stopped at t=2.2"):
        solve_ivp(thermostat, (0, 24), [15.0], t_eval=[24], method="LSODA", numpy=True)


@pytest.mark.parametrize("method", ["RK45", "LSODA"])
@pytest.mark.parametrize("numpy", [False, True])
def test_a_component_that_decays_far_keeps_its_digits(method, numpy):
    def log_end(fun, k):
        options = {"t_eval": [16], "args": k, "method": method, "numpy": numpy}
        return solve_ivp(fun, (0, 16), [1e6], **options)[0, 0].log()

    for fun, change, slope in [
        (lambda t, y, k: (t - 4 * k) * y, 0, -64),
        (lambda t, y, k: -k * y, -32, -16),
    ]:
        found = torch.func.grad_and_value(functools.partial(log_end, fun))(f64(2.0))
        close(found, (f64(slope), f64(np.log(1e6) + change)))


def test_a_component_that_decays_into_rounding_errors_is_still_solved():
    found = solve_ivp(lambda t, y: 1 - np.exp(y), (0, 60), [1.0], t_eval=[1, 60], numpy=True)
    close(found[0], -torch.log(1 - (1 - np.exp(-1)) * torch.exp(-f64([1, 60]))))


def test_a_tank_may_start_empty_and_a_time_may_be_rounded():
    def level(p, numpy):
        options = {"t_eval": torch.linspace(0, 0.1, 3), "args": p, "numpy": numpy}
        return solve_ivp(lambda t, y, p: p[0] - p[1] * y**0.5, (0, 0.1), [0], **options)[0, -1]

    close(grad(level)(f64([1, 2]), False), grad(level)(f64([1, 2]), True))


def test_a_pymc_model_is_built_without_a_solve_on_made_up_values():
    pm = pytest.importorskip("pymc")
    from torchferry.pytensor import wrap_torch

    end = wrap_torch(lambda k: solve_ivp(lambda t, y: k * y * y, (0, 4), [1.0], t_eval=[4])[0])
    with pm.Model():
        k = pm.Normal("k", 0.1, 0.01)
        np.testing.assert_allclose(end(k).eval({k: 0.1}, mode="FAST_COMPILE"), 1 / 0.6, rtol=1e-6)


def test_a_tensor_that_is_read_only_later_is_refused():
    late = f64(1.0, requires_grad=True)
    with pytest.raises(RuntimeError, match="Pass it in args"):
        solve_ivp(lambda t, y: late * y if t > 0.5 else y, (0, 1), [1.0], t_eval=[1])


@pytest.mark.parametrize("outer", [jacrev, jacfwd])
@pytest.mark.parametrize("inner", [jacrev, jacfwd])
def test_second_derivatives_are_refused(outer, inner):
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        outer(inner(functools.partial(grown, "traced")))(X)


@pytest.mark.parametrize("method", ["RK45", "LSODA"])
@pytest.mark.parametrize("fun", [lambda t, y: y * y, lambda t, y: (0.5 - t).sqrt() + 0 * y])
def test_a_failed_solve_raises(fun, method):
    with pytest.raises(RuntimeError, match="blow up|almost stopped"):
        solve_ivp(fun, (0, 2), [1.0], t_eval=[2], method=method)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"t_eval": [4]}, ValueError, "within t_span"),
        ({"y0": [[1.0]]}, ValueError, "use torch.vmap"),
        ({"y0": [np.nan]}, ValueError, "finite"),
        ({"y0": [1j]}, TypeError, "real numbers"),
        ({"method": "Euler"}, ValueError, "one of RK45"),
        ({"atol": [1, 2]}, ValueError, "for each component"),
        ({"fun": lambda t, y: torch.ones(2)}, ValueError, "must return 1 real"),
        ({"fun": lambda t, y: torch.rand(1)}, ValueError, "two results"),
        ({"fun": lambda t, y: np.ones(1)}, TypeError, "numpy=True"),
        ({"fun": lambda t, y: np.float32(y), "numpy": True}, TypeError, "float64"),
    ],
)
def test_bad_input_is_named(changes, error, words):
    call = {"fun": lambda t, y: -y, "t_span": (0, 1), "y0": [1.0], "t_eval": [1]} | changes
    with pytest.raises(error, match=words):
        solve_ivp(**call)


def test_derivatives_that_would_not_fit_are_refused_at_once():
    y0 = torch.ones(300_000, dtype=torch.float64, requires_grad=True)
    result = solve_ivp(lambda t, y: -y, (0, 1e-3), y0, t_eval=[1e-3])
    with pytest.raises(MemoryError, match="300,000 components"):
        result.sum().backward()


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # from Dynamo, at any graph break
def test_it_works_in_compiled_code_and_under_inference_mode():
    x = X.clone().requires_grad_()
    torch.compile(lambda x: grown("traced", 1 * x).sum(), backend="eager")(x).backward()
    close(x.grad, grad(lambda x: exactly_grown(x).sum())(X))
    with torch.inference_mode():
        close(grown("traced", X.clone()), exactly_grown(X))


def test_the_model_is_freed():
    layer = torch.nn.Linear(1, 1)
    solve_ivp(
        lambda t, y, layer: layer(y), (0, 1), torch.ones(1), t_eval=[1], args=layer
    ).backward()
    alive = weakref.ref(layer)
    del layer
    gc.collect()
    assert alive() is None


@pytest.mark.filterwarnings("ignore:Numba will use object mode")
@pytest.mark.parametrize("mode", [None, "TORCHFERRY"])
def test_a_pymc_model_gets_the_gradient(mode):
    pm = pytest.importorskip("pymc")
    from torchferry.pytensor import wrap_torch

    observed, gradients = exactly_grown(X).numpy(), []
    for forward in (functools.partial(grown, "traced"), exactly_grown):
        with pm.Model() as model:
            x = pm.LogNormal("x", shape=3)
            pm.Normal("y", wrap_torch(forward)(x), 0.1, observed=observed)
        gradients.append(
            model.compile_dlogp(mode=mode or "FAST_COMPILE")({"x_log__": np.zeros(3) + 0.1})
        )
    np.testing.assert_allclose(*gradients, rtol=1e-5)


def test_the_example_finds_the_rate_constants(tmp_path):
    pytest.importorskip("matplotlib")
    from examples import stiff_kinetics

    assert stiff_kinetics.main(tmp_path / "plot.png") < 0.1

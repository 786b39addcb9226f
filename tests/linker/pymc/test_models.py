"""Real PyMC models and algorithms."""

import subprocess
import sys

import numpy as np
import pytensor
import pytest
import torch
from pytensor.compile.mode import Mode

from tests.platforms import needs_compiler, needs_linux
from torchferry.pytensor import fallbacks, mode

pm = pytest.importorskip("pymc")

from benchmarks import pymc_models  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

EAGER = mode(compile=False, fallback="raise")
PYTHON = Mode("py", "fast_run").excluding("fusion", "BlasOpt")
C = Mode("cvm", "fast_run")
QUIET = {"progressbar": False, "random_seed": 1}


def points(model):
    rng = np.random.default_rng(0)
    start = model.initial_point()
    return [
        {
            k: v + rng.normal(0, scale, v.shape) if v.dtype.kind == "f" else v
            for k, v in start.items()
        }
        for scale in (0, 0.1, 0.5, 1)
    ]


def compare(name, ours, theirs):
    model = pymc_models.MODELS[name]()
    outputs = [model.logp(), model.dlogp()]
    f, g = (model.compile_fn(outputs, inputs=model.value_vars, mode=m) for m in (ours, theirs))
    assert fallbacks(f) == []
    for point in points(model):
        for result, expected in zip(f(point), g(point), strict=True):
            assert np.isfinite(result).all()
            # The C backend's digamma has nine digits.
            np.testing.assert_allclose(result, expected, rtol=1e-7, atol=1e-7, strict=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", pymc_models.MODELS)
def test_logp_and_gradient_match_the_python_backend(name):
    with pytensor.config.change_flags(cxx=""):
        compare(name, EAGER, PYTHON)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "eight_schools" else pytest.mark.slow)
        for name in pymc_models.MODELS
    ],
)
@needs_compiler
def test_compiled_logp_and_gradient_match_the_c_backend(name):
    compare(name, mode(compile=True, fallback="raise"), C)


@pytest.fixture
def no_c():
    """Keep the functions that PyMC makes for itself from waiting for a C compiler."""
    with pytensor.config.change_flags(cxx="", mode=PYTHON):
        yield


@pytest.mark.parametrize("name", ["radon", "lkj", "ordinal", "censored", "counts", "scan_growth"])
def test_torch_differentiates_a_log_density(name, no_c):
    model = pymc_models.MODELS[name]()
    point = points(model)[2]
    tensors = {k: torch.tensor(v, requires_grad=True) for k, v in point.items()}
    logp = model.compile_logp(mode=mode(coerce_to_numpy=False, fallback="raise"))(tensors)
    gradient = torch.cat([g.ravel() for g in torch.autograd.grad(logp, list(tensors.values()))])
    np.testing.assert_allclose(gradient, model.compile_dlogp(mode=EAGER)(point), rtol=1e-8)


def conjugate():
    """A model whose posterior for mu is normal with mean 2.4 and variance 1/5."""
    with pm.Model() as model:
        mu = pm.Normal("mu")
        x = pm.Data("x", np.ones(4))
        pm.Normal("y", mu * x, observed=np.array([2.0, 3, 3, 4]), shape=x.shape)
    return model


SAMPLE = {"compute_convergence_checks": False, "nuts_sampler": "pymc", **QUIET}


def test_sampling_and_prediction_on_new_data(no_c):
    options = {"compile_kwargs": {"mode": EAGER}}
    with conjugate():
        trace = pm.sample(300, tune=100, chains=1, **options, **SAMPLE)
        pm.set_data({"x": np.arange(7.0) * 10})
        predicted = pm.sample_posterior_predictive(trace, predictions=True, **options, **QUIET)
    mu = trace.posterior["mu"].values
    assert (mu.mean(), mu.var()) == pytest.approx((2.4, 0.2), abs=0.12)
    y = predicted.predictions["y"].values
    np.testing.assert_allclose(y, mu[..., None] * np.arange(7) * 10, atol=5)


def test_one_function_follows_data_of_a_new_length(no_c):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), observed=pm.Data("data", np.zeros(2)))
        gradient = model.compile_dlogp(mode=EAGER)
        assert gradient({"mu": 1.0}) == -3
        pm.set_data({"data": np.zeros(5)})
        assert gradient({"mu": 1.0}) == -6


@pytest.mark.parametrize("name", ["eight_schools", "lkj", "mixture", "garch"])
def test_prior_draws_follow_the_seed(name, no_c):
    def draw(backend):
        with pymc_models.MODELS[name]():
            options = {"random_seed": 1, "compile_kwargs": {"mode": backend}}
            return pm.sample_prior_predictive(3, **options).prior_predictive["y"].values

    np.testing.assert_allclose(draw("TORCHFERRY"), draw(PYTHON), rtol=1e-9)


def test_find_map_and_advi(no_c):
    with conjugate(), pytensor.config.change_flags(mode=EAGER):
        assert pm.find_MAP(progressbar=False)["mu"] == pytest.approx(2.4)
        fitted = pm.fit(800, obj_optimizer=pm.adam(learning_rate=0.02), **QUIET)
        assert fitted.mean.eval() == pytest.approx(2.4, abs=0.25)


TWO_PROCESSES = """
import pytensor, pymc as pm, torch
from benchmarks.pymc_models import logistic
from torchferry.pytensor import mode

pytensor.config.mode = mode(compile={compile})
torch.set_num_threads(2)
torch.ones(1_000_000).exp().sum()
with logistic(300_000, 1):
    trace = pm.sample(
        5, tune=5, chains=2, cores=2, mp_ctx={method!r}, blas_cores=None,
        step=pm.NUTS(max_treedepth=3, early_max_treedepth=3),
        progressbar=False, compute_convergence_checks=False,
    )
assert trace.posterior["a"].shape == (2, 5)
"""


@pytest.mark.parametrize(
    ("method", "compile"),
    [
        pytest.param("fork", False, marks=needs_linux),
        pytest.param("fork", True, marks=[needs_linux, needs_compiler, pytest.mark.slow]),
        pytest.param("spawn", False, marks=pytest.mark.slow),
    ],
)
def test_two_processes_after_threaded_work_do_not_hang(method, compile, pytestconfig):
    code = TWO_PROCESSES.format(method=method, compile=compile)
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300, cwd=pytestconfig.rootpath)


WRAPPED_MODULE = """
import pymc as pm, torch
from torchferry.pytensor import wrap_torch

torch.set_num_threads(2)
torch.ones(1_000_000).exp().sum()
layer = torch.nn.Linear(1, 1, bias=False)
with pm.Model():
    weight = pm.Normal("weight", shape=(1, 1))
    mean = wrap_torch(layer)(pm.math.ones((4, 1)), params={{"weight": weight}})
    pm.Normal("y", wrap_torch(lambda x: x.flatten())(mean), observed=[2.0, 3, 3, 4])
    trace = pm.sample(
        200, tune=100, chains=2, cores=2, mp_ctx={method!r}, random_seed=1, progressbar=False,
        compute_convergence_checks=False, compile_kwargs={options},
    )
draws = trace.posterior["weight"].values
assert abs(draws.mean() - 2.4) < 0.15 and abs(draws.var() - 0.2) < 0.08
"""


@pytest.mark.parametrize(
    ("method", "options"),
    [
        pytest.param("fork", {}, marks=[needs_linux, pytest.mark.slow]),
        pytest.param("spawn", {}, marks=pytest.mark.slow),
        pytest.param("spawn", {"mode": "TORCHFERRY"}, marks=pytest.mark.slow),
    ],
)
def test_a_wrapped_module_samples_in_two_processes(method, options):
    code = WRAPPED_MODULE.format(method=method, options=options)
    subprocess.run([sys.executable, "-c", code], check=True, timeout=600)


@pytest.mark.slow
def test_the_decoder_example_finds_the_posterior(tmp_path):
    from examples import decoder_posterior

    np.testing.assert_allclose(*decoder_posterior.main(tmp_path / "plot.png"), atol=0.1)
    assert (tmp_path / "plot.png").stat().st_size > 10_000


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_vmap_loops_over_an_ode(no_c):
    times, seen = np.array([0.5, 1.0]), np.array([0.6, 0.4])
    decay = pm.ode.DifferentialEquation(lambda y, t, p: -p[0] * y[0], times, n_states=1, n_theta=1)
    with pm.Model() as model:
        path = decay(y0=[1.0], theta=[pm.Flat("rate")])
        pm.Potential("fit", -((path[:, 0] - seen) ** 2).sum())
    logp = model.compile_logp(mode=mode(coerce_to_numpy=False))

    def exact(rate):
        return -(torch.exp(-rate * torch.tensor(times)) - torch.tensor(seen)).square().sum()

    rates = torch.tensor([0.5, 1.0, 2.0], dtype=torch.float64)
    for transform in (torch.vmap, lambda f: torch.vmap(torch.func.grad(f))):
        found = transform(lambda rate: logp({"rate": rate}))(rates)
        torch.testing.assert_close(found, transform(exact)(rates), rtol=0, atol=1e-6)

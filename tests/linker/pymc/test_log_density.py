"""LogDensity, against PyMC's own functions, SciPy and known posteriors."""

import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from pytensor.compile.mode import Mode
from pytensor.gradient import zero_grad
from pytensor.scan.utils import until
from scipy import stats

from tests.linker.ops import Cbrt
from tests.linker.oracle import normal
from tests.versions import needs_torch_2_12
from torchferry.pytensor import mode, wrap_torch

pm = pytest.importorskip("pymc")

from benchmarks import pymc_models  # noqa: E402
from torchferry.pymc import LogDensity  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

PYTHON = Mode("py", "fast_run").excluding("fusion", "BlasOpt")


@pytest.fixture(scope="module", autouse=True)
def no_c():
    with pytensor.config.change_flags(cxx="", mode=PYTHON):
        yield


def points(density, *batch):
    return density.initial_point() + torch.tensor(normal(*batch, density.size)) / 3


QUICK = ("eight_schools", "mixture", "scan_growth")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in pymc_models.MODELS
        if name != "change_point"
    ],
)
def test_values_and_gradients_match_pymc(name):
    model = pymc_models.MODELS[name]()
    density = LogDensity(model, compile=name not in QUICK)
    reference = model.logp_dlogp_function(ravel_inputs=True, mode=PYTHON)._pytensor_function
    x = points(density, 3).requires_grad_()
    rows = [reference(row) for row in x.detach().numpy()]
    expected = tuple(torch.tensor(np.stack(column)) for column in zip(*rows, strict=True))
    value = density(x)
    for found in (
        density.value_and_grad(x.detach()),
        (value, *torch.autograd.grad(value.sum(), x)),
        torch.vmap(torch.func.grad_and_value(density))(x)[::-1],
    ):
        torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-7)


def regression():
    with pm.Model(coords={"feature": ["a", "b"]}) as model:
        slope = pm.Normal("slope", dims="feature")
        noise = pm.HalfNormal("noise")
        mean = pm.Deterministic("mean", pm.Data("x", normal(4, 2)) @ slope)
        pm.Normal("out", mean, noise, observed=pm.Data("y", normal(4)), shape=mean.shape)
        pm.Poisson("events", noise, observed=pm.Data("count", np.array(2)))
    return model


def by_hand(point, x=None, y=None, count=2):
    x = torch.tensor(normal(4, 2)) if x is None else x
    y = torch.tensor(normal(4)) if y is None else y
    slope, noise, kinds = point[..., :2], point[..., 2].exp(), torch.distributions
    one = torch.ones((), dtype=torch.float64)
    return (
        kinds.Normal(0, one).log_prob(slope).sum(-1)
        + kinds.HalfNormal(one).log_prob(noise)
        + point[..., 2]
        + kinds.Normal((x @ slope[..., None])[..., 0], noise[..., None]).log_prob(y).sum(-1)
        + kinds.Poisson(noise).log_prob(count * one)
    )


@pytest.fixture(scope="module")
def density():
    return LogDensity(regression(), data=["x", "y", "count"], compile=False)


@pytest.mark.parametrize(
    ("batch", "shapes"),
    [
        ((), {}),
        ((2, 3), {}),
        ((0,), {}),
        ((4,), {"y": (4,)}),
        ((4,), {"y": (4, 4)}),
        ((), {"y": (5, 4)}),
        ((2, 1), {"y": (3, 7), "x": (7, 2)}),
        ((1,), {"y": (3, 1, 4), "x": (2, 4, 2)}),
    ],
)
def test_points_and_data_broadcast(density, batch, shapes):
    x = points(density, *batch).requires_grad_()
    data = {name: torch.tensor(normal(*shape, seed=1)) for name, shape in shapes.items()}
    for wanted in ([x], [x, *data.values()]):
        for tensor in wanted:
            tensor.requires_grad_()
        found, expected = density(x, **data), by_hand(x, **data)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(y.sum(), wanted) for y in (found, expected))
        )
    assert density.value_and_grad(x, **data)[1].shape == (*expected.shape, 3)
    assert density.constrain(x, **data)["slope"].shape == (*expected.shape, 2)


def test_arguments_of_other_types(density):
    x = torch.tensor([0.5, 0.25, 1], dtype=torch.float64)
    for count in (3, np.int64(3), torch.tensor(3), torch.tensor(3.0)):
        torch.testing.assert_close(density(x.float(), count=count), by_hand(x, count=3))
    torch.testing.assert_close(density([0.5, 0.25, 1]), density(x.numpy()))


def test_second_and_forward_derivatives(density):
    x = points(density)
    for transform in (torch.func.hessian, torch.func.jacfwd):
        torch.testing.assert_close(transform(density)(x), transform(by_hand)(x))
    hessian = torch.autograd.functional.hessian
    torch.testing.assert_close(hessian(density, x), hessian(by_hand, x))


def test_inside_torch_compile(density):
    def results(density, x, y):
        value, gradient = density.value_and_grad(x)
        return density(x, y=y) + value + gradient.sum() + density.constrain(x)["noise"]

    torch.compiler.reset()
    inputs = [points(density, 2).requires_grad_(), torch.tensor(normal(2, 4), requires_grad=True)]
    found = torch.compile(results, fullgraph=True, backend="aot_eager")(density, *inputs)
    expected = results(density, *inputs)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in (found, expected)))


@needs_torch_2_12
def test_pymcs_own_logp_inside_torch_compile():
    logp = regression().compile_logp(mode=mode(coerce_to_numpy=False))
    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def compiled(x):
        return logp({"slope": x[:2], "noise_log__": x[2]})

    x = torch.tensor(normal(3), requires_grad=True)
    torch.testing.assert_close(compiled(x), by_hand(x))
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled, by_hand)))


def test_data_follows_the_model_and_a_call_leaves_it_alone():
    model = regression()
    density = pickle.loads(pickle.dumps(LogDensity(model, data="y")))
    x, y = points(density), torch.ones(4, dtype=torch.float64)
    torch.testing.assert_close(density(x, y=y), by_hand(x, y=y))
    torch.testing.assert_close(density(x), by_hand(x))
    density = LogDensity(model)
    model.set_data("y", y.numpy())
    torch.testing.assert_close(density(x), by_hand(x, y=y))


def test_a_write_to_given_data_does_not_reach_a_pending_gradient():
    density, y = LogDensity(regression(), data="y", compile=False), np.ones(4)
    x = points(density, 2).requires_grad_()
    expected = density.value_and_grad(x.detach(), y=y)[1]
    total = torch.vmap(lambda x: density(x, y=y))(x).sum()
    y.fill(9)
    total.backward()
    torch.testing.assert_close(x.grad, expected)


def test_constrained_draws(density):
    draws = points(density, 2, 5)
    result = density.to_inference_data(draws)
    assert set(result.posterior.data_vars) == {"slope", "noise", "mean"}
    np.testing.assert_allclose(result.posterior["noise"], draws[..., 2].exp())
    np.testing.assert_allclose(result.posterior["slope"].sel(feature="b"), draws[..., 1])
    np.testing.assert_allclose(result.posterior["mean"], draws[..., :2].numpy() @ normal(4, 2).T)
    np.testing.assert_allclose(result.observed_data["out"], normal(4))
    assert density.initial_point().add_(1).tolist() == [1, 1, 1]
    assert density.initial_point().tolist() == [0, 0, 0]


OUTSIDE = {
    "a scale below zero": lambda s: s,
    "the root of a negative number": lambda s: pt.sqrt(s),
    "a singular matrix": lambda s: 2 * pt.linalg.inv(1 + (s + 1) * np.diag([0, 1]))[1, 1],
    "eigenvalues of NaN": lambda s: pt.linalg.eigh(pt.ones((3, 3)) * pt.sqrt(s))[0][-1] / 3,
}


@pytest.mark.parametrize("scale", OUTSIDE.values(), ids=OUTSIDE)
def test_a_chain_outside_the_support_does_not_stop_the_others(scale):
    with pm.Model() as model:
        pm.Normal("y", 0, scale(pm.Normal("s", 1)), observed=0.5)
    density = LogDensity(model, compile=False)
    x = torch.tensor([[1.0], [-1.0]], dtype=torch.float64, requires_grad=True)
    value, gradient = density.value_and_grad(x)
    inside = stats.norm.logpdf([0, 0.5]).sum()
    assert density(x).tolist() == value.tolist() == pytest.approx([inside, -np.inf])
    assert gradient[1] == 0
    assert density(x[1]) == -np.inf


def test_a_nan_that_was_passed_stays_a_nan(density):
    assert density([np.nan, 0, 0]).isnan()
    assert density([0, 0, 0], y=[np.nan, 0, 0, 0]).isnan()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["Poisson", "Bernoulli", "Uniform"])
def test_a_nan_in_data_survives_casts_and_comparisons(name):
    with pm.Model() as model:
        p, data = pm.Beta("p", 2, 2), pm.Data("y", [1.0, 0.0])
        parameters = (-p, 1) if name == "Uniform" else (p,)
        getattr(pm, name)("seen", *parameters, observed=data)
    density = LogDensity(model, data="y", compile=False)
    value, gradient = density.value_and_grad([0.0], y=[[1, 0], [np.nan, 0]])
    assert value.isnan().tolist() == gradient[:, 0].isnan().tolist() == [False, True]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_data_with_named_axes():
    import pymc.dims as pmd

    with pm.Model(coords={"row": range(2)}) as model:
        seen = pmd.Data("seen", np.zeros(2), dims="row")
        pmd.Normal("y", pmd.Normal("mu"), observed=seen, dims="row")
    density = LogDensity(model, data="seen", compile=False)
    value, gradient = density.value_and_grad([1.0], seen=[[1.0, 2], [3, 4]])
    assert value.tolist() == pytest.approx(stats.norm.logpdf([[1, 0, 1], [1, 2, 3]]).sum(1))
    assert gradient.tolist() == [[0], [4]]


def test_the_gradient_through_a_loop_that_stops_early():
    with pm.Model() as model:
        rate = pm.Flat("rate")
        path = pytensor.scan(
            lambda size, rate: (size * rate, until(size * rate > 5)),
            outputs_info=[pt.ones((), "float64")],
            non_sequences=[rate],
            n_steps=20,
            return_updates=False,
        )
        pm.Potential("p", path[-1] * pm.Data("weight", 1.0))
    density = LogDensity(model, data="weight", compile=False)
    # The last sizes are 2 ** 3 and 3 ** 2.
    assert [y.tolist() for y in density.value_and_grad([[2.0], [3.0]])] == [[8, 9], [[12], [6]]]
    assert density.value_and_grad([2.0], weight=[1.0, 2.0])[1].tolist() == [[12], [24]]
    x = torch.tensor([2.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.grad(density(x), x)[0].tolist() == [12]


def test_a_second_derivative_is_for_the_data_of_the_value():
    model = regression()
    density = LogDensity(model, data="y", compile=False)
    x, y = points(density).requires_grad_(), torch.tensor(normal(4))

    def derivatives(value):
        (gradient,) = torch.autograd.grad(value, x, create_graph=True)
        return gradient, torch.autograd.grad(gradient.sum(), x)

    before, on_given = density(x), density(x, y=y)
    model.set_data("x", np.ones((4, 2)))
    torch.testing.assert_close(derivatives(before), derivatives(by_hand(x)))
    y += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        derivatives(on_given)


def test_a_pickle_leaves_out_what_the_model_gained_later():
    model = regression()
    density = LogDensity(model, compile=False)
    with model:
        pm.Normal("more", pm.Poisson("later", 1), observed=1.0)
        pm.Deterministic("twice", 2 * model["noise"])
        pm.Potential("penalty", -model["noise"])
    loaded, x = pickle.loads(pickle.dumps(density)), points(density)
    torch.testing.assert_close(loaded(x), by_hand(x))
    assert list(loaded.constrain(x)) == ["slope", "noise", "mean"]


def test_gradients_reach_a_wrapped_module_and_respect_zero_grad():
    layer = torch.nn.Linear(2, 1).double()
    with pm.Model() as model:
        z = pm.Flat("z", shape=2)
        pm.Potential("p", (wrap_torch(layer)(z) * zero_grad(z)).sum())
    density, x = LogDensity(model), torch.tensor(normal(3, 2), requires_grad=True)
    wanted = [x, *layer.parameters()]
    expected = torch.autograd.grad((layer(x) * x.detach()).sum(), wanted)
    torch.testing.assert_close(torch.autograd.grad(density(x).sum(), wanted), expected)
    torch.testing.assert_close(density.value_and_grad(x)[1], expected[0])


def test_a_model_with_no_gradient_still_has_values():
    with pm.Model() as model:
        pm.Potential("p", Cbrt()(pm.Flat("z", shape=2)).sum())
    density = LogDensity(model)
    assert density([[8, 27]]).tolist() == pytest.approx([5])
    with pytest.raises(NotImplementedError, match="no gradient"):
        density.value_and_grad([8, 27])


@pytest.mark.parametrize(
    ("x", "data", "error", "message"),
    [
        ([0, 0], {}, ValueError, "length 3.*noise_log__"),
        (0.0, {}, ValueError, "length 3"),
        ([0, 0, 0], {"z": 1}, TypeError, "z=.*only"),
        ([0, 0, 0], {"x": [1, 2]}, ValueError, r"x has shape \(2,\)"),
        (np.zeros((2, 3)), {"y": np.zeros((3, 4))}, ValueError, "y is a batch.*broadcast"),
        ([0, 0, 0], {"count": 0.5}, ValueError, "whole number"),
        ([0, 0, 0], {"count": 2.0**70}, OverflowError, "count"),
        ([0, 0, 0], {"y": np.ma.masked_all(4)}, ValueError, "converting y"),
        ([0j, 0, 0], {}, TypeError, "converting x"),
    ],
)
def test_bad_calls(density, x, data, error, message):
    with pytest.raises(error, match=message):
        density(x, **data)


def test_bad_models():
    with pytest.raises(ValueError, match="'day'.*discrete"):
        LogDensity(pymc_models.change_point())
    with pytest.raises(ValueError, match="no free"):
        LogDensity(pm.Model())
    with pytest.raises(ValueError, match="'slope'.*'x', 'y'"):
        LogDensity(regression(), data=["slope"])
    with pm.Model() as model:
        batch = pm.Minibatch(normal(9), batch_size=2)
        pm.Normal("y", pm.Normal("mu"), observed=batch, total_size=9)
    with pytest.raises(ValueError, match="random"):
        LogDensity(model)


@pytest.mark.gpu
def test_on_a_device():
    density = LogDensity(regression(), data=["y"], device="cuda", compile=False)
    x, y = torch.tensor(normal(2, 3), requires_grad=True), torch.tensor(normal(2, 4))
    found, expected = density(x, y=y), by_hand(x, y=y)
    assert found.is_cuda
    assert density.initial_point().is_cuda
    torch.testing.assert_close(found.cpu(), expected)
    torch.testing.assert_close(*(torch.autograd.grad(v.sum(), x) for v in (found, expected)))
    np.testing.assert_allclose(
        density.to_inference_data(x[None]).posterior["slope"][0], x.detach()[:, :2]
    )

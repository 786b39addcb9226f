"""Sampling with nutpie. The posteriors are known in closed form."""

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from pytensor.scan.utils import until

from torchferry.pytensor import wrap_torch

pm = pytest.importorskip("pymc")
nutpie = pytest.importorskip("nutpie")

from torchferry.pymc import LogDensity  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def no_c():
    with pytensor.config.change_flags(cxx=""):
        yield


def sample(compiled, draws=100, chains=2):
    options = {"tune": 60, "seed": 1, "progress_bar": False}
    return nutpie.sample(compiled, draws=draws, chains=chains, cores=chains, **options).posterior


def test_draws_have_the_models_names_dims_and_deterministics():
    days = pd.date_range("2020-01-01", periods=3)
    with pm.Model(coords={"side": ["left", "right"], "day": days, "dose": [0.5, 1.5]}) as model:
        model.add_coord("unlabelled", length=2)
        grid = pm.Normal("grid", dims=("side", "day"))
        scale = pm.HalfNormal("scale")
        pm.Dirichlet("shares", np.ones(2), dims="unlabelled")
        pm.Deterministic("turned", grid.T * scale, dims=("day", None))
        pm.Deterministic("positive", grid[:, 0] > 0, dims="dose")
        pm.Deterministic("count", (grid > 0).sum().astype("int8"))
    draws = sample(LogDensity(model, compile=False).to_nutpie(), draws=5)
    assert set(draws) == {"grid", "scale", "shares", "turned", "positive", "count"}
    assert draws["turned"].dims == ("chain", "draw", "day", "turned_dim_1")
    assert draws["side"].values.tolist() == ["left", "right"]
    assert draws["dose"].values.tolist() == [0.5, 1.5]
    assert (draws["day"].values == days).all()
    grid = draws["grid"].values
    np.testing.assert_allclose(draws["turned"], (draws["grid"] * draws["scale"]).values.mT)
    np.testing.assert_array_equal(draws["positive"], grid[..., 0] > 0, strict=True)
    np.testing.assert_array_equal(draws["count"], (grid > 0).sum((2, 3)))
    np.testing.assert_allclose(draws["shares"].sum("unlabelled"), 1)


def test_chains_in_threads_share_a_module_and_follow_its_weights():
    layer = torch.nn.Linear(1, 4, bias=False)
    with pm.Model() as model:
        mu = pm.Normal("mu", shape=1)
        pm.Normal("y", wrap_torch(layer)(mu), observed=pm.Data("seen", np.zeros(4)))
    compiled = LogDensity(model, data=["seen"]).to_nutpie(seen=[2.0, 3, 3, 4])
    for weight in (1, -2):
        torch.nn.init.constant_(layer.weight, weight)
        draws, precision = sample(compiled, 1000, chains=4)["mu"].values, 1 + 4 * weight**2
        assert draws.mean() == pytest.approx(12 * weight / precision, abs=0.04)
        assert draws.var() == pytest.approx(1 / precision, rel=0.15)
    np.testing.assert_array_equal(sample(compiled, 1000, chains=4)["mu"], draws)


def test_float32_and_points_outside_the_support():
    with pytensor.config.change_flags(floatX="float32"), pm.Model() as model:
        pm.Beta("u", 2, 2, default_transform=None)
        draws = sample(LogDensity(model, compile=False).to_nutpie(), draws=30)["u"].values
    assert ((draws > 0) & (draws < 1)).all()
    assert draws.std() > 0.1


def test_a_gradient_that_only_torch_gets_right():
    with pm.Model() as model:
        path = pytensor.scan(
            lambda i, x: ((i + 1, x * 2), until(i >= 0)),
            outputs_info=[pt.zeros(()), pm.Flat("x")],
            n_steps=5,
            return_updates=False,
        )[1]
        pm.Potential("y", -(path[-1] ** 2) / 2)
    draws = sample(LogDensity(model, compile=False).to_nutpie(), chains=1)["x"].values
    assert draws.std() == pytest.approx(0.5, rel=0.3)


def test_data_must_be_one_named_set():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), observed=pm.Data("seen", np.zeros(2)))
    density = LogDensity(model, data=["seen"], compile=False)
    with pytest.raises(ValueError, match="a batch of data"):
        density.to_nutpie(seen=np.zeros((3, 2)))
    with pytest.raises(TypeError, match="may replace only"):
        density.to_nutpie(other=np.zeros(2))

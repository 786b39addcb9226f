"""Models of the kinds in PyMC's example gallery."""

import numpy as np
import pytensor
import pytest
from pytensor.compile.mode import Mode

from tests.platforms import needs_compiler
from torchferry.pytensor import fallbacks, mode

pm = pytest.importorskip("pymc")

from benchmarks.pymc_gallery import GALLERY  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def linked(model, backend):
    function = model.logp_dlogp_function(ravel_inputs=True, mode=backend)
    function.set_extra_values({})
    return function._pytensor_function


def near_start(model, seed):
    start = model.initial_point()
    flat = np.concatenate([start[value.name].ravel() for value in model.value_vars])
    return flat + np.random.default_rng(seed).normal(0, 0.2, len(flat))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", GALLERY)
def test_the_value_matches_the_python_backend_and_the_gradient_its_differences(name):
    with pytensor.config.change_flags(cxx=""):
        model = GALLERY[name]()
        f, x = linked(model, mode(compile=False, fallback="raise")), near_start(model, 0)
        (logp,), flat = pm.pytensorf.join_nonshared_inputs(
            model.initial_point(), [model.logp()], model.value_vars
        )
        expected = pm.pytensorf.compile([flat], logp, mode=Mode("py", "stabilize"))
    value, gradient = f(x)
    step = np.random.default_rng(1).normal(0, 1e-6, len(x))
    above, below = expected(x + step), expected(x - step)
    assert value == pytest.approx((above + below) / 2, rel=1e-8)
    assert gradient @ step == pytest.approx((above - below) / 2, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", GALLERY)
@needs_compiler
def test_compiled_code_matches_the_c_backend(name):
    model = GALLERY[name]()
    f, g = linked(model, mode(compile=True)), linked(model, Mode("cvm", "fast_run"))
    for x in (near_start(model, seed) for seed in range(3)):
        for result, expected in zip(f(x), g(x), strict=True):
            # The C backend's digamma has nine digits.
            np.testing.assert_allclose(result, expected, rtol=1e-7, atol=1e-6, equal_nan=False)
    assert fallbacks(f) == []

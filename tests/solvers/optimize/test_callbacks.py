"""minimize: callbacks of both signatures, with every method."""

import pytest
import torch

from tests.solvers.problems import METHODS, regression, rosenbrock, vector
from torchferry.scipy import minimize


def loss(p):
    return rosenbrock(p["x"])


@pytest.mark.parametrize("wants_result", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_a_callback_sees_the_structure_and_can_stop_the_solver(method, wants_result):
    seen = []

    def with_point(xk):
        seen.append(xk["x"])
        if len(seen) == 3:
            raise StopIteration

    def with_result(intermediate_result):
        assert intermediate_result.fun == pytest.approx(loss(intermediate_result.x).item())
        with_point(intermediate_result.x)

    callback = with_result if wants_result else with_point
    result = minimize(loss, {"x": vector(-1.2, 1)}, method=method, callback=callback)
    assert (result.success, result.status, len(seen)) == (False, 99, 3)
    assert result.fun == loss(result.x).item() <= loss({"x": seen[-1]}).item()
    assert len({x.data_ptr() for x in seen}) == 3


def test_a_module_holds_the_iterate_during_the_callback():
    model, fit, _ = regression()
    losses = []
    result = minimize(fit, model, callback=lambda m: losses.append(fit(m).item()))
    assert losses[0] > losses[-1] == result.fun


def test_trust_constr_keeps_its_own_signature():
    def callback(xk, state):
        assert torch.equal(xk["x"], state.x["x"])
        return state.nit == 2

    result = minimize(loss, {"x": vector(-1.2, 1)}, method="trust-constr", callback=callback)
    assert (result.nit, result.success) == (2, False)


@pytest.mark.parametrize("fixed", [[0], [1], [0, 2]])
@pytest.mark.parametrize("method", ["Powell", "COBYLA", "COBYQA", "L-BFGS-B", "TNC", "SLSQP"])
def test_a_callback_sees_the_variables_that_bounds_fix(method, fixed):
    bounds = [(1, 1) if i in fixed else (0, 5) for i in range(3)]
    expected = pytest.approx([1 if i in fixed else 2 for i in range(3)], abs=1e-2)
    seen = []
    options = {"method": method, "bounds": bounds, "callback": seen.append}
    result = minimize(lambda x: (x - 2).square().sum(), vector(1, 1, 1), **options)
    assert result.x.tolist() == expected
    assert seen[-1].tolist() == expected

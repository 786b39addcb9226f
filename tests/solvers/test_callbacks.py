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


def test_a_built_in_callback_with_a_variable_fixed_by_its_bounds():
    seen = []
    bounds = [(2, 2), (None, None)]
    minimize(loss, {"x": vector(2, 1)}, method="TNC", bounds=bounds, callback=seen.append)
    assert seen[-1]["x"].tolist() == pytest.approx([2, 4])

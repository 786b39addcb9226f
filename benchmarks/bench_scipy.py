"""Objective.fun_and_jac against the glue that people write by hand, and solvers against SciPy."""

import itertools

import numpy as np
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg
import torch
from torch import nn
from torch.nn.utils import vector_to_parameters

from benchmarks.harness import Peer, compare
from torchferry import to_torch
from torchferry.scipy import Objective, root, spsolve


def model_and_loss(tensors: int):
    """A float32 network with that many parameter tensors, and its squared error on 32 rows."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(tensors // 2)))
    for layer in model:
        nn.init.orthogonal_(layer.weight)  # so that no gradient vanishes into denormals
    inputs, targets = torch.randn(2, 32, 8)
    return model, lambda model: nn.functional.mse_loss(model(inputs), targets)


def glue(model, loss):
    def fun_and_jac(x):
        vector_to_parameters(torch.from_numpy(x).float(), model.parameters())
        model.zero_grad()
        value = loss(model)
        value.backward()
        gradient = torch.cat([p.grad.reshape(-1) for p in model.parameters()])
        return value.item(), gradient.double().numpy()

    return fun_and_jac


def at_changing_points(fun_and_jac, x0):
    """A solver never asks twice in a row for one point, so no cache may answer."""
    points = itertools.cycle([x0, x0 * 0.99])
    return lambda: fun_and_jac(next(points))


def check(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6)


def sparse_solve() -> None:
    """Poisson's equation on a grid of 317 x 317."""
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(317, 317))
    matrix = scipy.sparse.kronsum(line, line, format="csc")
    side = np.ones(matrix.shape[0])
    coo, b = to_torch(matrix.tocoo()).coalesce(), to_torch(side)

    def forward_and_backward():
        a = coo.clone().requires_grad_()  # a new matrix, so that no factors are reused
        x = spsolve(a, b)
        x.sum().backward()
        return [x.detach()]

    compare(
        "spsolve and backward, 100,000 unknowns",
        forward_and_backward,
        {"SciPy's solve alone": Peer(lambda: [scipy.sparse.linalg.spsolve(matrix, side)], 1 / 1.5)},
        check=check,
        rounds=7,
    )


def kepler() -> None:
    rng = np.random.default_rng(0)
    mean, eccentricity = rng.uniform(0, 2 * np.pi, 100_000), rng.uniform(0, 0.9, 100_000)
    tensors = to_torch((mean, eccentricity))

    def equation(e, mean, eccentricity):
        return e - eccentricity * torch.sin(e) - mean

    def one(mean, eccentricity):
        return root(equation, mean, (mean, eccentricity))

    def newton():
        anomaly = scipy.optimize.newton(
            lambda e: e - eccentricity * np.sin(e) - mean,
            mean,
            lambda e: 1 - eccentricity * np.cos(e),
        )
        return [anomaly]

    for name, ours in (
        ("batch_dims", lambda: [root(equation, tensors[0], tensors, batch_dims=1)]),
        ("vmap", lambda: [torch.vmap(one)(*tensors)]),
    ):
        peers = {"scipy.optimize.newton, given the derivative": Peer(newton, 0.7)}
        compare(f"100,000 Kepler equations, {name}", ours, peers, check=check, rounds=11)


def main() -> None:
    for tensors, target in ((2, 1.0), (200, 1.3)):
        model, loss = model_and_loss(tensors)
        objective = Objective(loss, model)
        by_hand = at_changing_points(glue(*model_and_loss(tensors)), objective.x0)
        compare(
            f"fun_and_jac, model of {tensors} tensors",
            at_changing_points(objective.fun_and_jac, objective.x0),
            {"hand-written glue": Peer(by_hand, target)},
            check=check,
            rounds=31,
        )
    sparse_solve()
    kepler()


if __name__ == "__main__":
    main()

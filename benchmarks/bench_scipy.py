"""Objective.fun_and_jac against the glue that people write by hand."""

import itertools

import numpy as np
import torch
from torch import nn
from torch.nn.utils import vector_to_parameters

from benchmarks.harness import Peer, compare
from torchferry.scipy import Objective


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


if __name__ == "__main__":
    main()

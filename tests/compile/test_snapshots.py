"""A graph's backward pass uses the values that an array had in the forward pass."""

import numpy as np
import pytest
import torch
from torch.func import grad, jvp, vmap

from tests.platforms import needs_compiler
from tests.versions import needs_lazy_inputs
from torchferry import collate, tensor, to_torch

CROSSINGS = {
    "to_torch": lambda a: to_torch(a, copy=True),
    "cast": lambda a: to_torch({"a": a}, dtype=torch.float32)["a"],
    "tensor": tensor,
    "nested tensor": lambda a: tensor([a, a]).mean(0),
    "collate": lambda a: collate([{"a": a}])["a"][0],
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=needs_compiler)])
def test_a_buffer_may_be_filled_again_before_the_backward_pass(backend):
    def products(weights, array):
        return sum((w * cross(array)).sum() for w, cross in zip(weights, CROSSINGS.values()))  # noqa: B905

    weights = {name: torch.ones(2, dtype=torch.float64, requires_grad=True) for name in CROSSINGS}
    array = np.array([1.0, 2.0])
    total = torch.compile(products, backend=backend, fullgraph=True)(list(weights.values()), array)
    array.fill(9)
    total.backward()
    assert {name: w.grad.tolist() for name, w in weights.items()} == {n: [1, 2] for n in CROSSINGS}


def square(x):
    return to_torch(np.square(x.numpy())).sum()


@needs_lazy_inputs
@pytest.mark.parametrize(
    "transform",
    [
        lambda x: square(x),
        lambda x: vmap(square)(x).sum(),
        lambda x: (grad(square)(x) * x).sum() / 2,
        lambda x: jvp(square, (x,), (x,))[1] / 2,
    ],
    ids=["plain", "vmap", "grad", "jvp"],
)
def test_a_gradient_passes_through_an_array_that_the_graph_computes(transform):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    total = torch.compile(transform, backend="aot_eager", fullgraph=True)(x)
    total.backward()
    assert (total.item(), x.grad.tolist()) == (5, [2, 4])


@needs_lazy_inputs
def test_an_exported_program_holds_only_torchs_operators():
    array = np.array([1.0, 2.0])

    class Scaled(torch.nn.Module):
        def forward(self, x):
            return x * to_torch(array)

    program = torch.export.export(Scaled(), (torch.ones(2),), strict=True)
    assert "torchferry" not in {getattr(n.target, "namespace", "") for n in program.graph.nodes}
    assert program.module()(torch.ones(2)).tolist() == [1, 2]

"""Compiled per-sample gradients of a model that calls SciPy.

The model is a vibrating drum: its displacement at a radius is a sum of Bessel functions.
Each sample's gradient is clipped before the update, as in differentially private training.
"""

import scipy.special
import torch
from torch.func import grad, vmap

import torchferry


@torchferry.numpy_op(signature="(),()->()", vectorized=True)
def jv(order, x):
    return scipy.special.jv(order, x)


@jv.register_vjp
def _(inputs, output, grad_output):
    order, x = inputs
    return None, grad_output * (jv(order - 1, x) - jv(order + 1, x)) / 2


def displacement(modes, radius):
    amplitudes, wavenumbers = modes
    return (amplitudes * jv(0, wavenumbers * radius)).sum()


def loss(modes, radius, measured):
    return (displacement(modes, radius) - measured) ** 2


def main():
    true_modes = torch.tensor([[1.0, 0.5], [2.405, 5.520]])
    radii = torch.linspace(0, 1, 64)
    measured = vmap(displacement, (None, 0))(true_modes, radii)

    per_sample_gradients = torch.compile(vmap(grad(loss), (None, 0, 0)), fullgraph=True)
    modes = torch.tensor([[0.8, 0.8], [2.0, 5.0]])
    optimizer = torch.optim.SGD([modes], lr=0.8, momentum=0.9)
    for _ in range(2000):
        gradients = per_sample_gradients(modes, radii, measured)
        norms = gradients.norm(dim=(1, 2), keepdim=True)
        modes.grad = (gradients / norms.clamp(min=1)).mean(0)
        optimizer.step()

    print("true modes:  ", true_modes.tolist())
    print("fitted modes:", modes.tolist())
    return modes, true_modes


if __name__ == "__main__":
    main()

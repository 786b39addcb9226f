"""What the stored files refer to by name. A change to these functions orphans them."""

import numpy as np
import torch

import torchferry


def scaled_sine(x, *, scale=1.0):
    return scale * np.sin(x)


def cube(x):
    return x**3


def softmax(x):
    return torch.softmax(x, -1)


by_default = torchferry.numpy_op(
    scaled_sine, signature="()->()", finite_differences=True, name="released_default"
)
by_version = torchferry.numpy_op(cube, signature="()->()", name="released_explicit", version="1")


@torchferry.numpy_function
def doubled(x):
    return 2 * x

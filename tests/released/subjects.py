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


# From format 2 on.


def square(x):
    return x**2


def square_vjp(inputs, output, grad_output):
    return 2 * inputs[0] * grad_output


def square_jvp(inputs, output, tangents):
    return 2 * inputs[0] * tangents[0]


def exp_with_state(x):
    return np.exp(x), np.exp(x)


def vjp_from_state(inputs, output, grad_output, state):
    return state * grad_output


def like(x):
    return torch.empty_like(x)


def distance(x, target):
    return ((x - target) ** 2).sum()


with_rules = torchferry.numpy_op(square, signature="()->()", name="released_rules")
with_rules.register_vjp(square_vjp, numpy=True)
with_rules.register_jvp(square_jvp, numpy=True)
running_sum = torchferry.numpy_op(
    np.cumsum, signature="(n)->(n)", finite_differences=True, name="released_sum"
)


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    @torchferry.numpy_op(signature="()->()", name="released_method")
    def scaled(self, x):
        return self.factor * x

    def shifted(self, x):
        return self.factor + x

    @torchferry.numpy_function
    def divided(self, x):
        return x / self.factor

"""Small problems whose answers are known."""

import numpy as np
import torch

FIRST_ORDER = ["CG", "BFGS", "L-BFGS-B", "TNC", "SLSQP"]
SECOND_ORDER = ["Newton-CG", "dogleg", "trust-ncg", "trust-krylov", "trust-exact", "trust-constr"]
DERIVATIVE_FREE = ["Nelder-Mead", "Powell", "COBYLA", "COBYQA"]
METHODS = FIRST_ORDER + SECOND_ORDER + DERIVATIVE_FREE


def vector(*values):
    return torch.tensor(values, dtype=torch.float64)


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def bowl(x):
    """Smallest where every entry is 3."""
    return torch.cosh(x - 3).sum()


def regression(dtype=torch.float32):
    """A linear model, its loss, and the least-squares weights followed by the bias."""
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1, dtype=dtype)
    inputs = torch.randn(50, 2, dtype=dtype)
    targets = inputs @ torch.tensor([[2.0], [-1.0]], dtype=dtype) + torch.randn(50, 1, dtype=dtype)
    design = np.c_[inputs.double().numpy(), np.ones(50)]
    solution = np.linalg.lstsq(design, targets.double().numpy(), rcond=None)[0].ravel()
    return model, lambda model: (model(inputs) - targets).square().mean(), solution


def flat_parameters(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


def snapshot(model):
    """Everything about a module's tensors that a solver might disturb."""
    return [
        (name, id(t), t.data_ptr(), t.dtype, t.stride(), t.tolist(), t.requires_grad, id(t.grad))
        for name, t in [*model.named_parameters(), *model.named_buffers()]
    ]


class Opaque(torch.autograd.Function):
    """x**3, with a backward that autograd cannot see into."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, cotangent):
        x = ctx.saved_tensors[0].detach().numpy()
        return torch.from_numpy(3 * x**2 * cotangent.detach().numpy())

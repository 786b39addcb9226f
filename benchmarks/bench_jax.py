"""A wrapped JAX function and its backward pass, against a hand-written autograd.Function."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.harness import Peer, compare
from torchferry.jax import wrap_jax


def layer(w, x):
    return jnp.tanh(w @ x)


FORWARD = jax.jit(layer)
BACKWARD = jax.jit(lambda w, x, grad: jax.vjp(layer, w, x)[1](grad))


class ByHand(torch.autograd.Function):
    """Passing arrays is several times faster than DLPack. JAX's results are read-only."""

    @staticmethod
    def forward(ctx, w, x):
        ctx.save_for_backward(w, x)
        return torch.from_numpy(np.array(FORWARD(w.detach().numpy(), x.detach().numpy())))

    @staticmethod
    def backward(ctx, grad):
        arrays = [tensor.detach().numpy() for tensor in (*ctx.saved_tensors, grad)]
        return tuple(torch.from_numpy(np.array(result)) for result in BACKWARD(*arrays))


def main() -> None:
    for size in (8, 512):
        torch.manual_seed(0)
        inputs = torch.randn(size, size, requires_grad=True), torch.randn(size, requires_grad=True)

        def step(function, inputs=inputs):
            return lambda: torch.autograd.grad(function(*inputs).sum(), inputs)

        compare(
            f"wrap_jax and backward, {size} x {size}",
            step(wrap_jax(layer)),
            {"autograd.Function": Peer(step(ByHand.apply), 0.8)},
            rounds=31,
        )


if __name__ == "__main__":
    main()

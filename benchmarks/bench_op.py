"""The cost of one call of a numpy_op on 8 elements, beside the other ways to wrap a function."""

import jax
import numpy as np
import scipy.special
import torch

import torchferry
from benchmarks.harness import Peer, compare


def bessel(order, x):
    return scipy.special.jv(order, x)


ours = torchferry.numpy_op(bessel, signature="(),()->()", vectorized=True)


@ours.register_vjp
def _(inputs, output, grad_output):
    order, x = inputs
    return None, grad_output * (ours(order - 1, x) - ours(order + 1, x)) / 2


@torch.library.custom_op("bench::bessel", mutates_args=())
def custom(order: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(bessel(order.numpy(force=True), x.numpy(force=True)))


def _custom_backward(ctx, grad_output):
    order, x = ctx.saved_tensors
    return None, grad_output * (custom(order - 1, x) - custom(order + 1, x)) / 2


custom.register_fake(lambda order, x: torch.empty_like(x))
custom.register_autograd(
    _custom_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


sine = torchferry.numpy_op(np.sin)
sine.register_vjp(lambda inputs, output, grad_output: grad_output * inputs[0].cos())


@torch.library.custom_op("bench::sine", mutates_args=())
def custom_sine(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.sin(x.numpy(force=True)))


custom_sine.register_fake(torch.empty_like)
custom_sine.register_autograd(
    lambda ctx, grad_output: grad_output * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)

stateless = torchferry.numpy_op(lambda x: x @ x, signature="(n)->()")
stateless.register_vjp(lambda inputs, output, grad: 2 * grad * inputs[0], numpy=True)
stateful = torchferry.numpy_op(lambda x: (x @ x, 2), signature="(n)->()", state=True)
stateful.register_vjp(lambda inputs, output, grad, state: state * grad * inputs[0], numpy=True)


@jax.jit
def callback(order, x):
    def host(order, x):
        return bessel(np.asarray(order), np.asarray(x))

    return jax.pure_callback(host, jax.ShapeDtypeStruct(x.shape, x.dtype), order, x)


def main():
    order, x = torch.ones(8), torch.linspace(0.5, 4, 8)
    jax_order, jax_x = jax.numpy.asarray(order.numpy()), jax.numpy.asarray(x.numpy())
    arrays = order.numpy(), x.numpy()
    compare(
        "numpy_op: jv of 8 elements",
        lambda: ours(order, x),
        {
            "custom_op": Peer(lambda: custom(order, x), 2.7),
            "jitted jax.pure_callback": Peer(
                lambda: callback(jax_order, jax_x).block_until_ready(), 5
            ),
            "scipy alone": Peer(lambda: bessel(*arrays)),
        },
    )
    scalar = torch.tensor(1.0)
    compare(
        "numpy_op: jv with one order for all",
        lambda: ours(scalar, x),
        {"custom_op": Peer(lambda: custom(scalar, x), 1.5)},
    )
    leaf, ones = x.clone().requires_grad_(), torch.ones(8)
    compare(
        "numpy_op: forward and backward",
        lambda: torch.autograd.grad(ours(order, leaf), leaf, ones),
        {"custom_op": Peer(lambda: torch.autograd.grad(custom(order, leaf), leaf, ones), 1.5)},
    )
    compare(
        "numpy_op: both passes, a plain torch rule",
        lambda: torch.autograd.grad(sine(leaf), leaf, ones),
        {"custom_op": Peer(lambda: torch.autograd.grad(custom_sine(leaf), leaf, ones), 1.2)},
    )
    large = torch.rand(4_000_000, dtype=torch.float64, requires_grad=True)
    compare(
        "numpy_op: both passes, state, 32 MB",
        lambda: torch.autograd.grad(stateful(large), large),
        {"no state": Peer(lambda: torch.autograd.grad(stateless(large), large), 0.8)},
    )


if __name__ == "__main__":
    main()

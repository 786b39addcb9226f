"""Matrix products, convolutions and Fourier transforms."""

import scipy.sparse
import torch

from torchferry._rules import dtypes
from torchferry.pytensor._core import forms
from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.registry import Kernel, lowers
from torchferry.pytensor._core.types import Node
from torchferry.pytensor._lowerings import casts
from torchferry.pytensor._lowerings.aliases import Host, KernelFunction, TensorFunction


def matmul(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """``x @ y`` for matrices or stacks of them, of one dtype."""
    if x.shape[-1] != y.shape[-2]:
        raise ValueError(f"Shape mismatch: cannot multiply {tuple(x.shape)} by {tuple(y.shape)}.")
    # Only the CPU has a matmul for integers.
    if not (x.is_floating_point() or x.is_complex()) and x.device.type != "cpu":
        return (x.unsqueeze(-1) * y.unsqueeze(-3)).sum(-2, dtype=x.dtype)
    return x.long() @ y.long() != 0 if x.dtype is torch.bool else x @ y


@lowers("tensor.Dot", "tensor.Dot22")
def _dot(node: Node, context: Context) -> KernelFunction:
    return casts.in_output_dtype(node, matmul)


@lowers("tensor.BatchedDot")
def _batched_dot(node: Node, context: Context) -> KernelFunction:
    def multiply(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        # Unlike matmul, this Op does not broadcast, and its gradient relies on that.
        if len(x) != len(y):
            raise ValueError(
                f"Shape mismatch: stacks of shapes {tuple(x.shape)} and {tuple(y.shape)} differ "
                "in length. Use specify_broadcastable to allow a length of 1."
            )
        return matmul(x, y)

    return casts.in_output_dtype(node, multiply)


@lowers("sparse.Dot", "sparse.StructuredDot")
def _sparse_dot(node: Node, context: Context) -> Kernel | None:
    dense = [forms.is_dense(variable) for variable in node.inputs]
    if sum(dense) != 1 or not forms.is_dense(node.outputs[0]):
        return None
    dtype = casts.working_dtype(node.outputs[0].type.dtype)

    def product(matrix: scipy.sparse.spmatrix, x: torch.Tensor) -> torch.Tensor:
        if matrix.shape[1] != len(x):
            raise ValueError(f"Shape mismatch: cannot multiply {matrix.shape} by {tuple(x.shape)}.")
        entries = matrix.tocoo()
        rows = forms.as_tensor(entries.row, torch.int64, x.device)
        columns = forms.as_tensor(entries.col, torch.int64, x.device)
        weights = forms.as_tensor(entries.data, dtype, x.device)
        terms = weights.reshape(-1, *[1] * (x.ndim - 1)) * forms.cast(x, dtype)[columns]
        return terms.new_zeros((matrix.shape[0], *x.shape[1:])).index_add(0, rows, terms)

    run = product if dense[1] else lambda x, matrix: product(matrix.T, x.t()).t()
    return Kernel(run, traceable=False)


@lowers("tensor.Convolve1d", "tensor.Convolve2d")
def _convolve(node: Node, context: Context) -> Kernel:
    dtype = casts.working_dtype(node.outputs[0].type.dtype)
    if dtype is torch.float32 and context.device.type != "cpu":
        # By default cuDNN rounds float32 to TF32, and only a global setting turns that off.
        dtype = dtypes.on_device(torch.float64, context.device)

    def convolve(x: torch.Tensor, kernel: torch.Tensor, full: Host) -> torch.Tensor:
        if x.numel() == 0 or kernel.numel() == 0:
            raise ValueError("cannot convolve an empty array.")
        if x.numel() < kernel.numel():
            x, kernel = kernel, x
        x, kernel = forms.cast(x, dtype), forms.cast(kernel, dtype)
        if full:
            x = torch.nn.functional.pad(x, [n - 1 for n in kernel.shape[::-1] for _ in range(2)])
        elif any(have < need for have, need in zip(x.shape, kernel.shape, strict=True)):
            raise ValueError("For 'valid' mode, one input must be the larger in every dimension.")
        axes = list(range(kernel.ndim))
        if dtype.is_floating_point:
            correlate = torch.conv1d if x.ndim == 1 else torch.conv2d
            return correlate(x[None, None], kernel.flip(axes)[None, None])[0, 0]
        for axis in axes:
            x = x.unfold(axis, kernel.shape[axis], 1)
        return (x * kernel.flip(axes)).sum([axis + kernel.ndim for axis in axes])

    return Kernel(convolve, host_inputs=[2])


def _fourier_transform(transform: TensorFunction) -> Kernel:
    def run(x: torch.Tensor, sizes: Host) -> torch.Tensor:
        # MKL refuses an empty batch (torch 2.13).
        return transform(x, sizes) if len(x) else transform(x.sum(0, keepdim=True), sizes)[:0]

    return Kernel(run, host_inputs=[1], traceable=False)


@lowers("tensor.RFFTOp")
def _rfft(node: Node, context: Context) -> Kernel:
    def rfft(x: torch.Tensor, sizes: Host) -> torch.Tensor:
        return torch.view_as_real(torch.fft.rfftn(x, s=sizes.tolist()))

    return _fourier_transform(rfft)


@lowers("tensor.IRFFTOp")
def _irfft(node: Node, context: Context) -> Kernel:
    def irfft(x: torch.Tensor, sizes: Host) -> torch.Tensor:
        spectrum = torch.complex(x[..., 0], x[..., 1])
        signal: torch.Tensor = torch.fft.irfftn(spectrum, s=sizes.tolist(), norm="forward")
        return signal

    return _fourier_transform(irfft)

"""Rewrites of ATen ops that Inductor would compile inexactly, or slowly for small tensors.

Each loss of digits was seen on torch 2.13. tests/linker/lowerings/test_special.py shows them.
"""

from collections.abc import Callable

import torch

from torchferry._compat import inductor as compat_inductor

# Up to these sizes, a loop inside the kernel is cheaper than a call out to ATen.
_SHORT_CUMSUM = 16
_SMALL_PRODUCT = 16384


def decompositions() -> compat_inductor.Decompositions:
    aten = torch.ops.aten
    own: compat_inductor.Decompositions = {
        aten.expm1.default: _expm1,
        aten.atanh.default: _atanh,
        aten.erf.default: _erf,
        aten.cumsum.default: _short_cumsum,
        aten.mm.default: _small_product,
        aten.bmm.default: _small_product,
    }
    return compat_inductor.inductor_decompositions() | {
        op: _optional(rewrite) for op, rewrite in own.items()
    }


def _optional(rewrite: Callable[..., object]) -> Callable[..., object]:
    """`rewrite`, which returns None to leave an op as it is, in the form that tracing takes."""

    def decompose(*args: object, **kwargs: object) -> object:
        result = rewrite(*args, **kwargs)
        return NotImplemented if result is None else result

    return decompose


def _expm1(x: torch.Tensor) -> torch.Tensor:
    # Inductor's vector code is exp(x) - 1, which loses every digit near 0. Kahan's
    # correction cancels the rounding of exp against that of log.
    u = torch.exp(x)
    near_zero = torch.where(u == 1, x, (u - 1) * (x / torch.log(u)))
    return torch.where(x.abs() < 1, near_zero, u - 1)


def _atanh(x: torch.Tensor) -> torch.Tensor:
    # Its vector code takes the log of a ratio, with the same loss.
    return (torch.log1p(x) - torch.log1p(-x)) / 2


def _erf(x: torch.Tensor) -> torch.Tensor | None:
    # In float32, its vector code is a polynomial that is right only in absolute terms.
    if x.dtype is torch.float64 or x.device.type != "cpu":
        return None
    return torch.erf(x.double()).to(x.dtype)


def _short_cumsum(
    x: torch.Tensor, dim: int, *, dtype: torch.dtype | None = None
) -> torch.Tensor | None:
    if x.ndim != 1 or len(x) > _SHORT_CUMSUM:
        return None
    position = torch.arange(len(x), device=x.device)
    return torch.where(position <= position[:, None], x, x.new_zeros(())).sum(1, dtype=dtype)


def _small_product(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor | None:
    if x.numel() * y.shape[-1] > _SMALL_PRODUCT:
        return None
    return (x.unsqueeze(-1) * y.unsqueeze(-3)).sum(-2, dtype=x.dtype)

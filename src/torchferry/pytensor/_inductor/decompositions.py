"""Rewrites of ATen ops that Inductor would compile inexactly, or slowly for small tensors.

Each loss of digits was seen on torch 2.13. tests/linker/lowerings/test_special.py shows them.
"""

from collections.abc import Callable

import torch

from torchferry._compat import inductor as compat_inductor
from torchferry.pytensor._inductor import layouts

# Up to these sizes, a loop inside the kernel is cheaper than a call out to ATen.
_SHORT_CUMSUM = 16
_SMALL_PRODUCT = 16384
_THIN = 8
_TINY_MATRIX = 6
_FLOATS = (torch.float32, torch.float64)


def decompositions() -> compat_inductor.Decompositions:
    aten = torch.ops.aten
    own: compat_inductor.Decompositions = {
        aten.expm1.default: _expm1,
        aten.atanh.default: _atanh,
        aten.erf.default: _erf,
        aten.cumsum.default: _short_cumsum,
        aten.cumprod.default: _short_cumprod,
        aten.mm.default: _product,
        aten.bmm.default: _product,
        aten.linalg_cholesky_ex.default: _tiny_cholesky,
        aten.linalg_solve_triangular.default: _tiny_triangular_solve,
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
    terms = _prefixes(x, dim, 0)
    return None if terms is None else terms.sum(-1, dtype=dtype).movedim(-1, dim).contiguous()


def _short_cumprod(
    x: torch.Tensor, dim: int, *, dtype: torch.dtype | None = None
) -> torch.Tensor | None:
    terms = _prefixes(x, dim, 1)
    return None if terms is None else terms.prod(-1, dtype=dtype).movedim(-1, dim).contiguous()


def _prefixes(x: torch.Tensor, dim: int, padding: int) -> torch.Tensor | None:
    """A last axis for each prefix of a short axis of `x`."""
    if x.ndim == 0 or x.shape[dim] > _SHORT_CUMSUM or x.numel() * x.shape[dim] > _SMALL_PRODUCT:
        return None
    position = torch.arange(x.shape[dim], device=x.device)
    rows = x.movedim(dim, -1).unsqueeze(-2)
    return torch.where(position <= position[:, None], rows, x.new_full((), padding))


def _product(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor | None:
    """A product that is small, or short along two of its three axes, or an outer product."""
    sizes = *x.shape[-2:], y.shape[-1]
    work = x.numel() * y.shape[-1]
    if work <= _SMALL_PRODUCT:
        return _summed(x, y)
    if x.device.type != "cpu" or x.dtype not in _FLOATS:
        return None
    is_thin = sizes[1] == 1 or (sorted(sizes)[1] <= _THIN and work <= layouts.CACHED_SIZE)
    return _summed(x, y) if is_thin else None


def _summed(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (x.unsqueeze(-1) * y.unsqueeze(-3)).sum(-2, dtype=x.dtype)


def _is_tiny(matrix: torch.Tensor) -> bool:
    is_supported = matrix.device.type == "cpu" and matrix.dtype in _FLOATS
    return is_supported and matrix.numel() > 0 and matrix.shape[-1] <= _TINY_MATRIX


def _tiny_cholesky(
    a: torch.Tensor, *, upper: bool = False, check_errors: bool = False
) -> tuple[torch.Tensor, torch.Tensor] | None:
    if check_errors or not _is_tiny(a):
        return None
    rest, columns = a.mT if upper else a, []
    position = torch.arange(a.shape[-1], device=a.device)
    info = a.new_zeros(a.shape[:-2], dtype=torch.int32)
    for j in range(a.shape[-1]):
        pivot = rest[..., j, j]
        info = torch.where((info == 0) & ~(pivot > 0), j + 1, info)
        column = torch.where(position >= j, rest[..., j] / pivot.sqrt()[..., None], 0)
        rest = rest - column[..., None] * column[..., None, :]
        columns.append(column)
    # In column-major order, as LAPACK gives it.
    return torch.stack(columns, -1 if upper else -2).mT, info


def _tiny_triangular_solve(
    a: torch.Tensor, b: torch.Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> torch.Tensor | None:
    if not (left and _is_tiny(a) and 0 < b.numel() <= layouts.CACHED_SIZE):
        return None
    b = b.expand(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:])
    rows: dict[int, torch.Tensor] = {}
    for i in range(a.shape[-1])[:: -1 if upper else 1]:
        row = b[..., i, :]
        for j, solved in rows.items():
            row = row - a[..., i, j, None] * solved
        rows[i] = row if unitriangular else row / a[..., i, i, None]
    return torch.stack([rows[i] for i in sorted(rows)], -1).mT

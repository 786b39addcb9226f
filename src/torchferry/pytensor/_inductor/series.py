"""Special functions as arithmetic, for those whose code in Inductor is slow."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import scipy.special
import torch

from torchferry.pytensor._inductor.buffers import stored

# The Chebyshev interpolant of (1 + 2x) erfcx(x) in q = (x - 4) / (x + 4), for x >= 0, from the
# highest power of q down. It is mpmath.chebyfit(f, [-1, 1], 22), whose error is 1.1e-15.
_ERFCX = (
    *(-7.2254063057956135e-09, -7.699101189697329e-09, 9.417723720342785e-08),
    *(5.0511969022145394e-08, -8.047794759057995e-07, 3.2578206723686485e-07),
    *(5.693021036482572e-06, -1.1248303689857036e-05, -2.4390486829861422e-05),
    *(0.0001506355541525296, -0.00019925963516393932, -0.0007577780037062747),
    *(0.005031970598279671, -0.016197733057153725, 0.03716751546084509),
    *(-0.06633036593637169, 0.09373283500322417, -0.1010390660283861),
    *(0.06809705425457126, 0.015379652102422313, -0.139621116840562, 1.2329951186255532),
)
# Taylor series for |t| <= 1/2, whose terms shrink as the powers of 4 and of 16 do.
# lgamma(2 + t) / t, in t:
_LGAMMA = (
    *[(-1) ** k * float(scipy.special.zetac(k)) / k for k in range(27, 1, -1)],
    float(scipy.special.digamma(2)),
)
# sin(pi t) / (pi t), and (pi cot(pi t) - 1 / t + 2 t / (1 - t^2)) / t, in t^2:
_SINC = tuple((-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(10, -1, -1))
_COT = tuple(-2 * float(scipy.special.zetac(2 * k)) for k in range(14, 0, -1))
# Stirling's series for lgamma and digamma, in 1 / x^2. From `_FAR` on they have every digit.
_FAR = 8
_EVEN = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)
_BERNOULLI = {2 * k: _EVEN[k - 1] for k in range(len(_EVEN), 0, -1)}
_STIRLING = tuple(b / (n * (n - 1)) for n, b in _BERNOULLI.items())
_STIRLING_SLOPE = tuple(b / n for n, b in _BERNOULLI.items())
# Fewer elements gain less time than the longer graph takes to compile.
_FEWEST = 64


def replaced(op: Any) -> Callable[..., Any]:
    """`op`, or a function with its values that runs as vector code."""
    series = _SERIES.get(op)
    if series is None:
        return op  # type: ignore[no-any-return]
    return lambda x: (
        series(stored(x)) if x.dtype is torch.float64 and x.numel() >= _FEWEST else op(x)
    )


def _polynomial(coefficients: Sequence[float], x: torch.Tensor) -> torch.Tensor:
    x = stored(x)
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return stored(total)


def _erfcx(x: torch.Tensor) -> torch.Tensor:
    size = x.abs()
    right = _polynomial(_ERFCX, 1 - 8 / (size + 4)) * 0.5 / (size + 0.5)
    return torch.where(x < 0, 2 * torch.exp(x * x) - right, right)


def _log1p(x: torch.Tensor) -> torch.Tensor:
    # The second term undoes the rounding of 1 + x.
    u = 1 + x
    return torch.log(u) - torch.where((u > 0) & (u < 4), (u - 1 - x) / u, 0)


def _lgamma(x: torch.Tensor) -> torch.Tensor:
    y = x.abs()
    # Below `_FAR`, Gamma(y) is Gamma(2 + t) times the factors in between, or over them.
    whole = y.round()
    t = stored(y - whole)
    factor = torch.where(whole == 0, y * (y + 1), torch.where(whole == 1, y, 1))
    for k in range(2, _FAR):
        factor = factor * torch.where(whole > k, t + k, 1)
    is_far = y >= _FAR
    log = stored(torch.log(torch.where(is_far, y, factor)))
    near = t * _polynomial(_LGAMMA, t) + torch.where(whole < 2, -log, log)
    inverse = 1 / y
    rest = inverse * _polynomial(_STIRLING, inverse * inverse) + (math.log(2 * math.pi) - 1) / 2
    right = stored(torch.where(is_far, (y - 0.5) * (log - 1) + rest, near))
    # Gamma(-y) Gamma(y) = -pi / (y sin(pi y)). For a tiny y the two are of one size.
    product = (y * t * _polynomial(_SINC, t * t)).abs()
    left = torch.where(y < 2.0**-60, right, -torch.log(product) - right)
    left = torch.where(t == 0, math.inf, left)  # a pole, where `right` may be infinite too
    return torch.where(y == math.inf, y, torch.where(x < 0, left, right))


def _digamma(x: torch.Tensor) -> torch.Tensor:
    y = torch.where(x < 0, 1 - x, x)
    is_far = y >= _FAR
    # The sum of 1 / (y + k) for k from 0 to 7, as one fraction.
    u = stored(y * (y + 7))
    top = (2 * y + 7) * _polynomial((4, 84, 504, 720), u)
    bottom = u * _polynomial((1, 28, 252, 720), u)
    z = torch.where(is_far, y, y + _FAR)
    inverse = 1 / z
    rest = inverse * (0.5 + inverse * _polynomial(_STIRLING_SLOPE, inverse * inverse))
    right = torch.log(z) - rest - torch.where(is_far, 0, top / bottom)
    t = x - x.round()
    square = t * t
    cot = (1 - 3 * square) / (t * (1 - square)) + t * _polynomial(_COT, square)
    return torch.where(x < 0, torch.where(t == 0, math.nan, right - cot), right)


_SERIES = {
    torch.ops.aten.special_erfcx.default: _erfcx,
    torch.ops.aten.log1p.default: _log1p,
    torch.ops.aten.lgamma.default: _lgamma,
    torch.ops.aten.digamma.default: _digamma,
}

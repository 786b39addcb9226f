"""Special functions that torch lacks, by continued fractions, quadrature and bisection.

All take float64 tensors of one shape.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

_TINY = 1e-300
_MOST_TERMS = 100_000


def betainc(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """The regularised incomplete beta function, by the continued fraction of DLMF 8.17.22."""
    valid = (a > 0) & (b > 0) & (x >= 0) & (x <= 1)
    front = torch.exp(
        a * torch.log(x) + b * torch.log1p(-x) + (a + b).lgamma() - a.lgamma() - b.lgamma()
    )
    # The fraction converges quickly below the mean, and the function is symmetric about it.
    swap = x > (a + 1) / (a + b + 2)
    a, b, x = torch.where(swap, b, a), torch.where(swap, a, b), torch.where(swap, 1 - x, x)
    x = torch.where(valid, x, 0)
    # Lentz's method.
    fraction, c, d = torch.ones_like(x), torch.ones_like(x), torch.zeros_like(x)
    for m in itertools.count():
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        before = fraction
        for term in (odd, even):
            d = 1 / _nonzero(1 + term * d)
            c = _nonzero(1 + term / c)
            fraction = fraction * c * d
        moving = (fraction / before - 1).abs() > 2e-15
        if m > _MOST_TERMS or not moving.any():
            break
    part = front / (a * fraction)
    return torch.where(valid & ~moving, torch.where(swap, 1 - part, part), math.nan)


def _nonzero(x: Tensor) -> Tensor:
    return torch.where(x.abs() < _TINY, _TINY, x)


def _first_float(is_past: Callable[[Tensor], Tensor], like: Tensor, limit: float) -> Tensor:
    """The least float in [0, limit] at which `is_past` holds.

    Positive floats are ordered as their bits are, so halving that range is exact in 63 steps.
    """
    low = torch.zeros_like(like, dtype=torch.int64)
    high = torch.full_like(like, limit).view(torch.int64)
    for _ in range(63):
        middle = low + (high - low) // 2
        past = is_past(middle.view(torch.float64))
        low, high = torch.where(past, low, middle + 1).minimum(high), middle.where(past, high)
    return high.view(torch.float64)


def betaincinv(a: Tensor, b: Tensor, p: Tensor) -> Tensor:
    def is_past(x: Tensor) -> Tensor:
        return betainc(a, b, x) >= p

    x = torch.where(p == 1, 1, _first_float(is_past, p, 1.0))
    return torch.where((a > 0) & (b > 0) & (p >= 0) & (p <= 1), x, math.nan)


def gammaincinv(k: Tensor, p: Tensor, *, upper: bool) -> Tensor:
    below, above = (1 - p, p) if upper else (p, 1 - p)

    def is_past(x: Tensor) -> Tensor:
        # The smaller tail has the digits.
        return torch.where(below < 0.5, torch.igamma(k, x) >= below, torch.igammac(k, x) <= above)

    x = torch.where(above == 0, math.inf, _first_float(is_past, p, 1e300))
    return torch.where((k > 0) & (p >= 0) & (p <= 1), x, math.nan)


def ive(v: Tensor, x: Tensor) -> Tensor:
    """exp(-|x|) I_v(x), from the terms of the power series around the largest."""
    whole = v == torch.floor(v)
    v, size = torch.where(whole, v.abs(), v), x.abs()
    order = v.abs()
    peak = (torch.hypot(order, size) - order) / 2
    # The terms form a smooth bell, so a wide one can be sampled with a stride.
    stride = torch.floor(torch.sqrt(peak) / 6).clamp(min=1)
    first = (torch.floor(peak) - 100 * stride).clamp(min=0)
    total = torch.zeros_like(x)
    for block in torch.arange(224, dtype=x.dtype, device=x.device).split(32):
        k = first + stride * _along_new_axis(block, x)
        log_terms = (
            torch.xlogy(2 * k + order, size / 2) - (k + 1).lgamma() - (k + order + 1).lgamma()
        )
        total = total + stride * torch.exp(log_terms - size).sum(0)
    # For large x the logs above cancel, and Hankel's expansion is exact to rounding.
    term, hankel = torch.ones_like(x), torch.ones_like(x)
    for n in range(1, 12):
        term = term * ((2 * n - 1) ** 2 - 4 * v * v) / (8 * n * size)
        hankel = hankel + term
    total = torch.where(size > 100 + 10 * v * v, hankel / torch.sqrt(2 * math.pi * size), total)
    reflection = 2 / math.pi * torch.sin(math.pi * order) * kve(order, size) * torch.exp(-2 * size)
    total = torch.where(v < 0, total + reflection, total)
    mirrored = torch.where(whole, total * (1 - 2 * (v % 2)), math.nan)
    return torch.where(x < 0, mirrored, total)


def kve(v: Tensor, x: Tensor) -> Tensor:
    """exp(x) K_v(x), by the trapezoid rule on the integral of DLMF 10.32.9."""
    v = v.abs()
    # Past `end` the integrand is below exp(-45) of its peak.
    end = torch.asinh(v / x)
    for _ in range(8):
        end = 2 * torch.asinh(torch.sqrt((45 + v * end) / (2 * x)))
    points = 1024
    step = end / points
    total = torch.full_like(x, 0.5)
    for block in torch.arange(1, points, dtype=x.dtype, device=x.device).split(64):
        t = step * _along_new_axis(block, x)
        decay = -2 * x * torch.sinh(t / 2) ** 2
        total = total + (torch.exp(decay + v * t) + torch.exp(decay - v * t)).sum(0) / 2
    return torch.where(x == 0, math.inf, total * step)


def bessel_j(n: int, x: Tensor) -> Tensor:
    """J_0 or J_1. Between 5 and 25, torch's own have as few as six digits."""
    builtin: Tensor = (torch.special.bessel_j1 if n else torch.special.bessel_j0)(x)
    angle = _along_new_axis(torch.arange(0.5, 32, dtype=x.dtype, device=x.device), x) * math.pi / 32
    integral = torch.cos(n * angle - x * torch.sin(angle)).mean(0)
    return torch.where((x.abs() > 5) & (x.abs() < 25), integral, builtin)


def owens_t(h: Tensor, a: Tensor) -> Tensor:
    """Owen's T, by Gauss-Legendre quadrature once the slope is brought into [0, 1]."""
    h, slope = h.abs(), a.abs()
    steep = slope > 1
    far = torch.where(h == 0, 0, h * slope)
    height, width = torch.where(steep, far, h), torch.where(steep, 1 / slope, slope)
    # Beyond this the integrand has vanished.
    width = torch.minimum(width, 9 / height)
    nodes, weights = (_along_new_axis(h.new_tensor(part), h) for part in _legendre())
    u = 1 + (width * (nodes + 1) / 2) ** 2
    result = (weights * torch.exp(-0.5 * height**2 * u) / u).sum(0) * width / (4 * math.pi)
    p, q = torch.erfc(h * math.sqrt(0.5)) / 2, torch.erfc(far * math.sqrt(0.5)) / 2
    return torch.copysign(torch.where(steep, (p + q) / 2 - p * q - result, result), a)


@functools.cache
def _legendre() -> tuple[Any, Any]:
    return np.polynomial.legendre.leggauss(40)


def _along_new_axis(points: Tensor, like: Tensor) -> Tensor:
    return points.reshape(-1, *[1] * like.ndim)

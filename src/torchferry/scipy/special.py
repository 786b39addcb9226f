"""SciPy's special functions on tensors, differentiable in every real argument.

Each takes its arguments by position, in SciPy's order, as tensors, arrays or numbers that
broadcast. It computes in double precision on the CPU, and returns the dtype and device of its
arguments. Integers give the default dtype.

Examples
--------
>>> import torch
>>> from torchferry.scipy import special
>>> order = torch.tensor(1.5, requires_grad=True)
>>> special.jv(order, 2.0).backward()
>>> order.grad
tensor(-0.2518)
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import scipy.special as sc
import torch

from torchferry._op.api import NumpyOp, numpy_op
from torchferry._rules.dtypes import number_kind
from torchferry.scipy import _special_values as values

__all__ = [
    "betainc",
    "betaincc",
    "betaincinv",
    "ellipe",
    "ellipk",
    "expi",
    "gammainc",
    "gammaincc",
    "gammaincinv",
    "hyp1f1",
    "hyp2f1",
    "iv",
    "ive",
    "jv",
    "kv",
    "kve",
    "lambertw",
    "stdtr",
    "yv",
]

_Argument: TypeAlias = torch.Tensor | np.ndarray | complex
_Special: TypeAlias = Callable[..., torch.Tensor]
_Slope: TypeAlias = Callable[..., torch.Tensor | None]

# The relative error of SciPy's values, which sets the step of finite differences.
_NOISE = 2e-13


def _special(
    form: str,
    summary: str = "",
    slope: _Slope | None = None,
    compute: Callable[..., np.ndarray] | None = None,
    takes_value: bool = False,
) -> _Special:
    """The function that `form`, such as ``"jv(v, x)"``, names in `scipy.special`, or `compute`.

    ``slope(*arguments)`` is the derivative by the last argument, in double precision. If it
    `takes_value`, that comes last. The other derivatives come from finite differences.
    """
    name, *parameters = form.replace("(", " ").replace(",", "").rstrip(")").split()
    function = compute or getattr(sc, name)

    def in_double(*arrays: np.ndarray, **options: int) -> np.ndarray:
        wide = [np.asarray(a, complex if number_kind(a.dtype) == "c" else float) for a in arrays]
        with np.errstate(all="ignore"):
            return function(*wide, **options)

    def vjp(
        inputs: tuple[torch.Tensor, ...], value: torch.Tensor, grad: torch.Tensor, **options: int
    ) -> tuple[torch.Tensor | None, ...]:
        last = None
        if slope:
            # A narrower dtype would round an order plus one, and a value near the end of its range.
            wide = [_in_double(x) for x in inputs]
            if takes_value:
                wide.append(value if value.real.dtype == torch.float64 else op(*wide, **options))
            last = slope(*wide)
        if last is not None:
            last = (_in_double(grad) * last.conj()).to(grad.dtype).to(grad.device)
        return *[None] * (len(inputs) - 1), last

    op: NumpyOp[Any] = numpy_op(
        in_double,
        signature=",".join(["()"] * len(parameters)) + "->()",
        vectorized=True,
        name=f"special.{name}",
        version="1",
    )
    op.register_vjp(vjp)
    op.register_finite_differences(noise=_NOISE)

    def call(*args: _Argument, **options: int) -> torch.Tensor:
        if name == "lambertw" and len(args) == 2:  # SciPy's order
            branch: Any = args[-1]
            args, options = args[:1], dict(k=operator.index(branch), **options)
        result: torch.Tensor = op(*_with_a_float(args), **options)
        return result

    call.__name__ = call.__qualname__ = name
    call.__doc__ = f"``{form}``: {summary}, as `scipy.special.{name}`."
    return call


def _with_a_float(args: tuple[_Argument, ...]) -> tuple[_Argument, ...]:
    """The arguments, changed so that the op's result is not of an integer dtype."""
    for arg in args:
        if isinstance(arg, torch.Tensor) and (arg.is_floating_point() or arg.is_complex()):
            return args
    return tuple(_as_float(arg) for arg in args)


def _as_float(arg: _Argument) -> _Argument:
    if isinstance(arg, int):
        return float(arg)
    if isinstance(arg, torch.Tensor):
        return arg.to(torch.get_default_dtype())
    if isinstance(arg, (np.ndarray, np.generic)) and arg.dtype.kind in "biu":
        return arg.astype(float)
    return arg


def _in_double(x: torch.Tensor) -> torch.Tensor:
    x = x.cpu() if x.is_mps else x  # which has no float64
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def _bessel(name: str, summary: str, slope: _Slope) -> _Special:
    return _special(f"{name}(v, x)", summary, slope, functools.partial(values.bessel, name))


def _hyp1f1_slope(a: torch.Tensor, b: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    b = torch.where((a == 0) & _is_pole(b), 1, b)  # The series is 1, and never reaches the pole.
    return a / b * hyp1f1(a + 1, b + 1, x)


def _hyp2f1_slope(
    a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, x: torch.Tensor
) -> torch.Tensor:
    # The series is 1 if a or b is 0, even where the next one has a pole or diverges.
    diverges = (x.real > 1) & (not x.is_complex()) | ((x == 1) & (c - a - b <= 1))
    is_one = (a == 0) | (b == 0)
    c, x = torch.where(is_one & _is_pole(c), 1, c), torch.where(is_one & diverges, 0, x)
    return a * b / c * hyp2f1(a + 1, b + 1, c + 1, x)


def _is_pole(x: torch.Tensor) -> torch.Tensor:
    return (x <= 0) & (x == x.round())


# Derivatives whose terms cancel or overflow if they are written with the functions below.
_beta_pdf = _special("beta_pdf(a, b, x)", compute=values.beta_density)
_gamma_pdf = _special("gamma_pdf(a, x)", compute=values.gamma_density)
_student_pdf = _special("student_pdf(df, t)", compute=values.student_density)
_betaincinv_slope = _special("betaincinv_slope(a, b, p)", compute=values.betaincinv_slope)
_ive_slope, _kve_slope = (
    _special(f"{name}_slope(v, x)", compute=functools.partial(values.scaled_bessel_slope, name))
    for name in ("ive", "kve")
)
_ellipk_slope = _special("ellipk_slope(m)", compute=lambda m: sc.elliprd(0, 1, 1 - m) / 6)
_ellipe_slope = _special("ellipe_slope(m)", compute=lambda m: -sc.elliprd(0, 1 - m, 1) / 6)

jv: _Special = _bessel(
    "jv",
    "the Bessel function of the first kind",
    lambda v, x: (jv(v - 1, x) - jv(v + 1, x)) / 2,
)
yv: _Special = _bessel(
    "yv",
    "the Bessel function of the second kind",
    lambda v, x: (yv(v - 1, x) - yv(v + 1, x)) / 2,
)
iv: _Special = _bessel(
    "iv",
    "the modified Bessel function of the first kind",
    lambda v, x: (iv(v - 1, x) + iv(v + 1, x)) / 2,
)
kv: _Special = _bessel(
    "kv",
    "the modified Bessel function of the second kind",
    lambda v, x: -(kv(v - 1, x) + kv(v + 1, x)) / 2,
)
ive: _Special = _bessel(
    "ive",
    "``iv(v, x) * exp(-abs(x.real))``",
    # The scaling is not holomorphic, so a complex x has no single slope.
    lambda v, x: None if x.is_complex() else _ive_slope(v, x),
)
kve: _Special = _bessel("kve", "``kv(v, x) * exp(x)``", lambda v, x: _kve_slope(v, x))
betainc = _special(
    "betainc(a, b, x)",
    "the regularized incomplete beta function",
    lambda a, b, x: _beta_pdf(a, b, x),
)
betaincc = _special(
    "betaincc(a, b, x)", "``1 - betainc(a, b, x)``", lambda a, b, x: -_beta_pdf(a, b, x)
)
betaincinv = _special(
    "betaincinv(a, b, p)", "the inverse of `betainc`", lambda a, b, p: _betaincinv_slope(a, b, p)
)
gammainc = _special(
    "gammainc(a, x)",
    "the regularized lower incomplete gamma function",
    lambda a, x: _gamma_pdf(a, x),
    functools.partial(values.incomplete_gamma, "gammainc"),
)
gammaincc = _special(
    "gammaincc(a, x)",
    "``1 - gammainc(a, x)``",
    lambda a, x: -_gamma_pdf(a, x),
    functools.partial(values.incomplete_gamma, "gammaincc"),
)
gammaincinv = _special(
    "gammaincinv(a, p)",
    "the inverse of `gammainc`",
    lambda a, p, y: 1 / _gamma_pdf(a, y),
    values.gammaincinv,
    takes_value=True,
)
stdtr = _special(
    "stdtr(df, t)", "Student's t distribution function", lambda df, t: _student_pdf(df, t)
)
hyp1f1: _Special = _special(
    "hyp1f1(a, b, x)",
    "the confluent hypergeometric function",
    _hyp1f1_slope,
    values.hyp1f1,
)
hyp2f1: _Special = _special(
    "hyp2f1(a, b, c, x)",
    "the Gauss hypergeometric function",
    _hyp2f1_slope,
    values.hyp2f1,
)
lambertw = _special(
    "lambertw(x)",
    "branch `k`, by default 0, of the Lambert W function, which is real or NaN for a real `x`",
    lambda x, y: torch.exp(-y) / (1 + y),
    values.lambertw,
    takes_value=True,
)
ellipk = _special(
    "ellipk(m)", "the complete elliptic integral of the first kind", lambda m: _ellipk_slope(m)
)
ellipe = _special(
    "ellipe(m)", "the complete elliptic integral of the second kind", lambda m: _ellipe_slope(m)
)
expi = _special(
    "expi(x)",
    "the exponential integral",
    lambda x: torch.exp(x / 2) / x * torch.exp(x / 2),  # exp(x) would overflow first
    values.expi,
)

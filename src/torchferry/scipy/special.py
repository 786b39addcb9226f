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

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import scipy.special as sc
import torch

from torchferry._op.api import numpy_op
from torchferry._rules.dtypes import number_kind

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
_NOISE = 1e-13


def _special(
    form: str,
    summary: str = "",
    slope: _Slope | None = None,
    compute: Callable[..., np.ndarray] | None = None,
) -> _Special:
    """The function that `form`, such as ``"jv(v, x)"``, names in `scipy.special`, or `compute`.

    ``slope(*arguments, value)`` is the derivative by the last argument. The others have no closed
    form, and come from finite differences.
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
        # Half precision could not hold an order plus one.
        least = torch.promote_types(value.real.dtype, torch.float32)
        wide = [x.to(torch.promote_types(x.dtype, least)) for x in (*inputs, value)]
        last = slope(*wide) if slope else None
        return *[None] * (len(inputs) - 1), None if last is None else grad * last.conj()

    op = numpy_op(
        in_double,
        signature=",".join(["()"] * len(parameters)) + "->()",
        vectorized=True,
        finite_differences=True,
        name=f"special.{name}",
        version="1",
    )
    op.register_vjp(vjp)

    def call(*args: _Argument, **options: int) -> torch.Tensor:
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


def _real_lambertw(x: np.ndarray, k: int = 0) -> np.ndarray:
    w: np.ndarray = sc.lambertw(x, k)
    if x.dtype.kind == "c":
        return w
    if k not in (0, -1):
        raise ValueError(f"special.lambertw: branch k={k} has no real values. Pass a complex x.")
    # SciPy gives NaN for the float that is nearest to the branch point.
    return np.where(x == -np.exp(-1), -1, np.where(w.imag == 0, w.real, np.nan))


def _student_density(df: np.ndarray, t: np.ndarray) -> np.ndarray:
    finite = sc.poch(df / 2, 0.5) / np.sqrt(df / 2) * np.exp(-(df + 1) / 2 * np.log1p(t * t / df))
    return np.asarray(np.where(df == np.inf, np.exp(-t * t / 2), finite) / np.sqrt(2 * np.pi))


# Derivatives whose terms cancel, and which therefore need double precision whatever the dtype.
_beta_pdf = _special(
    "beta_pdf(a, b, x)",
    compute=lambda a, b, x: np.exp(sc.xlogy(a - 1, x) + sc.xlog1py(b - 1, -x) - sc.betaln(a, b)),
)
_gamma_pdf = _special(
    "gamma_pdf(a, x)",
    compute=lambda a, x: np.where(x == np.inf, 0, np.exp(sc.xlogy(a - 1, x) - x - sc.gammaln(a))),
)
_student_pdf = _special("student_pdf(df, t)", compute=_student_density)
_ellipk_slope = _special("ellipk_slope(m)", compute=lambda m: sc.elliprd(0, 1, 1 - m) / 6)
_ellipe_slope = _special("ellipe_slope(m)", compute=lambda m: -sc.elliprd(0, 1 - m, 1) / 6)

jv: _Special = _special(
    "jv(v, x)",
    "the Bessel function of the first kind",
    lambda v, x, y: (jv(v - 1, x) - jv(v + 1, x)) / 2,
)
yv: _Special = _special(
    "yv(v, x)",
    "the Bessel function of the second kind",
    lambda v, x, y: (yv(v - 1, x) - yv(v + 1, x)) / 2,
)
iv: _Special = _special(
    "iv(v, x)",
    "the modified Bessel function of the first kind",
    lambda v, x, y: (iv(v - 1, x) + iv(v + 1, x)) / 2,
)
kv: _Special = _special(
    "kv(v, x)",
    "the modified Bessel function of the second kind",
    lambda v, x, y: -(kv(v - 1, x) + kv(v + 1, x)) / 2,
)
ive: _Special = _special(
    "ive(v, x)",
    "``iv(v, x) * exp(-abs(x.real))``",
    # The scaling is not holomorphic, so a complex x has no single slope.
    lambda v, x, y: None if x.is_complex() else (ive(v - 1, x) + ive(v + 1, x)) / 2 - x.sign() * y,
)
kve: _Special = _special(
    "kve(v, x)", "``kv(v, x) * exp(x)``", lambda v, x, y: y - (kve(v - 1, x) + kve(v + 1, x)) / 2
)
betainc = _special(
    "betainc(a, b, x)",
    "the regularized incomplete beta function",
    lambda a, b, x, y: _beta_pdf(a, b, x),
)
betaincc = _special(
    "betaincc(a, b, x)", "``1 - betainc(a, b, x)``", lambda a, b, x, y: -_beta_pdf(a, b, x)
)
betaincinv = _special(
    "betaincinv(a, b, p)", "the inverse of `betainc`", lambda a, b, p, y: 1 / _beta_pdf(a, b, y)
)
gammainc = _special(
    "gammainc(a, x)",
    "the regularized lower incomplete gamma function",
    lambda a, x, y: _gamma_pdf(a, x),
)
gammaincc = _special("gammaincc(a, x)", "``1 - gammainc(a, x)``", lambda a, x, y: -_gamma_pdf(a, x))
gammaincinv = _special(
    "gammaincinv(a, p)", "the inverse of `gammainc`", lambda a, p, y: 1 / _gamma_pdf(a, y)
)
stdtr = _special(
    "stdtr(df, t)", "Student's t distribution function", lambda df, t, y: _student_pdf(df, t)
)
hyp1f1: _Special = _special(
    "hyp1f1(a, b, x)",
    "the confluent hypergeometric function",
    lambda a, b, x, y: a / b * hyp1f1(a + 1, b + 1, x),
)
hyp2f1: _Special = _special(
    "hyp2f1(a, b, c, x)",
    "the Gauss hypergeometric function",
    lambda a, b, c, x, y: a * b / c * hyp2f1(a + 1, b + 1, c + 1, x),
)
lambertw = _special(
    "lambertw(x)",
    "branch ``k=0`` of the Lambert W function, which is real or NaN for a real `x`",
    lambda x, y: torch.exp(-y) / (1 + y),
    _real_lambertw,
)
ellipk = _special(
    "ellipk(m)", "the complete elliptic integral of the first kind", lambda m, y: _ellipk_slope(m)
)
ellipe = _special(
    "ellipe(m)", "the complete elliptic integral of the second kind", lambda m, y: _ellipe_slope(m)
)
expi = _special("expi(x)", "the exponential integral", lambda x, y: torch.exp(x) / x)

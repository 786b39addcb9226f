"""Special functions that torch has, or that take a line."""

import functools
import math

import torch
from torch import special

from torchferry.pytensor import _tensors
from torchferry.pytensor._lowerings import casts, iterative
from torchferry.pytensor._lowerings.aliases import TensorFunction
from torchferry.pytensor._lowerings.scalar import elementwise
from torchferry.pytensor._registry import Context, Kernel, lowers
from torchferry.pytensor._types import Node


def _softplus(x: torch.Tensor) -> torch.Tensor:
    # At torch's default threshold of 20, log1p(exp(x)) still differs from x in float64.
    return torch.nn.functional.softplus(x, threshold=40)


def _log1mexp(x: torch.Tensor) -> torch.Tensor:
    # Each formula gets a harmless value where the other is used, to keep its gradient finite.
    far = x < -math.log(2)
    if_far = torch.log1p(-torch.exp(torch.where(far, x, -1)))
    return torch.where(far, if_far, torch.log(-torch.expm1(torch.where(far, -1, x))))


def _gamma(x: torch.Tensor) -> torch.Tensor:
    size = torch.exp(torch.lgamma(x))
    negative = ((x < 0) & (torch.floor(x) % 2 == 1)) | ((x == 0) & (1 / x < 0))
    pole = (x < 0) & (x == torch.floor(x))
    return torch.where(pole, math.nan, torch.where(negative, -size, size))


def _gammaln(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x == -math.inf, x, torch.lgamma(x))


def _trigamma(x: torch.Tensor) -> torch.Tensor:
    # torch.polygamma(1, x) has nine digits.
    result: torch.Tensor = special.zeta(torch.full_like(x, 2), x)
    return result


def _polygamma(n: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    higher = (2 * (n % 2) - 1) * torch.exp(torch.lgamma(n + 1)) * special.zeta(n + 1, x)
    return torch.where(n == 0, torch.digamma(x), higher)


def _ndtri_exp(y: torch.Tensor) -> torch.Tensor:
    near = torch.where(y > -1, -special.ndtri(-torch.expm1(y)), special.ndtri(torch.exp(y)))
    # Where exp underflows, Newton's method from the asymptote.
    far = -torch.sqrt(-2 * y)
    for _ in range(4):
        ratio = special.erfcx(far * -math.sqrt(0.5)) * math.sqrt(math.pi / 2)
        far = far - (special.log_ndtr(far) - y) * ratio
    return torch.where((y < -50) & (y > -math.inf), far, near)


_DIFFERENTIABLE: dict[str, TensorFunction] = {
    "scalar.Erf": torch.erf,
    "scalar.Erfc": torch.erfc,
    "scalar.Erfcx": special.erfcx,
    "scalar.Erfinv": torch.erfinv,
    "scalar.Erfcinv": lambda x: special.ndtri(x / 2) * -math.sqrt(0.5),
    "scalar.Sigmoid": torch.sigmoid,
    "scalar.Softplus": _softplus,
    "scalar.Log1mexp": _log1mexp,
    "scalar.Gamma": _gamma,
    "scalar.GammaLn": _gammaln,
    "scalar.Psi": torch.digamma,
    "scalar.TriGamma": _trigamma,
    "scalar.PolyGamma": _polygamma,
    "scalar.I0": special.i0,
    "scalar.I1": special.i1,
    "pymc.I0e": special.i0e,
    "pymc.I1e": special.i1e,
}
# Autograd has no derivative for these, or would differentiate the approximation.
_OPAQUE: dict[str, TensorFunction] = {
    "scalar.NdtriExp": _ndtri_exp,
    "scalar.GammaInc": special.gammainc,
    "scalar.GammaIncC": special.gammaincc,
    "scalar.GammaL": lambda k, x: special.gammainc(k, x) * _gamma(k),
    "scalar.GammaU": lambda k, x: special.gammaincc(k, x) * _gamma(k),
}
# These loop, and would make a trace of thousands of nodes.
_ITERATIVE: dict[str, TensorFunction] = {
    "scalar.BetaInc": iterative.betainc,
    "scalar.BetaIncInv": iterative.betaincinv,
    "scalar.GammaIncInv": functools.partial(iterative.gammaincinv, upper=False),
    "scalar.GammaIncCInv": functools.partial(iterative.gammaincinv, upper=True),
    "scalar.Iv": lambda v, x: iterative.ive(v, x) * torch.exp(x.abs()),
    "scalar.Ive": iterative.ive,
    "scalar.Kve": iterative.kve,
    "scalar.J0": functools.partial(iterative.bessel_j, 0),
    "scalar.J1": functools.partial(iterative.bessel_j, 1),
    "scalar.Owens_t": iterative.owens_t,
}


def _lower(name: str, function: TensorFunction, node: Node, context: Context) -> Kernel | None:
    if any(variable.type.dtype.startswith("complex") for variable in node.inputs):
        return None
    if name in _ITERATIVE:
        run = casts.casting(lambda *xs: function(*torch.broadcast_tensors(*xs)), torch.float64)
        return Kernel(run, traceable=False, autograd=False)
    dtype = torch.promote_types(_tensors.dtype_of(node.outputs[0]), torch.float32)
    if name in _OPAQUE:
        return Kernel(casts.casting(function, dtype), autograd=False)
    return Kernel(elementwise(node, context, function, dtype))


for _name, _function in (_DIFFERENTIABLE | _OPAQUE | _ITERATIVE).items():
    lowers(_name)(functools.partial(_lower, _name, _function))

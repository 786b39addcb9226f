"""Special functions. They come from torch where it is as accurate as SciPy, else from SciPy."""

import functools
import math

import scipy.special
import torch
from torch import special

from torchferry._op.api import numpy_op
from torchferry._rules import dtypes
from torchferry.pytensor._core import forms
from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.registry import Kernel, lowers
from torchferry.pytensor._core.types import Node
from torchferry.pytensor._lowerings import casts
from torchferry.pytensor._lowerings.aliases import TensorFunction
from torchferry.pytensor._lowerings.scalar import elementwise
from torchferry.pytensor._lowerings.scipy_calls import direct_if_traced
from torchferry.scipy import special as scipy_ops


def _softplus(x: torch.Tensor) -> torch.Tensor:
    # At torch's default threshold of 20, log1p(exp(x)) still differs from x in float64.
    return torch.nn.functional.softplus(x, threshold=40)


def _log1mexp(x: torch.Tensor) -> torch.Tensor:
    # Each formula gets a harmless value where the other is used, to keep its gradient finite.
    far = x < -math.log(2)
    if_far = torch.log1p(-torch.exp(torch.where(far, x, -1)))
    return torch.where(far, if_far, torch.log(-torch.expm1(torch.where(far, -1, x))))


def _xlogy(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.xlogy(x, torch.where(x == 0, 1, y))


def _gamma(x: torch.Tensor) -> torch.Tensor:
    size = torch.exp(torch.lgamma(x))
    negative = ((x < 0) & (torch.floor(x) % 2 == 1)) | ((x == 0) & (1 / x < 0))
    pole = (x < 0) & (x == torch.floor(x))
    return torch.where(pole, math.nan, torch.where(negative, -size, size))


def _gammaln(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x == -math.inf, x, torch.lgamma(x))


def _zeta(s: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    # The series of torch 2.13 underflows for huge x. Two terms of the asymptotic one are exact.
    huge = x > 1e15
    far = torch.where(huge, x, 1)
    asymptote = far ** (1 - s) * (1 / (s - 1) + 0.5 / far)
    return torch.where(huge & (s > 1), asymptote, special.zeta(s, torch.where(huge, 1, x)))


def _trigamma(x: torch.Tensor) -> torch.Tensor:
    # On torch 2.13, polygamma(1, x) has only nine correct digits.
    return _zeta(torch.full_like(x, 2), x)


def _polygamma(n: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    # Order 0 gets a harmless one in the formula that it does not use.
    order = torch.where(n == 0, 1, n)
    higher = (2 * (order % 2) - 1) * torch.exp(torch.lgamma(order + 1)) * _zeta(order + 1, x)
    return torch.where(n == 0, torch.digamma(x), higher)


_FROM_TORCH: dict[str, TensorFunction] = {
    "scalar.Erfc": torch.erfc,
    "scalar.Erfcx": special.erfcx,
    "scalar.Erfinv": torch.erfinv,
    "scalar.Erfcinv": lambda x: special.ndtri(x / 2) * -math.sqrt(0.5),
    "scalar.Sigmoid": torch.sigmoid,
    "scalar.Softplus": _softplus,
    "scalar.Log1mexp": _log1mexp,
    "scalar.GammaLn": _gammaln,
    "scalar.Psi": torch.digamma,
    "tensor.XlogX": lambda x: _xlogy(x, x),
    "tensor.XlogY0": _xlogy,
    "pymc.I0e": special.i0e,
    "pymc.I1e": special.i1e,
}
# In float32 these overflow or lose digits on the way to a result that float32 can hold.
_FROM_TORCH_IN_FLOAT64: dict[str, TensorFunction] = {
    "scalar.Erf": torch.erf,  # near zero, on Arm
    "scalar.Gamma": _gamma,
    "scalar.TriGamma": _trigamma,
    "scalar.PolyGamma": _polygamma,
    "scalar.I0": special.i0,
    "scalar.I1": special.i1,
}
# torch 2.13 lacks most of these. Its j0, j1, gammainc and gammaincc can be off in the eighth digit.
_FROM_SCIPY: dict[str, TensorFunction] = {
    "scalar.BetaInc": direct_if_traced("betainc", scipy_ops.betainc),
    "scalar.BetaIncInv": scipy_ops.betaincinv,
    "scalar.GammaInc": direct_if_traced("gammainc", scipy_ops.gammainc),
    "scalar.GammaIncC": direct_if_traced("gammaincc", scipy_ops.gammaincc),
    "scalar.GammaIncInv": scipy_ops.gammaincinv,
    "scalar.GammaIncCInv": numpy_op(scipy.special.gammainccinv),
    "scalar.GammaL": lambda k, x: scipy_ops.gammainc(k, x) * _gamma(k),
    "scalar.GammaU": lambda k, x: scipy_ops.gammaincc(k, x) * _gamma(k),
    "scalar.Hyp2F1": scipy_ops.hyp2f1,
    "scalar.Iv": scipy_ops.iv,
    "scalar.Ive": scipy_ops.ive,
    "scalar.J0": numpy_op(scipy.special.j0),
    "scalar.J1": numpy_op(scipy.special.j1),
    "scalar.Jv": scipy_ops.jv,
    "scalar.Kve": scipy_ops.kve,
    "scalar.NdtriExp": numpy_op(scipy.special.ndtri_exp),
    "scalar.Owens_t": numpy_op(scipy.special.owens_t),
}
# PyTensor has no derivative for some of their parameters, and `torchferry.scipy.special` has.
_WITH_AUTOGRAD = ("BetaIncInv", "GammaIncInv", "Hyp2F1", "Iv", "Ive", "Jv", "Kve")


def _lower(name: str, node: Node, context: Context) -> Kernel | None:
    if any(variable.type.dtype.startswith("complex") for variable in node.inputs):
        return None
    if name in _FROM_TORCH:
        dtype = torch.promote_types(forms.dtype_of(node.outputs[0]), torch.float32)
        return Kernel(elementwise(node, context, _FROM_TORCH[name], dtype))
    dtype = dtypes.on_device(torch.float64, context.device)
    if name in _FROM_TORCH_IN_FLOAT64:
        return Kernel(elementwise(node, context, _FROM_TORCH_IN_FLOAT64[name], dtype))
    if name.removeprefix("scalar.") in _WITH_AUTOGRAD:
        return Kernel(elementwise(node, context, _FROM_SCIPY[name], dtype))
    return Kernel(casts.casting(_FROM_SCIPY[name], dtype), autograd=False)


for _name in (*_FROM_TORCH, *_FROM_TORCH_IN_FLOAT64, *_FROM_SCIPY):
    lowers(_name)(functools.partial(_lower, _name))

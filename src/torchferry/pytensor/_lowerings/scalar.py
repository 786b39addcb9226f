"""Elementary scalar Ops, applied to whole tensors."""

import functools
import math

import numpy as np
import torch
from pytensor.graph.basic import Constant

from torchferry.pytensor._core import checks, forms
from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.registry import Kernel, lowers
from torchferry.pytensor._core.types import Node, Var
from torchferry.pytensor._lowerings import casts
from torchferry.pytensor._lowerings.aliases import TensorFunction
from torchferry.pytensor._lowerings.unused_branches import ignoring_unused


def _folding(binary: TensorFunction) -> TensorFunction:
    return lambda *inputs: functools.reduce(binary, inputs)


def _safe_divisor(y: torch.Tensor) -> torch.Tensor:
    # The processor traps on x // 0 and on the least integer // -1. NumPy does neither.
    return torch.where((y == 0) | (y == -1) if y.dtype.is_signed else y == 0, 1, y)


def _floor_divide(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if x.is_floating_point():
        return torch.div(x, y, rounding_mode="floor")
    divisor = _safe_divisor(y)
    return torch.where(divisor == y, torch.div(x, divisor, rounding_mode="floor"), x * y)


def _mod(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if not x.is_floating_point():
        return torch.remainder(x, _safe_divisor(y))
    rest = torch.fmod(x, y)
    return torch.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


def _pow(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if not (y.is_floating_point() or y.is_complex()):
        checks.require(y >= 0, lambda: ValueError("Integers to negative powers are not allowed."))
    return torch.pow(x, y)


def _sign(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x.isnan(), x, torch.sgn(x))


def _rounding(function: TensorFunction) -> TensorFunction:
    return lambda x: function(x) if x.is_floating_point() else x


def _round_half_away(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x < 0, torch.ceil(x - 0.5), torch.floor(x + 0.5))


def _clip(x: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    return torch.where(x < low, low, torch.where(x > high, high, x))


def _mul_without_zeros(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.where(x == 0, y, torch.where(y == 0, x, x * y))


def _angle(x: torch.Tensor) -> torch.Tensor:
    return torch.angle(x) if x.is_complex() else torch.atan2(torch.zeros_like(x), x)


def _without_early_overflow(function: TensorFunction) -> TensorFunction:
    """cosh or sinh. The vector code of torch 2.13 overflows with exp, a factor of 2 early."""

    def run(x: torch.Tensor) -> torch.Tensor:
        if x.is_complex():
            return function(x)
        # Out there both are exp(|x|) / 2 in size, so f(x) is 2 f(x / 2) |f(x / 2)|.
        far = x.abs() > 80
        y = function(torch.where(far, x / 2, x))
        return y * torch.where(far, 2 * y.abs(), 1)

    return run


def _without_overflow_of_the_square(function: TensorFunction) -> TensorFunction:
    """acosh or asinh. On torch 2.13, Inductor's vector code squares x and so gives infinity."""
    edge = 1e9

    def run(x: torch.Tensor) -> torch.Tensor:
        if x.is_complex():
            return function(x)
        # Past the edge, both grow as log |x| does, to every digit.
        size, sign = x.abs(), x.sign()
        far = size > edge
        y = function(torch.where(far, sign * edge, x))
        return torch.where(far, y + sign * torch.log(torch.where(far, size / edge, 1)), y)

    return run


# These wrap around alike in signed and unsigned integers, and cannot make a gradient NaN.
_LINEAR: dict[str, TensorFunction] = {
    "Add": _folding(torch.add),
    "Sub": torch.sub,
    "Neg": torch.neg,
    "Identity": lambda x: x,
    "EQ": torch.eq,
    "NEQ": torch.ne,
    "IsNan": torch.isnan,
    "IsInf": torch.isinf,
    "Real": torch.real,
    "Imag": lambda x: x.imag if x.is_complex() else torch.zeros_like(x),
    "Conj": torch.conj_physical,
    "AND": _folding(torch.bitwise_and),
    "OR": _folding(torch.bitwise_or),
    "XOR": _folding(torch.bitwise_xor),
    "Invert": torch.bitwise_not,
    "Ceil": _rounding(torch.ceil),
    "Floor": _rounding(torch.floor),
    "Trunc": _rounding(torch.trunc),
    "RoundHalfToEven": _rounding(torch.round),
    "RoundHalfAwayFromZero": _rounding(_round_half_away),
}
_ORDERED: dict[str, TensorFunction] = {
    "LT": torch.lt,
    "GT": torch.gt,
    "LE": torch.le,
    "GE": torch.ge,
    "Maximum": _folding(torch.maximum),
    "Minimum": _folding(torch.minimum),
    "Clip": _clip,
    "IntDiv": _floor_divide,
    "Mod": _mod,
}
_NONLINEAR: dict[str, TensorFunction] = {
    "Mul": _folding(torch.mul),
    "TrueDiv": torch.div,
    "Pow": _pow,
    "Abs": torch.abs,
    "Sign": _sign,
    "Angle": _angle,
    "Reciprocal": torch.reciprocal,
    "Sqr": lambda x: x * x,
    "Sqrt": torch.sqrt,
    "Log": torch.log,
    "Log2": torch.log2,
    "Log10": torch.log10,
    "Log1p": torch.log1p,
    "Exp": torch.exp,
    "Exp2": torch.exp2,
    "Expm1": torch.expm1,
    "Deg2Rad": lambda x: x * (math.pi / 180),
    "Rad2Deg": lambda x: x * (180 / math.pi),
    "Cos": torch.cos,
    "Sin": torch.sin,
    "Tan": torch.tan,
    "ArcCos": torch.acos,
    "ArcSin": torch.asin,
    "ArcTan": torch.atan,
    "ArcTan2": torch.atan2,
    "Cosh": _without_early_overflow(torch.cosh),
    "Sinh": _without_early_overflow(torch.sinh),
    "Tanh": torch.tanh,
    "ArcCosh": _without_overflow_of_the_square(torch.acosh),
    "ArcSinh": _without_overflow_of_the_square(torch.asinh),
    "ArcTanh": torch.atanh,
}
# torch has these for bool. It does other arithmetic on bool as uint8.
_LOGICAL = ("AND", "OR", "XOR", "Invert", "EQ", "NEQ")
# Inductor is slow to turn a vector of bool into uint8 and back.
_ON_BOOL = {"Mul": torch.bitwise_and, "Minimum": torch.bitwise_and, "Maximum": torch.bitwise_or}


def elementwise(
    node: Node,
    context: Context,
    function: TensorFunction,
    dtype: torch.dtype,
    *,
    linear: bool = False,
) -> TensorFunction:
    """`function`, computed in `dtype`."""
    if context.differentiable and not linear:
        function = ignoring_unused(function)
    if all(forms.dtype_of(variable) is dtype for variable in node.inputs):
        return function
    return casts.casting(function, dtype)


def _small_exponent(variable: Var) -> int | None:
    """The value of a constant exponent that a few products can stand for."""
    if isinstance(variable, Constant) and np.ndim(variable.data) == 0 and 1 <= variable.data <= 4:
        return int(variable.data) if np.asarray(variable.data).dtype.kind in "iu" else None
    return None


def _lower(name: str, function: TensorFunction, node: Node, context: Context) -> Kernel | None:
    if name in _ORDERED and not casts.is_ordered(*node.inputs):
        return None
    if name in ("Abs", "Sign", "Pow") and node.outputs[0].type.dtype == "uint64":
        return None
    dtype = casts.working_dtype(*[v.type.dtype for v in node.inputs + node.outputs])
    if dtype is torch.bool and name in _ON_BOOL:
        function = _folding(_ON_BOOL[name])
    elif dtype is torch.bool and name not in _LOGICAL:
        dtype = torch.uint8
    # Inductor takes floor(x / y) for the one, and goes through floats for the other.
    exact = name != ("IntDiv" if dtype.is_floating_point else "Pow")
    if name == "Pow" and (exponent := _small_exponent(node.inputs[1])):
        function, exact = lambda x, y: _folding(torch.mul)(*[x] * exponent), True
    run = elementwise(node, context, function, dtype, linear=name in _LINEAR)
    return Kernel(run, traceable=exact)


for _name, _function in (_LINEAR | _ORDERED | _NONLINEAR).items():
    lowers(f"scalar.{_name}")(functools.partial(_lower, _name, _function))
lowers("tensor.MulWithoutZeros")(functools.partial(_lower, "MulWithoutZeros", _mul_without_zeros))


@lowers("scalar.Cast")
def _cast(node: Node, context: Context) -> TensorFunction:
    dtype = forms.dtype_of(node.outputs[0])
    return lambda x: forms.cast(x, dtype)


@lowers("scalar.Second")
def _second(node: Node, context: Context) -> TensorFunction:
    return lambda x, y: torch.broadcast_tensors(x, y)[1]


@lowers("scalar.Switch")
def _switch(node: Node, context: Context) -> TensorFunction:
    dtype = casts.working_dtype(node.outputs[0].type.dtype)
    return lambda condition, x, y: torch.where(
        forms.cast(condition, torch.bool), forms.cast(x, dtype), forms.cast(y, dtype)
    )


@lowers("scalar.Complex")
def _complex(node: Node, context: Context) -> TensorFunction:
    return casts.casting(torch.complex, forms.dtype_of(node.outputs[0]).to_real())


@lowers("scalar.ComplexFromPolar")
def _polar(node: Node, context: Context) -> TensorFunction:
    def polar(radius: torch.Tensor, angle: torch.Tensor) -> torch.Tensor:
        checks.require(~(radius < 0), lambda: ValueError("polar radius must be non-negative"))
        return torch.polar(radius, angle)

    return casts.casting(polar, forms.dtype_of(node.outputs[0]).to_real())

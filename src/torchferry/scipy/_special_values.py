"""Special functions on arrays: SciPy's value where it is sound, and mpmath's where it is in doubt.

The arrays are float64 or complex128. A point that goes to mpmath costs about half a millisecond.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import mpmath
import numpy as np
import scipy.special as sc

Array = np.ndarray

# A context of our own leaves the user's precision alone. Its functions change it as they run.
_mp = mpmath.mp.clone()
_mp.dps = 30  # twice what a result needs, so that one difference of two values may cancel
_lock = threading.Lock()

# Two formulas must agree to this. Finite differences of the values then keep eight digits.
_AGREEMENT = 1e-12
# A series that cancels to this many bits is zero, as a polynomial is at a root. mpmath would raise.
_ZERO_BITS = 1500
_LARGE_SHAPE = 1e5  # SciPy cuts off the series of gammainc after 2,000 terms, too few beyond this.


def _mended(values: Array, doubtful: Array, exact: Callable[..., Any], *arrays: Array) -> Array:
    """`values`, with `exact` at the points that are `doubtful` and finite."""
    if not doubtful.any():
        return values
    values, arguments = np.array(values), np.broadcast_arrays(*arrays)
    for at in map(tuple, np.argwhere(doubtful & np.isfinite(arguments).all(0))):
        try:
            with _lock:
                value = complex(exact(*(_mp.convert(array[at].item()) for array in arguments)))
        except ZeroDivisionError:  # a pole
            value = complex(np.inf)
        except (ValueError, mpmath.libmp.NoConvergence):
            value = complex(np.nan)
        values[at] = value if values.dtype.kind == "c" else value.real
    return values


def _differ(first: Array, second: Array) -> Array:
    return np.asarray(~(abs(first - second) <= _AGREEMENT * abs(first)) | np.isinf(first))


def _is_whole(x: Array) -> Array:
    return np.asarray(x == x.round())


def _is_nearly_whole(x: Array) -> Array:
    """Whether a formula that divides by sin(pi x) loses more than three digits."""
    return np.asarray((abs(x - x.round()) < 1e-3) & ~_is_whole(x))


def hyp2f1(a: Array, b: Array, c: Array, x: Array) -> Array:
    values = sc.hyp2f1(a, b, c, x)
    # Pfaff's two transformations. SciPy itself uses one of them in places.
    doubtful = _differ(values, (1 - x) ** -a * sc.hyp2f1(a, c - b, c, x / (x - 1)))
    doubtful |= _differ(values, (1 - x) ** -b * sc.hyp2f1(c - a, b, c, x / (x - 1)))
    # All three can be wrong in the same way if the series cancel, or SciPy takes a parameter
    # for a whole number.
    doubtful |= np.maximum(abs(a), abs(b)) > 10
    for parameter in (a, b, c - a, c - b):
        doubtful |= _is_nearly_whole(parameter) & (parameter < 0.5)
    # Its expansions around infinity and around 1 divide by the sines of these.
    doubtful |= _is_nearly_whole(b - a) & (abs(x) > 1)
    doubtful |= _is_nearly_whole(c - a - b) & (abs(1 - x) < 0.5)
    if x.dtype.kind != "c":  # Past 1, only a polynomial is real.
        doubtful &= (x <= 1) | (_is_whole(a) & (a <= 0)) | (_is_whole(b) & (b <= 0))
    return _mended(values, doubtful, _exact_hyp2f1, a, b, c, x)


def _exact_hyp2f1(a: Any, b: Any, c: Any, x: Any) -> Any:
    try:
        return _mp.hyp2f1(a, b, c, x, zeroprec=_ZERO_BITS)
    except ValueError:  # mpmath 1.3 drops the keyword where it uses this transformation.
        return _mp.hyp2f1(a, c - b, c, x / (x - 1), zeroprec=_ZERO_BITS) / (1 - x) ** a


def hyp1f1(a: Array, b: Array, x: Array) -> Array:
    values = sc.hyp1f1(a, b, x)
    doubtful = np.isnan(values) | (np.isinf(values) & _is_whole(b) & (b <= 0))
    if x.dtype.kind == "c":  # Here SciPy sums a series that cancels unless all is small.
        doubtful = doubtful | (abs(x) > 5) | (abs(a) > 10)
    return _mended(values, doubtful, functools.partial(_mp.hyp1f1, zeroprec=_ZERO_BITS), a, b, x)


_EXACT_BESSEL: dict[str, Callable[..., Any]] = {
    "jv": _mp.besselj,
    "yv": _mp.bessely,
    "iv": _mp.besseli,
    "kv": _mp.besselk,
    "ive": lambda v, x: _mp.besseli(v, x) * _mp.exp(-abs(x.real)),
    "kve": lambda v, x: _mp.besselk(v, x) * _mp.exp(x),
}


def bessel(name: str, v: Array, x: Array) -> Array:
    values = getattr(sc, name)(v, x)
    is_defined = x != 0
    if x.dtype.kind != "c":
        is_defined = (x > 0) | (is_defined & _is_whole(v) & (name[0] in "ji"))
    # SciPy gives up past 1e9, and jv and yv lose their phase before that. It also rounds to zero
    # and infinity some way inside the range of a double, which ends at exp(-745) and exp(710).
    doubtful = np.isnan(values) | ((abs(x) > 1e7) & (name in ("jv", "yv")))
    if (is_extreme := (values == 0) | np.isinf(values)).any():
        doubtful |= is_extreme & (abs(abs(_bessel_exponent(name, v, x)) - 710) < 60)
    return _mended(values, doubtful & is_defined, _EXACT_BESSEL[name], v, x)


def _bessel_exponent(name: str, v: Array, x: Array) -> Array:
    """The logarithm of a very large or small value, up to its sign, from Debye's expansion."""
    z = x * (1j if name in ("jv", "yv") else 1 + 0j)
    root = np.sqrt(v * v + z * z)
    exponent = root.real + abs(v) * (np.log(abs(z)) - np.log(abs(abs(v) + root)))
    return np.asarray(exponent - {"ive": abs(x.real), "kve": x.real}.get(name, 0))


def expi(x: Array) -> Array:
    values = sc.expi(x)  # It overflows where exp(x) does, which is 700 times as large.
    return _mended(values, ~np.isfinite(values) & (abs(x.real - 715) < 15), _mp.ei, x)


def incomplete_gamma(name: str, a: Array, x: Array) -> Array:
    """gammainc or gammaincc. The lower tail of a large `a` comes from Temme's expansion."""
    values: Array = getattr(sc, name)(a, x)
    mu = (x - a) / a
    in_tail = (a > _LARGE_SHAPE) & (mu * np.sqrt(a) < -4) & (mu > -0.2)  # It underflows beyond.
    if not in_tail.any():
        return values
    # The series of mu - log1p(mu), whose two terms cancel.
    eta = mu * np.sqrt(2 * np.polyval(1 / np.arange(26, 1, -1), -mu))
    terms = 1 / mu - 1 / eta + (eta**-3 - mu**-3 - mu**-2 - 1 / (12 * mu)) / a
    scaled = sc.erfcx(-eta * np.sqrt(a / 2)) / 2 - terms / np.sqrt(2 * np.pi * a)
    lower = scaled * np.exp(-a * eta**2 / 2)
    return np.where(in_tail, lower if name == "gammainc" else 1 - lower, values)


def gammaincinv(a: Array, p: Array) -> Array:
    x: Array = sc.gammaincinv(a, p)
    in_tail = (a > _LARGE_SHAPE) & (p > 1e-300) & (p < 1e-4)  # SciPy inverts its own gammainc.
    for _ in range(5 if in_tail.any() else 0):  # Newton's method on the logarithm
        found = incomplete_gamma("gammainc", a, x)
        step = np.log(found / p) * found / gamma_density(a, x)
        x = np.where(in_tail & np.isfinite(step), x - step, x)
    return x


def scaled_bessel_slope(name: str, v: Array, x: Array) -> Array:
    """The derivative of ive or kve by x, whose terms cancel to 1/x of their size."""
    exact = _EXACT_BESSEL[name]

    def slope(function: Callable[..., Any], v: Any, x: Any, sign: Any) -> Any:
        mean = (function(v - 1, x) + function(v + 1, x)) / 2
        return mean - sign * function(v, x) if name == "ive" else function(v, x) - mean

    def exact_slope(v: Any, x: Any) -> Any:
        with _mp.extraprec(_mp.mag(x)):
            return slope(exact, v, x, _mp.sign(x))

    values = slope(lambda v, x: bessel(name, v, x), v, x, np.sign(x))
    # Eleven digits are left at this size.
    return _mended(values, (abs(x) > 1e5) & ~np.isnan(values), exact_slope, v, x)


def lambertw(x: Array, k: int = 0) -> Array:
    w: Array = sc.lambertw(x, k)
    # SciPy's iteration stops early near the branch point, where the root is double.
    w = _mended(w, abs(x + np.exp(-1)) < 1e-4, lambda x: _mp.lambertw(x, k), x)
    if x.dtype.kind == "c":
        return w
    if k not in (0, -1):
        raise ValueError(f"special.lambertw: branch k={k} has no real values. Pass a complex x.")
    # The float that is nearest to the branch point lies just outside the domain.
    return np.where(x == -np.exp(-1), -1, np.where(w.imag == 0, w.real, np.nan))


def beta_density(a: Array, b: Array, x: Array) -> Array:
    return np.asarray(np.exp(sc.xlogy(a - 1, x) + sc.xlog1py(b - 1, -x) - sc.betaln(a, b)))


def gamma_density(a: Array, x: Array) -> Array:
    return np.where(x == np.inf, 0, np.exp(sc.xlogy(a - 1, x) - x - sc.gammaln(a)))


def student_density(df: Array, t: Array) -> Array:
    finite = sc.poch(df / 2, 0.5) / np.sqrt(df / 2) * np.exp(-(df + 1) / 2 * np.log1p(t * t / df))
    return np.asarray(np.where(df == np.inf, np.exp(-t * t / 2), finite) / np.sqrt(2 * np.pi))


def betaincinv_slope(a: Array, b: Array, p: Array) -> Array:
    # Near 1, x has lost the digits of 1 - x, which the mirrored distribution still has.
    x = sc.betaincinv(a, b, p)
    mirrored = beta_density(b, a, sc.betainccinv(b, a, p))
    return np.asarray(1 / np.where(x > 0.5, mirrored, beta_density(a, b, x)))

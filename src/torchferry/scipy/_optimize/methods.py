"""What each method of scipy.optimize.minimize takes."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

Choice: TypeAlias = str | Callable[..., object]


class Method(NamedTuple):
    """The arguments that a method makes use of."""

    gradient: bool = False
    curvature: tuple[str, ...] = ()  # of "hess" and "hessp", those to supply
    bounds: bool = False
    constraints: bool = False


METHODS = {
    "Nelder-Mead": Method(bounds=True),
    "Powell": Method(bounds=True),
    "COBYLA": Method(bounds=True, constraints=True),
    "COBYQA": Method(bounds=True, constraints=True),
    "CG": Method(gradient=True),
    "BFGS": Method(gradient=True),
    "L-BFGS-B": Method(gradient=True, bounds=True),
    "TNC": Method(gradient=True, bounds=True),
    "SLSQP": Method(gradient=True, bounds=True, constraints=True),
    "Newton-CG": Method(gradient=True, curvature=("hessp",)),
    "trust-ncg": Method(gradient=True, curvature=("hessp",)),
    "trust-krylov": Method(gradient=True, curvature=("hessp",)),
    "trust-constr": Method(gradient=True, curvature=("hessp",), bounds=True, constraints=True),
    "dogleg": Method(gradient=True, curvature=("hess",)),
    "trust-exact": Method(gradient=True, curvature=("hess",)),
}
_CUSTOM = Method(gradient=True, curvature=("hess", "hessp"), bounds=True, constraints=True)


def choose(method: Choice | None, has_bounds: bool, has_constraints: bool) -> tuple[Choice, Method]:
    """The method that SciPy will run, in its usual spelling, and what it takes."""
    if callable(method):
        return method, _CUSTOM
    if method is None:
        method = "SLSQP" if has_constraints else "L-BFGS-B" if has_bounds else "BFGS"
    name = next((name for name in METHODS if name.lower() == str(method).lower()), None)
    if name is None:
        raise ValueError(f"method={method!r} is unknown. Choose one of {', '.join(METHODS)}.")
    # SciPy would warn, ignore them, and report success.
    for feature, is_given in (("bounds", has_bounds), ("constraints", has_constraints)):
        if is_given and not getattr(METHODS[name], feature):
            able = ", ".join(other for other, m in METHODS.items() if getattr(m, feature))
            raise ValueError(f"method={name!r} cannot handle {feature}. Choose one of {able}.")
    return name, METHODS[name]

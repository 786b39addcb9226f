"""scipy.optimize.minimize for torch functions and modules."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize
from scipy.optimize import OptimizeResult

from torchferry.scipy import _bounds, _constraints, _methods
from torchferry.scipy._callback import Callback
from torchferry.scipy._loss import Loss
from torchferry.scipy._review import Review
from torchferry.scipy._variables import Variables, variables_of

_STOPPED = {"success": False, "status": 99, "message": "`callback` raised `StopIteration`."}


def minimize(fn: Callable[..., Any], x0: Any, **scipy_options: Any) -> OptimizeResult:
    """Minimise a torch function with `scipy.optimize.minimize`, using exact derivatives.

    Parameters
    ----------
    fn : callable
        Called as ``fn(x, *args)``, where `x` is of the same kind as `x0`. It returns a scalar.
    x0 : Tensor, structure of tensors, or Module
        The start. Tensors are not modified. A module ends with its parameters at the result, or
        as it was if the solver raises.
    **scipy_options
        Any keyword of `scipy.optimize.minimize`. The derivatives that `method` uses are supplied
        unless you give your own. `bounds` may have the structure of `x0`. Constraints and
        `callback` receive what `fn` receives.

    Returns
    -------
    OptimizeResult
        SciPy's result, with `x` in the structure, dtypes and devices of `x0`. If SciPy claims
        success at a point that is plainly no minimum, `success` is False and `message` says why.

    Examples
    --------
    >>> import torch
    >>> from torchferry.scipy import minimize
    >>> def loss(p):
    ...     return (p["a"] - 2).square().sum() + (p["b"] + 1).square()
    >>> start = {"a": torch.zeros(2), "b": torch.tensor(1.0)}
    >>> minimize(loss, start, bounds={"b": (0, None)}).x
    {'a': tensor([2., 2.]), 'b': tensor(0.)}
    """
    variables = variables_of(x0)
    # A real interrupt can land in the midst of a module's own clean-up. This is the second line.
    with variables.showing(variables.start):
        result = _solve(fn, x0, variables, **scipy_options)
    result.x = variables.unravel(result.x)
    return result


def _solve(
    fn: Callable[..., Any],
    x0: Any,
    variables: Variables,
    /,
    *,
    args: Any = (),
    method: Any = None,
    jac: Any = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    callback: Callable[..., Any] | None = None,
    tol: float | None = None,
    options: dict[str, Any] | None = None,
    **unknown: Any,
) -> OptimizeResult:
    if unknown:
        raise TypeError(
            f"minimize got the unexpected keyword {next(iter(unknown))!r}. "
            'Options of a method go in options=, such as options={"maxiter": 100}.'
        )
    constraints = _constraints.as_list(constraints)
    method, takes = _methods.choose(method, bounds is not None, bool(constraints))
    box = _bounds.flat_bounds(bounds, variables)
    start = np.clip(variables.start, box.lb, box.ub)
    loss = Loss(fn, x0, variables, args, start, jac)
    callables = loss.callables(takes, hess, hessp)
    constraints = _constraints.flat_constraints(constraints, x0, variables, start, takes)
    watcher = None if callback is None else Callback(callback, variables, loss.fun)
    try:
        result = scipy.optimize.minimize(
            x0=start.copy(),
            method=method,
            bounds=None if bounds is None else box,
            constraints=constraints,
            callback=watcher and watcher.for_method(method),
            tol=tol,
            options={**loss.default_options(method), **(options or {})},
            **callables,
        )
    except StopIteration:  # which TNC lets through
        if watcher is None or watcher.stopped_at is None:
            raise
        result = watcher.stopped_at
    result.x = np.array(result.x, np.float64).reshape(-1)
    result.fun = loss.fun(result.x)
    if watcher is not None and watcher.stopped_at is not None:
        result.update(_STOPPED)
    elif not callable(method):
        has_tolerance = tol is not None or any("tol" in key for key in options or ())
        Review(loss, result, start, box, constraints).amend(method, has_tolerance)
    return result

"""scipy.optimize.minimize for torch functions and modules."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy.optimize
import torch
from scipy.optimize import Bounds, OptimizeResult

from torchferry import _tree
from torchferry._api import to_torch
from torchferry._compat import modes, python, wrappers
from torchferry._errors import Refusal, a_type
from torchferry.scipy._implicit.solution import solution
from torchferry.scipy._implicit.unknowns import Unknowns
from torchferry.scipy._optimize import methods, minimum, rescaled
from torchferry.scipy._optimize.bounds import flat_bounds
from torchferry.scipy._optimize.constraints import as_list, flat_constraints
from torchferry.scipy._optimize.convergence import Convergence
from torchferry.scipy._optimize.loss import Hess, Jac, Loss
from torchferry.scipy._optimize.packing import Vector
from torchferry.scipy._optimize.variables import Variables, variables_of
from torchferry.scipy._parametrised import is_tracked, refuse_tracing

_STOPPED = {"success": False, "status": 99, "message": "`callback` raised `StopIteration`."}


def minimize(fn: Callable[..., Any], x0: object, **scipy_options: Any) -> OptimizeResult:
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
        `x` is differentiable by the tensors in `args`, and by those that `fn` reads from elsewhere.
        With constraints, or a module as `x0`, asking for such a derivative raises RuntimeError.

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
    if torch.compiler.is_dynamo_compiling() or modes.is_dynamo_waiting():
        return torch.compiler.disable(minimize)(fn, x0, **scipy_options)
    refuse_tracing("minimize")
    args = scipy_options.pop("args", ())
    args = args if isinstance(args, tuple) else (args,)
    options = {**scipy_options, "constraints": as_list(scipy_options.get("constraints"))}
    limits = _tracked_limits(options.get("bounds"))
    obstacle = (
        "if x0 is a module"
        if isinstance(x0, torch.nn.Module)
        else "under constraints"
        if options["constraints"]
        else "if the bounds require grad"
        if limits
        else None
    )
    if modes.has_transforms() or wrappers.forward_ad_level() >= 0:
        if obstacle:
            raise RuntimeError(f"minimize does not work under torch.func or forward AD {obstacle}.")
        return _transformed(fn, x0, args, options)

    variables = variables_of(x0)
    is_recorded = torch.is_grad_enabled()
    # Ctrl-C can arrive while an evaluation restores a module's data. This restores it once more.
    with variables.showing(variables.start):
        result, box, others = _solve(
            fn, x0, variables, "autograd" if is_recorded else None, args=args, **options
        )
    others += limits if is_recorded else []
    flat, result.x = result.x, variables.unravel(result.x)
    if isinstance(x0, torch.nn.Module):
        minimum.guard(x0, bool(others))
    elif others:
        solved = OptimizeResult(x=flat), box
        problem = minimum.Minimum(fn, Unknowns(result.x, tie=True), args, lambda *_: solved)
        problem.size = abs(variables.start).max()
        if not obstacle and problem.misses_a_tensor():
            obstacle = (
                "by a tensor that fn gives to an autograd.Function or to TorchScript, unless it "
                "comes through args="
            )
        if obstacle:
            problem.refusal = minimum.no_derivative(obstacle)
            problem.parameters += others
        result.x = solution(problem)
    return result


def _tracked_limits(bounds: object) -> list[torch.Tensor]:
    try:
        return [leaf for leaf in _tree.flatten(bounds).leaves if is_tracked(leaf)]
    except Refusal as refusal:
        raise refusal.error("minimize", "bounds") from None


def _transformed(
    fn: Callable[..., Any], x0: object, args: tuple[Any, ...], options: dict[str, Any]
) -> OptimizeResult:
    """Solve below the transforms. Under vmap, the fields beside `x` are about all the problems."""

    def solver(x0: object, args: tuple[Any, ...]) -> tuple[OptimizeResult, Bounds]:
        return _solve(fn, x0, variables_of(x0), "transforms", args=args, **options)[:2]

    problem = minimum.Minimum(fn, Unknowns(to_torch(x0), tie=True), args, solver)
    x = solution(problem)
    if len(problem.results) == 1:
        return OptimizeResult(problem.results[0], x=x)
    failures = [(i, result) for i, result in enumerate(problem.results) if not result.success]
    if not failures:
        return OptimizeResult(x=x, success=True, status=0, message="Every problem converged.")
    index, failure = failures[0]
    message = f"Problem {index} of the batch: {failure.message}"
    return OptimizeResult(x=x, success=False, status=failure.status, message=message)


class _Solved(NamedTuple):
    result: OptimizeResult  # with a flat x
    box: Bounds
    others: list[torch.Tensor]  # the other leaves on which the loss or a constraint depends


def _solve(
    fn: Callable[..., Any],
    x0: object,
    variables: Variables,
    followed_by: Literal["autograd", "transforms"] | None,
    /,
    *,
    args: object = (),
    method: methods.Choice | None = None,
    jac: Jac = None,
    hess: Hess = None,
    hessp: Callable[..., object] | None = None,
    bounds: object = None,
    constraints: list[object],
    callback: Callable[..., Any] | None = None,
    tol: float | None = None,
    options: dict[str, object] | None = None,
    **unknown: object,
) -> _Solved:
    if unknown:
        raise TypeError(
            f"minimize got the unexpected keyword {next(iter(unknown))!r}. "
            'Options of a method go in options=, such as options={"maxiter": 100}.'
        )
    method, takes = methods.choose(method, bounds is not None, bool(constraints))
    box = flat_bounds(bounds, variables)
    start = np.clip(variables.start, box.lb, box.ub)
    loss = Loss(fn, x0, variables, args, start, jac)
    callables = loss.callables(takes, hess, hessp)
    flat, objectives = flat_constraints(constraints, x0, variables, start, takes)
    watcher = None if callback is None else _Callback(callback, variables, box, loss.fun)
    try:
        result = scipy.optimize.minimize(
            x0=start.copy(),
            method=method,
            bounds=None if bounds is None else box,
            constraints=flat,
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
    others = []
    if followed_by == "autograd":
        others = loss.other_leaves(result.x)
        others += [leaf for objective in objectives for leaf in objective._other_leaves(result.x)]
    if watcher is not None and watcher.stopped_at is not None:
        result.update(_STOPPED)
    elif not callable(method):
        has_tolerance = tol is not None or any("tol" in key for key in options or ())
        Convergence(loss, result, start, box, flat).amend(method, has_tolerance)
    is_differentiable = followed_by == "transforms" or (others and not flat)
    if is_differentiable and result.get("success") and np.isfinite([box.lb, box.ub]).any():
        rescaled.polish(loss, result, box)
    return _Solved(result, box, others)


class _Callback:
    """Gives every method both of SciPy's signatures, and a stop by StopIteration."""

    def __init__(
        self,
        callback: Callable[..., Any],
        variables: Variables,
        box: Bounds,
        fun: Callable[[Vector], float],
    ) -> None:
        if not callable(callback):
            raise TypeError(f"callback must be callable, but is {a_type(callback)}.")
        self._callback, self._variables, self._fun = callback, variables, fun
        self._box = box
        try:
            self._parameters = python.signature(callback).parameters
        except ValueError:  # a built-in, such as print
            self._parameters = python.signature(lambda xk: None).parameters
        self._wants_result = set(self._parameters) == {"intermediate_result"}
        self._count = 0
        self.stopped_at: OptimizeResult | None = None

    def for_method(self, method: methods.Choice) -> Callable[..., Any]:
        """The callback to give SciPy, which goes by its signature."""
        if self._wants_result and method != "TNC":
            return lambda intermediate_result: self._call(intermediate_result)
        # trust-constr adds its state, which a callback written for other methods has no room for.
        extras = 0 if len(self._parameters) == 1 and not self._has_varargs() else 1
        return lambda xk, *state: self._call(xk, *state[:extras])

    def _has_varargs(self) -> bool:
        return any(p.kind is p.VAR_POSITIONAL for p in self._parameters.values())

    def _with_fixed(self, x: Vector) -> Vector:
        """COBYLA leaves out the variables whose bounds are equal, to within rounding."""
        lower, upper = self._box.lb, self._box.ub
        fixed = np.sort(np.argsort(upper - lower)[: len(lower) - len(x)])
        return np.insert(x, fixed - np.arange(len(fixed)), (lower[fixed] + upper[fixed]) / 2)

    def _call(self, iterate: Vector | OptimizeResult, *state: OptimizeResult) -> object:
        self._count += 1
        is_result = isinstance(iterate, OptimizeResult)
        x = self._with_fixed(
            np.array(iterate.x if isinstance(iterate, OptimizeResult) else iterate, np.float64)
        )
        if self._wants_result and not is_result:
            iterate = OptimizeResult(fun=self._fun(x))
        try:
            with self._variables.showing(x) as shown:
                if self._wants_result:
                    return self._callback(intermediate_result=OptimizeResult(iterate, x=shown))
                return self._callback(shown, *(OptimizeResult(s, x=shown) for s in state))
        except StopIteration:
            self.stopped_at = OptimizeResult(x=x, fun=self._fun(x), nit=self._count)
            raise

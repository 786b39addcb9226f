"""Constraints on torch functions, as SciPy constraints on the flat vector."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from scipy.optimize import BFGS, LinearConstraint, NonlinearConstraint

from torchferry import _tree
from torchferry._errors import a_type
from torchferry.scipy._optimize import handwritten
from torchferry.scipy._optimize.derivatives import has_second_derivative
from torchferry.scipy._optimize.methods import Method
from torchferry.scipy._optimize.objective import Objective
from torchferry.scipy._optimize.packing import Vector, widened
from torchferry.scipy._optimize.variables import Variables, recording

Constraint: TypeAlias = LinearConstraint | NonlinearConstraint

_UPPER_LIMITS = {"eq": 0.0, "ineq": np.inf}


def as_list(constraints: Any) -> list[object]:
    """`constraints`, which may be None, one or many, as a list."""
    if constraints is None:
        return []
    is_many = np.iterable(constraints) and not isinstance(constraints, Mapping)
    return list(constraints) if is_many else [constraints]


def flat_constraints(
    constraints: list[object], x0: object, variables: Variables, start: Vector, method: Method
) -> tuple[list[Constraint], list[Objective]]:
    """Each of `constraints` for the flat vector, with the derivatives that `method` uses.

    The second list holds the functions of those that are written for tensors.
    """
    converted: list[Constraint] = []
    objectives: list[Objective] = []
    for index, constraint in enumerate(constraints):
        try:
            converted.append(_convert(constraint, x0, variables, start, method, objectives))
        except Exception as error:
            error.add_note(f"This concerns constraints[{index}].")
            raise
    return converted, objectives


def _convert(
    constraint: object,
    x0: object,
    variables: Variables,
    start: Vector,
    method: Method,
    objectives: list[Objective],
) -> Constraint:
    if isinstance(constraint, LinearConstraint):
        if constraint.A.shape[1] != len(start):
            raise ValueError(
                f"a LinearConstraint needs one column per entry of the flat vector, "
                f"{len(start)} in all, but has {constraint.A.shape[1]}."
            )
        return constraint
    given, args = _as_nonlinear(constraint)
    result = copy.copy(given)
    result.lb, result.ub = _flat_limit(given.lb), _flat_limit(given.ub)
    if handwritten.takes_flat_vector(given.fun) or _is_numpy(given.fun, args, variables, start):
        result.fun = lambda x: given.fun(x, *args)
        result.jac = (lambda x: given.jac(x, *args)) if callable(given.jac) else given.jac
        return result
    objective = Objective(given.fun, x0, args=args)
    objective.fun(start)
    objectives.append(objective)
    result.fun = lambda x: np.atleast_1d(objective.fun(x))
    if callable(given.jac):
        result.jac = partial(handwritten.matrix, given.jac, variables, args)
    elif method.gradient:
        objective.jac(start)
        result.jac = lambda x: np.atleast_2d(objective.jac(x))
    if callable(given.hess):
        result.hess = partial(handwritten.matrix, given.hess, variables, args)
    elif method.curvature and type(given.hess) is BFGS:  # SciPy's default
        weights = np.ones_like(result.fun(start))
        if has_second_derivative(lambda: objective.hess(start, weights)):
            result.hess = objective.hess
    return result


def _as_nonlinear(constraint: object) -> tuple[NonlinearConstraint, tuple[object, ...]]:
    if isinstance(constraint, NonlinearConstraint):
        return constraint, ()
    if not isinstance(constraint, Mapping):
        raise TypeError(
            "a constraint must be a dict, a NonlinearConstraint or a LinearConstraint, but this is "
            f'{a_type(constraint)}. For fn(x) >= 0, write {{"type": "ineq", "fun": fn}}.'
        )
    upper = _UPPER_LIMITS.get(str(constraint.get("type")).lower())
    if upper is None or not callable(constraint.get("fun")):
        raise ValueError('a constraint dict needs a "type", "eq" or "ineq", and a callable "fun".')
    jac = constraint.get("jac") or "2-point"
    nonlinear = NonlinearConstraint(constraint["fun"], 0.0, upper, jac)
    return nonlinear, tuple(constraint.get("args", ()))


def _is_numpy(
    fn: Callable[..., object], args: tuple[object, ...], variables: Variables, start: Vector
) -> bool:
    """Whether `fn` is a constraint written for arrays, and not for tensors."""
    if not handwritten.is_flat(variables):
        return False
    try:
        with recording():
            result = fn(variables.bind(start).argument, *args)
        if any(isinstance(leaf, torch.Tensor) for leaf in _tree.flatten(result).leaves):
            return False
    except Exception:  # If it takes neither, the caller meets this error again.
        pass
    try:
        fn(start.copy(), *args)
    except Exception:
        return False
    return True


def _flat_limit(limit: object) -> Vector | float:
    array = np.asarray(widened(limit), np.float64)
    return array.ravel() if array.ndim else float(array)

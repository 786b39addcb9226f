"""Derivatives that the user wrote, as functions of the flat vector."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.linalg import LinearOperator

from torchferry import _tree
from torchferry.scipy._optimize.objective import Objective
from torchferry.scipy._optimize.packing import Vector, widened
from torchferry.scipy._optimize.variables import Variables, recording

_Function = Callable[..., Any]
_Args = tuple[object, ...]


def takes_flat_vector(fn: Callable[..., Any]) -> bool:
    """Whether `fn` is a method of an Objective."""
    return isinstance(getattr(fn, "__self__", None), Objective)


def is_flat(variables: Variables) -> bool:
    """Whether x0 is a real vector, so that a function of it may as well be written in NumPy."""
    first = variables.packing.tensors[0]
    is_lone = id(variables.template) in variables.positions
    return is_lone and first.ndim == 1 and not first.is_complex()


def gradient(fn: _Function, variables: Variables, args: _Args, x: Vector) -> Vector:
    """``jac(x, *args)``, whose result is flat or has the structure of x0."""
    return _ravel(_call(fn, variables, args, x), variables, "jac")


def hessian_product(
    fn: _Function, variables: Variables, args: _Args, x: Vector, p: Vector
) -> Vector:
    """``hessp(x, p, *args)``, where `p` is flat, and the result is as for `gradient`."""
    return _ravel(_call(fn, variables, args, x, p), variables, "hessp")


def matrix(
    fn: _Function, variables: Variables, args: _Args, x: Vector, *vectors: Vector
) -> Vector | scipy.sparse.sparray | LinearOperator:
    """A Hessian or the Jacobian of a constraint, with one column per entry of the flat vector."""
    result = _call(fn, variables, args, x, *vectors)
    if scipy.sparse.issparse(result) or isinstance(result, LinearOperator):
        return result
    if isinstance(result, Mapping):
        result = _ravel(result, variables, "jac")
    return np.array(result, np.float64).reshape(-1, variables.packing.size)


def _call(fn: _Function, variables: Variables, args: _Args, x: Vector, *vectors: Vector) -> Any:
    x, *others = (np.array(vector, np.float64) for vector in (x, *vectors))
    if takes_flat_vector(fn):
        return fn(x, *others)
    like = variables.packing.tensors[0]
    try:
        with recording(), variables.showing(x) as argument:
            tensors = [
                torch.tensor(v, dtype=like.dtype.to_real(), device=like.device) for v in others
            ]
            result = fn(argument, *tensors, *args)
            return result if isinstance(result, LinearOperator) else widened(result, copy=True)
    except (TypeError, AttributeError):
        if not is_flat(variables):
            raise
        return widened(fn(x, *others, *args))


def _ravel(result: object, variables: Variables, name: str) -> Vector:
    flat = _tree.flatten(result)
    leaves = flat.leaves
    if isinstance(result, Mapping):  # whose keys may come in another order than those of x0
        given = dict(zip(flat.paths, leaves, strict=True))
        template = _tree.flatten(variables.template)
        pairs = zip(template.paths, template.leaves, strict=True)
        leaves = [given.get(path, ()) for path, leaf in pairs if id(leaf) in variables.positions]
    parts = [np.ravel(leaf) for leaf in leaves]
    parts = [p.astype(np.complex128).view(np.float64) if np.iscomplexobj(p) else p for p in parts]
    vector: Vector = np.concatenate(parts).astype(np.float64)
    if len(vector) != variables.packing.size:
        raise ValueError(
            f"{name} returned {len(vector)} values, but x0 has {variables.packing.size}. "
            f"Return one for each, or leave {name}= out to get exact derivatives."
        )
    return vector

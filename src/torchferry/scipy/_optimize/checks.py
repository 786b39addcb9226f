"""Faults in a problem that would otherwise end in a false success."""

import pickle
import random

import numpy as np
import torch

from torchferry import _tree
from torchferry._api import to_torch
from torchferry._errors import a_type
from torchferry.scipy._implicit.unknowns import real_entries
from torchferry.scipy._optimize.packing import Vector, widened
from torchferry.scipy._optimize.variables import Variables

_FLOAT32_EPSILON = torch.finfo(torch.float32).eps


def as_vector(value: object, name: str, size: int) -> Vector:
    """A float64 copy of `value`, which must have `size` real entries."""
    array = np.asarray(widened(value) if isinstance(value, torch.Tensor) else value)
    if array.dtype.kind in "cOSU":
        raise TypeError(f"{name} must be a vector of real numbers, but has dtype {array.dtype}.")
    if array.size != size or array.shape not in ((), (size,), (size, 1)):
        raise ValueError(
            f"{name} has shape {array.shape}, but must be a flat vector of length {size}."
        )
    return array.astype(np.float64).reshape(size)


def as_output(result: object) -> torch.Tensor:
    """What the user's function returned, as a real scalar or a real vector."""
    if isinstance(result, torch.Tensor) and result.ndim == 0 and result.is_floating_point():
        return result
    flat = _tree.flatten(result)
    parts = [as_tensor(leaf) for leaf in flat.leaves]
    if not any(part.numel() for part in parts):
        raise ValueError("fn returned no values. It must return a scalar or a vector.")
    if flat.paths == [()] and parts[0].ndim == 0:
        if parts[0].is_complex():
            raise TypeError("fn returned a complex scalar. Return a real one, such as its .abs().")
        return parts[0]
    return torch.cat([real_entries(part.reshape(-1)).to(parts[0].device) for part in parts])


def as_tensor(leaf: object) -> torch.Tensor:
    if isinstance(leaf, (float, int, np.number, np.ndarray)):
        leaf = to_torch(np.asarray(leaf), copy=True)
    if not isinstance(leaf, torch.Tensor):
        raise TypeError(f"fn must return a tensor, but returned {a_type(leaf)}.")
    return leaf if leaf.is_floating_point() or leaf.is_complex() else leaf.cpu().double()


def check_variables(variables: Variables) -> None:
    """Refuse a start that is not finite, and parameters too coarse to optimise."""
    check_finite(variables.start, variables, "the start")
    for tensor, span in zip(variables.packing.tensors, variables.packing.spans, strict=True):
        if tensor.numel():
            check_precision(variables.place(span.start), tensor)


def check_precision(place: str, tensor: torch.Tensor) -> None:
    if torch.finfo(tensor.dtype).eps > _FLOAT32_EPSILON:
        raise TypeError(
            f"{place} has dtype {tensor.dtype}. Half precision rounds the solver's steps away. "
            "Convert it with .float() or .double(), and convert the result back."
        )


def check_finite(vector: Vector, variables: Variables, what: str) -> None:
    """Refuse a start, or a gradient at the start, that holds NaN or infinity."""
    finite = np.isfinite(vector)
    if not finite.all():
        index = int(finite.argmin())
        raise ValueError(
            f"{what} is not finite: it is {vector[index]} for {variables.place(index)}. "
            "Choose another x0."
        )


def check_first_value(value: Vector) -> None:
    """Refuse a function that is NaN or infinite at the start."""
    if not np.isfinite(value).all():
        raise ValueError(
            f"fn is not finite at the start: it returned {value}. "
            "Choose another x0, or look for NaN in the data."
        )


def check_repeatable(first: Vector, second: Vector, epsilon: float) -> None:
    """Refuse two results at one point that differ by more than the order of a sum explains."""
    gap = np.abs(np.subtract(first, second)).max()
    if gap > 16 * min(epsilon, _FLOAT32_EPSILON) * np.abs(first).max():
        raise ValueError(
            f"fn is not deterministic: two calls at the same point differ by {gap:.3g}, which "
            "misleads the solver. Call .eval() on modules with Dropout, and draw any random "
            "numbers or batches once, outside fn."
        )


def random_state(variables: Variables) -> list[object]:
    """A value that changes whenever one of the global generators is drawn from."""
    gpus = {tensor.device for tensor in variables.packing.tensors if tensor.is_cuda}
    states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]
    numpy_state = pickle.dumps(np.random.get_state(legacy=False))
    return [*(state.numpy().tobytes() for state in states), numpy_state, random.getstate()]

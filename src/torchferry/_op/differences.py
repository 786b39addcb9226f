"""Jacobians of any order by central differences, in NumPy."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Array = np.ndarray
Function = Callable[[Sequence[Array]], list[Array]]

_REFINEMENTS = 7
_SHRINK = 8.0


def jacobians(
    function: Function, arrays: Sequence[Array], wrt: Sequence[tuple[int, bool]], loop: int
) -> list[Array]:
    """The derivative of each output by each (input, imaginary part?) of `wrt` in turn.

    Each appends the core dimensions of its input. The first `loop` dimensions are
    independent problems, so one evaluation moves an element in all of them.
    """
    try:
        widened = [_widen(array) for array in arrays]
        values = function(widened)
        arrays = widened
    except (TypeError, ValueError):  # compiled code may take single precision only
        values = function(arrays)
    involved = [*values, *(arrays[index] for index, _ in wrt)]
    eps = max(float(np.finfo(a.dtype).eps) for a in involved if a.dtype.kind in "fc")
    # All orders are taken at once, because this balance of truncation against rounding
    # depends on the total order. Differences of finished differences would be noise.
    step = eps ** (1 / (len(wrt) + 2))
    for index, imaginary in wrt:
        function = functools.partial(
            _jacobians, function, index, 1j if imaginary else 1, loop, step, eps, len(wrt) == 1
        )
    with np.errstate(all="ignore"):
        return function(arrays)


def _widen(array: Array) -> Array:
    if array.dtype.kind in "fc":
        array = array.astype(np.promote_types(array.dtype, np.float64))
        array.setflags(write=False)
    return array


def _jacobians(
    function: Function,
    index: int,
    unit: complex,
    loop: int,
    step: float,
    eps: float,
    refine: bool,
    arrays: Sequence[Array],
) -> list[Array]:
    core = arrays[index].shape[loop:]
    if 0 in core:
        return [np.zeros(value.shape + core) for value in function(arrays)]
    columns = []
    for position in np.ndindex(core):
        slopes = functools.partial(_slopes, function, arrays, index, (..., *position), unit, eps)
        columns.append(_refined(slopes, step) if refine else [s for s, _ in slopes(step)])
    return [np.stack(c, -1).reshape(c[0].shape + core) for c in zip(*columns, strict=True)]


def _slopes(
    function: Function,
    arrays: Sequence[Array],
    index: int,
    at: tuple[Any, ...],
    unit: complex,
    eps: float,
    step: float,
) -> list[tuple[Array, Array]]:
    """For each output, the central difference and the rounding error to expect in it."""
    x = arrays[index]
    points, values = [], []
    for direction in (unit, -unit):
        moved = x.copy()
        moved[at] += direction * step * np.maximum(1, abs(x[at]))
        moved.setflags(write=False)
        points.append(moved[at])
        results = function([*arrays[:index], moved, *arrays[index + 1 :]])
        # A copy, since the function may return one buffer every time.
        values.append([r.astype(complex if r.dtype.kind == "c" else float) for r in results])
    slopes = []
    width = np.asarray(abs(points[0] - points[1]))
    for up, down in zip(*values, strict=True):
        run = width.reshape(width.shape + (1,) * (up.ndim - width.ndim))
        slopes.append(((up - down) / run, 16 * eps * (abs(up) + abs(down)) / run))
    return slopes


def _refined(slopes: Callable[[float], list[tuple[Array, Array]]], step: float) -> list[Array]:
    """Shrink the step where it is too long, as near a pole or the edge of the domain."""
    coarse = [slope for slope, _ in slopes(step)]
    best = list(coarse)
    errors = [np.full(slope.shape, np.inf) for slope in best]
    for attempt in range(_REFINEMENTS):
        step /= _SHRINK
        for index, (fine, rounding) in enumerate(slopes(step)):
            gap = abs(fine - coarse[index])
            error = np.where(gap <= rounding, 0, gap / abs(fine))
            # Short steps can agree by chance, or because a noisy function no longer moves.
            convincing = (error < 1e-2) & (error < errors[index] / 4) & (errors[index] > 1e-7)
            better = (convincing & (fine != 0)) if attempt else ~np.isnan(error)
            best[index] = np.where(better, coarse[index], best[index])
            errors[index] = np.where(better, error, errors[index])
            coarse[index] = fine
        if all((error <= 1e-7).all() for error in errors):
            break
    return best

"""The lines along which partial and directional derivatives are taken."""

import math
from collections.abc import Mapping

import numpy as np

from torchferry._finite_differences.stencils import Axis, Neighbourhood
from torchferry._finite_differences.step_search import Array

Direction = Mapping[int, Array]  # a tangent for each of some inputs

# The elements of a direction move together if their scales are within this ratio. The largest
# then keeps eleven of its sixteen digits.
_BAND = 2.0**16
_MAX_BANDS = 12  # which span 57 powers of ten


def float_info(dtype: np.dtype[np.generic]) -> "np.finfo[np.floating]":
    """The limits of `dtype`, or those of float64 if it is not one of NumPy's floats."""
    return np.finfo(dtype.name if dtype.kind in "fc" else float)


def epsilon(dtype: np.dtype[np.generic]) -> float:
    return float(float_info(dtype).eps)


def row_min(values: Array, where: Array) -> Array:
    return np.asarray(np.where(where, values, np.inf).min(1, keepdims=True))


def partial_axes(near: Neighbourhood, index: int, imaginary: bool) -> list[Axis]:
    sizes = np.nan_to_num(abs(near.elements(index)), posinf=0)
    resolutions, sizes = np.spacing(sizes).astype(float), sizes.astype(float)
    units, ones = np.maximum(sizes, 1), np.ones((near.rows, 1))
    velocity = np.array(1j if imaginary else 1.0)
    columns = [slice(column, column + 1) for column in range(sizes.shape[1])]
    return [
        Axis([(index, at, velocity)], sizes[:, at], units[:, at], resolutions[:, at], ones)
        for at in columns
    ]


def direction_axes(near: Neighbourhood, direction: Direction, split: bool) -> list[Axis]:
    """Axes that add up to `direction`, each of which moves elements of a similar scale.

    A step that suits a small element is lost in the rounding of a large one.
    """
    tangents = {
        index: np.broadcast_to(tangent, near.arrays[index].shape).reshape(near.rows, -1)
        for index, tangent in direction.items()
        if near.arrays[index].size
    }
    if not tangents:
        return []
    speeds = np.concatenate([abs(tangent) for tangent in tangents.values()], 1, dtype=float)
    sizes = np.concatenate([abs(near.elements(index)) for index in tangents], 1, dtype=float)
    sizes = np.nan_to_num(sizes, posinf=0)
    eps = max(epsilon(near.arrays[index].dtype) for index in tangents)
    bands = [speeds != 0]
    if split:
        # Zero says nothing of an element's scale, and is often the edge of its domain.
        forward = np.concatenate([tangent.real > 0 for tangent in tangents.values()], 1)
        zero, left = bands[0] & (sizes == 0), bands[0] & (sizes != 0)
        bands = [zero & forward, zero & ~forward]
        scales = np.log(sizes) - np.log(speeds)
        width = math.log(min(_BAND, eps**-0.33))
        for _ in range(_MAX_BANDS - 1):
            bands.append(left & (scales <= row_min(scales, left) + width))
            left = left & ~bands[-1]
            if not left.any():
                break
        bands.append(left)
    ends = np.cumsum([tangent.shape[1] for tangent in tangents.values()])[:-1]
    axes = []
    for band in filter(np.any, bands):
        weight = np.where(band, speeds, 0).max(1, keepdims=True)
        moves = [
            (index, slice(None), np.where(part, tangent / weight, 0))
            for (index, tangent), part in zip(
                tangents.items(), np.split(band, ends, 1), strict=True
            )
        ]
        reach = np.where(band, sizes * (weight / speeds), 0)
        size = np.nan_to_num(row_min(reach, band), posinf=0)
        unit = np.nan_to_num(
            row_min(np.maximum(sizes, 1) * (weight / speeds), band), nan=1, posinf=1
        )
        coarsest = np.fmin(reach.max(1, keepdims=True), _BAND * size)
        axes.append(
            Axis(moves, size, unit, np.spacing(coarsest) * (eps / epsilon(size.dtype)), weight)
        )
    return axes
